// Scaled softmax. A block goes through the tiles of a wide row twice, and keeps the last one in between.
// Threads past the last row or column go through the reductions too, which need the whole block.
#include "exponentials.cuh"
#include "tiles.cuh"

namespace apex {
namespace {

// A byte for each element of a pack.
template <class L>
__device__ __forceinline__ Words<L::kSize / 4> fetch_mask(const uint8_t* mask, int64_t column, int count) {
  Words<L::kSize / 4> bytes = {};
  if (!mask || count == 0) return bytes;
  if constexpr (L::kWhole) {
    L::template fetch_words<L::kSize / 4>(mask + column, bytes.at);
  } else {
#pragma unroll
    for (int e = 0; e < L::kSize; ++e) bytes.at[e / 4] |= e < count ? uint32_t{mask[column + e]} << (e % 4 * 8) : 0;
  }
  return bytes;
}

// How many of a pack's columns lie before `keys`. Even a whole pack may reach into a causal row's future.
template <class L>
__device__ __forceinline__ int keys_in_pack(int64_t column, int64_t keys) {
  return Packs<L::kSize, false>::count(column, keys);
}

template <class L>
__global__ void __launch_bounds__(kWideRowThreads)
    forward_kernel(SoftmaxForward args, unsigned tiles, int64_t first_row) {
  args.x = L::known(args.x), args.y = L::known(args.y);
  const int64_t row = first_row + static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t keys = row < args.rows ? args.keys_of(row) : 0;
  const uint8_t* mask = args.mask && keys > 0 ? args.mask_of(row) : nullptr;

  typename L::Pack scores[L::kPerThread];
  bool sees_a_key = false;
  const auto load_scores = [&](unsigned tile) {
    typename L::Bits bits[L::kPerThread];
    Words<L::kSize / 4> hidden[L::kPerThread];
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      const int64_t column = L::column(k, tile);
      bits[k] = L::fetch(args.x, row * args.cols + column, L::count(column, keys));
      hidden[k] = fetch_mask<L>(mask, column, L::count(column, keys));
    }
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      const int count = keys_in_pack<L>(L::column(k, tile), keys);
      scores[k] = L::widen(bits[k], args.x.dtype);
#pragma unroll
      for (int e = 0; e < L::kSize; ++e) {
        const bool is_hidden = hidden[k].at[e / 4] >> (e % 4 * 8) & 0xFF;
        sees_a_key |= e < count && !is_hidden;
        // Rounded here: fused into the subtraction, a huge score would differ from itself as the largest.
        scores[k].at[e] = e >= count ? -INFINITY : is_hidden ? kHiddenScore : __fmul_rn(scores[k].at[e], args.scale);
      }
    }
  };

  Exponentials<float> mine;
  for (unsigned tile = 0; tile < tiles; ++tile) {
    load_scores(tile);
    add_packs(mine, scores);
  }
  raise_along_x(mine);
  float sums[] = {mine.sum, static_cast<float>(sees_a_key)};
  reduce_along_x(sums);

  const float factor = softmax_factor(sums[0], sums[1] > 0);
  for (unsigned tile = tiles; tile-- > 0;) {
    if (tile != tiles - 1) load_scores(tile);
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      const int64_t column = L::column(k, tile);
      const int count = keys_in_pack<L>(column, keys);
#pragma unroll
      for (int e = 0; e < L::kSize; ++e)
        scores[k].at[e] = e < count ? exponential(scores[k].at[e] - mine.largest) * factor : 0.0f;
      L::store(args.y, row * args.cols + column, L::count_in(args, row, column), scores[k]);
    }
  }
}

template <class L>
__global__ void __launch_bounds__(kWideRowThreads)
    backward_kernel(SoftmaxBackward args, unsigned tiles, int64_t first_row) {
  args.dy = L::known(args.dy), args.y = L::known(args.y), args.dx = L::known(args.dx);
  const int64_t row = first_row + static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t keys = row < args.rows ? args.keys_of(row) : 0;

  typename L::Bits dy_bits[L::kPerThread], y_bits[L::kPerThread];
  const auto fetch_tile = [&](unsigned tile) {
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      const int64_t column = L::column(k, tile);
      dy_bits[k] = L::fetch(args.dy, row * args.cols + column, L::count(column, keys));
      y_bits[k] = L::fetch(args.y, row * args.cols + column, L::count(column, keys));
    }
  };

  float dot[1] = {};
  for (unsigned tile = 0; tile < tiles; ++tile) {
    fetch_tile(tile);
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      const int count = keys_in_pack<L>(L::column(k, tile), keys);
      const auto dy = L::widen(dy_bits[k], args.dy.dtype), y = L::widen(y_bits[k], args.y.dtype);
#pragma unroll
      for (int e = 0; e < L::kSize; ++e) dot[0] += e < count ? dy.at[e] * y.at[e] : 0.0f;
    }
  }
  reduce_along_x(dot);

  for (unsigned tile = tiles; tile-- > 0;) {
    if (tile != tiles - 1) fetch_tile(tile);
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      const int64_t column = L::column(k, tile);
      const int count = keys_in_pack<L>(column, keys);
      const auto dy = L::widen(dy_bits[k], args.dy.dtype), y = L::widen(y_bits[k], args.y.dtype);
      typename L::Pack dx;
#pragma unroll
      for (int e = 0; e < L::kSize; ++e)
        dx.at[e] = e < count ? softmax_gradient(dy.at[e], y.at[e], dot[0], args.scale) : 0.0f;
      L::store(args.dx, row * args.cols + column, L::count_in(args, row, column), dx);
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
