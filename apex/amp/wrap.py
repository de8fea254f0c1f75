"""The function mode that casts around ops: in eager code, and under each tracer that may be watching.

No tracer ever meets a cached weight (`cache.is_usable`), and each of them records the casts as ops.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.compiler import is_dynamo_compiling

from apex._nested import tensors_in
from apex._torch import autograd as torch_autograd
from apex._torch import modes
from apex._torch.dynamo import only_inlined_by_dynamo
from apex._torch.modes import without_override_check
from apex._torch.tracers import in_functorch_transform
from apex._tracing import is_tracing
from apex.amp.casting import (
    compiled,
    decorators,
    placement,
    recomputation,
    rules,
    scope,
    switch,
    table,
    writes,
)
from apex.amp.casting.callsite import call_from, hide_our_frames, intercepted_frame
from apex.amp.casting.placement import uninstall
from apex.amp.casting.rules import Args, Call, Kwargs, Rule
from apex.amp.casting.shortcuts import Shortcut, as_it_is, shortcut_for
from apex.amp.levels import HALF_DTYPES
from apex.amp.state import package_of, process, thread
from apex.optimizers.watching import masters_of

__all__ = ["CastMode", "install", "installed", "is_installed", "is_tracing", "mode", "uninstall"]

BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_DTYPE_CHECKS = ("check_input", "_validate_sdpa_input")  # of torch's recurrent layers and flex_attention
_SERIALISERS = ("torch", "onnx", "onnx_ir", "onnxscript", "safetensors")
_MOST_ROUTES = 10_000
Prepare = Callable[[Any, Args, Kwargs], Call]


class CastMode(placement.CastingMode):
    """Applies the policy in force to each op that has a rule. Each op runs once."""

    def __init__(self, only_recomputes: bool = False) -> None:
        self.only_recomputes = only_recomputes  # torch hands a thread's modes to autograd's workers

    @only_inlined_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return compiled.call(func, args, kwargs or {})
        shortcut, prepare = process.routes.get(func) or _find_route(func)
        try:
            if kwargs and kwargs.get("out") is not None:
                shortcut, prepare = None, prepare or _with_out
            if shortcut is as_it_is:
                return func(*args, **kwargs) if kwargs else func(*args)
            if not (
                torch_autograd.forward_grad_enabled() or thread.policy or torch.is_inference_mode_enabled()
            ):
                late = decorators.cast_for_late_function(args, kwargs or {})
                if late is not None:
                    return func(*late[0], **late[1])
            if shortcut is not None and (cast := shortcut(args, kwargs)) is not None:
                return func(*cast, **kwargs) if kwargs else func(*cast)
            if prepare in _RUN_USERS_CODE:
                return call_from(intercepted_frame(), *prepare(func, args, kwargs or {}))
            if prepare is not None and (thread.level or not self.only_recomputes):
                func, args, kwargs = prepare(func, args, kwargs or {})
            if switch.ours() is None:
                return call_from(intercepted_frame(), func, args, kwargs or {})
            with modes.without_autocast():
                return call_from(intercepted_frame(), func, args, kwargs or {})
        except Exception as error:
            hide_our_frames(error)
            raise


mode = placement.casting_mode = CastMode()


def is_installed() -> bool:
    return placement.installed_mode() is not None


def install() -> None:
    placement.install(mode)


@contextlib.contextmanager
def installed(wanted: bool) -> Iterator[bool]:
    """Run a block with the mode on or off in this thread. Yields whether it was on."""
    earlier = uninstall()
    if wanted:
        placement.install(earlier or mode)
    try:
        yield earlier is not None
    finally:
        uninstall() if earlier is None else placement.install(earlier)


def _find_route(func: Any) -> tuple[Shortcut | None, Prepare | None]:
    """What the mode does about a function: in the usual case, and in any other."""
    name, rule = rules.op_name(func), table.rule_of(func)
    prepare = _grad_mode if name == "_set_grad_enabled" else _SPECIAL.get(func)
    shortcut = shortcut_for(name, rule) if prepare is None else _dtype_shortcut if prepare is _dtype else None
    if prepare is None and rule is not None:
        prepare = functools.partial(_by_rule, rule)
    if len(process.routes) < _MOST_ROUTES:  # a program may make overridable functions on the fly
        process.routes[func] = shortcut, prepare
    return shortcut, prepare


def _by_rule(rule: Rule | None, func: Any, args: Args, kwargs: Kwargs) -> Call:
    if rule is None or (policy := scope.policy_in_force()) is None:
        return func, args, kwargs
    return rule(policy, func, args, kwargs)


def _with_out(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """Most ops want `out` to have the dtype of their operands."""
    return _by_rule(rules.promote, func, args, kwargs)


def _attention(func: Any, args: Args, kwargs: Kwargs) -> Call:
    func, args, kwargs = _by_rule(process.rules.get(func), func, args, kwargs)
    if kwargs.get("need_weights", True):  # the path with a softmax of its own
        return functools.partial(compiled.with_mode, without_override_check(func)), args, kwargs
    return functools.partial(_without_autocast, func) if switch.ours() else func, args, kwargs


def _without_autocast(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    with modes.without_autocast():
        return func(*args, **kwargs)


def _backward(func: Any, args: Args, kwargs: Kwargs) -> Call:
    return functools.partial(run_backward, func), args, kwargs


def run_backward(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A mode is off inside its own handler, but checkpoints recompute in there."""
    if func is Tensor.backward:  # or the mode would be asked again, outside the caller's `disable_casts`
        func, kwargs["grad_tensors"] = torch.autograd.backward, kwargs.pop("gradient", None)
    if func is torch.autograd.backward:
        _announce_inner_pass(func, args, kwargs)
        if (inputs := kwargs.get("inputs")) is not None:  # a master's gradient arrives at its weight
            inputs = inputs.values() if isinstance(inputs, dict) else inputs
            inputs = [inputs] if isinstance(inputs, (Tensor, GradientEdge)) else [*inputs]
            kwargs["inputs"] = [*inputs, *(master.param for master in masters_of(inputs) if master)]
    earlier = scope.outside(CastMode(only_recomputes=thread.disabled))
    try:
        with _for_batched_gradients() if in_functorch_transform() else contextlib.nullcontext():
            return without_override_check(func)(*args, **kwargs)
    finally:
        scope.leave(earlier)


