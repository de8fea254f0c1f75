// What the CUDA kernels share: launches, asserts, and one reduction.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "../common/reductions.h"

// Lets a kernel index its arguments where they lie, in constant memory, with no copy for each thread.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define APEX_GRID_CONSTANT __grid_constant__
#else
#define APEX_GRID_CONSTANT
#endif

#ifdef __CUDACC__
#undef NDEBUG
#include <cassert>
#define APEX_DEVICE_ASSERT assert
#else
#define APEX_DEVICE_ASSERT emulate_assert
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
// blockDim.x is a power of two or a multiple of kWarp.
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
  for (int n = 0; n < N; ++n) values[n] = source < warps ? of_warp[n][first + source] : static_cast<T>(Rule::kIdentity);
  __syncthreads();  // the next call writes of_warp again
  reduce_lanes<Rule>(values, span);
}

}  // namespace apex
