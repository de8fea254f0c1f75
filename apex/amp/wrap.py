"""The function mode that casts around ops: in eager code, and under each tracer that may be watching.

No tracer ever meets a cached weight (`cache.is_usable`), and each of them records the casts as ops.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
from apex.amp.levels import HALF_DTYPES
from apex.amp.state import package_of, process, thread

__all__ = ["CastMode", "install", "installed", "is_installed", "is_tracing", "mode", "uninstall"]

BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_RNN_CHECK = torch.nn.RNNBase.check_input.__code__
_TAKE_FUNCTIONS = {"tag_activation_checkpoint": (0,), "cond": (1, 2)}  # at these positions
_SERIALISERS = ("torch", "onnx", "onnx_ir", "onnxscript", "safetensors")
_ABOUT_DTYPES = re.compile("Half|BFloat16|float16|dtype|scalar type|same type|precision", re.IGNORECASE)
_MOST_ROUTES = 10_000
# Torch's arithmetic promotes by itself, with the same result as a cast.
_ARITHMETIC = frozenset(
    spelling.format(name)
    for name in ("add", "sub", "mul", "div", "truediv", "eq", "ne", "lt", "le", "gt", "ge")
    for spelling in ("{}", "__{}__", "__r{}__")
)
# The ops that a model calls most. They do not warn, so they need not be called from the user's line.
_FREQUENT = _ARITHMETIC | {
    "__get__", "__getitem__", "__len__", "__matmul__", "__neg__", "__pow__", "addmm", "bmm", "cat", "chunk",
    "contiguous", "dim", "dropout", "embedding", "expand", "flatten", "float", "gelu", "is_floating_point",
    "layer_norm", "linear", "matmul", "mean", "neg", "numel", "permute", "pow", "relu", "reshape", "rsqrt",
    "sigmoid", "silu", "size", "split", "squeeze", "tanh", "transpose", "unsqueeze", "view",
}  # fmt: skip


class Route(NamedTuple):
    """What the mode does about one function."""

    prepare: Callable[[Any, Args, Kwargs], Call] | None
    is_frequent: bool


class CastMode(placement.CastingMode):
    """Applies the policy in force to each op that has a rule. It holds no state of its own."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return _call_under_dynamo(func, args, kwargs or {})
        prepare, is_frequent = process.routes.get(func) or _find_route(func)
        call = func
        try:
            if not (forward_grad_enabled() or torch.is_inference_mode_enabled()):
                prepare = functools.partial(_inside_function, prepare)
            if prepare is not None:
                call, args, kwargs = prepare(func, args, kwargs or {})
            try:
                if is_frequent:
                    return call(*args, **kwargs) if kwargs else call(*args)
                return call_from(intercepted_frame(), call, args, kwargs or {})
            except RuntimeError as error:
                if (widened := _for_second_try(error, func, args, kwargs or {})) is None:
                    raise
            return call_from(intercepted_frame(), *widened)
        except Exception as error:
            hide_our_frames(error)
            raise


class _BackwardMode(CastMode):
    """Torch hands a thread's modes to autograd's workers, so this one can bring the caller's scope along."""

    def __init__(self, caller: BackwardCall) -> None:
        self.caller = caller

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if not is_dynamo_compiling():
            thread.backward_caller = self.caller
        return super().__torch_function__(func, types, args, kwargs)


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


def _find_route(func: Any) -> Route:
    name, rule = rules.op_name(func), table.rule_of(func)
    prepare: Any = _SPECIAL.get(func)
    if prepare is None and rule is not None:
        is_arithmetic = name in _ARITHMETIC and rule is rules.promote
        prepare = _arithmetic if is_arithmetic else functools.partial(_by_rule, rule)
    if prepare is not _untracked_write and rules.writes_in_place(name):
        prepare = functools.partial(_tracked_write, prepare)
    route = Route(prepare, name in _FREQUENT)
    if len(process.routes) < _MOST_ROUTES:  # a program may make overridable functions on the fly
        process.routes[func] = route
    return route


