"""Every private torch name that apex relies on. A test fails when torch moves one."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.autograd.forward_ad
import torch.fx._symbolic_trace
import torch.utils._pytree
import torch.utils.checkpoint
from torch import nn
from torch.amp import custom_fwd
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C
_PROXY, _FAKE = _C._TorchDispatchModeKey.PROXY, _C._TorchDispatchModeKey.FAKE
_PRE_DISPATCH = _C.DispatchKey.PreDispatch

# Tracers

pytree = torch.utils._pytree
jit_tracing_state = _C._get_tracing_state
dispatch_modes_in_thread: Callable[[], int] = _C._len_torch_dispatch_stack
without_function_modes = _C.DisableTorchFunction
without_subclass_overrides = _C.DisableTorchFunctionSubclass


def constant_under_dynamo(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of dynamo, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def only_inlined_by_dynamo(function: Function) -> Function:
    """For a mode's handler. As a frame of its own, it would be compiled for one op and reused for another."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextlib.contextmanager
def strict_export_takes_global_hooks() -> Iterator[None]:
    """With any global module hook, dynamo has to inline a wrapper of export's that it would skip."""
    from torch._dynamo import functional_export, trace_rules

    inlined = trace_rules.get_mod_inlinelist()
    added = {functional_export.__file__.replace("\\", "/")} - inlined
    inlined |= added
    try:
        yield
    finally:
        inlined -= added


def is_in_strict_export() -> bool:
    """The default ONNX exporter falls back to it."""
    return torch.compiler.is_exporting() and any(
        frame.f_code.co_name == "_strict_export" for frame, _ in traceback.walk_stack(None)
    )


def is_tracers_own(module: nn.Module) -> bool:
    """The TorchScript exporter traces the model inside a module of its own."""
    return isinstance(module, torch.jit._trace.ONNXTracedModule)


def remove_global_hook(handle: torch.utils.hooks.RemovableHandle) -> None:
    """The handle forgets the entry for `with_kwargs`, and torch.compile would warn of it for good."""
    handle.remove()
    torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def allow_side_effects(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under dynamo: call a function inside a checkpoint although it enters a mode."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
        function, *args, **kwargs
    )


_fx_flag = torch.fx._symbolic_trace.is_fx_symbolic_tracing
_FX_TRACE = torch.fx.Tracer.trace.__code__


def is_fx_tracing() -> bool:
    """In older versions of torch the flag is the process's, so the stack has to confirm it."""
    return (
        may_be_fx_tracing()
        and _fx_flag()
        and any(frame.f_code is _FX_TRACE for frame, _ in traceback.walk_stack(None))
    )


def is_recording_ops() -> bool:
    """Whether make_fx or torch.export is recording this thread."""
    return _C._get_dispatch_mode(_PROXY) is not None or _C._dispatch_tls_is_dispatch_key_included(
        _PRE_DISPATCH
    )


def tensors_are_virtual() -> bool:
    """Whether ops give fake, batched or dual tensors, or make_fx or a selective checkpoint sees them."""
    return (
        _C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or (
            dispatch_modes_in_thread() > 0
            and (_C._get_dispatch_mode(_FAKE) is not None or is_recording_ops() or may_be_in_checkpoint())
        )
    )


_functorch_is_active = _C._are_functorch_transforms_active
_forward_ad = torch.autograd.forward_ad


def in_functorch_transform() -> bool:
    return _C._are_functorch_transforms_active()


def is_plain_eager() -> bool:
    """A cheaper test than `tensors_are_virtual`, which any tracer, transform or dispatch mode fails."""
    return not (
        jit_tracing_state()
        or dispatch_modes_in_thread()
        or _functorch_is_active()
        or _forward_ad._current_level >= 0
    )


def may_be_fx_tracing() -> bool:
    """fx patches this method for the process while it traces, and so do make_fx and torch.export."""
    return nn.Module.__call__ is not nn.Module._wrapped_call_impl


@contextlib.contextmanager
def jit_tracing_paused() -> Iterator[None]:
    state = jit_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


