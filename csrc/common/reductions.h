// Rules by which the back ends combine the values of a row.
#pragma once

#include <cfloat>

#include "backend.h"

namespace apex {

struct Sum {
  static constexpr float kIdentity = 0;

  template <class T>
  static APEX_INLINE T combine(T a, T b) {
    return a + b;
  }
};

// Passes over NaN, which spoils a sum of exponentials anyway. Starting above -inf keeps x - largest defined.
struct Largest {
  static constexpr float kIdentity = -FLT_MAX;

  template <class T>
  static APEX_INLINE T combine(T a, T b) {
    return b > a ? b : a;
  }
};

}  // namespace apex
