// The ops of the layers: norms, softmax and cross-entropy. Each allocates its results.
#pragma once

#include <tuple>

#include "tensors.h"

namespace apex::binding {

inline Array operand(DeviceCall& call, const Tensor& tensor, Sizes sizes, const char* name) {
  const Dtype dtype = dtype_of(tensor);
  return {call.contiguous_data(tensor, tensor.sizes().equals(sizes) && dtype != Dtype::kAbsent, name), dtype};
}

inline Array operand(DeviceCall& call, const OptionalTensor& tensor, Sizes sizes, const char* name) {
  return tensor ? operand(call, *tensor, sizes, name) : Array{};
}

// The rows are made of the last `dims` dimensions.
inline Matrix as_matrix(Sizes sizes, size_t dims) {
  STD_TORCH_CHECK(dims > 0 && dims <= sizes.size(), "apex: a tensor has too few dimensions");
  Matrix matrix{1, 1};
  for (size_t d = 0; d < sizes.size(); ++d) (d < sizes.size() - dims ? matrix.rows : matrix.cols) *= sizes[d];
  STD_TORCH_CHECK(matrix.rows > 0 && matrix.cols > 0, "apex: a tensor is empty");
  return matrix;
}

inline Dtype result_dtype(ScalarType type) {
  if (type == ScalarType::Float) return Dtype::kFloat;
  STD_TORCH_CHECK(type == ScalarType::Half || type == ScalarType::BFloat16, "apex: no kernel gives that dtype");
  return type == ScalarType::Half ? Dtype::kHalf : Dtype::kBFloat16;
}

// `statistics` is [2][rows]: the mean, then the reciprocal of the standard deviation.
inline NormArgs norm_args(DeviceCall& call, Sizes sizes, int64_t dims, const OptionalTensor& weight,
                          const OptionalTensor& bias, bool centered, const Tensor& statistics) {
  const Matrix matrix = as_matrix(sizes, dims);
  const Sizes shape = sizes.slice(sizes.size() - dims);
  float* mean = floats(call, statistics, 2 * matrix.rows, "the statistics");
  return {matrix, centered,          operand(call, weight, shape, "the weight"), operand(call, bias, shape, "the bias"),
          mean,   mean + matrix.rows};
}

inline std::tuple<Tensor, Tensor> norm_forward(Tensor x, Indices shape, OptionalTensor weight, OptionalTensor bias,
                                               double eps, bool centered, ScalarType dtype) {
  DeviceCall call(x);
  const Sizes sizes = x.sizes();
  const size_t dims = shape.size();
  const int64_t rows = as_matrix(sizes, dims).rows;
  STD_TORCH_CHECK(sizes.slice(sizes.size() - dims).equals(shape), "apex: the input has the wrong size");
  const Array input = operand(call, x, sizes, "the input");
  Tensor y = call.empty(sizes, result_dtype(dtype));
  Tensor statistics = call.empty({2, rows}, Dtype::kFloat);
  const NormArgs args = norm_args(call, sizes, dims, weight, bias, centered, statistics);
  run(call.context, NormForward{args, input, writable(y), static_cast<float>(eps)});
  return {std::move(y), std::move(statistics)};
}

inline std::tuple<Tensor, OptionalTensor, OptionalTensor> norm_backward(Tensor dy, Tensor saved, Tensor statistics,
                                                                        int64_t dims, OptionalTensor weight,
                                                                        OptionalTensor bias, bool centered,
                                                                        ScalarType dtype, bool saved_is_output,
                                                                        bool parameter_grads) {
  DeviceCall call(dy);
  const Sizes sizes = dy.sizes();
  NormBackward args{norm_args(call, sizes, dims, weight, bias, centered, statistics),
                    operand(call, dy, sizes, "the gradient"), operand(call, saved, sizes, "the saved tensor")};
  args.saved_is_output = saved_is_output;
  Tensor dx = call.empty(sizes, result_dtype(dtype));
  args.dx = writable(dx);
  OptionalTensor dweight, dbias;
  if (parameter_grads && weight)
    args.dweight = writable(dweight.emplace(call.empty(weight->sizes(), args.weight.dtype)));
  if (parameter_grads && bias) args.dbias = writable(dbias.emplace(call.empty(bias->sizes(), args.bias.dtype)));
  run(call.context, args);
  return {std::move(dx), std::move(dweight), std::move(dbias)};
}

inline SoftmaxArgs softmax_args(Sizes sizes, double scale, bool causal) {
  const Matrix matrix = as_matrix(sizes, 1);
  STD_TORCH_CHECK(!causal || (sizes.size() > 1 && sizes[sizes.size() - 2] == matrix.cols),
                  "apex: a causal softmax takes square matrices");
  return {matrix, static_cast<float>(scale), causal};
}

inline Tensor softmax_forward(Tensor x, OptionalTensor mask, double scale, bool causal) {
  DeviceCall call(x);
  const Sizes sizes = x.sizes();
  SoftmaxForward args{softmax_args(sizes, scale, causal), operand(call, x, sizes, "the input")};
  if (mask) {
    const int32_t code = dtype_code(*mask);
    const bool fits = sizes.size() == 4 && (mask->sizes().equals({sizes[0], 1, sizes[2], sizes[3]}) ||
                                            mask->sizes().equals({1, 1, sizes[2], sizes[3]}));
    const bool is_bytes = code == aoti_torch_dtype_bool() || code == aoti_torch_dtype_uint8();
    args.mask = static_cast<const uint8_t*>(call.contiguous_data(*mask, fits && is_bytes, "the mask"));
    args.queries = sizes[2], args.rows_per_mask = args.rows / mask->size(0);
  }
  Tensor y = call.empty(sizes, args.x.dtype);
  args.y = writable(y);
  run(call.context, args);
  return y;
}

inline Tensor softmax_backward(Tensor dy, Tensor y, double scale, bool causal) {
  DeviceCall call(dy);
  const Sizes sizes = dy.sizes();
  SoftmaxBackward args{softmax_args(sizes, scale, causal), operand(call, dy, sizes, "the gradient"),
                       operand(call, y, sizes, "the output")};
  Tensor dx = call.empty(sizes, args.dy.dtype);
  args.dx = writable(dx);
  run(call.context, args);
  return dx;
}

// The rows of the logits may lie apart, as when a padded vocabulary is cut off. `statistics` is [2][rows].
inline CrossEntropyArgs loss_args(DeviceCall& call, const Tensor& logits, const Tensor& labels, double smoothing,
                                  int64_t padding_idx, const Tensor& statistics) {
  const Matrix matrix = as_matrix(logits.sizes(), 1);
  STD_TORCH_CHECK(logits.dim() == 2, "apex: the logits are no matrix");
  const bool as_they_lie = logits.stride(1) == 1 && call.reaches(logits) && dtype_of(logits) != Dtype::kAbsent;
  const Array values = as_they_lie ? readable(logits) : operand(call, logits, logits.sizes(), "the logits");
  const int64_t stride = as_they_lie ? logits.stride(0) : matrix.cols;
  const bool fits = labels.numel() == matrix.rows && dtype_code(labels) == aoti_torch_dtype_int64();
  const auto* classes = static_cast<const int64_t*>(call.contiguous_data(labels, fits, "the labels"));
  float* largest = floats(call, statistics, 2 * matrix.rows, "the statistics");
  return {matrix, values, stride, classes, padding_idx, static_cast<float>(smoothing), largest, largest + matrix.rows};
}

inline std::tuple<Tensor, Tensor> cross_entropy_forward(Tensor logits, Tensor labels, double smoothing,
                                                        int64_t padding_idx) {
  DeviceCall call(logits);
  const int64_t rows = labels.numel();
  Tensor losses = call.empty({rows}, Dtype::kFloat), statistics = call.empty({2, rows}, Dtype::kFloat);
  run(call.context, CrossEntropyForward{loss_args(call, logits, labels, smoothing, padding_idx, statistics),
                                        static_cast<float*>(losses.mutable_data_ptr())});
  return {std::move(losses), std::move(statistics)};
}

inline Tensor cross_entropy_backward(Tensor dlosses, Tensor logits, Tensor labels, double smoothing,
                                     int64_t padding_idx, Tensor statistics) {
  DeviceCall call(logits);
  const CrossEntropyArgs args = loss_args(call, logits, labels, smoothing, padding_idx, statistics);
  const float* slopes = floats(call, dlosses, args.rows, "the gradient");
  Tensor dlogits = call.empty(logits.sizes(), args.logits.dtype);
  run(call.context, CrossEntropyBackward{args, slopes, writable(dlogits)});
  return dlogits;
}

}  // namespace apex::binding