class ThreadDispatchMode(TorchDispatchMode):
    """A dispatch mode that leaves alone the process-wide flags that torch's own `with` saves and restores."""

    supports_higher_order_operators = True

    # On older torch, only those flags tell a compiled function to run as written.
    if hasattr(sys.modules[TorchDispatchMode.__module__], "any_torch_dispatch_mode_on_stack"):

        def __enter__(self) -> Any:
            _C._push_on_torch_dispatch_stack(self)
            return self

        def __exit__(self, *exception: Any) -> None:
            _C._pop_torch_dispatch_stack(None)


def compiler_unharmed() -> contextlib.AbstractContextManager[Any]:
    """Before 2.14, what dynamo skips under a dispatch mode, such as torch.cond, stays skipped for good."""
    return (
        torch.compiler.set_stance("force_eager") if torch.__version__ < "2.14" else contextlib.nullcontext()
    )


def argument_types(op: Any) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in op._schema.arguments}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For our own work on tensors, which belongs in no graph."""
    # Some dispatch modes are on a stack that all threads share.
    has_modes = dispatch_modes_in_thread() or is_recording_ops()
    with without_function_modes(), _disable_current_modes() if has_modes else contextlib.nullcontext():  # noqa: SIM117
        with jit_tracing_paused():
            yield


class _StopAtFirstOp(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError


def _value_in_trace(boxed: list[torch.Tensor]) -> Any:
    # Boxed, or the tracer names the value after our variable, on some passes of its check and not on others.
    return _C._get_value_trace(boxed[0])


def jit_tracer_knows(tensor: torch.Tensor) -> bool:
    """Whether the running trace has a value for a tensor that requires grad."""
    state = jit_tracing_state()
    try:
        with _StopAtFirstOp():  # or the error message prints every element
            _value_in_trace([tensor])
    except RuntimeError:
        _C._set_tracing_state(state)  # the failure ends the trace
        return False
    return True


def trace_as_constant(tensor: torch.Tensor, constant: torch.Tensor) -> Any:
    """Make the running trace record `constant` wherever `tensor` is used. Returns the graph's value."""
    value = _value_in_trace([constant])
    _C._set_value_trace(tensor, value)
    return value


# The stack of function modes

function_modes: Callable[[], list[TorchFunctionMode]] = torch.overrides._get_current_function_mode_stack


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def default_device_mode() -> TorchFunctionMode | None:
    """The mode behind torch.set_default_device, which insists on the bottom of the stack."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def without_override_check(function: types.FunctionType) -> types.FunctionType:
    """A copy of one of torch's Python functions that runs its body although a mode is on."""
    names = dict(function.__globals__)
    for check in ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"):
        names[check] = lambda *_: False
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


native_functional = _C._nn

# What torch.autocast is told

any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
REGISTERED_OPS = torch._ops.OpOverloadPacket, torch._ops.OpOverload
_CUSTOM_FWD = custom_fwd(lambda: None, device_type="cpu").__code__


def has_autocast_rule(op: Any, device_type: str) -> bool:
    overloads = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, o) for o in op.overloads()]
    return any(
        _C._dispatch_has_kernel(overload.name())
        and _C._dispatch_has_kernel_for_dispatch_key(overload.name(), f"Autocast{device_type.upper()}")
        for overload in overloads
        if overload.namespace != "aten"
    )


def declared_cast(forward: Any) -> tuple[str, torch.dtype] | None:
    """The device type and `cast_inputs` of a function that has torch.amp.custom_fwd."""
    if getattr(forward, "__code__", None) is not _CUSTOM_FWD:
        return None
    given = inspect.getclosurevars(forward).nonlocals
    return given["cast_inputs"] and (given["device_type"], given["cast_inputs"])


# Tensors and modules


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def has_tensor_hook(tensor: torch.Tensor, kind: type) -> bool:
    hooks = tensor._backward_hooks
    return hooks is not None and kind in map(type, hooks.values())


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def address(tensor_or_storage: Any) -> int:
    return tensor_or_storage._cdata


