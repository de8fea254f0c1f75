// SIMD vectors of floats, and loads and stores that convert. Every function also takes V = float, for tails.
#pragma once

#include "kernels.h"

#define APEX_UNROLL _Pragma("GCC unroll 8")
#define APEX_INLINE_LAMBDA __attribute__((always_inline))

namespace apex {
namespace {

#if defined(APEX_AVX512)
constexpr int kLanes = 16;
#elif defined(APEX_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class V>
constexpr int kWidth = sizeof(V) / sizeof(float);

template <class T>
APEX_INLINE T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
APEX_INLINE void write(void* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

APEX_INLINE float from_half(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
APEX_INLINE uint16_t to_half(float x) { return c10::Half(x).x; }

#if defined(APEX_AVX512)
APEX_INLINE Vec root(Vec x) { return _mm512_sqrt_ps(x); }
APEX_INLINE Vec from_half(Shorts bits) { return _mm512_cvtph_ps(__m256i(bits)); }
APEX_INLINE Shorts to_half(Vec x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
APEX_INLINE bool any(Mask mask) { return _mm512_movepi32_mask(__m512i(mask)); }
APEX_INLINE Vec at_least(Vec x, float low) { return _mm512_max_ps(Vec{} + low, x); }  // keeps a NaN
APEX_INLINE Words widen_bytes(const uint8_t* x) { return Words(_mm512_cvtepu8_epi32(read<__m128i>(x))); }
APEX_INLINE Words widen(Shorts x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
APEX_INLINE Shorts narrow(Words x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
APEX_INLINE void stream(float* to, Vec x) { _mm512_stream_ps(to, x); }
#elif defined(APEX_AVX2)
APEX_INLINE Vec root(Vec x) { return _mm256_sqrt_ps(x); }
APEX_INLINE Vec from_half(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
APEX_INLINE Shorts to_half(Vec x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
APEX_INLINE bool any(Mask mask) { return _mm256_movemask_ps(__m256(mask)); }
APEX_INLINE Vec at_least(Vec x, float low) { return _mm256_max_ps(Vec{} + low, x); }  // keeps a NaN
APEX_INLINE Words widen_bytes(const uint8_t* x) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(x))));
}
APEX_INLINE Words widen(Shorts x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
APEX_INLINE Shorts narrow(Words x) {
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
APEX_INLINE void stream(float* to, Vec x) { _mm256_stream_ps(to, x); }
#else
APEX_INLINE Vec root(Vec x) { return Vec{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
APEX_INLINE Vec from_half(Shorts h) { return Vec{from_half(h[0]), from_half(h[1]), from_half(h[2]), from_half(h[3])}; }
APEX_INLINE Shorts to_half(Vec x) { return Shorts{to_half(x[0]), to_half(x[1]), to_half(x[2]), to_half(x[3])}; }
APEX_INLINE bool any(Mask mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
APEX_INLINE Vec at_least(Vec x, float low) { return x < low ? low : x; }
APEX_INLINE Words widen_bytes(const uint8_t* x) { return Words{x[0], x[1], x[2], x[3]}; }
APEX_INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
APEX_INLINE Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }
#endif

APEX_INLINE bool any(bool mask) { return mask; }
APEX_INLINE uint32_t widen(uint16_t x) { return x; }
APEX_INLINE uint16_t narrow(uint32_t x) { return static_cast<uint16_t>(x); }

// The integer types with as many lanes as V.
template <class V>
struct Bits {
  using Wide = Words;
  using Narrow = Shorts;
};
template <>
struct Bits<float> {
  using Wide = uint32_t;
  using Narrow = uint16_t;
};

template <class V>
APEX_INLINE V from_bfloat16(typename Bits<V>::Narrow bits) {
  const auto wide = widen(bits) << 16;
  return read<V>(&wide);
}

// The nearest bfloat16 in the upper half, unless x is NaN.
template <class V>
APEX_INLINE auto bfloat16_bits(V x) {
  const auto bits = read<typename Bits<V>::Wide>(&x);
  return bits + 0x7FFFu + (bits >> 16 & 1u);
}

template <class V>
APEX_INLINE auto to_bfloat16(V x) {
  return narrow(x == x ? bfloat16_bits(x) >> 16 : typename Bits<V>::Wide{} + 0x7FC0u);
}

template <class V>
APEX_INLINE V rounded(V x, Dtype dtype) {
  if (dtype != Dtype::kBFloat16) return dtype == Dtype::kHalf ? from_half(to_half(x)) : x;
  const auto bits = bfloat16_bits(x) & 0xFFFF0000u;
  return x == x ? read<V>(&bits) : x;
}

template <class V, int N>
APEX_INLINE void store_bfloat16(uint16_t* to, const V (&values)[N]) {
#ifdef APEX_AVX2
  if constexpr (N % 2 == 0) {  // two vectors share the shuffles, and all of them one look for NaN
    Mask nan{};
    APEX_UNROLL
    for (int n = 0; n < N; n += 2) nan |= Mask(_mm256_cmp_ps(values[n], values[n + 1], _CMP_UNORD_Q));
    if (__builtin_expect(!any(nan), 1)) {
      APEX_UNROLL
      for (int n = 0; n < N; n += 2) {
        const Words first = bfloat16_bits(values[n]) >> 16, second = bfloat16_bits(values[n + 1]) >> 16;
        write(to + n * kLanes,
              _mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(first), __m256i(second)), 0b11011000));
      }
      return;
    }
  }
#endif
  APEX_UNROLL
  for (int n = 0; n < N; ++n) write(to + n * kWidth<V>, to_bfloat16(values[n]));
}

// For x up to 0, to within 2e-7. The result is 1 at 0, and 0 from -127 down.
APEX_INLINE Vec power_of_two(Vec x) {
  constexpr float kRounder = 12582912.0f + 127.0f;  // 1.5 * 2^23 leaves x's nearest integer in the low bits
  x = at_least(x, -127.0f);
  const Vec biased = x + kRounder, f = x - (biased - kRounder);
  const Vec fraction =
      1.0f + f * (0.693146977f + f * (0.24022242f + f * (0.0555073401f + f * (0.00967151662f + f * 0.00132646759f))));
  return fraction * Vec(Words(biased) << 23);
}

// Which of as many bytes as the second argument has lanes are non-zero.
APEX_INLINE bool is_set(const uint8_t* bytes, float) { return *bytes; }
APEX_INLINE Mask is_set(const uint8_t* bytes, Vec) { return widen_bytes(bytes) != 0; }

// Asks for `bytes` bytes, `distance` past an address. Unlike the processor's own prefetcher, this crosses pages.
// The target may lie past the tensor's end, hence the integer arithmetic; a prefetch never faults.
APEX_INLINE void prefetch(const void* address, int64_t distance, int bytes) {
  APEX_UNROLL
  for (int offset = 0; offset < bytes; offset += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + distance + offset));
}

// N vectors for each look at the dtype.
template <class V, int N>
APEX_INLINE void load(Array array, int64_t index, V (&out)[N]) {
  using Narrow = typename Bits<V>::Narrow;
  if (array.dtype == Dtype::kFloat) {
    const float* from = static_cast<const float*>(array.data) + index;
    APEX_UNROLL
    for (int n = 0; n < N; ++n) out[n] = read<V>(from + n * kWidth<V>);
  } else if (array.dtype == Dtype::kHalf) {
    const uint16_t* from = static_cast<const uint16_t*>(array.data) + index;
    APEX_UNROLL
    for (int n = 0; n < N; ++n) out[n] = from_half(read<Narrow>(from + n * kWidth<V>));
  } else if (array.dtype == Dtype::kBFloat16) {
    const uint16_t* from = static_cast<const uint16_t*>(array.data) + index;
    APEX_UNROLL
    for (int n = 0; n < N; ++n) out[n] = from_bfloat16<V>(read<Narrow>(from + n * kWidth<V>));
  } else {
    APEX_UNROLL
    for (int n = 0; n < N; ++n) out[n] = V{};
  }
}

template <class V, int N>
APEX_INLINE void store(Array array, int64_t index, const V (&values)[N]) {
  if (array.dtype == Dtype::kFloat) {
    float* to = static_cast<float*>(array.data) + index;
    APEX_UNROLL
    for (int n = 0; n < N; ++n) write(to + n * kWidth<V>, values[n]);
  } else if (array.dtype == Dtype::kHalf) {
    uint16_t* to = static_cast<uint16_t*>(array.data) + index;
    APEX_UNROLL
    for (int n = 0; n < N; ++n) write(to + n * kWidth<V>, to_half(values[n]));
  } else if (array.dtype == Dtype::kBFloat16) {
    store_bfloat16(static_cast<uint16_t*>(array.data) + index, values);
  }
}

}  // namespace
}  // namespace apex
