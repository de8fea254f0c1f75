// LayerNorm and RMSNorm.
#pragma once

#include "rows.h"
// After rows.h, to be compiled for the same instruction set.
#include "../common/norm_math.h"

namespace apex {
namespace {

// A parameter in float32, or `fill` everywhere if it is absent.
class FloatParameter {
 public:
  FloatParameter(Array array, int64_t cols, float fill) : data(static_cast<const float*>(array.data)) {
    if (array.dtype == Dtype::kFloat) return;
    storage_.assign(cols, fill);
    float* floats = storage_.data();
    if (array.present())
      over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA { Values(array, i, sums).store_to(floats, i); });
    data = floats;
  }
  const float* data;

 private:
  std::vector<float> storage_;
};

template <bool kCentered>
void forward_row(const NormForward& args, Output out, int64_t row, const float* weight, const float* bias) {
  const int64_t cols = args.cols;
  const Array input = row_of(args.x, row, cols), output = row_of(args.y, row, cols);
  float shift = 0;
  if (kCentered) {
    const Totals sum = over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
      Values x(input, i, sums);
      APEX_EACH (n, sums) sums[n][0] += x[n];
    });
    shift = sum.first / cols;
  }
  const auto [sum_d, sum_dd] = over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    // With no output to fetch, this pass starts on the first half of the next row.
    if (out.streams) prefetch_ahead(input, i / 2, cols, sums);
    else prefetch_ahead(output, i, 0, sums);
    Values x(input, i, sums);
    APEX_EACH (n, sums) {
      const auto d = kCentered ? x[n] - shift : x[n];
      if (kCentered) sums[n][0] += d;
      sums[n][1] += d * d;
    }
  });
  const Statistics statistics = Statistics::from_moments(shift, sum_d / cols, sum_dd / cols, args.eps);
  args.mean[row] = statistics.mean;
  args.rstd[row] = statistics.rstd;
  over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    prefetch_ahead(input, i, cols, sums);
    Values x(input, i, sums), w(weight, i, sums), b(bias, i, sums);
    APEX_EACH (n, sums) x[n] = statistics.normalize(x[n]) * w[n] + b[n];
    out.put(output, i, x.at);
  });
}

void run_norm_forward(const NormForward& args) {
  const FloatParameter weight(args.weight, args.cols, 1), bias(args.bias, args.cols, 0);
  const Output out(args.y, args);
  const auto run_row = args.centered ? forward_row<true> : forward_row<false>;
  over_rows(args, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) run_row(args, out, row, weight.data, bias.data);
    out.finish();
  });
}

// Adds the row's share to `dweight` and `dbias`, where those are not null.
template <bool kFromOutput>
void backward_row(const NormBackward& args, Output out, int64_t row, const float* weight, const float* bias,
                  float* dweight, float* dbias) {
  const int64_t cols = args.cols;
  const Array dy_row = row_of(args.dy, row, cols), saved = row_of(args.saved, row, cols),
              dx = row_of(args.dx, row, cols);
  const Statistics statistics{args.mean[row], args.rstd[row]};
  const auto normalized = [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    Values x(saved, i, sums), w(weight, i, sums), b(bias, i, sums);
    APEX_EACH (n, sums) x[n] = kFromOutput ? undo_affine(x[n], w[n], b[n]) : statistics.normalize(x[n]);
    return x;
  };
  const auto [of_g, of_product] = over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    Values dy(dy_row, i, sums), w(weight, i, sums);
    auto x = normalized(i, sums);
    if (out.streams) prefetch_ahead(saved, i, cols, sums);
    else prefetch_ahead(dx, i, 0, sums);
    APEX_EACH (n, sums) {
      sums[n][0] += dy[n] * w[n];
      sums[n][1] += dy[n] * w[n] * x[n];
    }
  });
  const GradientMeans means{args.centered ? static_cast<float>(of_g / cols) : 0, static_cast<float>(of_product / cols)};
  over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    Values dy(dy_row, i, sums), w(weight, i, sums);
    auto x = normalized(i, sums);
    prefetch_ahead(dy_row, i, cols, sums);
    if (!out.streams) prefetch_ahead(saved, i, cols, sums);
    if (dweight) {
      Values total(dweight, i, sums);
      APEX_EACH (n, sums) total[n] += dy[n] * x[n];
      total.store_to(dweight, i);
    }
    if (dbias) {
      Values total(dbias, i, sums);
      APEX_EACH (n, sums) total[n] += dy[n];
      total.store_to(dbias, i);
    }
    APEX_EACH (n, sums) x[n] = means.input_gradient(dy[n] * w[n], x[n], statistics.rstd);
    out.put(dx, i, x.at);
  });
}

void sum_parts(const float* parts, int64_t count, int64_t cols, Array out) {
  parallel_for(cols, ceil_div(kGrain, count), [=](int64_t begin, int64_t end) {
    over_row(end - begin, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
      Values total(parts, begin + i, sums);
      for (int64_t part = 1; part < count; ++part) {
        Values next(parts + part * cols, begin + i, sums);
        APEX_EACH (n, sums) total[n] += next[n];
      }
      store(out, begin + i, total.at);
    });
  });
}

void run_norm_backward(const Context& context, const NormBackward& args) {
  const int64_t rows = args.rows, cols = args.cols, threads = thread_count();
  const FloatParameter weight(args.weight, cols, 1), bias(args.bias, cols, 0);
  const Output out(args.dx, args);
  const auto run_row = args.saved_is_output ? backward_row<true> : backward_row<false>;

  // Each part sums the parameters' gradients over its own rows. Several parts a thread keep the sums short.
  const int64_t parts_per_thread = smaller(ceil_div(rows, 256 * threads), 64);
  const int64_t parts = std::min({rows, ceil_div(rows * cols, kGrain), threads * parts_per_thread});
  float* dweights = args.dweight.present() ? context.scratch(parts * cols) : nullptr;
  float* dbiases = args.dbias.present() ? context.scratch(parts * cols) : nullptr;
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      float* dweight = dweights ? dweights + part * cols : nullptr;
      float* dbias = dbiases ? dbiases + part * cols : nullptr;
      for (float* sums : {dweight, dbias})
        if (sums) std::fill_n(sums, cols, 0.0f);
      for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row)
        run_row(args, out, row, weight.data, bias.data, dweight, dbias);
    }
    out.finish();
  });
  if (dweights) sum_parts(dweights, parts, cols, args.dweight);
  if (dbiases) sum_parts(dbiases, parts, cols, args.dbias);
}

}  // namespace
}  // namespace apex
