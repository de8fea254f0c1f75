// What the CUDA kernels share: launches, packs of four elements, and one reduction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "../common/backend.h"

// Lets a kernel index its arguments where they lie, in constant memory, with no copy for each thread.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define APEX_GRID_CONSTANT __grid_constant__
#else
#define APEX_GRID_CONSTANT
#endif

namespace apex {

constexpr int kWarp = 32;

inline void check_cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  const char* advice = error == cudaErrorNoKernelImageForDevice
                           ? ". Rebuild apex with this GPU visible, or name it in TORCH_CUDA_ARCH_LIST."
                           : "";
  throw std::runtime_error(std::string("apex: CUDA error: ") + cudaGetErrorString(error) + advice);
}

template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), dim3 grid, dim3 block,
            const Arguments&... arguments) {
#ifdef __CUDACC__
  kernel<<<grid, block, 0, static_cast<cudaStream_t>(context.stream)>>>(arguments...);
#else
  // The tests run these sources on the host, with their own cuda_runtime.h.
  emulate_launch(grid, block, [&] { kernel(arguments...); });
#endif
  check_cuda(cudaGetLastError());
}

// A pack is one 16-byte access in float32 and one 8-byte access in 16 bits, so warps stay fully coalesced
// whatever the mix of dtypes. Fetching and widening are separate steps, so that a thread can start all its
// loads before it waits for the first.
constexpr int kPack = 4;

struct Pack {
  float at[kPack];
};

APEX_INLINE bool is_aligned(Array array, int64_t index = 0) {
  return !array.present() ||
         (reinterpret_cast<uintptr_t>(array.at(index)) & (kPack * element_bytes(array.dtype) - 1)) == 0;
}

// How many of the elements of a pack at `index` lie before `end`.
__device__ __forceinline__ int pack_count(int64_t index, int64_t end) {
  return index >= end ? 0 : static_cast<int>(smaller(end - index, kPack));
}

// The bits of `count` elements, padded with zeros. kWhole promises an aligned pack, and a count of 0 or kPack.
template <bool kWhole>
__device__ __forceinline__ uint4 fetch(Array array, int64_t index, int count) {
  uint4 bits = {0, 0, 0, 0};
  if (count == 0 || !array.present()) return bits;
  if (kWhole || (count == kPack && is_aligned(array, index))) {
    if (array.dtype == Dtype::kFloat) {
      bits = *reinterpret_cast<const uint4*>(array.at(index));
    } else {
      const uint2 halves = *reinterpret_cast<const uint2*>(array.at(index));
      bits.x = halves.x, bits.y = halves.y;
    }
  } else if (array.dtype == Dtype::kFloat) {
    const uint32_t* from = reinterpret_cast<const uint32_t*>(array.at(index));
    bits = {from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
  } else {
    const uint16_t* from = reinterpret_cast<const uint16_t*>(array.at(index));
    bits.x = from[0] | (count > 1 ? uint32_t{from[1]} << 16 : 0);
    bits.y = (count > 2 ? from[2] : 0) | (count > 3 ? uint32_t{from[3]} << 16 : 0);
  }
  return bits;
}

__device__ __forceinline__ float from_half(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<unsigned short>(bits)));
}

__device__ __forceinline__ Pack widen(uint4 bits, Dtype dtype) {
  if (dtype == Dtype::kHalf)
    return {{from_half(bits.x), from_half(bits.x >> 16), from_half(bits.y), from_half(bits.y >> 16)}};
  if (dtype == Dtype::kBFloat16) bits = {bits.x << 16, bits.x & 0xFFFF0000u, bits.y << 16, bits.y & 0xFFFF0000u};
  return {{__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), __uint_as_float(bits.w)}};
}

// Two floats rounded to a 16-bit dtype, in one word.
__device__ __forceinline__ uint32_t narrow(float low, float high, Dtype dtype) {
  uint32_t word;
  if (dtype == Dtype::kHalf) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, sizeof(word));
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, sizeof(word));
  }
  return word;
}

__device__ __forceinline__ Pack rounded(const Pack& pack, Dtype dtype) {
  if (dtype == Dtype::kFloat) return pack;
  return widen({narrow(pack.at[0], pack.at[1], dtype), narrow(pack.at[2], pack.at[3], dtype), 0, 0}, dtype);
}

template <bool kWhole>
__device__ __forceinline__ void store(Array array, int64_t index, int count, const Pack& pack) {
  if (count == 0 || !array.present()) return;
  const bool whole = kWhole || (count == kPack && is_aligned(array, index));
  if (array.dtype == Dtype::kFloat) {
    if (whole) {
      *reinterpret_cast<float4*>(array.at(index)) = {pack.at[0], pack.at[1], pack.at[2], pack.at[3]};
    } else {
#pragma unroll
      for (int e = 0; e < kPack; ++e)
        if (e < count) reinterpret_cast<float*>(array.at(index))[e] = pack.at[e];
    }
    return;
  }
  const uint2 bits = {narrow(pack.at[0], pack.at[1], array.dtype), narrow(pack.at[2], pack.at[3], array.dtype)};
  if (whole) {
    *reinterpret_cast<uint2*>(array.at(index)) = bits;
  } else {
    uint16_t* to = reinterpret_cast<uint16_t*>(array.at(index));
#pragma unroll
    for (int e = 0; e < kPack; ++e)
      if (e < count) to[e] = static_cast<uint16_t>((e < 2 ? bits.x : bits.y) >> (e % 2 * 16));
  }
}

struct Sum {
  template <class T>
  static APEX_INLINE T combine(T a, T b) {
    return a + b;
  }
};

template <class Rule, class T, int N>
__device__ __forceinline__ void reduce_lanes(T (&values)[N], int lanes) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = Rule::combine(values[n], __shfl_xor_sync(0xFFFFFFFFu, values[n], distance));
  }
}

// Leaves in every thread the totals over the threads with its threadIdx.y. The whole block must call it.
// blockDim.x is a power of two or a multiple of kWarp, and 0 is the identity of Rule::combine.
template <class Rule = Sum, class T, int N>
__device__ __forceinline__ void reduce_along_x(T (&values)[N]) {
  reduce_lanes<Rule>(values, blockDim.x);
  if (blockDim.x <= kWarp) return;
  __shared__ T of_warp[N][kWarp];
  const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp, first = threadIdx.y * warps;
#pragma unroll
  for (int n = 0; n < N; ++n)
    if (lane == 0) of_warp[n][first + threadIdx.x / kWarp] = values[n];
  __syncthreads();
  int span = 2;
  while (span < warps) span *= 2;
  const int source = lane & (span - 1);
#pragma unroll
  for (int n = 0; n < N; ++n) values[n] = source < warps ? of_warp[n][first + source] : T{};
  __syncthreads();  // the next call writes of_warp again
  reduce_lanes<Rule>(values, span);
}

}  // namespace apex
