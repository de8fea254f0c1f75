#include "norm_tiles.cuh"

namespace apex {
namespace {

constexpr int kMaxThreadsPerRow = 1024;

// `for_each_pack(f)` calls f(pack, count) on this thread's share of the row.
template <class ForEachPack>
__device__ __forceinline__ Statistics row_statistics(const NormForward& args, ForEachPack for_each_pack) {
  const float inverse_cols = 1.0f / static_cast<float>(args.cols);
  float shift = 0;
  if (args.centered) {
    float sum[1] = {};
    for_each_pack([&](const Pack& x, int) { sum[0] += (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]); });
    reduce_along_x(sum);
    shift = sum[0] * inverse_cols;
  }
  float sums[2] = {};
  for_each_pack([&](const Pack& x, int count) {
#pragma unroll
    for (int e = 0; e < kPack; ++e) {
      const float d = e < count ? x.at[e] - shift : 0.0f;
      sums[0] += d;
      sums[1] += d * d;
    }
  });
  reduce_along_x(sums);
  return Statistics::from_moments(shift, args.centered ? sums[0] * inverse_cols : 0.0f, sums[1] * inverse_cols,
                                  args.eps);
}

template <bool kWhole>
__global__ void __launch_bounds__(kWideRowThreads) wide_statistics_kernel(const NormForward args) {
  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x) {
    const Statistics statistics = row_statistics(args, [&](auto visit) {
#pragma unroll 4
      for (int64_t column = threadIdx.x * kPack; column < args.cols; column += kWideRowThreads * kPack) {
        const int count = row_pack_count<kWhole>(args, row, column);
        visit(load<kWhole>(args.x, row * args.cols + column, count), count);
      }
    });
    if (threadIdx.x == 0) args.mean[row] = statistics.mean, args.rstd[row] = statistics.rstd;
  }
}

// Threads past the last row or column carry zeros through the reductions, which need the whole block.
template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxThreadsPerRow) forward_kernel(NormForward args, int64_t first_row) {
  constexpr bool kWhole = kWholePacks<kDtype>;
  args.x = known_as<kDtype>(args.x), args.y = known_as<kDtype>(args.y);
  const int64_t row = first_row + blockIdx.y * blockDim.y + threadIdx.y;
  const auto count = [&](int k) { return row_pack_count<kWhole>(args, row, pack_column(k)); };
  uint4 bits[kPacksPerThread];
  Pack x[kPacksPerThread];
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) bits[k] = fetch<kWhole>(args.x, row * args.cols + pack_column(k), count(k));
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) x[k] = widen(bits[k], args.x.dtype);

  Statistics statistics;
  if (gridDim.x > 1) {
    statistics = {args.mean[row], args.rstd[row]};  // a tile's block has one row, so it is in range
  } else {
    statistics = row_statistics(args, [&](auto visit) {
#pragma unroll
      for (int k = 0; k < kPacksPerThread; ++k) visit(x[k], count(k));
    });
    if (threadIdx.x == 0 && row < args.rows) args.mean[row] = statistics.mean, args.rstd[row] = statistics.rstd;
  }

#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    const uint4 bias_bits = fetch<kWhole>(args.bias, pack_column(k), count(k));
    const Pack weight = load_weight<kWhole>(args, pack_column(k), count(k)), bias = widen(bias_bits, args.bias.dtype);
#pragma unroll
    for (int e = 0; e < kPack; ++e) x[k].at[e] = statistics.normalize(x[k].at[e]) * weight.at[e] + bias.at[e];
    store<kWhole>(args.y, row * args.cols + pack_column(k), count(k), x[k]);
  }
}

template <Dtype kDtype>
void run_forward(const Context& context, const NormForward& args) {
  const Tiling tiling(args, kMaxThreadsPerRow);
  if (tiling.tiles > 1)
    launch(context, wide_statistics_kernel<kWholePacks<kDtype>>, static_cast<unsigned>(smaller(args.rows, kMaxGridY)),
           kWideRowThreads, args);
  for (int64_t group = 0; group < tiling.row_groups; group += kMaxGridY) {
    const dim3 grid(tiling.tiles, static_cast<unsigned>(smaller(tiling.row_groups - group, kMaxGridY)));
    launch(context, forward_kernel<kDtype>, grid, tiling.block, args, group * tiling.block.y);
  }
}

}  // namespace

void norm_forward(const Context& context, const NormForward& args) {
  specialize(args, {args.x, args.y}, [&](auto dtype) { run_forward<decltype(dtype)::value>(context, args); });
}

}  // namespace apex
