"""Which policy holds at this point of the program: opt-outs, backward passes and checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import autocast_decrement_nesting, autocast_increment_nesting, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import traceback as fx_traceback
from torch.utils.data import get_worker_info

from apex import _torch_private
from apex._torch_private import (
    any_autocast_enabled,
    backward_pass_id,
    may_be_fx_tracing,
    may_be_in_checkpoint,
)
from apex._tracing import is_exporting, is_symbolic_tracing
from apex.amp.state import listed, process, thread


@dataclasses.dataclass(frozen=True)
class Policy:
    """How the listed ops are cast."""

    dtype: torch.dtype
    device_types: tuple[str, ...]
    by_lists: bool = True  # off: only an op whose operands are mixed is cast
    narrows: bool = True  # off: mixed products go to float32 too
    caching: bool = True
    allow_banned: bool = False
    verbose: bool = False

    @classmethod
    def for_cast_model(cls, dtype: torch.dtype) -> Policy:
        """For a 16-bit model whose buffers or kept modules bring float32 into its activations."""
        return cls(dtype, ("cpu", default_device_type()), by_lists=False, caching=False)

    @property
    def promoting_only(self) -> Policy:
        """For code that chose its own precision, but may be handed 16-bit tensors by ours."""
        return Policy(self.dtype, self.device_types, by_lists=False, narrows=False, caching=False)


def default_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def device_types(models: Iterable[nn.Module]) -> tuple[str, ...]:
    models = list(models)
    found = {param.device.type for model in models for param in model.parameters()}
    found = found or {buffer.device.type for model in models for buffer in model.buffers()}
    return tuple(sorted(found or {default_device_type()}))


@_torch_private.constant_under_dynamo
def follow_devices(model: nn.Module | None = None) -> None:
    """Have the policy follow this model, or else those that it was set for, to another device."""
    if (policy := process.policy) is not None and policy.by_lists:
        with _torch_private.without_function_modes():
            for moved in listed(process.policy_models) if model is None else [model]:
                weight = _torch_private.first_parameter(moved)
                if (
                    weight is not None
                    and weight.device.type not in policy.device_types
                    and not weight.is_meta
                ):
                    devices = device_types([moved, *listed(process.policy_models)])
                    process.policy = dataclasses.replace(policy, device_types=devices)


class Scope(NamedTuple):
    """All that decides the policy for an op, in a form that can be taken to another time or thread."""

    policy: Policy | None
    disabled: int
    opt_outs: int  # open blocks of `autocast(enabled=False)`
    forwards: int

    def in_force(self) -> Policy | None:
        policy = self.policy
        if policy is None or (self.disabled > 0 and policy.by_lists):
            return None
        for device_type in policy.device_types:
            if device_type != "meta" and torch.is_autocast_enabled(device_type):
                return None
        return policy.promoting_only if self.opt_outs > 0 else policy

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        earlier = thread.own_policy, thread.disabled, thread.outer_autocasts, thread.forwards
        thread.own_policy, thread.disabled, thread.forwards = (self.policy,), self.disabled, self.forwards
        thread.outer_autocasts = _autocast_depth() - self.opt_outs
        try:
            yield
        finally:
            thread.own_policy, thread.disabled, thread.outer_autocasts, thread.forwards = earlier


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Run a block of this thread without O1's casts. It nests, at any level or before `initialize`."""
    thread.disabled += 1
    try:
        if is_dynamo_compiling():
            # Dynamo's graph may be run under the mode again, and of all our opt-outs it records only this.
            with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu")):
                yield
        else:
            yield
    finally:
        thread.disabled -= 1


@contextlib.contextmanager
def overruled_by(policy: Policy | None) -> Iterator[None]:
    """Give this thread another policy than the process's."""
    earlier, thread.own_policy = thread.own_policy, (policy,)
    try:
        yield
    finally:
        thread.own_policy = earlier


def configured_policy() -> Policy | None:
    """The thread's own policy if it has one, else that of the latest `initialize`."""
    own = thread.own_policy
    return own[0] if own else process.policy


def policy_in_force() -> Policy | None:
    """The policy for an op that runs now, or None if it is to be left alone."""
    return (not is_dynamo_compiling() and plain_policy()) or current_scope().in_force()


