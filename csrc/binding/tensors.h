// Views of torch tensors through LibTorch's stable ABI, which is all that the modules know of torch.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "../common/backend.h"

namespace apex::binding {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Indices = std::vector<int64_t>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

#ifdef APEX_BIND_CUDA
constexpr bool kIsCuda = true;
#else
constexpr bool kIsCuda = false;
#endif

inline void check(AOTITorchError error) {
  STD_TORCH_CHECK(error == AOTI_TORCH_SUCCESS, "apex: a call into torch failed");
}

inline int32_t torch_code(Dtype dtype) {
  if (dtype == Dtype::kFloat) return aoti_torch_dtype_float32();
  return dtype == Dtype::kHalf ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
}

inline int32_t dtype_code(const Tensor& tensor) {
  int32_t code;
  check(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

// kAbsent for a dtype that has no kernel.
inline Dtype dtype_of(const Tensor& tensor) {
  const int32_t code = dtype_code(tensor);
  for (Dtype dtype : {Dtype::kFloat, Dtype::kHalf, Dtype::kBFloat16})
    if (code == torch_code(dtype)) return dtype;
  return Dtype::kAbsent;
}

inline void* data_of(const Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }
inline Array readable(const Tensor& tensor) { return {data_of(tensor), dtype_of(tensor)}; }
inline Array writable(const Tensor& tensor) { return {tensor.mutable_data_ptr(), dtype_of(tensor)}; }

// The elements fill one block of memory, in any order of dimensions.
inline bool is_dense(const Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int64_t d = 0; d < tensor.dim(); ++d)
    if (tensor.size(d) != 1) dims.emplace_back(tensor.stride(d), tensor.size(d));
  std::sort(dims.begin(), dims.end());
  int64_t expected = 1;
  for (auto [stride, size] : dims) {
    if (stride != expected) return false;
    expected *= size;
  }
  return true;
}

inline bool same_geometry(const Tensor& a, const Tensor& b) {
  if (!a.sizes().equals(b.sizes())) return false;
  if (a.is_contiguous() && b.is_contiguous()) return true;
  for (int64_t d = 0; d < a.dim(); ++d)
    if (a.size(d) != 1 && a.stride(d) != b.stride(d)) return false;
  return true;
}

// One call on one device: holds the device guard, the current stream and the scratch memory.
class DeviceCall {
 public:
  explicit DeviceCall(const Tensor& first) : index_(first.get_device_index()) {
    STD_TORCH_CHECK(kIsCuda ? first.is_cuda() : first.is_cpu(), "apex: this module serves another device");
#ifdef APEX_BIND_CUDA
    guard_.emplace(index_);
    check(aoti_torch_get_current_cuda_stream(index_, &context.stream));
#endif
    // torch's allocator keeps a freed block for the stream it was used on, so kernels may outlive the call.
    context.scratch = [this](int64_t count) {
      scratch_.push_back(empty({count}, Dtype::kFloat));
      return static_cast<float*>(scratch_.back().mutable_data_ptr());
    };
  }

  // Whether a kernel on this device can address the tensor's elements.
  bool reaches(const Tensor& tensor) const {
    int32_t layout;
    check(aoti_torch_get_layout(tensor.get(), &layout));
    const bool here = kIsCuda ? tensor.is_cuda() && tensor.get_device_index() == index_ : tensor.is_cpu();
    return here && layout == aoti_torch_layout_strided() && (tensor.numel() == 0 || tensor.const_data_ptr());
  }

  // The elements in order, in a copy if need be. That lasts for the call.
  void* contiguous_data(const Tensor& tensor, bool is_right, const char* name) {
    STD_TORCH_CHECK(is_right && reaches(tensor), "apex: ", name, " has the wrong device, layout, size or dtype");
    if (tensor.is_contiguous()) return data_of(tensor);
    Tensor& copy = scratch_.emplace_back(empty(tensor.sizes(), dtype_code(tensor)));
    check(aoti_torch_copy_(copy.get(), tensor.get(), 0));
    return data_of(copy);
  }

  Tensor empty(Sizes sizes, Dtype dtype) const { return empty(sizes, torch_code(dtype)); }
  Tensor empty(Sizes sizes, int32_t dtype) const {
    std::vector<int64_t> strides(sizes.size(), 1);
    for (size_t d = sizes.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * std::max<int64_t>(sizes[d - 1], 1);
    const int32_t device = kIsCuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
    AtenTensorHandle handle;
    const auto error =
        aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, device, index_, &handle);
    // apex/kernels/backends.py knows these words, and raises torch.OutOfMemoryError.
    STD_TORCH_CHECK(error == AOTI_TORCH_SUCCESS, "apex: out of memory on ", kIsCuda ? "CUDA" : "the CPU", " for ",
                    sizes[0] * strides[0], " elements");
    return Tensor(handle);
  }

  Context context;

 private:
  int32_t index_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> scratch_;
};

inline float* floats(DeviceCall& call, const Tensor& tensor, int64_t count, const char* name) {
  return static_cast<float*>(
      call.contiguous_data(tensor, tensor.numel() == count && dtype_of(tensor) == Dtype::kFloat, name));
}

}  // namespace apex::binding
