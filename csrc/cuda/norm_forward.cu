// A row that spans several tiles is first reduced by a kernel of its own.
#include "../common/norm_math.h"
#include "tiles.cuh"

namespace apex {
namespace {

constexpr int kMaxThreadsPerRow = 1024;

// `for_each_pack(f)` calls f(pack, count) on this thread's share of the row.
template <class L, class ForEachPack>
__device__ __forceinline__ Statistics row_statistics(const NormForward& args, ForEachPack for_each_pack) {
  const float inverse_cols = 1.0f / static_cast<float>(args.cols);
  float shift = 0;
  if (args.centered) {
    float sum[1] = {};
    for_each_pack([&](const typename L::Pack& x, int) {
#pragma unroll
      for (int e = 0; e < L::kSize; e += 4) sum[0] += (x.at[e] + x.at[e + 1]) + (x.at[e + 2] + x.at[e + 3]);
    });
    reduce_along_x(sum);
    shift = sum[0] * inverse_cols;
  }
  float sums[2] = {};
  for_each_pack([&](const typename L::Pack& x, int count) {
#pragma unroll
    for (int e = 0; e < L::kSize; ++e) {
      const float d = e < count ? x.at[e] - shift : 0.0f;
      sums[0] += d;
      sums[1] += d * d;
    }
  });
  reduce_along_x(sums);
  return Statistics::from_moments(shift, args.centered ? sums[0] * inverse_cols : 0.0f, sums[1] * inverse_cols,
                                  args.eps);
}

template <class L>
__global__ void __launch_bounds__(kWideRowThreads) wide_statistics_kernel(NormForward args) {
  args.x = L::known(args.x);
  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x) {
    const Statistics statistics = row_statistics<L>(args, [&](auto visit) {
#pragma unroll 4
      for (int64_t column = threadIdx.x * L::kSize; column < args.cols; column += kWideRowThreads * L::kSize) {
        const int count = L::count_in(args, row, column);
        visit(L::load(args.x, row * args.cols + column, count), count);
      }
    });
    if (threadIdx.x == 0) args.mean[row] = statistics.mean, args.rstd[row] = statistics.rstd;
  }
}

// Threads past the last row or column carry zeros through the reductions, which need the whole block.
template <class L>
__global__ void __launch_bounds__(kMaxThreadsPerRow) forward_kernel(NormForward args, int64_t first_row) {
  args.x = L::known(args.x), args.y = L::known(args.y);
  const int64_t row = first_row + blockIdx.y * blockDim.y + threadIdx.y;
  const auto count = [&](int k) { return L::count_in(args, row, L::column(k)); };
  typename L::Bits bits[L::kPerThread];
  typename L::Pack x[L::kPerThread];
#pragma unroll
  for (int k = 0; k < L::kPerThread; ++k) bits[k] = L::fetch(args.x, row * args.cols + L::column(k), count(k));
#pragma unroll
  for (int k = 0; k < L::kPerThread; ++k) x[k] = L::widen(bits[k], args.x.dtype);

  Statistics statistics;
  if (gridDim.x > 1) {
    statistics = {args.mean[row], args.rstd[row]};  // a tile's block has one row, so it is in range
  } else {
    statistics = row_statistics<L>(args, [&](auto visit) {
#pragma unroll
      for (int k = 0; k < L::kPerThread; ++k) visit(x[k], count(k));
    });
    if (threadIdx.x == 0 && row < args.rows) args.mean[row] = statistics.mean, args.rstd[row] = statistics.rstd;
  }

#pragma unroll
  for (int k = 0; k < L::kPerThread; ++k) {
    const typename L::Bits bias_bits = L::fetch(args.bias, L::column(k), count(k));
    const typename L::Pack weight = L::load_factor(args.weight, L::column(k), count(k)),
                           bias = L::widen(bias_bits, args.bias.dtype);
#pragma unroll
    for (int e = 0; e < L::kSize; ++e) x[k].at[e] = statistics.normalize(x[k].at[e]) * weight.at[e] + bias.at[e];
    L::store(args.y, row * args.cols + L::column(k), count(k), x[k]);
  }
}

template <class L>
void run_forward(const Context& context, const NormForward& args) {
  const Tiling tiling(args, kMaxThreadsPerRow);
  if (tiling.tiles > 1)
    launch(context, wide_statistics_kernel<L>, static_cast<unsigned>(smaller(args.rows, kMaxGridY)), kWideRowThreads,
           args);
  for (int64_t group = 0; group < tiling.row_groups; group += kMaxGridY) {
    const dim3 grid(tiling.tiles, static_cast<unsigned>(smaller(tiling.row_groups - group, kMaxGridY)));
    launch(context, forward_kernel<L>, grid, tiling.block, args, group * tiling.block.y);
  }
}

}  // namespace

void run(const Context& context, const NormForward& args) {
  specialize(args, {args.x, args.y}, {args.weight, args.bias},
             [&](auto layout) { run_forward<decltype(layout)>(context, args); });
}

}  // namespace apex