def _by_rule(rule: Rule | None, func: Any, args: Args, kwargs: Kwargs) -> Call:
    if rule is None or (policy := policy_in_force()) is None:
        return func, args, kwargs
    return rule(policy, func, args, kwargs)


def _arithmetic(func: Any, args: Args, kwargs: Kwargs) -> Call:
    if len(args) == 2 and not kwargs:
        first, second = args
        if not (isinstance(first, Tensor) and isinstance(second, Tensor)) or first.dtype is second.dtype:
            return func, args, kwargs
        if type(first) is Tensor and first.dim() and second.dim() and not jit_tracing_state():
            return func, args, kwargs
    return _by_rule(rules.promote, func, args, kwargs)


def _inside_function(prepare: Any, func: Any, args: Args, kwargs: Kwargs) -> Call:
    if (cast := decorators.cast_for_late_function(args, kwargs)) is not None:
        return func, *cast
    return (func, args, kwargs) if prepare is None else prepare(func, args, kwargs)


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
    if index < 0 or (policy := policy_in_force()) is None:
        return func(*args, **kwargs)
    func, args, kwargs = process.distinct_rules[index](policy, func, args, kwargs)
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
            placement.install(_BackwardMode(caller))
            try:
                return _torch_private.without_override_check(func)(*args, **kwargs)
            finally:
                uninstall()
    finally:
        caller.is_running = False


def _cpu(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """Old scripts count on float32 in `output.cpu()`; a file writer counts on the dtype that it saw."""
    if args[0].is_cpu or thread.export or is_tracing() or package_of(_op_frame()) in _SERIALISERS:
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
    return (func, args, kwargs) if prepare is None else prepare(func, args, kwargs)


def _untracked_write(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """The op writes, or hands out the means to write, without bumping a version counter."""
    if not is_tracing():
        lasting = func is Tensor.__dlpack__ or is_capturing_graph()
        (cache.exclude if lasting else cache.forget)(tensors_in((*args, *kwargs.values())))
    return func, args, kwargs


def _dtype(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """A recurrent layer of any model compares dtypes before its op, which is about to cast both sides."""
    if _op_frame().f_code is _RNN_CHECK and args[0].dtype is torch.float32:
        policy = policy_in_force()
        if policy is not None and args[0].device.type in policy.device_types:
            return lambda _: policy.dtype, args, kwargs
    return func, args, kwargs


def _is_complex(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """The one sign that DataParallel gives before it replicates a module."""
    if (replicated := _torch_private.module_being_replicated(_op_frame())) is not None:
        replicas.expect_replicas(*replicated, mode)
    return func, args, kwargs


def _op_frame() -> Any:
    frame: Any = intercepted_frame(3)
    while frame.f_globals is globals():
        frame = frame.f_back
    return frame


def _untracked_writers() -> Iterator[Any]:
    data: Any = Tensor.data
    yield from (data.__get__, data.__set__, Tensor.detach, torch.detach, Tensor.numpy, Tensor.__array__)
    yield from (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.set_, Tensor.__dlpack__)
    yield from (Tensor.apply_, Tensor.map_, Tensor.map2_)
    yield from (getattr(torch, name) for name in dir(torch) if name.startswith("_fused_") and name[-1] == "_")
    for name in (
        "broadcast", "all_reduce", "all_reduce_coalesced", "reduce", "recv", "irecv", "scatter", "gather",
        "all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor", "all_to_all",
        "all_to_all_single",
    ):  # fmt: skip
        if hasattr(torch.distributed, name):
            yield getattr(torch.distributed, name)


_SPECIAL: dict[Any, Callable[[Any, Args, Kwargs], Call]] = {
    F.multi_head_attention_forward: _attention,
    Tensor.cpu: _cpu,
    Tensor.is_complex: _is_complex,
    Tensor.dtype.__get__: _dtype,  # type: ignore[attr-defined]
    **dict.fromkeys(table.NORMALIZATIONS, _normalization),
    **dict.fromkeys(BACKWARD_CALLS, _backward),
    **dict.fromkeys(_untracked_writers(), _untracked_write),
}
