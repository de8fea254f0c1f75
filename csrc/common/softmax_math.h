// The maths of softmax and cross-entropy. The CPU back end adds a `power_of_two` for its vectors.
#pragma once

#include <cmath>

#include "reductions.h"

namespace apex {

APEX_INLINE float power_of_two(float x) { return exp2f(x); }

template <class V>
APEX_INLINE V exponential(V x) {
  return power_of_two(x * 1.44269504f);
}

// Sums over the values of a row seen so far, relative to the largest of them, so that one pass is enough.
template <class T>
struct Exponentials {
  float largest = Largest::kIdentity;
  T count = 0;
  T sum = 0;   // of exp(x - largest)
  T gaps = 0;  // the sum of largest - x

  // Comes before the terms of any value up to `top`.
  APEX_INLINE void raise_to(float top) {
    if (!(top > largest)) return;
    sum *= exponential(largest - top);
    if (count > 0) gaps += count * (top - largest);
    largest = top;
  }

  // Adds one value's terms to partial sums of `sum` and `gaps`.
  template <class V>
  APEX_INLINE void add_terms(V x, V& part_of_sum, V& part_of_gaps) const {
    part_of_sum += exponential(x - largest);
    part_of_gaps -= x - largest;
  }
};

constexpr float kHiddenScore = -10000.0f;

// What the exponentials of a row are multiplied by. A wholly hidden row gives zeros.
APEX_INLINE float softmax_factor(float sum, bool sees_a_key) { return sees_a_key ? 1.0f / sum : 0.0f; }

// `dot` is the row's sum of dy * y.
template <class V>
APEX_INLINE V softmax_gradient(V dy, V y, float dot, float scale) {
  return (dy - dot) * y * scale;
}

// Writes a row's results, given the sums over all of it and its label's logit.
template <class T>
APEX_INLINE void finish_loss(const CrossEntropyForward& args, int64_t row, const Exponentials<T>& all, float logit) {
  const float log_sum = logf(static_cast<float>(all.sum));
  const float spread = args.smoothing != 0 ? args.smoothing * static_cast<float>(all.gaps / args.cols) : 0.0f;
  args.losses[row] = log_sum + (1 - args.smoothing) * (all.largest - logit) + spread;
  args.largest[row] = all.largest, args.log_sum[row] = log_sum;
}

APEX_INLINE void finish_padding(const CrossEntropyForward& args, int64_t row) {
  args.losses[row] = args.largest[row] = args.log_sum[row] = 0;
}

// The gradient of one row's logits.
struct LossSlope {
  float largest, log_sum, dloss, other_target, label_target;

  APEX_INLINE LossSlope(const CrossEntropyBackward& args, int64_t row)
      : largest(args.largest[row]),
        log_sum(args.log_sum[row]),
        dloss(args.dlosses[row]),
        other_target(args.smoothing / static_cast<float>(args.cols)),
        label_target(other_target + (1 - args.smoothing)) {}

  template <class V>
  APEX_INLINE V operator()(V logit, bool is_label) const {
    return (exponential(logit - largest - log_sum) - (is_label ? label_target : other_target)) * dloss;
  }
};

}  // namespace apex
