// One pass gives the input's gradient and the parameters' too: a thread keeps its columns from row to row and
// sums their gradients in registers. A small second kernel adds up the blocks' sums, in a fixed order.
#include "../common/norm_math.h"
#include "tiles.cuh"

namespace apex {
namespace {

constexpr int kMaxThreadsPerRow = 512;  // leaves each thread 128 registers
constexpr int kMaxSummingRows = 16;

struct Workspace {
  float* row_sums;       // [rows][2], for rows that span several tiles
  float* dweight_parts;  // [gridDim.y][cols], or null
  float* dbias_parts;
};

// One pack of a row, and its share of the row's two sums.
template <class L>
struct Terms {
  typename L::Pack dy, g, normalized;

  static __device__ __forceinline__ Terms from(const NormBackward& args, typename L::Bits dy_bits,
                                               typename L::Bits saved_bits, int64_t column, int count,
                                               Statistics statistics, float (&sums)[2]) {
    const typename L::Pack weight = L::load_factor(args.weight, column, count);
    Terms terms{L::widen(dy_bits, args.dy.dtype), {}, L::widen(saved_bits, args.saved.dtype)};
    float* x = terms.normalized.at;
    if (args.saved_is_output) {
      const typename L::Pack bias = L::load(args.bias, column, count);
#pragma unroll
      for (int e = 0; e < L::kSize; ++e) x[e] = e < count ? undo_affine(x[e], weight.at[e], bias.at[e]) : 0.0f;
    } else {
#pragma unroll
      for (int e = 0; e < L::kSize; ++e) x[e] = e < count ? statistics.normalize(x[e]) : 0.0f;
    }
#pragma unroll
    for (int e = 0; e < L::kSize; ++e) {
      terms.g.at[e] = terms.dy.at[e] * weight.at[e];
      sums[0] += terms.g.at[e];
      sums[1] += terms.g.at[e] * x[e];
    }
    return terms;
  }
};

template <class L>
__global__ void __launch_bounds__(kWideRowThreads) wide_sums_kernel(NormBackward args, float* row_sums) {
  args.dy = L::known(args.dy), args.saved = L::known(args.saved);
  for (int64_t row = blockIdx.x; row < args.rows; row += gridDim.x) {
    const Statistics statistics{args.mean[row], args.rstd[row]};
    float sums[2] = {};
    for (int64_t column = threadIdx.x * L::kSize; column < args.cols; column += kWideRowThreads * L::kSize) {
      const int count = L::count_in(args, row, column);
      const int64_t index = row * args.cols + column;
      Terms<L>::from(args, L::fetch(args.dy, index, count), L::fetch(args.saved, index, count), column, count,
                     statistics, sums);
    }
    reduce_along_x(sums);
    if (threadIdx.x == 0) row_sums[2 * row] = sums[0], row_sums[2 * row + 1] = sums[1];
  }
}

// Writes the block's total of each of its columns to its own row of `parts`.
template <class L>
__device__ __forceinline__ void store_block_sums(const typename L::Pack (&sums)[L::kPerThread], int64_t cols,
                                                 float* parts) {
  if (!parts) return;
  parts += blockIdx.y * cols;
  if (blockDim.y == 1) {
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k)
      L::store({parts, Dtype::kFloat}, L::column(k), L::count(L::column(k), cols), sums[k]);
    return;
  }
  __shared__ float of_row[kBlockThreads * kColumnsPerThread];  // several rows to a block implies a single tile
  const int width = blockDim.x * kColumnsPerThread;
#pragma unroll
  for (int k = 0; k < L::kPerThread; ++k)
#pragma unroll
    for (int e = 0; e < L::kSize; ++e) of_row[threadIdx.y * width + L::column(k) + e] = sums[k].at[e];
  __syncthreads();
  for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < cols; column += blockDim.x * blockDim.y) {
    float total = 0;
    for (unsigned y = 0; y < blockDim.y; ++y) total += of_row[y * width + column];
    parts[column] = total;
  }
  __syncthreads();  // the next call writes of_row again
}

