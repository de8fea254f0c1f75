// The kernels of torch's CUDA dispatch key: CPU kernels on the same memory, under CUDA's rules.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "collectives.h"
#include "graph.h"

namespace cuda_sim {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using Op = c10::OperatorHandle;

Graph* captured_graph = nullptr;
thread_local bool inside_op = false;

std::string_view name_of(const Op& op) {
  const std::string_view name = op.operator_name().name;
  return name.substr(name.rfind(':') + 1);
}

bool is_one_of(const Op& op, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name_of(op)) != names.end();
}

// An op counts once, whatever it is made of here.
struct CountedOp {
  const bool is_nested = std::exchange(inside_op, true);
  explicit CountedOp(int64_t launches = 1) { launch_count += is_nested ? 0 : launches; }
  ~CountedOp() { inside_op = is_nested; }
};

// ---- CUDA's rules ----

bool takes_index_list(const Op& op) { return is_one_of(op, {"index", "_index_put_impl_"}); }

Device device_of_call(const Op& op, const Stack& arguments) {
  std::optional<Device> device;
  for (const Tensor& tensor : tensors_in(arguments))
    if (tensor.is_cuda() && !device) device = tensor.device();
  for (const IValue& argument : arguments)
    if (argument.isDevice() && !device) device = cuda(argument.toDevice().index());
  return device.value_or(cuda(-1));
}

void check_one_device(const Op& op, const Stack& arguments, Device device) {
  if (name_of(op) == "copy_") return;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    for (const Tensor& tensor : tensors_in({arguments[i]})) {
      const bool is_scalar = tensor.dim() == 0 && !(alias && alias->isWrite());
      const bool is_index = i == 1 && takes_index_list(op);
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && (is_scalar || is_index)),
                  "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
                  tensor.device(), "! (in ", op.operator_name(), ")");
    }
  }
}

