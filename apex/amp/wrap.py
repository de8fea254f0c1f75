"""The function mode that casts around ops, and its place in each thread."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from apex import _torch_private
from apex._tracing import is_tracing
from apex.amp.casting import cache
from apex.amp.casting import policy as scope
from apex.amp.casting.callsite import intercepted_frame, relay_from
from apex.amp.casting.rules import Args, Kwargs, op_name, tensors_in
from apex.amp.casting.table import table
from apex.amp.levels import HALF_DTYPES
from apex.amp.state import thread

_RNN_CHECK = torch.nn.RNNBase.check_input.__code__
_TAKE_FUNCTIONS = {"tag_activation_checkpoint": (0,), "cond": (1, 2)}  # at these positions
_SERIALISERS = ("torch", "onnx", "onnx_ir", "onnxscript", "safetensors")


class CastMode(TorchFunctionMode):
    """Applies the policy in force to each op that has a rule. It holds no state of its own."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _call_under_dynamo(func, args, kwargs)
        frame = intercepted_frame()
        if (handler := _HANDLERS.get(func)) is not None:
            return handler(frame, func, args, kwargs)
        if (rule := table.by_function.get(func)) is not None and (policy := scope.policy_in_force()):
            args, kwargs = rule(policy, args, kwargs)
        return relay_from(frame)(func, args, kwargs)


mode = CastMode()


def _call_under_dynamo(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = op_name(func)
    if name in _TAKE_FUNCTIONS:  # dynamo traces those inside this handler, where the mode is off
        args = tuple(_under_mode(arg) if i in _TAKE_FUNCTIONS[name] else arg for i, arg in enumerate(args))
        return func(*args, **kwargs)
    index = -1 if name in ("__get__", "__set__", "cpu") else _rule_index(func, table.revision)
    if index < 0 or (policy := scope.policy_in_force()) is None:
        return func(*args, **kwargs)
    args, kwargs = table.rules[index](policy, args, kwargs)
    result = func(*args, **kwargs)
    if name == "multi_head_attention_forward" and policy.to_float and result[1] is not None:
        # Dynamo does not look inside, where eager runs the softmax in float32.
        return result[0], result[1].float() if result[1].dtype is policy.dtype else result[1]
    return result


def _under_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_torch_private.allow_side_effects, _with_mode, function)


def _with_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return function(*args, **kwargs)


@_torch_private.constant_under_dynamo
def _rule_index(func: Any, revision: int) -> int:
    """A look-up that dynamo does not trace, or it would guard every key of the table."""
    return table.rules.index(table.by_function[func]) if func in table.by_function else -1


def _attention(frame: FrameType, func: Any, args: Args, kwargs: Kwargs) -> Any:
    rule, policy = table.by_function.get(func), scope.policy_in_force()
    if rule is not None and policy is not None:
        args, kwargs = rule(policy, args, kwargs)
        if kwargs.get("need_weights", True):  # the path with a softmax of its own
            with mode:
                return relay_from(frame)(_torch_private.without_override_check(func), args, kwargs)
    return relay_from(frame)(func, args, kwargs)


