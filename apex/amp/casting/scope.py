"""Entering and leaving scopes, and the policy that holds for an op."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import autocast_decrement_nesting, autocast_increment_nesting
from torch.compiler import is_dynamo_compiling
from torch.fx import traceback as fx_traceback
from torch.utils.data import get_worker_info

from apex import _autocast
from apex._torch import autograd as torch_autograd
from apex._torch import modes
from apex._torch.dynamo import after_tracing, constant_under_dynamo, only_inlined_by_dynamo
from apex._torch.tracers import is_plain_eager
from apex._tracing import is_exporting, is_symbolic_tracing
from apex.amp.casting import placement, policies, recomputation, switch
from apex.amp.casting.policies import Policy, default_device_type
from apex.amp.casting.switch import Scope
from apex.amp.state import is_running, process, thread


@only_inlined_by_dynamo
def enter(policy: Policy | None, is_model: bool = False, disable: bool = False, mode: Any = None) -> Scope:
    """Begin a module's call, or with no policy a block of the same module. Returns what `leave` takes."""
    recomputation.observe()
    blocks, outer = switch.opt_outs(), thread.outer_autocasts
    if is_model and thread.policy is None:  # as in `with autocast(enabled=args.native_amp): model(x)`
        thread.around_model, blocks, outer = blocks, 0, outer + blocks
    policy, disabled = policy or thread.policy, thread.disabled or disable
    switches = _switched_off()
    was_ours = bool(switches)
    if policy is not None and switch.has_switch(policy, disabled):
        theirs = set() if was_ours else switch.autocast_dtypes(policy) - {None}
        is_opted_out = blocks > 0 or switch.has_switch(thread.policy, False)
        if was_ours or (theirs == {policy.dtype} if theirs else not is_opted_out):
            switches |= {d: (d, True, policy.dtype) for d in switch.switch_devices(policy)}
            outer = switch.autocast_depth()
    return switch.exchange(Scope(policy, disabled, thread.level + 1, outer, (*switches.values(),), mode))


leave = only_inlined_by_dynamo(switch.exchange)


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Run a block of this thread without O1's casts. It nests, at any level or before `initialize`."""
    if is_dynamo_compiling():
        with traced(None, False, True):
            yield
    else:
        earlier = enter(None, disable=True)
        try:
            yield
        finally:
            leave(earlier)


@contextlib.contextmanager
def traced(policy: Any, is_model: bool, disable: bool) -> Iterator[None]:
    """A scope while dynamo traces. The graph gets the casts, and of the scope only that they are done."""
    enter_traced(policy, is_model, disable, thread.real_scope)
    _before_mark()
    with marked_as_cast():
        _past_mark()
        yield
        leave_traced()
    leave_traced()


@constant_under_dynamo
def enter_traced(policy: Any, is_model: bool, disable: bool, guard: Any) -> None:
    """It changes the real state, which dynamo reads, and leaves nothing in the graph."""
    if not thread.traced_scopes:
        after_tracing(_leave_traced_scopes)
    thread.traced_scopes.append(None)
    thread.traced_scopes[-1] = enter(policy and Policy(*policy), is_model, disable)


@constant_under_dynamo
def _before_mark() -> None:
    switches = switch.read_switches(list({"cpu", default_device_type()}))
    outer = thread.outer_autocasts + (not torch.compiler.is_exporting())
    thread.traced_scopes.append(Scope(thread.policy, thread.disabled, thread.level, outer, switches))


@constant_under_dynamo
def _past_mark() -> None:
    """Its block is no opt-out, and leaves the switch as it was."""
    thread.traced_scopes[-1] = leave(thread.traced_scopes[-1])


@constant_under_dynamo
def leave_traced() -> None:
    leave(thread.traced_scopes[-1])
    thread.traced_scopes.pop()


def _leave_traced_scopes() -> None:
    while thread.traced_scopes:
        leave_traced()


def marked_as_cast() -> contextlib.AbstractContextManager[Any]:
    """Dynamo's graph may be run under the mode again, and even with autocast enabled for amp."""
    if is_exporting():
        return fx_traceback.annotate({"apex": "cast"})
    device_type, is_users = _block_for_graph()
    return torch.autocast(device_type, enabled=is_users)