def _announce_inner_pass(func: Any, args: Args, kwargs: Kwargs) -> Call:
    if (listener := getattr(torch_autograd.running_node(), "amp_on_inner_pass", None)) is not None:
        listener(args[0])
    return func, args, kwargs


def _for_batched_gradients() -> Any:
    from apex._torch.dispatch import BatchNormsInOneDtype

    return BatchNormsInOneDtype()


def _grad_mode(func: Any, args: Args, kwargs: Kwargs) -> Call:
    recomputation.follow_grad_mode(intercepted_frame(2))
    return func, args, kwargs


def _cpu(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """Old scripts count on float32 in `output.cpu()`; a file writer counts on the dtype that it saw."""
    if args[0].is_cpu or thread.export or is_tracing() or package_of(intercepted_frame(2)) in _SERIALISERS:
        return func, args, kwargs
    return _by_rule(process.rules.get(func), func, args, kwargs)


def _normalization(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """16-bit input with float32 weights is one op to torch, but not to exporters or to vmap."""
    func, args, kwargs = _by_rule(process.rules.get(func), func, args, kwargs)
    if args and args[0].dtype in HALF_DTYPES and (is_tracing() or in_functorch_transform()):  # noqa: SIM102
        if any(tensor.dtype is torch.float32 for tensor in tensors_in((*args, *kwargs.values()))):
            return functools.partial(_on_float32_input, func), args, kwargs
    return func, args, kwargs


def _on_float32_input(func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)


def _dtype_shortcut(args: Args, kwargs: Any) -> Args | None:
    return None if sys._getframe(2).f_code.co_name in _DTYPE_CHECKS else args


def _dtype(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """torch compares dtypes before an op whose rule is about to make them equal."""
    if (
        args[0].dtype in HALF_DTYPES
        and package_of(intercepted_frame(2)) == "torch"
        and scope.policy_in_force()
    ):
        return lambda _: torch.float32, args, kwargs
    return func, args, kwargs


def _set_grad(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """A tracer's fake copy of a 16-bit weight gets its float32 gradient, but not the leave to have one."""
    if type(args[0]).__name__ == "FakeTensor" and args[1] is not None and args[1].dtype is not args[0].dtype:
        args[0].grad_dtype = None
    return func, args, kwargs


def _may_resize(func: Any, args: Args, kwargs: Kwargs) -> Call:
    if process.copies and type(args[0]) in (Tensor, torch.nn.Parameter) and not is_tracing():
        with contextlib.suppress(RuntimeError, NotImplementedError):  # sparse and batched ones have none
            writes.unwatch(args[0].untyped_storage())
    return func, args, kwargs


def _zero(func: Any, args: Args, kwargs: Kwargs) -> Call:
    """A gradient that has been cleared is no longer a scaled one."""
    for tensor in tensors_in(args):
        vars(tensor).pop("_amp_scaled", None)
    return func, args, kwargs


_RUN_USERS_CODE = (_attention, _backward, _grad_mode)
_SPECIAL: dict[Any, Prepare] = {
    F.multi_head_attention_forward: _attention,
    Tensor.cpu: _cpu,
    Tensor.grad.__set__: _set_grad,  # type: ignore[union-attr]
    Tensor.dtype.__get__: _dtype,  # type: ignore[attr-defined]
    **dict.fromkeys(table.NORMALIZATIONS, _normalization),
    **dict.fromkeys(BACKWARD_CALLS, _backward),
    **dict.fromkeys((Tensor.zero_, torch._foreach_zero_), _zero),
    **dict.fromkeys((Tensor.untyped_storage, Tensor.storage, Tensor.resize_, Tensor.resize_as_), _may_resize),
}
if torch.__version__ < "2.11":  # no mode sees `autograd.backward`, but a checkpoint asks this of its outputs
    _SPECIAL[Tensor.requires_grad.__get__] = _announce_inner_pass  # type: ignore[attr-defined]