bool waits_for_device(const Op& op, const Stack& arguments) {
  if (name_of(op) == "copy_") {
    const bool non_blocking = arguments[2].toBool();
    return !non_blocking && arguments[0].toTensor().is_cuda() != arguments[1].toTensor().is_cuda();
  }
  if (takes_index_list(op)) {
    const std::vector<Tensor> indices = tensors_in({arguments[1]});
    const auto is_mask = [](const Tensor& index) { return index.scalar_type() == at::kBool; };
    const bool is_masked_fill = name_of(op) != "index" && indices.size() == 1 && is_mask(indices[0]) &&
                                arguments[2].toTensor().is_cpu();
    return !is_masked_fill && std::any_of(indices.begin(), indices.end(), [&](const Tensor& index) {
      return is_mask(index) || index.is_cpu();
    });
  }
  if (name_of(op) == "repeat_interleave") return arguments.back().isNone();  // output_size
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// A `_foreach_` op is one launch only if its tensors are dense and alike. Otherwise CUDA loops over them.
int64_t launches_of(const Op& op, const Stack& arguments) {
  if (!name_of(op).starts_with("_foreach_")) return 1;
  const std::vector<Tensor> first = tensors_in({arguments[0]});
  for (const IValue& argument : arguments) {
    if (!argument.isTensorList()) continue;
    const std::vector<Tensor> list = argument.toTensorVector();
    for (size_t i = 0; i < std::min(list.size(), first.size()); ++i) {
      const auto dtype = (name_of(op) == "_foreach_copy_" ? list : first)[0].dtype();
      if (list[i].dtype() != dtype || list[i].device() != first[0].device() ||
          !list[i].is_non_overlapping_and_dense() || list[i].strides() != first[i].strides())
        return first.size();
    }
  }
  return 1;
}

// A CPU kernel checks values and raises. A CUDA kernel asserts, and nothing works in that process afterwards.
bool is_device_assert(const Op& op, const std::string& message) {
  const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  if (name_of(op) == "_assert_async") return true;
  if (says("Dimension out of range") || says("selected index k")) return false;  // the host checks these
  return says("out of range") || says("out of bounds") || says("should be between 0 and 1") ||
         says("probability tensor contains");
}

// TF32 keeps 10 of float32's 23 mantissa bits.
Tensor rounded_to_tf32(const Tensor& tensor) {
  if (tensor.scalar_type() != at::kFloat) return tensor;
  return tensor.view(at::kInt).add(1 << 12).bitwise_and(-(1 << 13)).view(at::kFloat);
}

void round_factors_to_tf32(const Op& op, Stack& arguments) {
  const bool is_convolution = name_of(op) == "_convolution", adds = is_one_of(op, {"addmm", "baddbmm"});
  if (!is_convolution && !adds && !is_one_of(op, {"mm", "bmm"})) return;
  const at::Float32Op kind = is_convolution ? at::Float32Op::CONV : at::Float32Op::MATMUL;
  if (is_convolution && !at::globalContext().userEnabledCuDNN()) return;
  if (at::globalContext().float32Precision(at::Float32Backend::CUDA, kind) != at::Float32Precision::TF32) return;
  for (size_t i : {0 + adds, 1 + adds}) arguments[i] = rounded_to_tf32(arguments[i].toTensor());
}

// Only CUDA's softmax reads float16 and writes float32.
void widen_softmax(const Op& op, Stack& arguments) {
  if (is_one_of(op, {"_softmax", "_log_softmax"}) && arguments[2].toBool()) {
    arguments[0] = arguments[0].toTensor().to(at::kFloat);
    arguments[2] = false;
  }
}

// And only its backward pass reads float32 and writes float16.
void call_softmax_backward(const Op& op, Stack& stack) {
  const at::ScalarType input_dtype = stack[3].toScalarType();
  stack[3] = stack[0].toTensor().scalar_type();
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  if (!op.schema().is_mutable()) stack[0] = stack[0].toTensor().to(input_dtype);
}

// ---- Running an op ----

// The layers above the device, such as autograd and the tracers, have had their turn.
struct BelowDispatchLayers : c10::impl::ExcludeDispatchKeyGuard {
  BelowDispatchLayers()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
                                c10::python_ks | DispatchKeySet(DispatchKey::Tracer)) {}
};

void call_cpu_kernel(const Op& op, Stack& stack) { op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack); }

bool is_product(const Op& op) {
  return is_one_of(op, {"mm", "bmm", "addmm", "baddbmm", "_convolution", "convolution_backward"});
}

bool has_out_dtype(const Op& op) { return is_product(op) && op.operator_name().overload_name.starts_with("dtype"); }

Tensor as_float(const Tensor& tensor) { return tensor.to(at::kFloat); }

// CUDA sums a 16-bit product in float32 and rounds once. That is also many times faster than the CPU's own way.
void call_product(const Op& op, Stack& stack) {
  const std::vector<Tensor> operands = tensors_in(stack);
  const at::ScalarType dtype = operands[0].scalar_type();
  const bool alike = std::ranges::all_of(operands, [&](const Tensor& each) { return each.scalar_type() == dtype; });
  if (!alike || !at::isReducedFloatingType(dtype)) return call_cpu_kernel(op, stack);
  stack = map_tensors(stack, as_float);
  call_cpu_kernel(op, stack);
  stack = map_tensors(stack, [&](const Tensor& result) { return result.to(dtype); });
}

// Only CUDA has the products that read 16 bits and write float32.
void call_widening_product(const Op& op, Stack& stack) {
  const auto out_dtype = stack.begin() + op.schema().argumentIndexWithName("out_dtype").value();
  TORCH_CHECK_NOT_IMPLEMENTED(out_dtype->toScalarType() == at::kFloat, "cuda_sim has no other out_dtype than float32");
  stack.erase(out_dtype);
  stack = map_tensors(stack, as_float);
  const char* overload = op.schema().is_mutable() ? "out" : "";
  call_cpu_kernel(c10::Dispatcher::singleton().findSchemaOrThrow(op.operator_name().name.c_str(), overload), stack);
}

