"""The function mode that casts around ops: in eager code, and under each tracer that may be watching.

No tracer ever meets a cached weight (`cache.is_usable`), and each of them records the casts as ops.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from apex import _torch_private
from apex._nested import tensors_in
from apex._torch_private import forward_grad_enabled, jit_tracing_state
from apex._tracing import is_capturing_graph, is_tracing
from apex.amp.casting import cache, decorators, placement, replicas, rules, table
from apex.amp.casting.callsite import call_from, hide_our_frames, intercepted_frame
from apex.amp.casting.placement import uninstall
from apex.amp.casting.policy import BackwardCall, policy_in_force
from apex.amp.casting.rules import Args, Call, Kwargs, Rule
from apex.amp.casting.shortcuts import Shortcut, as_it_is, shortcut_for
from apex.amp.levels import HALF_DTYPES
from apex.amp.state import package_of, process, thread

__all__ = ["CastMode", "install", "installed", "is_installed", "is_tracing", "mode", "uninstall"]

BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_RNN_CHECK = torch.nn.RNNBase.check_input.__code__
_TAKE_FUNCTIONS = {"tag_activation_checkpoint": (0,), "cond": (1, 2)}  # at these positions
_SERIALISERS = ("torch", "onnx", "onnx_ir", "onnxscript", "safetensors")
_ABOUT_DTYPES = re.compile("Half|BFloat16|float16|dtype|scalar type|same type|precision", re.IGNORECASE)
_MOST_ROUTES = 10_000
Prepare = Callable[[Any, Args, Kwargs], Call]


class CastMode(placement.CastingMode):
    """Applies the policy in force to each op that has a rule.

    Torch hands a thread's modes to autograd's workers, so that of a backward pass brings its caller along.
    """

    def __init__(self, caller: BackwardCall | None = None) -> None:
        self.caller = caller

    @_torch_private.only_inlined_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return _call_under_dynamo(func, args, kwargs or {})
        shortcut, prepare = process.routes.get(func) or _find_route(func)
        try:
            if not (forward_grad_enabled() or torch.is_inference_mode_enabled()):  # in a custom Function
                late = decorators.cast_for_late_function(args, kwargs or {})
                if late is not None:
                    shortcut, (args, kwargs) = as_it_is, late
            if kwargs and kwargs.get("out") is not None:
                shortcut, prepare = None, prepare or _with_out
            if shortcut is as_it_is:
                return func(*args, **kwargs) if kwargs else func(*args)
            if self.caller is not None:
                thread.backward_caller = self.caller
            if shortcut is not None and (cast := shortcut(args, kwargs)) is not None:
                return func(*cast, **kwargs) if kwargs else func(*cast)
            call, args, kwargs = (prepare or _unchanged)(func, args, kwargs or {})
            try:
                return call_from(intercepted_frame(), call, args, kwargs)
            except RuntimeError as error:
                if (widened := _for_second_try(error, func, args, kwargs)) is None:
                    raise
            return call_from(intercepted_frame(), *widened)
        except Exception as error:
            hide_our_frames(error)
            raise


mode = CastMode()


def is_installed() -> bool:
    return placement.installed_mode() is not None


def install() -> None:
    placement.install(mode)


@contextlib.contextmanager
def installed(wanted: bool) -> Iterator[bool]:
    """Run a block with the mode on or off in this thread. Yields whether it was on."""
    with placement.lifted() as earlier:
        if wanted:
            placement.install(earlier or mode)
        try:
            yield earlier is not None
        finally:
            uninstall()


def _find_route(func: Any) -> tuple[Shortcut | None, Prepare | None]:
    """What the mode does about a function: in the usual case, and in any other."""
    name, rule, prepare = rules.op_name(func), table.rule_of(func), _SPECIAL.get(func)
    shortcut = shortcut_for(name, rule) if prepare is None else _dtype_shortcut if prepare is _dtype else None
    if prepare is None and rule is not None:
        prepare = functools.partial(_by_rule, rule)
    if prepare is not _untracked_write and rules.writes_in_place(name):
        prepare = functools.partial(_tracked_write, prepare)
    if len(process.routes) < _MOST_ROUTES:  # a program may make overridable functions on the fly
        process.routes[func] = shortcut, prepare
    return shortcut, prepare


def _unchanged(func: Any, args: Args, kwargs: Kwargs) -> Call:
    return func, args, kwargs


def _by_rule(rule: Rule | None, func: Any, args: Args, kwargs: Kwargs) -> Call:
    if rule is None or (policy := policy_in_force()) is None:
        return func, args, kwargs
    return rule(policy, func, args, kwargs)


def _with_out(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """Most ops want `out` to have the dtype of their operands."""
    return _by_rule(rules.promote, func, args, kwargs)


def _for_second_try(error: RuntimeError, func: Any, args: Args, kwargs: Kwargs) -> Call | None:
    """An op that no list knows of may have no 16-bit kernel on this device, or refuse mixed operands."""
    name, tensors = rules.op_name(func), tensors_in((*args, *kwargs.values()))
    if (
        not _ABOUT_DTYPES.search(str(error))
        or func in BACKWARD_CALLS
        or name in ("__set__", "view", "set_")
        or all(tensor.dtype not in HALF_DTYPES for tensor in tensors)
        or jit_tracing_state()
        or (policy := policy_in_force()) is None
    ):
        return None
    rule = rules.in_place if rules.writes_in_place(name) else rules.to_float
    retry = rule(policy, func, args, kwargs)
    return None if retry[1] is args else retry


def _call_under_dynamo(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = rules.op_name(func)
    if name in _TAKE_FUNCTIONS:  # dynamo traces those inside this handler, where the mode is off
        args = tuple(_under_mode(arg) if i in _TAKE_FUNCTIONS[name] else arg for i, arg in enumerate(args))
        return func(*args, **kwargs)
    index = -1 if name in ("__get__", "__set__", "cpu") else _rule_index(func, process.rules_revision)
    if (index < 0 and kwargs.get("out") is None) or (policy := policy_in_force()) is None:
        return func(*args, **kwargs)
    rule = rules.promote if index < 0 else process.distinct_rules[index]
    func, args, kwargs = rule(policy, func, args, kwargs)
    result = func(*args, **kwargs)
    if name == "multi_head_attention_forward" and policy.by_lists and result[1] is not None:
        # Dynamo does not look inside, where eager runs the softmax in float32.
        return result[0], result[1].float() if result[1].dtype is policy.dtype else result[1]
    return result


def _under_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_torch_private.allow_side_effects, _with_mode, mode, function)


def _with_mode(wanted: CastMode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with wanted:
        return function(*args, **kwargs)


@_torch_private.constant_under_dynamo
def _rule_index(func: Any, revision: int) -> int:
    """A look-up that dynamo does not trace, or it would guard every key of the table."""
    rule = table.rule_of(func)
    return -1 if rule is None else process.distinct_rules.index(rule)


def _attention(func: Any, args: Args, kwargs: Kwargs) -> Call:
    func, args, kwargs = _by_rule(process.rules.get(func), func, args, kwargs)
    if kwargs.get("need_weights", True):  # the path with a softmax of its own
        func = functools.partial(_with_mode, mode, _torch_private.without_override_check(func))
    return func, args, kwargs


def _backward(func: Any, args: Args, kwargs: Kwargs) -> Call:
    return functools.partial(run_backward, func), args, kwargs


def run_backward(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A mode is off inside its own handler, but checkpoints recompute in there."""
    caller = BackwardCall(kwargs.get("create_graph", False))
    try:
        with placement.lifted():
            placement.install(CastMode(caller))
            try:
                return _torch_private.without_override_check(func)(*args, **kwargs)
            finally:
                uninstall()
    finally:
        caller.is_running = False


