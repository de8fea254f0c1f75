// Label-smoothed cross-entropy. A block streams through one row, so each pass reads the logits once.
#include "exponentials.cuh"
#include "tiles.cuh"

namespace apex {
namespace {

constexpr int kPacksInFlight = 4;

// A vocabulary of odd size leaves most rows misaligned, so the whole packs of a row lie in [begin, end).
template <class L>
struct Body {
  int64_t begin, end;

  __device__ __forceinline__ Body(Array row, int64_t cols) {
    const int bytes_to_go = -reinterpret_cast<uintptr_t>(row.data) % kAccessBytes;
    begin = smaller(bytes_to_go / element_bytes(row.dtype), cols);
    end = begin + (cols - begin) / L::kSize * L::kSize;
  }

  // Calls `visit(column, logit)` on this thread's share of the columns before and after the body.
  template <class Visit>
  __device__ __forceinline__ void for_each_other(Array row, int64_t cols, Visit visit) const {
    for (int64_t i = threadIdx.x; i < cols - (end - begin); i += blockDim.x) {
      const int64_t column = i < begin ? i : i + (end - begin);
      visit(column, load_one(row, column));
    }
  }

  // Calls `visit(column, pack)` on this thread's share of the body, with zeros unless it `reads`.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Array row, bool reads, Visit visit) const {
    const int step = blockDim.x * L::kSize;
    for (int64_t first = begin + threadIdx.x * L::kSize; first < end; first += kPacksInFlight * step) {
      typename L::Bits bits[kPacksInFlight];
#pragma unroll
      for (int k = 0; k < kPacksInFlight; ++k)
        bits[k] = L::fetch(row, first + k * step, reads ? L::count(first + k * step, end) : 0);
#pragma unroll
      for (int k = 0; k < kPacksInFlight; ++k)
        if (first + k * step < end) visit(first + k * step, L::widen(bits[k], row.dtype));
    }
  }
};

template <class L>
__global__ void __launch_bounds__(kWideRowThreads, 2) forward_kernel(CrossEntropyForward args, int64_t first_row) {
  args.logits = L::known(args.logits);
  const int64_t row = first_row + blockIdx.x, label = args.labels[row];
  if (label == args.padding_idx || !args.is_class(label)) {
    if (threadIdx.x > 0) return;
    APEX_DEVICE_ASSERT(label == args.padding_idx && "apex: a label is out of bounds");
    return finish_padding(args, row);
  }
  const Array logits = args.logits_of(row);
  const Body<L> body(logits, args.cols);
  Exponentials<float> mine;
  body.for_each_pack(logits, true,
                     [&](int64_t, const typename L::Pack& pack) { add_packs<L::kSize, 1>(mine, {pack}); });
  body.for_each_other(logits, args.cols, [&](int64_t, float logit) { add_packs<1, 1>(mine, {{{logit}}}); });
  raise_along_x(mine);
  float sums[] = {mine.sum, mine.gaps};
  reduce_along_x(sums);
  mine.sum = sums[0], mine.gaps = sums[1];
  if (threadIdx.x == 0) finish_loss(args, row, mine, load_one(logits, label));
}

template <class L>
__global__ void __launch_bounds__(kWideRowThreads, 2) backward_kernel(CrossEntropyBackward args, int64_t first_row) {
  args.logits = L::known(args.logits);
  const int64_t row = first_row + blockIdx.x, label = args.labels[row];
  const Array logits = args.logits_of(row), dlogits = row_of(L::known(args.dlogits), row, args.cols);
  const bool is_padding = label == args.padding_idx;
  const LossSlope slope(args, row);
  const Body<L> body(logits, args.cols);
  const bool aligned_alike = L::is_aligned(dlogits, body.begin);
  body.for_each_pack(logits, !is_padding, [&](int64_t column, typename L::Pack pack) {
    const int at_label = label >= column && label < column + L::kSize ? static_cast<int>(label - column) : -1;
#pragma unroll
    for (int e = 0; e < L::kSize; ++e) pack.at[e] = is_padding ? 0.0f : slope(pack.at[e], e == at_label);
    if (aligned_alike) L::store(dlogits, column, L::kSize, pack);
    else Packs<L::kSize, false>::store(dlogits, column, L::kSize, pack);
  });
  body.for_each_other(logits, args.cols, [&](int64_t column, float logit) {
    store_one(dlogits, column, is_padding ? 0.0f : slope(logit, column == label));
  });
}

template <class Args>
void launch_on_rows(const Context& context, void (*kernel)(Args, int64_t), const Args& args) {
  const int64_t warps = ceil_div(args.cols * element_bytes(args.logits.dtype), kWarp * kPacksInFlight * kAccessBytes);
  const unsigned threads = static_cast<unsigned>(smaller(warps * kWarp, kWideRowThreads));
  for (int64_t row = 0; row < args.rows; row += kMaxGridX)
    launch(context, kernel, static_cast<unsigned>(smaller(args.rows - row, kMaxGridX)), threads, args, row);
}

}  // namespace

void run(const Context& context, const CrossEntropyForward& args) {
  visit_layout(args.logits.dtype,
               [&](auto layout) { launch_on_rows(context, forward_kernel<decltype(layout)>, args); });
}

void run(const Context& context, const CrossEntropyBackward& args) {
  visit_layout(args.logits.dtype,
               [&](auto layout) { launch_on_rows(context, backward_kernel<decltype(layout)>, args); });
}

}  // namespace apex