@constant_under_dynamo
def _block_for_graph() -> tuple[str, bool]:
    device_type = switch.switch_devices(thread.real_scope[0])[-1] if is_really_switched() else "cpu"
    return device_type, _autocast.users_dtype(device_type) is not None


@constant_under_dynamo
def is_really_switched() -> bool:
    """Whether the frame that dynamo traces runs in an eager call, as it does after a graph break."""
    return switch.has_switch(*thread.real_scope)


def outside(mode: Any = False) -> Scope:
    """For a backward pass or a step, which belongs to no model. Returns what `leave` takes."""
    return switch.exchange(Scope(None, False, 0, thread.outer_autocasts, (*_switched_off().values(),), mode))


def _switched_off() -> dict[str, switch.Switch]:
    policy = switch.ours()
    return {} if policy is None else {d: (d, False, policy.dtype) for d in switch.switch_devices(policy)}


def policy_in_force() -> Policy | None:
    """The policy for an op that runs now, or None if it is to be left alone."""
    if not is_dynamo_compiling():
        return plain_policy() or _policy_in_force()
    name = _traced_policy(thread.real_scope, process.policy)
    return getattr(policies.by_name, name) if name else None


@constant_under_dynamo
def _traced_policy(*guards: Any) -> str:
    return "" if (policy := _policy_in_force()) is None else policies.name_of(policy)


def plain_policy() -> Policy | None:
    """That of the running model in eager code, unless anything else may have a say."""
    policy = thread.policy
    autocast_increment_nesting()
    if (
        autocast_decrement_nesting() != thread.outer_autocasts
        or policy is None
        or thread.disabled
        or modes.any_autocast_enabled() is not policy.has_switch
        or not (torch_autograd.forward_grad_enabled() or torch.is_inference_mode_enabled())
        or ((hooks := torch_autograd.saved_tensors_hooks(False)) and not recomputation.is_observed(hooks))
        or not is_plain_eager()
    ):
        return None
    return policy


def _policy_in_force() -> Policy | None:
    recomputation.observe()
    policy = thread.policy or switch.ours() or _policy_outside()
    if policy is None or is_symbolic_tracing() or _is_marked_as_cast():
        return None
    dtypes = switch.autocast_dtypes(policy)
    if switch.has_switch(policy, thread.disabled):
        return policy if dtypes == {policy.dtype} else policy.promoting_only if None in dtypes else None
    if dtypes != {None}:  # the user's block decides
        return None
    if thread.disabled and policy.widens:
        return policy.promoting_only if policy.narrows_mixed else None
    blocks = switch.opt_outs()
    if thread.policy is None:
        thread.around_model = min(thread.around_model, blocks)
        blocks -= thread.around_model
    return policy.promoting_only if blocks > 0 else policy


def _policy_outside() -> Policy | None:
    if thread.step_frame is not None and not is_running(thread.step_frame):  # one that raised ran no hook
        thread.step_frame = None
    if process.policy is None or thread.step_frame is not None or get_worker_info():
        return None
    if thread.level == 0 and torch_autograd.backward_pass_id() != -1:  # a hook or a Function chose its own
        return process.policy.promoting_only
    return process.policy


def _is_marked_as_cast() -> bool:
    is_second_pass = is_exporting() and not thread.traced_scopes
    return is_second_pass and "apex" in fx_traceback.get_current_meta().get("custom", ())


@contextlib.contextmanager
def unhindered(mode: Any = False) -> Iterator[Any]:
    """For work on weights and gradients, in which amp has no say. Yields the mode that was on."""
    earlier = outside(mode)
    try:
        yield earlier.mode
    finally:
        leave(earlier)


def add_policy(policy: Policy) -> None:
    """What a model with this policy gives out needs care outside it too, in this thread from now on."""
    with process.lock:
        process.policy = policy.outside(process.policy)
    if thread.policy is None and not torch.compiler.is_compiling():
        placement.install(placement.casting_mode)
