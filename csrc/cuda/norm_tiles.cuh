// How LayerNorm and RMSNorm are laid over threads. A row is held in the registers of blockDim.x threads, so
// it is read from memory once, and a block takes blockDim.y rows at a time. A row too wide for one block is
// cut into gridDim.x tiles, after a kernel of its own has reduced it.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "../common/norm_math.h"
#include "device.cuh"

namespace apex {

constexpr int kPacksPerThread = 4;
constexpr int kColumnsPerThread = kPacksPerThread * kPack;
constexpr int kBlockThreads = 256;  // unless one row needs more
constexpr int kWideRowThreads = 512;
constexpr int64_t kMaxGridY = 65535;

struct Tiling {
  dim3 block;
  unsigned tiles;
  int64_t row_groups;

  Tiling(const NormArgs& args, int max_threads_per_row) {
    const int64_t needed = ceil_div(args.cols, kColumnsPerThread);
    unsigned threads = 8;  // fewer would read less than a 64-byte run
    if (needed > max_threads_per_row) threads = kBlockThreads;
    else if (needed > kWarp) threads = static_cast<unsigned>(ceil_div(needed, kWarp) * kWarp);
    else
      while (threads < needed) threads *= 2;
    block = dim3(threads, threads < kBlockThreads ? kBlockThreads / threads : 1);
    tiles = static_cast<unsigned>(ceil_div(needed, threads));
    row_groups = ceil_div(args.rows, block.y);
  }
};

// A norm moves few bytes for each instruction, so the usual case is compiled apart: whole, aligned packs, and
// activations of the one dtype `kDtype`. kAnyLayout stands for everything else.
constexpr Dtype kAnyLayout = Dtype::kAbsent;

template <Dtype kDtype>
constexpr bool kWholePacks = kDtype != kAnyLayout;

template <Dtype kDtype>
__device__ __forceinline__ Array known_as(Array array) {
  return {array.data, kWholePacks<kDtype> ? kDtype : array.dtype};
}

// Calls `run` with the std::integral_constant of the kDtype that fits.
template <class Run>
void specialize(const NormArgs& args, std::initializer_list<Array> activations, Run run) {
  Dtype dtype = activations.begin()->dtype;
  for (const Array& array : activations)
    if (!is_aligned(array) || array.dtype != dtype) dtype = kAnyLayout;
  if (args.cols % kPack != 0 || !is_aligned(args.weight) || !is_aligned(args.bias)) dtype = kAnyLayout;
  if (dtype == Dtype::kFloat) run(std::integral_constant<Dtype, Dtype::kFloat>{});
  else if (dtype == Dtype::kHalf) run(std::integral_constant<Dtype, Dtype::kHalf>{});
  else if (dtype == Dtype::kBFloat16) run(std::integral_constant<Dtype, Dtype::kBFloat16>{});
  else run(std::integral_constant<Dtype, kAnyLayout>{});
}

// The first column of this thread's k-th pack.
__device__ __forceinline__ int64_t pack_column(int k) {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x * kColumnsPerThread + (k * blockDim.x + threadIdx.x) * kPack;
}

template <bool kWhole>
__device__ __forceinline__ int row_pack_count(const NormArgs& args, int64_t row, int64_t column) {
  if (row >= args.rows) return 0;
  return kWhole ? (column < args.cols ? kPack : 0) : pack_count(column, args.cols);
}

template <bool kWhole>
__device__ __forceinline__ Pack load(Array array, int64_t index, int count) {
  return widen(fetch<kWhole>(array, index, count), array.dtype);
}

template <bool kWhole>
__device__ __forceinline__ Pack load_weight(const NormArgs& args, int64_t column, int count) {
  return args.weight.present() ? load<kWhole>(args.weight, column, count) : Pack{{1, 1, 1, 1}};
}

}  // namespace apex
