// Loads and stores of several elements at a time. Fetching and widening are separate steps, so that a thread can
// start all its loads before it waits for the first.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "device.cuh"

namespace apex {

constexpr int kAccessBytes = 16;

template <int N>
struct Floats {
  float at[N];
};

template <int N>
struct Words {
  uint32_t at[N];  // 16-bit elements fill the first half
};

__device__ __forceinline__ float from_half(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<unsigned short>(bits)));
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

// Packs of N elements: 4 make a 16-byte access in float32, and 8 in 16 bits. Where a kernel mixes the two, packs of
// 4 keep its warps fully coalesced. `Whole` promises aligned packs, and counts of 0 or N.
template <int N, bool Whole>
struct Packs {
  static constexpr int kSize = N;
  static constexpr bool kWhole = Whole;
  using Pack = Floats<N>;
  using Bits = Words<N>;

  static APEX_INLINE bool is_aligned(Array array, int64_t index = 0) {
    const uintptr_t bytes = smaller(N * element_bytes(array.dtype), kAccessBytes);
    return !array.present() || (reinterpret_cast<uintptr_t>(array.at(index)) & (bytes - 1)) == 0;
  }

  // How many of the elements of a pack at `index` lie before `end`.
  static __device__ __forceinline__ int count(int64_t index, int64_t end) {
    return index >= end ? 0 : Whole ? N : static_cast<int>(smaller(end - index, N));
  }

  // The bits of `count` elements, padded with zeros.
  static __device__ __forceinline__ Bits fetch(Array array, int64_t index, int count) {
    Bits bits = {};
    if (count == 0 || !array.present()) return bits;
    const char* from = array.at(index);
    if (Whole || (count == N && is_aligned(array, index))) {
      if (array.dtype == Dtype::kFloat) fetch_words<N>(from, bits.at);
      else fetch_words<N / 2>(from, bits.at);
    } else if (array.dtype == Dtype::kFloat) {
#pragma unroll
      for (int e = 0; e < N; ++e) bits.at[e] = e < count ? reinterpret_cast<const uint32_t*>(from)[e] : 0;
    } else {
#pragma unroll
      for (int e = 0; e < N; ++e)
        bits.at[e / 2] |= e < count ? uint32_t{reinterpret_cast<const uint16_t*>(from)[e]} << (e % 2 * 16) : 0;
    }
    return bits;
  }

  static __device__ __forceinline__ Pack widen(const Bits& bits, Dtype dtype) {
    Pack pack;
    if (dtype == Dtype::kHalf) {
#pragma unroll
      for (int e = 0; e < N; ++e) pack.at[e] = from_half(bits.at[e / 2] >> (e % 2 * 16));
    } else if (dtype == Dtype::kBFloat16) {
#pragma unroll
      for (int e = 0; e < N; ++e)
        pack.at[e] = __uint_as_float(e % 2 ? bits.at[e / 2] & 0xFFFF0000u : bits.at[e / 2] << 16);
    } else {
#pragma unroll
      for (int e = 0; e < N; ++e) pack.at[e] = __uint_as_float(bits.at[e]);
    }
    return pack;
  }

  static __device__ __forceinline__ Pack load(Array array, int64_t index, int count) {
    return widen(fetch(array, index, count), array.dtype);
  }

  static __device__ __forceinline__ Pack rounded(const Pack& pack, Dtype dtype) {
    return dtype == Dtype::kFloat ? pack : widen(narrowed(pack, dtype), dtype);
  }

  static __device__ __forceinline__ void store(Array array, int64_t index, int count, const Pack& pack) {
    if (count == 0 || !array.present()) return;
    char* to = array.at(index);
    const bool whole = Whole || (count == N && is_aligned(array, index));
    if (array.dtype == Dtype::kFloat) {
      Bits bits;
      memcpy(&bits, &pack, sizeof(bits));
      if (whole) store_words<N>(to, bits.at);
#pragma unroll
      for (int e = 0; e < N; ++e)
        if (!whole && e < count) reinterpret_cast<uint32_t*>(to)[e] = bits.at[e];
    } else {
      const Bits bits = narrowed(pack, array.dtype);
      if (whole) store_words<N / 2>(to, bits.at);
#pragma unroll
      for (int e = 0; e < N; ++e)
        if (!whole && e < count)
          reinterpret_cast<uint16_t*>(to)[e] = static_cast<uint16_t>(bits.at[e / 2] >> (e % 2 * 16));
    }
  }

  template <int kWords>
  static __device__ __forceinline__ void fetch_words(const void* from, uint32_t* words) {
    if constexpr (kWords == 1) {
      words[0] = *static_cast<const uint32_t*>(from);
    } else if constexpr (kWords == 2) {
      const uint2 two = *static_cast<const uint2*>(from);
      words[0] = two.x, words[1] = two.y;
    } else {
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        const uint4 four = static_cast<const uint4*>(from)[w / 4];
        words[w] = four.x, words[w + 1] = four.y, words[w + 2] = four.z, words[w + 3] = four.w;
      }
    }
  }

 private:
  template <int kWords>
  static __device__ __forceinline__ void store_words(void* to, const uint32_t* words) {
    if constexpr (kWords == 2) {
      *static_cast<uint2*>(to) = {words[0], words[1]};
    } else {
#pragma unroll
      for (int w = 0; w < kWords; w += 4)
        static_cast<uint4*>(to)[w / 4] = {words[w], words[w + 1], words[w + 2], words[w + 3]};
    }
  }

  static __device__ __forceinline__ Bits narrowed(const Pack& pack, Dtype dtype) {
    Bits bits = {};
#pragma unroll
    for (int e = 0; e < N; e += 2) bits.at[e / 2] = narrow(pack.at[e], pack.at[e + 1], dtype);
    return bits;
  }
};

using AnyPacks = Packs<4, false>;

__device__ __forceinline__ float load_one(Array array, int64_t index) { return AnyPacks::load(array, index, 1).at[0]; }

__device__ __forceinline__ void store_one(Array array, int64_t index, float value) {
  AnyPacks::store(array, index, 1, {{value}});
}

}  // namespace apex