def stamp_of(weight: torch.Tensor, storage: torch.UntypedStorage) -> tuple[int, Any]:
    """The storage's address, and what changes with any visible write; None if others can reach its memory.

    The stream counts too: another one could read a copy before the cast that fills it has run.
    """
    key = storage._cdata
    if _C._storage_Use_Count(key) > 2 or weight.is_inference() or (weight.is_cpu and storage.is_shared()):
        return key, None
    stream = None if weight.is_cpu else _C._accelerator_getStream(weight.get_device())
    return key, (weight._cdata, weight._version, weight.shape, stream)


shares_memory: Callable[[torch.Tensor, torch.Tensor], bool] = _C._is_alias_of


def allow_foreach(tensor_type: type) -> None:
    """Add a subclass to those for which torch.optim picks its batched code, as DTensor does."""
    sys.modules["torch.optim.optimizer"]._foreach_supported_types.append(tensor_type)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use this storage; the Python object itself holds the one other reference."""
    return _C._storage_Use_Count(storage._cdata) - 1


BatchNorm = nn.modules.batchnorm._BatchNorm


SLOTS = "_parameters", "_buffers", "_modules"


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def first_parameter(module: nn.Module) -> torch.Tensor | None:
    """`next(module.parameters())`, at a tenth of its cost."""
    for parameter in module._parameters.values():
        if parameter is not None:
            return parameter
    for child in module._modules.values():
        if child is not None and (found := first_parameter(child)) is not None:
            return found
    return None


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def state_dict_hooks(module: nn.Module) -> list[Any]:
    return list(module._state_dict_hooks.values())


def register_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """`register_load_state_dict_pre_hook`, which a scripted module refuses although it runs such hooks."""
    nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True)


def refresh_rnn_weights(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        module._update_flat_weights()


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper."""
    while "_orig_mod" in own_children(module):
        module = own_children(module)["_orig_mod"]
    return module


COMPILED_CALL = "_compiled_call_impl"  # set by Module.compile()
# DataParallel calls this on each module; looked up on the instance.
REPLICATE_METHOD = "_replicate_for_data_parallel"
_BEFORE_BROADCAST = torch._utils._handle_complex.__code__
_REPLICATE = nn.parallel.replicate.__code__


def module_being_replicated(frame: Any) -> tuple[nn.Module, int] | None:
    """For the frame that called `is_complex`: what `replicate` is about to copy, and how many times."""
    if frame.f_code is _BEFORE_BROADCAST:
        for outer, _ in traceback.walk_stack(frame):
            if outer.f_code is _REPLICATE:
                return outer.f_locals["network"], len(outer.f_locals["devices"])
    return None


running_ddp: Callable[[], DistributedDataParallel | None] = DistributedDataParallel._get_active_ddp_module


def mark_step_called(optimizer: torch.optim.Optimizer) -> None:
    """Tell LR schedulers that a step was called, although it was skipped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def runs_step_hooks(optimizer: Any) -> bool:
    of_all = sys.modules["torch.optim.optimizer"]
    return hasattr(type(optimizer).step, "hooked") and bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or of_all._global_optimizer_pre_hooks
        or of_all._global_optimizer_post_hooks
    )


def register_first_post_hook(optimizer: Any, hook: Callable[..., None]) -> torch.utils.hooks.RemovableHandle:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    return handle


def is_making_empty_state() -> bool:
    """Whether this step is the one, on zero gradients, that a distributed checkpoint takes to get a state."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in traceback.walk_stack(None))


