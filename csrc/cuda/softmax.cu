// Scaled softmax. A block goes through the tiles of a wide row twice, and keeps the last one in between.
// Threads past the last row or column go through the reductions too, which need the whole block.
#include "exponentials.cuh"
#include "tiles.cuh"

namespace apex {
namespace {

// One tile of a row. Its columns count from `start`, in 32 bits, which saves registers.
template <class L>
struct Tile {
  int64_t start;
  int keys, columns;

  __device__ __forceinline__ Tile(const SoftmaxArgs& args, int64_t row, int64_t keys_of_row, unsigned tile) {
    const int width = blockDim.x * kColumnsPerThread;
    start = int64_t{tile} * width;
    keys = keys_of_row > start ? static_cast<int>(smaller(keys_of_row - start, width)) : 0;
    columns = row < args.rows ? static_cast<int>(smaller(args.cols - start, width)) : 0;
  }

  static __device__ __forceinline__ int column(int k) { return static_cast<int>(L::column(k, 0)); }

  // Even a whole pack may reach into a causal row's future.
  __device__ __forceinline__ bool is_key(int k, int e) const { return column(k) + e < keys; }

  __device__ __forceinline__ auto fetch(Array row, int k) const {
    return L::fetch({row.at(start), row.dtype}, column(k), L::count(column(k), keys));
  }

  __device__ __forceinline__ void store(Array row, int k, const typename L::Pack& pack) const {
    L::store({row.at(start), row.dtype}, column(k), L::count(column(k), columns), pack);
  }

  // A byte for each element of the pack.
  __device__ __forceinline__ Words<L::kSize / 4> fetch_mask(const uint8_t* mask, int k) const {
    Words<L::kSize / 4> bytes = {};
    if (!mask || !is_key(k, 0)) return bytes;
    mask += start + column(k);
    if constexpr (L::kWhole) {
      L::template fetch_words<L::kSize / 4>(mask, bytes.at);
    } else {
#pragma unroll
      for (int e = 0; e < L::kSize; ++e) bytes.at[e / 4] |= is_key(k, e) ? uint32_t{mask[e]} << (e % 4 * 8) : 0;
    }
    return bytes;
  }
};

template <class L>
__global__ void __launch_bounds__(kWideRowThreads)
    forward_kernel(const SoftmaxForward args, unsigned tiles, int64_t first_row) {
  const int64_t row = first_row + static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t keys = row < args.rows ? args.keys_of(row) : 0;
  const Array x = row_of(L::known(args.x), row, args.cols), y = row_of(L::known(args.y), row, args.cols);
  const uint8_t* mask = args.mask && keys > 0 ? args.mask_of(row) : nullptr;

  typename L::Pack scores[L::kPerThread];
  bool sees_a_key = false;
  const auto load_scores = [&](const Tile<L>& tile) {
    typename L::Bits bits[L::kPerThread];
    Words<L::kSize / 4> hidden[L::kPerThread];
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) bits[k] = tile.fetch(x, k), hidden[k] = tile.fetch_mask(mask, k);
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      scores[k] = L::widen(bits[k], x.dtype);
#pragma unroll
      for (int e = 0; e < L::kSize; ++e) {
        const bool is_hidden = hidden[k].at[e / 4] >> (e % 4 * 8) & 0xFF;
        sees_a_key |= tile.is_key(k, e) && !is_hidden;
        // Rounded here: fused into the subtraction, a huge score would differ from itself as the largest.
        const float score = is_hidden ? kHiddenScore : __fmul_rn(scores[k].at[e], args.scale);
        scores[k].at[e] = tile.is_key(k, e) ? score : -INFINITY;
      }
    }
  };

  Exponentials<float> mine;
#pragma unroll 1
  for (unsigned t = 0; t < tiles; ++t) {
    load_scores({args, row, keys, t});
    add_packs(mine, scores);
  }
  raise_along_x(mine);
  float sums[] = {mine.sum, static_cast<float>(sees_a_key)};
  reduce_along_x(sums);

  const float factor = softmax_factor(sums[0], sums[1] > 0);
#pragma unroll 1
  for (unsigned t = tiles; t-- > 0;) {
    const Tile<L> tile(args, row, keys, t);
    if (t != tiles - 1) load_scores(tile);
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
#pragma unroll
      for (int e = 0; e < L::kSize; ++e)
        scores[k].at[e] = tile.is_key(k, e) ? exponential(scores[k].at[e] - mine.largest) * factor : 0.0f;
      tile.store(y, k, scores[k]);
    }
  }
}

template <class L>
__global__ void __launch_bounds__(kWideRowThreads)
    backward_kernel(const SoftmaxBackward args, unsigned tiles, int64_t first_row) {
  const int64_t row = first_row + static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t keys = row < args.rows ? args.keys_of(row) : 0;
  const Array dy_row = row_of(L::known(args.dy), row, args.cols), y_row = row_of(L::known(args.y), row, args.cols),
              dx_row = row_of(L::known(args.dx), row, args.cols);

  typename L::Bits dy_bits[L::kPerThread], y_bits[L::kPerThread];
  const auto fetch_both = [&](const Tile<L>& tile) {
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) dy_bits[k] = tile.fetch(dy_row, k), y_bits[k] = tile.fetch(y_row, k);
  };

  float dot[1] = {};
#pragma unroll 1
  for (unsigned t = 0; t < tiles; ++t) {
    const Tile<L> tile(args, row, keys, t);
    fetch_both(tile);
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      const auto dy = L::widen(dy_bits[k], dy_row.dtype), y = L::widen(y_bits[k], y_row.dtype);
#pragma unroll
      for (int e = 0; e < L::kSize; ++e) dot[0] += tile.is_key(k, e) ? dy.at[e] * y.at[e] : 0.0f;
    }
  }
  reduce_along_x(dot);

#pragma unroll 1
  for (unsigned t = tiles; t-- > 0;) {
    const Tile<L> tile(args, row, keys, t);
    if (t != tiles - 1) fetch_both(tile);
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      const auto dy = L::widen(dy_bits[k], dy_row.dtype), y = L::widen(y_bits[k], y_row.dtype);
      typename L::Pack dx;
#pragma unroll
      for (int e = 0; e < L::kSize; ++e)
        dx.at[e] = tile.is_key(k, e) ? softmax_gradient(dy.at[e], y.at[e], dot[0], args.scale) : 0.0f;
      tile.store(dx_row, k, dx);
    }
  }
}

template <class Args>
void launch_on_rows(const Context& context, void (*kernel)(Args, unsigned, int64_t), const Args& args) {
  const Tiling tiling(args, kWideRowThreads);
  for (int64_t group = 0; group < tiling.row_groups; group += kMaxGridX)
    launch(context, kernel, static_cast<unsigned>(smaller(tiling.row_groups - group, kMaxGridX)), tiling.block, args,
           tiling.tiles, group * tiling.block.y);
}

}  // namespace

void run(const Context& context, const SoftmaxForward& args) {
  const Array mask{const_cast<uint8_t*>(args.mask), args.mask ? Dtype::kHalf : Dtype::kAbsent};  // for its alignment
  specialize(args, {args.x, args.y}, {mask},
             [&](auto layout) { launch_on_rows(context, forward_kernel<decltype(layout)>, args); });
}

void run(const Context& context, const SoftmaxBackward& args) {
  specialize(args, {args.dy, args.y, args.dx}, {},
             [&](auto layout) { launch_on_rows(context, backward_kernel<decltype(layout)>, args); });
}

}  // namespace apex
