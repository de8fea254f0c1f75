// Passes over one row of a matrix. A row is fetched from memory once; further passes find it in the cache.
#pragma once

#include "vec.h"
// After vec.h, to be compiled for the same instruction set.
#include "../common/reductions.h"

namespace apex {
namespace {

constexpr int kVectors = 4;  // enough independent sums to hide an addition's latency

template <class Rule>
APEX_INLINE float across_lanes(Vec x) {
  using Four = float __attribute__((vector_size(16)));
  Four four = read<Four>(&x);
  APEX_UNROLL
  for (int i = 4; i < kLanes; i += 4) four = Rule::combine(four, Four{x[i], x[i + 1], x[i + 2], x[i + 3]});
  return Rule::combine(Rule::combine(four[0], four[2]), Rule::combine(four[1], four[3]));
}

struct Totals {
  double first, second;
};

// Calls `body(index, sums)` for groups of vectors, then single ones, then the tail, and combines what it left in
// `sums`. That is an array of pairs, whose type tells the body how much to load.
template <class Rule = Sum, class Body>
APEX_INLINE Totals over_row(int64_t cols, Body body) {
  constexpr int64_t kStep = kVectors * kLanes, kBlock = 128 * kStep;  // float sums stay short
  Totals totals{Rule::kIdentity, Rule::kIdentity};
  for (int64_t index = 0; index < cols;) {
    const int64_t end = smaller(index + kBlock, cols);
    const Vec none = Vec{} + Rule::kIdentity;
    Vec groups[kVectors][2] = {{none, none}, {none, none}, {none, none}, {none, none}};
    for (; index + kStep <= end; index += kStep) body(index, groups);
    const auto joined = [&](int k) APEX_INLINE_LAMBDA {
      return Rule::combine(Rule::combine(groups[0][k], groups[1][k]), Rule::combine(groups[2][k], groups[3][k]));
    };
    Vec single[1][2] = {{joined(0), joined(1)}};
    for (; index + kLanes <= end; index += kLanes) body(index, single);
    float tail[1][2] = {{across_lanes<Rule>(single[0][0]), across_lanes<Rule>(single[0][1])}};
    for (; index < end; ++index) body(index, tail);
    totals.first = Rule::template combine<double>(totals.first, tail[0][0]);
    totals.second = Rule::template combine<double>(totals.second, tail[0][1]);
  }
  return totals;
}

// As many values as `over_row` hands sums to its body.
template <class V, int N>
struct Values {
  V at[N];

  APEX_INLINE Values(Array array, int64_t index, const V (&)[N][2]) { load(array, index, at); }
  APEX_INLINE Values(const float* array, int64_t index, const V (&)[N][2]) {
    APEX_UNROLL
    for (int n = 0; n < N; ++n) at[n] = read<V>(array + index + n * kWidth<V>);
  }
  APEX_INLINE V& operator[](int n) { return at[n]; }
  APEX_INLINE void store_to(float* array, int64_t index) const { store({array, Dtype::kFloat}, index, at); }
};

#define APEX_EACH(n, sums) \
  APEX_UNROLL              \
  for (size_t n = 0; n < sizeof(sums) / sizeof(sums[0]); ++n)

// Keeps memory busy during the passes that work from the cache.
template <class Sums>
APEX_INLINE void prefetch_ahead(Array row, int64_t index, int64_t elements, const Sums& sums) {
  if (sizeof(sums) >= kVectors * sizeof(Vec))
    prefetch(row.at(index), elements * element_bytes(row.dtype), sizeof(sums) / 2);
}

// Calls `run(begin, end)` on ranges of rows, in parallel.
template <class Run>
void over_rows(const Matrix& matrix, Run run) {
  parallel_for(matrix.rows, ceil_div(kGrain, matrix.cols), run);
}

// An ordinary store first reads its cache line. A large float32 output, which would not stay in the cache and is
// quickly computed, is better streamed past it.
class Output {
 public:
  Output(Array array, const Matrix& matrix)
      : streams(kLanes >= 8 && array.dtype == Dtype::kFloat && matrix.rows * matrix.cols >= 3 << 20 &&
                (reinterpret_cast<uintptr_t>(array.data) | matrix.cols * sizeof(float)) % 64 == 0) {}

  template <class V, int N>
  APEX_INLINE void put(Array row, int64_t index, const V (&values)[N]) const {
#if defined(APEX_AVX2) || defined(APEX_AVX512)
    if constexpr (kWidth<V> > 1) {
      if (streams) {
        APEX_UNROLL
        for (int n = 0; n < N; ++n) stream(static_cast<float*>(row.data) + index + n * kLanes, values[n]);
        return;
      }
    }
#endif
    store(row, index, values);
  }

  // Each thread calls this after its last row, so that the others see what it has streamed.
  APEX_INLINE void finish() const {
#if defined(APEX_AVX2) || defined(APEX_AVX512)
    if (streams) _mm_sfence();
#endif
  }

  const bool streams;
};

// All bits zero is 0 in every dtype.
APEX_INLINE void clear(Array row, int64_t begin, int64_t end) {
  std::memset(row.at(begin), 0, (end - begin) * element_bytes(row.dtype));
}

}  // namespace
}  // namespace apex
