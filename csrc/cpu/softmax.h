// Scaled softmax. A causal row's future is written, but never read.
#pragma once

#include "rows.h"
// After rows.h, whose overloads the maths must see.
#include "../common/softmax_math.h"

namespace apex {
namespace {

// `scores` has room for the row in float32, and for one vector more.
template <bool kMasked>
void softmax_row(const SoftmaxForward& args, int64_t row, float* scores) {
  const int64_t cols = args.cols, keys = args.keys_of(row);
  const Array input = row_of(args.x, row, cols), output = row_of(args.y, row, cols);
  const uint8_t* mask = kMasked ? args.mask_of(row) : nullptr;
  const float scale = args.scale;
  const Totals most = over_row<Largest>(keys, [=](int64_t i, auto& tops) APEX_INLINE_LAMBDA {
    Values x(input, i, tops);
    APEX_EACH (n, tops) {
      x[n] *= scale;
      if (kMasked) {
        const auto hidden = is_set(mask + i + n * kWidth<decltype(x[n])>, x[n]);
        x[n] = hidden ? kHiddenScore : x[n];
        tops[n][1] = hidden ? tops[n][1] : 1.0f;
      }
      tops[n][0] = Largest::combine(tops[n][0], x[n]);
    }
    x.store_to(scores, i);
  });

  write(scores + keys, Vec{} - INFINITY);  // so that no exponential is left for the scalar tail
  const float largest = static_cast<float>(most.first);
  const double sum = over_row(ceil_div(keys, kLanes) * kLanes, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
                       prefetch_ahead(input, i, cols, sums);
                       Values x(scores, i, sums);
                       APEX_EACH (n, sums) sums[n][0] += x[n] = exponential(x[n] - largest);
                       x.store_to(scores, i);
                     }).first;

  const float factor = softmax_factor(static_cast<float>(sum), !kMasked || most.second > 0);
  over_row(keys, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    Values x(scores, i, sums);
    APEX_EACH (n, sums) x[n] *= factor;
    store(output, i, x.at);
  });
  clear(output, keys, cols);
}

void run_softmax_forward(const SoftmaxForward& args) {
  over_rows(args, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<float[]> scores(new float[args.cols + kLanes]);
    for (int64_t row = begin; row < end; ++row)
      (args.mask ? softmax_row<true> : softmax_row<false>)(args, row, scores.get());
  });
}

void softmax_gradient_row(const SoftmaxBackward& args, int64_t row) {
  const int64_t cols = args.cols, keys = args.keys_of(row);
  const Array dy_row = row_of(args.dy, row, cols), y_row = row_of(args.y, row, cols), dx = row_of(args.dx, row, cols);
  const float scale = args.scale;
  const float dot = over_row(keys, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
                      Values dy(dy_row, i, sums), y(y_row, i, sums);
                      APEX_EACH (n, sums) sums[n][0] += dy[n] * y[n];
                    }).first;
  over_row(keys, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    prefetch_ahead(dy_row, i, cols, sums);
    prefetch_ahead(y_row, i, cols, sums);
    Values dy(dy_row, i, sums), y(y_row, i, sums);
    APEX_EACH (n, sums) y[n] = softmax_gradient(dy[n], y[n], dot, scale);
    store(dx, i, y.at);
  });
  clear(dx, keys, cols);
}

void run_softmax_backward(const SoftmaxBackward& args) {
  over_rows(args, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) softmax_gradient_row(args, row);
  });
}

}  // namespace
}  // namespace apex