def scaler_found_inf(grad_scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """GradScaler's own verdict after `unscale_`, which covers the shards of other ranks."""
    return any(grad_scaler._found_inf_per_device(optimizer).values())


SCHEDULER_MARK = "_wrapped_by_lr_sched"

# Driving DDP's reducer


def run_ddp_forward(ddp: DistributedDataParallel, args: Any, kwargs: Any) -> Any:
    """The wrapped module's forward, without DDP's work before and after it."""
    return ddp._run_ddp_forward(*args, **kwargs)


def start_reducer(ddp: Any) -> None:
    ddp.reducer._rebuild_buckets()  # once, into the order in which the gradients arrive
    ddp.reducer.prepare_for_backward([])


def mark_gradient_ready(ddp: Any, index: int) -> None:
    ddp.reducer._autograd_hook(index)


COMM_HOOKS = "_comm_hooks"

# Sharding. Its packages are slow to import, and nothing is sharded before the user has imported them.


def is_dtensor(tensor_or_type: Any) -> bool:
    return hasattr(tensor_or_type, "_local_tensor")


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a DTensor that this rank holds; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def set_data(tensor: Any, values: Any) -> None:
    """`tensor.data = values`, which by itself leaves a DTensor its old shard."""
    tensor.data = values
    if is_dtensor(tensor):
        tensor._local_tensor, tensor._spec = values._local_tensor, values._spec


def _loaded_class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def _callers_of_type(kind: Any, method: str) -> list[Any]:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == method)
    return [caller for frame in frames if isinstance(caller := frame.f_locals.get("self"), kind)]


def fsdp2_groups(module: Any) -> list[Any]:
    """The sets of weights that `fully_shard(module)` gathers and reduces together."""
    if not isinstance(module, _loaded_class("torch.distributed.fsdp", "FSDPModule")):
        return []
    state = module._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def fsdp2_weights(group: Any) -> list[torch.Tensor]:
    return [param.sharded_param for param in group.fsdp_params]


def fsdp2_has_replaced(weight: torch.Tensor) -> bool:
    return "_fsdp_orig_uid" in vars(weight)


def fsdp2_has_run(group: Any) -> bool:
    """The first run takes the weights' dtypes and memory as they are then."""
    return group._reset_sharded_params


def fsdp2_reshard_before_state_dicts(group: Any) -> None:
    group._register_state_dict_hooks()


def fsdp_reduces(wrapper_or_group: Any) -> bool:
    if is_fsdp1(wrapper_or_group):
        return wrapper_or_group._sync_gradients
    return wrapper_or_group.reduce_grads and wrapper_or_group.all_reduce_grads


def fsdp_held_gradients(wrapper_or_group: Any) -> list[torch.Tensor]:
    """Those that wait for a later pass's reduction, where the `.grad` of no optimizer's weight shows them."""
    if is_fsdp1(wrapper_or_group):  # which shows the unreduced ones, in place of the earlier shard
        flat = wrapper_or_group._flat_param
        is_shown = flat is None or (wrapper_or_group._use_orig_params and flat.grad is None)
        held = [] if is_shown else [getattr(flat, "_saved_grad_shard", None)]
    else:
        held = [wrapper_or_group._partial_reduce_output]
        for param in wrapper_or_group.fsdp_params:
            unsharded = getattr(param, "_unsharded_param", None)
            held += [param.unsharded_accumulated_grad, None if unsharded is None else unsharded.grad]
    return [grad for grad in held if grad is not None]


