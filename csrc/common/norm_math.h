// The per-element maths of LayerNorm and RMSNorm. RMSNorm is LayerNorm with the mean held at 0.
#pragma once

#include <cmath>

#include "backend.h"

namespace apex {

struct Statistics {
  float mean, rstd;

  // From the means of d and d * d, where d = x - shift. With a first estimate of the mean as the shift,
  // nothing cancels however far the row lies from zero, and the estimate's own error is corrected.
  static APEX_INLINE Statistics from_moments(float shift, float mean_d, float mean_dd, float eps) {
    const float variance = mean_dd - mean_d * mean_d;
    return {shift + mean_d, 1.0f / sqrtf((variance < 0 ? 0.0f : variance) + eps)};
  }

  template <class V>
  APEX_INLINE V normalize(V x) const {
    return (x - mean) * rstd;
  }
};

template <class V>
APEX_INLINE V undo_affine(V y, V weight, V bias) {
  return (y - bias) / weight;
}

// With g = dy * weight, the row's means of g (0 for RMSNorm) and of g * normalized.
struct GradientMeans {
  float of_g, of_product;

  template <class V>
  APEX_INLINE V input_gradient(V g, V normalized, float rstd) const {
    return (g - of_g - normalized * of_product) * rstd;
  }
};

}  // namespace apex