void call_cpu_kernel_as_cuda(const Op& op, Stack& stack) {
  round_factors_to_tf32(op, stack);
  widen_softmax(op, stack);
  if (is_one_of(op, {"_softmax_backward_data", "_log_softmax_backward_data"})) return call_softmax_backward(op, stack);
  if (has_out_dtype(op)) return call_widening_product(op, stack);
  if (is_product(op) && !op.schema().is_mutable()) return call_product(op, stack);
  try {
    call_cpu_kernel(op, stack);
  } catch (const c10::Error& error) {
    if (!is_device_assert(op, error.msg())) throw;
    assert_triggered = true;
    TORCH_CHECK(false, "CUDA error: device-side assert triggered (", op.operator_name(), ": ", error.msg(), ")");
  }
}

IValue host_generator(const IValue& given, Device device) {
  const at::Generator generator = given.isNone() ? default_generator(device.index()) : given.toGenerator();
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  return generator.get<DeviceGenerator>()->host;
}

Stack host_arguments(const Op& op, const Stack& arguments, Device device, Crossing& crossing) {
  Stack stack = map_tensors(arguments, [&](const Tensor& tensor) {
    const bool passed_by_value = capturing && tensor.is_cpu() && tensor.dim() == 0 && name_of(op) != "copy_" &&
                                 !tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return passed_by_value ? tensor.clone() : crossing.to_host(tensor);
  });
  for (size_t i = 0; i < stack.size(); ++i) {
    if (stack[i].isDevice()) stack[i] = Device(c10::kCPU);
    if (op.schema().arguments()[i].name() == "generator") stack[i] = host_generator(stack[i], device);
  }
  return stack;
}

Stack pop_arguments(const Op& op, Stack& stack) {
  return torch::jit::pop(stack, op.schema().arguments().size());
}

void launch(const Op& op, const Graph::Kernel& kernel, Stack& stack, const Stack& arguments) {
  check_context();
  const CountedOp counted(launches_of(op, arguments));
  if (capturing && !counted.is_nested) return captured_graph->record(kernel, stack, tensors_in(arguments));
  kernel(stack);
}

// The kernel of most ops.
void run_on_host(const Op& op, Stack* stack) {
  BelowDispatchLayers below;
  const Stack arguments = pop_arguments(op, *stack);
  const Device device = device_of_call(op, arguments);
  check_one_device(op, arguments, device);
  if (waits_for_device(op, arguments)) host_sync(op.operator_name().name);

  for (size_t i = 0; i < arguments.size(); ++i)
    if (const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info(); alias && alias->isWrite())
      std::ranges::for_each(tensors_in({arguments[i]}), prepare_to_write);

  Crossing crossing(device);
  Stack values = host_arguments(op, arguments, device, crossing);
  if (is_one_of(op, {"empty", "empty_strided", "resize_", "set_"}))
    call_cpu_kernel(op, values);  // these only allocate
  else
    launch(op, [op](Stack& values) { call_cpu_kernel_as_cuda(op, values); }, values, arguments);
  crossing.follow_resizes();
  if (name_of(op) == "copy_") return stack->push_back(arguments[0]);  // which may be on the CPU
  for (const IValue& result : values)
    stack->push_back(map_tensors(result, [&](const Tensor& tensor) { return crossing.to_device(tensor); }));
}

// For views and the like, whose CPU kernel touches no element and so serves any device.
void run_unchanged(const Op& op, Stack* stack) {
  const c10::DeviceGuard guard(device_of_call(op, *stack));
  call_cpu_kernel(op, *stack);
}

// A loop over other ops on the CPU, but a single launch on CUDA.
void run_as_one_op(const Op& op, Stack* stack) {
  Stack values = pop_arguments(op, *stack);
  const Stack arguments = values;
  launch(op, [op](Stack& values) { call_cpu_kernel(op, values); }, values, arguments);
  stack->insert(stack->end(), values.begin(), values.end());
}