def is_fsdp1(module: Any) -> bool:
    return isinstance(module, _loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel"))


def is_flattened(weight: torch.Tensor) -> bool:
    """Whether this is one of FSDP1's flat weights, or a view of one."""
    return getattr(weight, "_fsdp_flattened", False)


def shapes_replaced_by(weight: Any) -> set[torch.Size]:
    """Of the weights whose place this one has taken, if FSDP has left no mark on those."""
    fsdp2 = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param")
    if fsdp2 and is_dtensor(weight) and not hasattr(fsdp2, "_get_orig_param_uid"):  # as in torch 2.10
        return {weight.shape}
    return set(vars(weight).get("_shapes", ())) if is_flattened(weight) else set()


def is_in_fsdp1(model: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in model.__dict__


def running_fsdp1() -> list[Any]:
    """The wrappers around the model that is being called."""
    return _callers_of_type(_loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel"), "forward")


def fsdp1_groups(wrapper: Any) -> list[Any]:
    return list(filter(None, [wrapper.process_group, getattr(wrapper, "_inter_node_pg", None)]))


def is_zero(optimizer: Any) -> bool:
    return isinstance(optimizer, _loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer"))


def zero_being_built() -> Any:
    """The ZeroRedundancyOptimizer that is making its inner optimizer, or None."""
    return next(filter(is_zero, _callers_of_type(torch.optim.Optimizer, "_init_local_optimizer")), None)


def repartition(zero: Any) -> None:
    """Its record of each rank's weights is the inner optimizer's own lists, until it is made anew."""
    zero._clear_cache()


def rebuild_buckets(zero: Any) -> None:
    """After a cast. A bucket has one dtype, and would give it to every weight."""
    if len({weight.dtype for group in zero.param_groups for weight in group["params"]}) > 1:
        zero.parameters_as_bucket_view, zero._buckets = False, []
    zero._build_param_buckets()


# Autograd and checkpoints

after_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)
backward_pass_id: Callable[[], int] = _C._current_graph_task_id  # -1 outside backward
backward_reaches_every_leaf: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # it has no `inputs`
running_autograd_node = _C._current_autograd_node
_CHECKPOINT_FILE = torch.utils.checkpoint.CheckpointFunction.forward.__code__.co_filename
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled  # not in a Function, or in inference mode
_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks


def may_be_in_checkpoint() -> bool:
    """A cheap test that is true inside the forward of either kind of checkpoint."""
    return _saved_tensors_hooks(False) is not None or not (
        forward_grad_enabled() or torch.is_inference_mode_enabled()
    )


def function_of(context: object) -> Any:
    """The custom autograd Function behind a `ctx`, or None."""
    return getattr(context, "_forward_cls", None)


def is_reentrant_checkpoint(node: object) -> bool:
    return function_of(node) is torch.utils.checkpoint.CheckpointFunction


def checkpoints_on_stack() -> tuple[list[Any], Any]:
    """The objects behind the checkpoints whose forward is running, and the one being recomputed or None.

    Any custom autograd Function counts as a possible checkpoint, since libraries write their own.
    """
    recording = []
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None and (code := frame.f_code) is not _RUN_BACKWARD:
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, torch.autograd.function.FunctionCtx):
                recording.append(context)
        elif code.co_filename == _CHECKPOINT_FILE:
            if code.co_name == "unpack_hook":
                return recording, frame.f_locals["frame"]
            if "gen" in code.co_varnames and (generator := frame.f_locals.get("gen")) is not None:
                recording.append(generator.gi_frame.f_locals["new_frame"])
    return recording, None


# TorchScript modules inside a traced model

UNKNOWN_SCRIPT_MODULE = "not part of the active trace"
_called_by_graphs: list[Any] = []  # a graph holds a bare pointer to each function that it calls


def is_scripted_if_tracing(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and hasattr(value, "__script_if_tracing_wrapper")


def script_forward_as_function(module: Any) -> Callable[..., Any]:
    """`module.forward` as a TorchScript function of its weights, for a tracer that lacks the module."""
    with jit_tracing_paused():
        frozen = _C._freeze_module(module._c, preserveParameters=True)
        method = frozen._get_method("forward")
        graph, weights = _C._jit_pass_lower_graph(method.graph, frozen)
        function = _C._create_function_from_graph("forward", graph)
    _called_by_graphs.append(function)
    arguments = method.schema.arguments[1:]

    def call(*args: Any, **kwargs: Any) -> Any:
        rest = [kwargs.get(argument.name, argument.default_value) for argument in arguments[len(args) :]]
        return function(*args, *rest, *weights)

    return call


def attributes_lost_in_freezing(module: Any) -> dict[str, Any]:
    """What tracers expect of every TorchScript module, and torch.jit.freeze leaves out."""
    lost: dict[str, Any] = {} if hasattr(module, "training") else {"training": False}
    if isinstance(module, torch.jit.RecursiveScriptModule) and not hasattr(module, "_concrete_type"):
        lost["_concrete_type"] = _C.ConcreteModuleType.from_jit_type(module._c._type())
    return lost
