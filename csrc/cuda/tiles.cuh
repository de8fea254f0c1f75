// How the rows of a matrix are laid over threads. A row is held in the registers of blockDim.x threads, so it is
// read from memory once, and a block takes blockDim.y rows at a time. A row too wide for one block is cut into tiles.
#pragma once

#include <initializer_list>

#include "packs.cuh"

namespace apex {

constexpr int kColumnsPerThread = 16;
constexpr int kBlockThreads = 256;  // unless one row needs more
constexpr int kWideRowThreads = 512;
constexpr int64_t kMaxGridX = INT32_MAX, kMaxGridY = 65535;

struct Tiling {
  dim3 block;
  unsigned tiles;
  int64_t row_groups;

  Tiling(const Matrix& matrix, int max_threads_per_row) {
    const int64_t needed = ceil_div(matrix.cols, kColumnsPerThread);
    unsigned threads = 8;  // fewer would read less than a 64-byte run
    if (needed > max_threads_per_row) threads = kBlockThreads;
    else if (needed > kWarp) threads = static_cast<unsigned>(ceil_div(needed, kWarp) * kWarp);
    else
      while (threads < needed) threads *= 2;
    block = dim3(threads, threads < kBlockThreads ? kBlockThreads / threads : 1);
    tiles = static_cast<unsigned>(ceil_div(needed, threads));
    row_groups = ceil_div(matrix.rows, block.y);
  }
};

// These kernels move few bytes for each instruction, so the usual case is compiled apart: whole, aligned packs, and
// activations of the one dtype `kDtype`. kAbsent stands for everything else.
template <Dtype kDtype>
struct Layout : Packs<kDtype == Dtype::kHalf || kDtype == Dtype::kBFloat16 ? 8 : 4, kDtype != Dtype::kAbsent> {
  static constexpr int kPerThread = kColumnsPerThread / Layout::kSize;

  static __device__ __forceinline__ Array known(Array array) {
    return {array.data, Layout::kWhole ? kDtype : array.dtype};
  }

  // The first column of this thread's k-th pack.
  static __device__ __forceinline__ int64_t column(int k, unsigned tile = blockIdx.x) {
    return static_cast<int64_t>(tile) * blockDim.x * kColumnsPerThread + (k * blockDim.x + threadIdx.x) * Layout::kSize;
  }

  static __device__ __forceinline__ int count_in(const Matrix& matrix, int64_t row, int64_t column) {
    return row < matrix.rows ? Layout::count(column, matrix.cols) : 0;
  }

  // For a parameter that counts as 1 where it is absent.
  static __device__ __forceinline__ auto load_factor(Array array, int64_t index, int count) {
    auto pack = Layout::load(array, index, count);
#pragma unroll
    for (int e = 0; e < Layout::kSize; ++e) pack.at[e] = array.present() ? pack.at[e] : 1.0f;
    return pack;
  }
};

// Calls `run(Layout<dtype>{})`.
template <class Run>
void visit_layout(Dtype dtype, Run run) {
  if (dtype == Dtype::kFloat) run(Layout<Dtype::kFloat>{});
  if (dtype == Dtype::kHalf) run(Layout<Dtype::kHalf>{});
  if (dtype == Dtype::kBFloat16) run(Layout<Dtype::kBFloat16>{});
}

// Calls `run` with the Layout that fits. The `others` have to be aligned too, but may have any dtype.
template <class Run>
void specialize(const Matrix& matrix, std::initializer_list<Array> activations, std::initializer_list<Array> others,
                Run run) {
  const Dtype dtype = activations.begin()->dtype;
  visit_layout(dtype, [&](auto usual) {
    bool fits = matrix.cols % usual.kSize == 0;
    for (const Array& array : activations) fits &= usual.is_aligned(array) && array.dtype == dtype;
    for (const Array& array : others) fits &= usual.is_aligned(array);
    if (fits) run(usual);
    else run(Layout<Dtype::kAbsent>{});
  });
}

}  // namespace apex