template <class L>
__global__ void __launch_bounds__(kMaxThreadsPerRow) backward_kernel(NormBackward args, const Workspace workspace) {
  args.dy = L::known(args.dy), args.saved = L::known(args.saved), args.dx = L::known(args.dx);
  typename L::Pack dweight[L::kPerThread] = {}, dbias[L::kPerThread] = {};
  const float inverse_cols = 1.0f / static_cast<float>(args.cols);
  for (int64_t first_row = blockIdx.y * blockDim.y; first_row < args.rows; first_row += gridDim.y * blockDim.y) {
    const int64_t row = first_row + threadIdx.y;
    const auto count = [&](int k) { return L::count_in(args, row, L::column(k)); };
    const auto index = [&](int k) { return row * args.cols + L::column(k); };
    const Statistics statistics = row < args.rows ? Statistics{args.mean[row], args.rstd[row]} : Statistics{};
    typename L::Bits dy_bits[L::kPerThread], saved_bits[L::kPerThread];
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      dy_bits[k] = L::fetch(args.dy, index(k), count(k));
      saved_bits[k] = L::fetch(args.saved, index(k), count(k));
    }

    Terms<L> terms[L::kPerThread];
    float sums[2] = {};
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      terms[k] = Terms<L>::from(args, dy_bits[k], saved_bits[k], L::column(k), count(k), statistics, sums);
#pragma unroll
      for (int e = 0; e < L::kSize; ++e) {
        dweight[k].at[e] += terms[k].dy.at[e] * terms[k].normalized.at[e];
        dbias[k].at[e] += terms[k].dy.at[e];
      }
    }
    if (gridDim.x > 1) sums[0] = workspace.row_sums[2 * row], sums[1] = workspace.row_sums[2 * row + 1];
    else reduce_along_x(sums);

    const GradientMeans means{args.centered ? sums[0] * inverse_cols : 0.0f, sums[1] * inverse_cols};
#pragma unroll
    for (int k = 0; k < L::kPerThread; ++k) {
      typename L::Pack dx;
#pragma unroll
      for (int e = 0; e < L::kSize; ++e)
        dx.at[e] = means.input_gradient(terms[k].g.at[e], terms[k].normalized.at[e], statistics.rstd);
      L::store(args.dx, index(k), count(k), dx);
    }
  }
  store_block_sums<L>(dweight, args.cols, workspace.dweight_parts);
  store_block_sums<L>(dbias, args.cols, workspace.dbias_parts);
}

// A block takes kWarp columns of the weight's gradient (blockIdx.y == 0) or of the bias's.
__global__ void __launch_bounds__(kWarp* kMaxSummingRows)
    sum_parts_kernel(const NormBackward args, const Workspace workspace, int part_count) {
  const float* parts = blockIdx.y == 0 ? workspace.dweight_parts : workspace.dbias_parts;
  if (!parts) return;
  __shared__ float of_row[kMaxSummingRows][kWarp];
  const int64_t column = static_cast<int64_t>(blockIdx.x) * kWarp + threadIdx.x;
  float total = 0;
  if (column < args.cols) {
#pragma unroll 8
    for (int part = threadIdx.y; part < part_count; part += blockDim.y) total += parts[part * args.cols + column];
  }
  of_row[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || column >= args.cols) return;
  for (unsigned y = 1; y < blockDim.y; ++y) total += of_row[y][threadIdx.x];
  store_one(blockIdx.y == 0 ? args.dweight : args.dbias, column, total);
}

// As many blocks as run at once: more would only add parts to sum.
template <class Kernel>
int64_t resident_blocks(Kernel kernel, dim3 block) {
  int device, processors, per_processor;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_processor, kernel, block.x * block.y, 0));
  return int64_t{processors} * per_processor;
}

template <class L>
void run_backward(const Context& context, const NormBackward& args) {
  const Tiling tiling(args, kMaxThreadsPerRow);
  const int64_t resident = resident_blocks(backward_kernel<L>, tiling.block) / tiling.tiles;
  const int parts = static_cast<int>(smaller(tiling.row_groups, resident > 0 ? resident : 1));
  const Workspace workspace{tiling.tiles > 1 ? context.scratch(2 * args.rows) : nullptr,
                            args.dweight.present() ? context.scratch(parts * args.cols) : nullptr,
                            args.dbias.present() ? context.scratch(parts * args.cols) : nullptr};
  if (tiling.tiles > 1)
    launch(context, wide_sums_kernel<L>, static_cast<unsigned>(smaller(args.rows, kMaxGridY)), kWideRowThreads, args,
           workspace.row_sums);
  launch(context, backward_kernel<L>, dim3(tiling.tiles, parts), tiling.block, args, workspace);
  if (workspace.dweight_parts || workspace.dbias_parts) {
    const dim3 grid(static_cast<unsigned>(ceil_div(args.cols, kWarp)), workspace.dbias_parts ? 2 : 1);
    launch(context, sum_parts_kernel, grid, dim3(kWarp, parts < kMaxSummingRows ? parts : kMaxSummingRows), args,
           workspace, parts);
  }
}

}  // namespace

void run(const Context& context, const NormBackward& args) {
  specialize(args, {args.dy, args.saved, args.dx}, {args.weight, args.bias},
             [&](auto layout) { run_backward<decltype(layout)>(context, args); });
}

}  // namespace apex
