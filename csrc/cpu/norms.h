// LayerNorm and RMSNorm. A row is fetched from memory once; further passes find it in the cache.
#pragma once

#include "vec.h"
// After vec.h, to be compiled for the same instruction set.
#include "../common/norm_math.h"

namespace apex {
namespace {

constexpr int kVectors = 4;  // enough independent sums to hide an addition's latency

// Calls `body(index, sums)` for groups of vectors and then for the tail, and returns the means of the two
// sums. `sums` is an array of pairs, whose type tells the body how much to load.
template <class Body>
APEX_INLINE std::pair<float, float> over_row(int64_t cols, Body body) {
  constexpr int64_t kStep = kVectors * kLanes, kBlock = 128 * kStep;  // float sums stay short
  double first = 0, second = 0;
  int64_t index = 0;
  while (index + kStep <= cols) {
    Vec sums[kVectors][2] = {};
    for (const int64_t end = smaller(index + kBlock, cols); index + kStep <= end; index += kStep) body(index, sums);
    const auto across = [&](int k) APEX_INLINE_LAMBDA {
      const Vec total = (sums[0][k] + sums[1][k]) + (sums[2][k] + sums[3][k]);
      float lanes = 0;
      APEX_UNROLL
      for (int lane = 0; lane < kLanes; lane += 4)
        lanes += (total[lane] + total[lane + 1]) + (total[lane + 2] + total[lane + 3]);
      return lanes;
    };
    first += across(0);
    second += across(1);
  }
  for (; index + kLanes <= cols; index += kLanes) {
    Vec sums[1][2] = {};
    body(index, sums);
    APEX_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) first += sums[0][0][lane], second += sums[0][1][lane];
  }
  for (; index < cols; ++index) {
    float sums[1][2] = {};
    body(index, sums);
    first += sums[0][0], second += sums[0][1];
  }
  return {static_cast<float>(first / cols), static_cast<float>(second / cols)};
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

APEX_INLINE Array row_of(Array array, int64_t row, int64_t cols) { return {array.at(row * cols), array.dtype}; }

// Keeps memory busy during the passes that work from the cache.
template <class Sums>
APEX_INLINE void prefetch_ahead(Array row, int64_t index, int64_t elements, const Sums& sums) {
  if (sizeof(sums) >= kVectors * sizeof(Vec))
    prefetch(row.at(index), elements * element_bytes(row.dtype), sizeof(sums) / 2);
}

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
void forward_row(const NormForward& args, int64_t row, const float* weight, const float* bias) {
  const int64_t cols = args.cols;
  const Array input = row_of(args.x, row, cols), output = row_of(args.y, row, cols);
  float shift = 0;
  if (kCentered) {
    shift = over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
              Values x(input, i, sums);
              APEX_EACH (n, sums) sums[n][0] += x[n];
            }).first;
  }
  const auto [mean_d, mean_dd] = over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    prefetch_ahead(output, i, 0, sums);
    Values x(input, i, sums);
    APEX_EACH (n, sums) {
      const auto d = kCentered ? x[n] - shift : x[n];
      if (kCentered) sums[n][0] += d;
      sums[n][1] += d * d;
    }
  });
  const Statistics statistics = Statistics::from_moments(shift, mean_d, mean_dd, args.eps);
  args.mean[row] = statistics.mean;
  args.rstd[row] = statistics.rstd;
  over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    prefetch_ahead(input, i, cols, sums);
    Values x(input, i, sums), w(weight, i, sums), b(bias, i, sums);
    APEX_EACH (n, sums) x[n] = statistics.normalize(x[n]) * w[n] + b[n];
    store(output, i, x.at);
  });
}

void run_norm_forward(const NormForward& args) {
  const FloatParameter weight(args.weight, args.cols, 1), bias(args.bias, args.cols, 0);
  const auto run_row = args.centered ? forward_row<true> : forward_row<false>;
  parallel_for(args.rows, ceil_div(kGrain, args.cols), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) run_row(args, row, weight.data, bias.data);
  });
}

// Adds the row's share to `dweight` and `dbias`, where those are not null.
template <bool kFromOutput>
void backward_row(const NormBackward& args, int64_t row, const float* weight, const float* bias, float* dweight,
                  float* dbias) {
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
    prefetch_ahead(dx, i, 0, sums);
    APEX_EACH (n, sums) {
      sums[n][0] += dy[n] * w[n];
      sums[n][1] += dy[n] * w[n] * x[n];
    }
  });
  const GradientMeans means{args.centered ? of_g : 0, of_product};
  over_row(cols, [=](int64_t i, auto& sums) APEX_INLINE_LAMBDA {
    Values dy(dy_row, i, sums), w(weight, i, sums);
    auto x = normalized(i, sums);
    prefetch_ahead(dy_row, i, cols, sums);
    prefetch_ahead(saved, i, cols, sums);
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
    store(dx, i, x.at);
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
        run_row(args, row, weight.data, bias.data, dweight, dbias);
    }
  });
  if (dweights) sum_parts(dweights, parts, cols, args.dweight);
  if (dbiases) sum_parts(dbiases, parts, cols, args.dbias);
}

}  // namespace
}  // namespace apex
