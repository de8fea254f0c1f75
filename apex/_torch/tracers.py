"""torch.jit.trace, torch.export, make_fx and torch.fx: whether they are watching, and what they need."""

from __future__ import annotations

import contextlib
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from apex._torch import _C, private, renamed

__getattr__ = renamed(__name__, jit_tracing_state="torch._C._get_tracing_state")
_fx = private("torch.fx._symbolic_trace")
_dispatch = private("torch.utils._python_dispatch")
_MODULE_CALL = nn.Module.__call__


def is_in_strict_export() -> bool:
    """The default ONNX exporter falls back to it."""
    return torch.compiler.is_exporting() and any(
        frame.f_code.co_name == "_strict_export" for frame, _ in traceback.walk_stack(None)
    )


def is_tracers_own(module: nn.Module) -> bool:
    """Exporters run the model inside modules of their own, and make new ones of what they have traced."""
    return type(module).__module__.startswith(
        (
            "torch.jit",
            "torch.fx",
            "torch.export",
            "torch._export",
            "torch.onnx",
            "torch._functorch",
            "torch._dynamo",
        )
    )


def may_be_fx_tracing() -> bool:
    """fx patches this method for the process while it traces, and so do make_fx and torch.export."""
    return nn.Module.__call__ is not _MODULE_CALL


def is_fx_tracing() -> bool:
    """In older versions of torch the flag is the process's, so the stack has to confirm it."""
    if not (may_be_fx_tracing() and _fx.is_fx_symbolic_tracing()):
        return False
    return any(frame.f_code is torch.fx.Tracer.trace.__code__ for frame, _ in traceback.walk_stack(None))


def is_recording_ops() -> bool:
    """Whether make_fx or torch.export is recording this thread."""
    return _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch) or (
        _C._len_torch_dispatch_stack() > 0
        and _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
    )


def tensors_are_virtual() -> bool:
    """Whether ops give fake, batched or dual tensors, or make_fx or a selective checkpoint sees them."""
    if _C._are_functorch_transforms_active() or _is_in_dual_level() or is_recording_ops():
        return True
    return _C._len_torch_dispatch_stack() > 0 and (
        _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
        or _C._autograd._top_saved_tensors_default_hooks(False) is not None
    )


def _is_in_dual_level() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0  # which changes, so it cannot be looked up once


def in_functorch_transform() -> bool:
    return _C._are_functorch_transforms_active()


def is_plain_eager() -> bool:
    """A cheaper test than `tensors_are_virtual`, which any tracer, transform or dispatch mode fails."""
    return not (
        _C._get_tracing_state()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or getattr(forward_ad, "_current_level", 0) >= 0
        or nn.Module.__call__ is not _MODULE_CALL
    )


@contextlib.contextmanager
def jit_tracing_paused() -> Iterator[None]:
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For our own work on tensors, which belongs in no graph."""
    # Some dispatch modes are on a stack that all threads share.
    has_modes = _C._len_torch_dispatch_stack() or is_recording_ops()
    without_modes = _dispatch._disable_current_modes() if has_modes else contextlib.nullcontext()
    with _C.DisableTorchFunction(), without_modes, jit_tracing_paused():
        yield


def _value_in_trace(boxed: list[torch.Tensor]) -> Any:
    # Boxed, or the tracer names the value after our variable, on some passes of its check and not on others.
    return _C._get_value_trace(boxed[0])


def jit_tracer_knows(tensor: torch.Tensor) -> bool:
    """Whether the running trace has a value for a tensor that requires grad."""
    from apex._torch.dispatch import StopAtFirstOp

    state = _C._get_tracing_state()
    try:
        with StopAtFirstOp():  # or the error message prints every element
            _value_in_trace([tensor])
    except RuntimeError:
        _C._set_tracing_state(state)  # the failure ends the trace
        return False
    return True


def trace_as(tensor: torch.Tensor, other: torch.Tensor) -> Any:
    """Make the running trace record `other` wherever `tensor` is used. Returns the graph's value."""
    value = _value_in_trace([other])
    _C._set_value_trace(tensor, value)
    return value


def drop_unfinished_function() -> None:
    """The node of a custom Function whose end the running trace has not seen."""
    nodes = _C._get_tracing_state().graph().findAllNodes("prim::PythonOp")
    for node in [node for node in nodes if not node.outputsSize()][-1:]:
        node.destroy()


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
