// torch.distributed on device tensors: gloo works on their host memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

#include "tensors.h"

namespace cuda_sim {

// Like any op here, a collective has finished when it returns.
inline void run_collective(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  Crossing crossing(tensors_in(arguments).at(0).device());
  const auto to_device = [&](const Tensor& tensor) { return crossing.to_device(tensor); };
  Stack values = map_tensors(arguments, [&](const Tensor& tensor) { return crossing.to_host(tensor); });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &values);
  values.back().toCustomClass<c10d::Work>()->wait();

  const auto done = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  done->markCompleted(tensors_in({arguments[0]}));
  values.back() = c10d::Work::create_from_future(done);
  for (const IValue& result : map_tensors(values, to_device)) stack->push_back(result);
}

inline void install_collectives() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;  // of replacing torch's own kernels, which would hand device memory to gloo
  const c10::WarningUtils::WarningHandlerGuard guard(&silent);
  auto* library = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const char* name : {"allreduce_", "allreduce_coalesced_", "allgather_", "_allgather_base_", "alltoall_base_",
                           "allgather_into_tensor_coalesced_", "barrier", "broadcast_", "gather_", "reduce_",
                           "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "scatter_"})
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<run_collective>());
}

}  // namespace cuda_sim