def _backward(frame: FrameType, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A mode is off inside its own handler, but checkpoints recompute in there."""
    with scope.backward_call(kwargs.get("create_graph", False)), mode:
        return relay_from(frame)(_torch_private.without_override_check(func), args, kwargs)


def _cpu(frame: FrameType, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Old scripts count on float32 in `output.cpu()`; a file writer counts on the dtype that it saw."""
    rule, policy = table.by_function.get(func), scope.policy_in_force()
    writing = frame.f_globals.get("__name__", "").partition(".")[0] in _SERIALISERS
    if rule and policy and not (args[0].is_cpu or writing or thread.exporting or is_tracing()):
        args, kwargs = rule(policy, args, kwargs)
    return relay_from(frame)(func, args, kwargs)


def _normalization(frame: FrameType, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """16-bit input with float32 weights is one op to torch, but exporters turn it into invalid ONNX."""
    call, operands = relay_from(frame), tensors_in((*args, *kwargs.values()))
    if (rule := table.by_function.get(func)) is not None and (policy := scope.policy_in_force()):
        return call(func, *rule(policy, args, kwargs))
    mixed = args and args[0].dtype in HALF_DTYPES and any(t.dtype is torch.float32 for t in operands)
    if mixed and is_tracing():
        return call(func, (args[0].float(), *args[1:]), kwargs).to(args[0].dtype)
    return call(func, args, kwargs)


def _untracked_write(frame: FrameType, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The op writes, or hands out the means to write, without bumping a version counter."""
    if not is_tracing():
        cache.forget(tensors_in((*args, *kwargs.values())))
    return relay_from(frame)(func, args, kwargs)


def _dlpack(frame: FrameType, func: Any, args: Args, kwargs: Kwargs) -> Any:
    cache.exclude(args[0])
    return relay_from(frame)(func, args, kwargs)


def _dtype(frame: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A recurrent layer of any model compares dtypes before its op, which is about to cast both sides."""
    dtype = func(*args)
    if frame.f_code is _RNN_CHECK and dtype is torch.float32 and (policy := scope.policy_in_force()):
        return policy.dtype if args[0].device.type in policy.device_types else dtype
    return dtype


def _untracked_writers() -> Iterator[Any]:
    data: Any = Tensor.data
    yield from (data.__get__, data.__set__, Tensor.detach, torch.detach, Tensor.numpy, Tensor.__array__)
    yield from (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.set_)
    yield from (Tensor.apply_, Tensor.map_, Tensor.map2_)
    yield from (getattr(torch, name) for name in dir(torch) if name.startswith("_fused_") and name[-1] == "_")
    for name in (
        "broadcast", "all_reduce", "all_reduce_coalesced", "reduce", "recv", "irecv", "scatter", "gather",
        "all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor", "all_to_all",
        "all_to_all_single",
    ):  # fmt: skip
        if hasattr(torch.distributed, name):
            yield getattr(torch.distributed, name)


_HANDLERS: dict[Any, Callable[[FrameType, Any, Args, Kwargs], Any]] = {
    F.multi_head_attention_forward: _attention,
    Tensor.cpu: _cpu,
    Tensor.__dlpack__: _dlpack,
    Tensor.dtype.__get__: _dtype,  # type: ignore[attr-defined]
    **dict.fromkeys((F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm), _normalization),
    **dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), _backward),
    **dict.fromkeys(_untracked_writers(), _untracked_write),
}


def is_installed() -> bool:
    return mode in _torch_private.function_modes()


def install() -> None:
    """Put the mode under the others of this thread, where the end of their `with` blocks cannot pop it."""
    modes = _torch_private.function_modes()
    if mode not in modes:
        modes.insert(1 if modes and modes[0] is _torch_private.default_device_mode() else 0, mode)
        _torch_private.set_function_modes(modes)
        if threading.current_thread() is not threading.main_thread() and not hasattr(_thread_end, "guard"):
            _thread_end.guard = _UninstallAtThreadEnd()


def uninstall() -> None:
    modes = _torch_private.function_modes()
    if mode in modes:
        _torch_private.set_function_modes([other for other in modes if other is not mode])


@contextlib.contextmanager
def installed(wanted: bool) -> Iterator[bool]:
    """Run a block with the mode on or off in this thread. Yields whether it was on."""
    was_installed = is_installed()
    if wanted != was_installed:
        install() if wanted else uninstall()
    try:
        yield was_installed
    finally:
        if wanted != was_installed:
            install() if was_installed else uninstall()


class _UninstallAtThreadEnd:
    """Left to torch, the mode is released after `join` returns, which aborts a process that is exiting."""

    def __init__(self) -> None:
        self.owner = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self.owner:
            uninstall()


_thread_end = threading.local()
