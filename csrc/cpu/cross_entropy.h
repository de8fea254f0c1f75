// Label-smoothed cross-entropy.
#pragma once

#include "rows.h"
// After rows.h, whose overloads the maths must see.
#include "../common/softmax_math.h"

namespace apex {
namespace {

constexpr int64_t kLogitsInCache = 2048;

APEX_INLINE float element(Array array, int64_t index) {
  float value[1];
  load(array, index, value);
  return value[0];
}

void loss_row(const CrossEntropyForward& args, int64_t row) {
  const int64_t label = args.labels[row];
  if (label == args.padding_idx) return finish_padding(args, row);
  const Array logits = args.logits_of(row);
  Exponentials<double> all;
  for (int64_t begin = 0; begin < args.cols; begin += kLogitsInCache) {
    const Array block{logits.at(begin), logits.dtype};
    const int64_t count = smaller(kLogitsInCache, args.cols - begin);
    all.raise_to(over_row<Largest>(count, [=](int64_t i, auto& tops) APEX_INLINE_LAMBDA {
                   Values x(block, i, tops);
                   APEX_EACH (n, tops) tops[n][0] = Largest::combine(tops[n][0], x[n]);
                 }).first);
    const Totals terms = over_row(count, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
      prefetch_ahead(block, i, count, sums);
      Values x(block, i, sums);
      APEX_EACH (n, sums) all.add_terms(x[n], sums[n][0], sums[n][1]);
    });
    all.count += count, all.sum += terms.first, all.gaps += terms.second;
  }
  finish_loss(args, row, all, element(logits, label));
}

void run_cross_entropy_forward(const CrossEntropyForward& args) {
  over_rows(args, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) loss_row(args, row);
  });
}

void loss_gradient_row(const CrossEntropyBackward& args, int64_t row) {
  const int64_t label = args.labels[row];
  const Array logits = args.logits_of(row), dlogits = row_of(args.dlogits, row, args.cols);
  if (label == args.padding_idx) return clear(dlogits, 0, args.cols);
  const LossSlope slope(args, row);
  over_row(args.cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    prefetch_ahead(logits, i, kLogitsInCache / 2, sums);
    Values x(logits, i, sums);
    APEX_EACH (n, sums) x[n] = slope(x[n], false);
    store(dlogits, i, x.at);
  });
  const float at_label[] = {slope(element(logits, label), true)};
  store(dlogits, label, at_label);
}

void run_cross_entropy_backward(const CrossEntropyBackward& args) {
  over_rows(args, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) loss_gradient_row(args, row);
  });
}

}  // namespace
}  // namespace apex
