// The torch ops of a module. Errors for users are worded in Python; the binding's checks keep memory safe.
#pragma once

#include "layers.h"
#include "lists.h"

namespace apex::binding {

template <class Library>
void define_ops(Library& m) {
  m.def("describe() -> str");
  m.def(
      "apply(str op, Tensor(a!)[] tensors, int[] slots, float[] scalars, Tensor[] tensor_scalars, "
      "int[] tensor_scalar_positions, Tensor(b!)? flag, bool take_edits=False) -> (Tensor, int[])");
  m.def("fits(Tensor[] tensors, int lists) -> bool");
  m.def(
      "norm_forward(Tensor x, int[] shape, Tensor? weight, Tensor? bias, float eps, bool centered, ScalarType dtype) "
      "-> (Tensor, Tensor)");
  m.def(
      "norm_backward(Tensor dy, Tensor saved, Tensor statistics, int dims, Tensor? weight, Tensor? bias, "
      "bool centered, ScalarType dtype, bool saved_is_output, bool parameter_grads) -> (Tensor, Tensor?, Tensor?)");
  m.def("softmax_forward(Tensor x, Tensor? mask, float scale, bool causal) -> Tensor");
  m.def("softmax_backward(Tensor dy, Tensor y, float scale, bool causal) -> Tensor");
  m.def("cross_entropy_forward(Tensor logits, Tensor labels, float smoothing, int padding_idx) -> (Tensor, Tensor)");
  m.def(
      "cross_entropy_backward(Tensor dlosses, Tensor logits, Tensor labels, float smoothing, int padding_idx, "
      "Tensor statistics) -> Tensor");
}

template <class Library>
void implement_ops(Library& m) {
  m.impl("describe", TORCH_BOX(&describe));
  m.impl("apply", TORCH_BOX(&apply));
  m.impl("fits", TORCH_BOX(&fits));
  m.impl("norm_forward", TORCH_BOX(&norm_forward));
  m.impl("norm_backward", TORCH_BOX(&norm_backward));
  m.impl("softmax_forward", TORCH_BOX(&softmax_forward));
  m.impl("softmax_backward", TORCH_BOX(&softmax_backward));
  m.impl("cross_entropy_forward", TORCH_BOX(&cross_entropy_forward));
  m.impl("cross_entropy_backward", TORCH_BOX(&cross_entropy_backward));
}

}  // namespace apex::binding

// The ops are registered for all back ends, so that a call which mixes devices reaches the binding's checks.
#define APEX_REGISTER_OPS(library)                                   \
  STABLE_TORCH_LIBRARY(library, m) { apex::binding::define_ops(m); } \
  STABLE_TORCH_LIBRARY_IMPL(library, CompositeExplicitAutograd, m) { apex::binding::implement_ops(m); }