def _cpu(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """Old scripts count on float32 in `output.cpu()`; a file writer counts on the dtype that it saw."""
    if args[0].is_cpu or thread.export or is_tracing() or package_of(intercepted_frame(2)) in _SERIALISERS:
        return func, args, kwargs
    return _by_rule(process.rules.get(func), func, args, kwargs)


def _normalization(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """16-bit input with float32 weights is one op to torch, but exporters turn it into invalid ONNX."""
    func, args, kwargs = _by_rule(process.rules.get(func), func, args, kwargs)
    if args and args[0].dtype in HALF_DTYPES and is_tracing():  # noqa: SIM102
        if any(tensor.dtype is torch.float32 for tensor in tensors_in((*args, *kwargs.values()))):
            return functools.partial(_on_float32_input, func), args, kwargs
    return func, args, kwargs


def _on_float32_input(func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)


def _tracked_write(prepare: Any, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """The op bumps a version counter, but its replays in a CUDA graph will not."""
    if is_capturing_graph():
        cache.exclude(tensors_in(args[:1]))
    return (prepare or _unchanged)(func, args, kwargs)


def _untracked_write(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """The op writes, or hands out the means to write, without bumping a version counter."""
    if not is_tracing():
        lasting = func is Tensor.__dlpack__ or is_capturing_graph()
        (cache.exclude if lasting else cache.forget)(tensors_in((*args, *kwargs.values())))
    return func, args, kwargs


def _dtype_shortcut(args: Args, kwargs: Any) -> Args | None:
    return None if sys._getframe(2).f_code is _RNN_CHECK else args


def _dtype(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """A recurrent layer of any model compares dtypes before its op, which is about to cast both sides."""
    if intercepted_frame(2).f_code is _RNN_CHECK and args[0].dtype is torch.float32:
        policy = policy_in_force()
        if policy is not None and args[0].device.type in policy.device_types:
            return lambda _: policy.dtype, args, kwargs
    return func, args, kwargs


def _is_complex(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """The one sign that DataParallel gives before it replicates a module."""
    if (replicated := _torch_private.module_being_replicated(intercepted_frame(2))) is not None:
        replicas.expect_replicas(*replicated, mode)
    return func, args, kwargs


def _untracked_writers() -> Iterator[Any]:
    data: Any = Tensor.data
    yield from (data.__get__, data.__set__, Tensor.detach, torch.detach, Tensor.numpy, Tensor.__array__)
    yield from (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.set_, Tensor.__dlpack__)
    yield from (Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.share_memory_)
    yield from (getattr(torch, name) for name in dir(torch) if name.startswith("_fused_") and name[-1] == "_")
    for name in (
        "broadcast", "all_reduce", "all_reduce_coalesced", "reduce", "recv", "irecv", "scatter", "gather",
        "all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor", "all_to_all",
        "all_to_all_single",
    ):  # fmt: skip
        if hasattr(torch.distributed, name):
            yield getattr(torch.distributed, name)


_SPECIAL: dict[Any, Prepare] = {
    F.multi_head_attention_forward: _attention,
    Tensor.cpu: _cpu,
    Tensor.is_complex: _is_complex,
    Tensor.dtype.__get__: _dtype,  # type: ignore[attr-defined]
    **dict.fromkeys(table.NORMALIZATIONS, _normalization),
    **dict.fromkeys(BACKWARD_CALLS, _backward),
    **dict.fromkeys(_untracked_writers(), _untracked_write),
}