// An extension's op, which works on raw pointers. Emulated kernels keep threadIdx in globals, hence the lock.
void run_extension(const Op& op, Stack* stack) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  try {
    run_as_one_op(op, stack);
  } catch (const std::exception& error) {
    if (std::string_view(error.what()).find("device-side assert") != std::string_view::npos) assert_triggered = true;
    throw;
  }
}

void do_nothing(const Op& op, Stack* stack) { pop_arguments(op, *stack); }

// ---- Registration ----

template <auto kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

bool is_view(const Op& op) {
  const auto& results = op.schema().returns();
  return !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
}

std::optional<torch::CppFunction> aten_kernel(const Op& op) {
  if (name_of(op) == "record_stream") return boxed<do_nothing>();
  if (name_of(op).starts_with("_foreach_") && op.hasComputedKernelForDispatchKey(DispatchKey::CPU))
    return boxed<run_as_one_op>();
  // These have one kernel for all devices, which would look for cuDNN or CUDA's own copy.
  if (is_one_of(op, {"copy_", "_convolution", "convolution_backward"}) && op.operator_name().overload_name.empty())
    return boxed<run_on_host>();
  if (has_out_dtype(op)) return boxed<run_on_host>();
  if (!op.hasKernelForDispatchKey(DispatchKey::CPU)) return std::nullopt;  // made of other ops
  if (name_of(op) == "native_dropout") return boxed<run_as_one_op>();  // so it draws from the device's generator
  const bool sets_storage = name_of(op) == "set_" && !op.operator_name().overload_name.empty();
  if (is_view(op) || sets_storage || name_of(op) == "is_set_to") return boxed<run_unchanged>();
  return boxed<run_on_host>();
}

template <class Choose>
void register_kernels(const std::string& space, const Choose& kernel_of) {
  auto* library = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<Op> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != space || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    if (std::optional<torch::CppFunction> kernel = kernel_of(*op))
      library->impl(c10::toString(name).c_str(), std::move(*kernel));
  }
}

std::vector<std::unique_ptr<Graph>>& graphs() {
  static auto* all = new std::vector<std::unique_ptr<Graph>>;
  return *all;
}

}  // namespace

// What can fail or returns a torch object is an op; the rest is plain C, where no tracer sees it.
TORCH_LIBRARY(cuda_sim, library) {
  library.def("default_generator(int index) -> Generator?", [](int64_t index) { return default_generator(index); });
  library.def("replay(int graph) -> ()", [](int64_t graph) {
    BelowDispatchLayers below;
    CountedOp counted;
    graphs().at(graph)->replay();
  });
}

extern "C" {

void install() {
  install_devices();
  install_collectives();
  register_kernels("aten", aten_kernel);
}

void adopt_extension(const char* space) {
  register_kernels(space, [](const Op&) { return std::optional(boxed<run_extension>()); });
}

void resize_storage(c10::StorageImpl* storage, int64_t bytes) {
  const c10::DeviceGuard guard(storage->device());
  c10::DataPtr resized = device_allocator.allocate(bytes);
  if (const size_t kept = std::min<size_t>(bytes, storage->nbytes())) std::memcpy(resized.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(bytes);
}

int64_t launches() { return launch_count; }
int get_sync_debug_mode() { return sync_debug_mode; }
void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
void limit_memory(int device, int64_t bytes) { usage[device].limit = bytes; }
int64_t live_bytes(int device) { return usage[device].live; }
int64_t peak_bytes(int device) { return usage[device].peak; }
void reset_peak(int device) { usage[device].peak = usage[device].live; }
void revive_context() { assert_triggered = false; }
int is_capturing() { return capturing; }

int begin_capture() {
  captured_graph = graphs().emplace_back(std::make_unique<Graph>()).get();
  capturing = true;
  return graphs().size() - 1;
}

void end_capture() {
  capturing = false;
  captured_graph->end_capture();
}

void free_graph(int graph) { graphs()[graph].reset(); }

}  // extern "C"
}  // namespace cuda_sim