def plain_policy() -> Policy | None:
    """The process's policy, unless anything may have a say in it."""
    autocast_increment_nesting()
    if (
        autocast_decrement_nesting() != thread.outer_autocasts
        or thread.disabled
        or thread.own_policy
        or thread.step_frame
        or any_autocast_enabled()
        or backward_pass_id() != -1
        or may_be_in_checkpoint()
        or may_be_fx_tracing()
        or get_worker_info()
    ):
        return None
    return process.policy


def current_scope() -> Scope:
    scope = Scope(configured_policy(), thread.disabled, _opt_out_blocks(), thread.forwards)
    if is_dynamo_compiling():
        return scope
    if is_symbolic_tracing() or get_worker_info() or _is_marked_as_cast() or is_in_foreign_step():
        return scope._replace(policy=None)
    in_backward = backward_pass_id() != -1
    if in_backward or may_be_in_checkpoint():
        recording, recomputed = _torch_private.checkpoints_on_stack()
        if (record := _record_to_replay(recomputed)) is not None:
            scope = record.replay()
        elif in_backward and recomputed is None:
            scope = _for_backward(scope)
        for checkpoint in recording:
            if not hasattr(checkpoint, "amp_record"):
                checkpoint.amp_record = _Record(scope)
    return scope


def marked_as_cast() -> contextlib.AbstractContextManager[Any]:
    """A strict torch.export traces dynamo's graph again, without the opt-outs. That pass must not cast."""
    return fx_traceback.annotate({"apex": "cast"})


def _is_marked_as_cast() -> bool:
    return is_exporting() and "apex" in fx_traceback.get_current_meta().get("custom", ())


def is_in_foreign_step() -> bool:
    """A step that raised ran no hook at its end, so the stack has to confirm it."""
    if thread.step_frame and all(frame is not thread.step_frame for frame, _ in traceback.walk_stack(None)):
        thread.step_frame = None
    return thread.step_frame is not None


def _autocast_depth() -> int:
    autocast_increment_nesting()
    return autocast_decrement_nesting()


@_torch_private.constant_under_dynamo
def note_model_entry() -> None:
    """An autocast block around the model, as in `autocast(enabled=args.native_amp)`, is no opt-out."""
    if thread.forwards == 0:
        thread.outer_autocasts = _autocast_depth()


@_torch_private.constant_under_dynamo
def _opt_out_blocks() -> int:
    depth = _autocast_depth()
    if depth < thread.outer_autocasts:
        thread.outer_autocasts = depth
    return depth - thread.outer_autocasts


class BackwardCall:
    """What autograd's workers need to know of the thread that called `backward`."""

    def __init__(self, creates_graph: bool) -> None:
        self.creates_graph = creates_graph
        self.policy, self.disabled = configured_policy(), thread.disabled
        self.is_running = True


def _for_backward(scope: Scope) -> Scope:
    """Gradient hooks and custom Functions chose their own precision."""
    policy, disabled = scope.policy, scope.disabled
    if (caller := thread.backward_caller) and caller.is_running:
        policy, disabled = caller.policy, disabled + caller.disabled
    return scope._replace(policy=policy, disabled=disabled, opt_outs=1)


class _Record:
    """The scope of the first op in a checkpoint's forward.

    The recomputation starts with the same op and opens the same blocks after it, so lining the two up there
    gives every later op the scope that it had in forward, whatever is open around the backward pass.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.pass_id: int | None = None
        self.offsets: list[int] = []

    def replay(self) -> Scope:
        counts = thread.disabled, _autocast_depth(), thread.forwards
        if self.pass_id != backward_pass_id():
            self.pass_id = backward_pass_id()
            self.offsets = [then - now for then, now in zip(self.scope[1:], counts, strict=True)]
        return Scope(self.scope.policy, *map(sum, zip(counts, self.offsets, strict=True)))


def _record_to_replay(recomputed: Any) -> _Record | None:
    if recomputed is not None:
        return getattr(recomputed, "amp_record", None)
    node = _torch_private.running_autograd_node()
    record: _Record | None = getattr(node, "amp_record", None)
    if record is None or _torch_private.is_reentrant_checkpoint(node) or record.pass_id == backward_pass_id():
        return record
    # Another library's checkpoint gives itself away by switching grad mode on inside backward.
    caller = thread.backward_caller
    creates_graph = caller and caller.is_running and caller.creates_graph
    return record if torch.is_grad_enabled() and not creates_graph else None
