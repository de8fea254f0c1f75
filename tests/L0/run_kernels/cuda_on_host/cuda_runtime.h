// Just enough of CUDA to run csrc/cuda/*.cu on the host. emulator.cpp schedules the threads.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another
#define __syncthreads() emulate_barrier(__FILE__, __LINE__)
#define CUDART_VERSION 0

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// The alignments let UBSan catch a vector access that would fault on a GPU.
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorNoKernelImageForDevice, cudaErrorAssert };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = void*;

void emulate_launch(dim3 grid, dim3 block, const std::function<void()>& thread);
void emulate_barrier(const char* file, int line);
uint64_t emulate_shuffle(unsigned mask, uint64_t bits, int distance);
void emulate_assert(bool holds);
cudaError_t cudaGetLastError();

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorAssert ? "device-side assert triggered" : "invalid configuration argument";
}

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

// A small GPU, so that the blocks of a persistent kernel go round their loop.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 3, cudaSuccess; }

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int threads, size_t) {
  return *blocks = threads > 256 ? 1 : 6, cudaSuccess;
}

inline float __fmul_rn(float a, float b) { return a * b; }

inline float __uint_as_float(unsigned bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulate_shuffle(mask, bits, distance);
  memcpy(&value, &bits, sizeof(T));
  return value;
}
