// A row's sum of exponentials: each thread keeps its own, and the block then brings them to one base.
#pragma once

#include "../common/softmax_math.h"
#include "packs.cuh"

namespace apex {

template <int N, int kPacks>
__device__ __forceinline__ void add_packs(Exponentials<float>& mine, const Floats<N> (&packs)[kPacks]) {
  float top = mine.largest;
#pragma unroll
  for (int i = 0; i < N * kPacks; ++i) top = Largest::combine(top, packs[i / N].at[i % N]);
  mine.raise_to(top);
#pragma unroll
  for (int i = 0; i < N * kPacks; ++i) mine.add_terms(packs[i / N].at[i % N], mine.sum, mine.gaps);
  mine.count += N * kPacks;
}

// Afterwards the sums of a row's threads can be added up. The whole block must call it.
__device__ __forceinline__ void raise_along_x(Exponentials<float>& mine) {
  float top[] = {mine.largest};
  reduce_along_x<Largest>(top);
  mine.raise_to(top[0]);
}

}  // namespace apex
