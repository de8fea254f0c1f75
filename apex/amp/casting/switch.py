"""A thread's scope, and autocast's switch, by which torch and libraries learn that amp is casting."""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeGuard

import torch
from torch import autocast_decrement_nesting, autocast_increment_nesting

from apex import _autocast
from apex._torch import autograd as torch_autograd
from apex.amp.casting import placement
from apex.amp.casting.policies import Policy
from apex.amp.state import thread

Switch = tuple[str, bool, torch.dtype]


class Scope(NamedTuple):
    """All that decides how an op is cast, in a form that can be taken to another time or thread."""

    policy: Policy | None  # None outside every model
    disabled: bool  # by `disable_casts`
    level: int  # how many scopes lie around it
    outer_autocasts: int  # autocast blocks that were open when it began, and so are no opt-outs
    switches: tuple[Switch, ...] = ()
    mode: placement.CastingMode | bool | None = None  # False for none, and None for the one that is there


def exchange(scope: Scope) -> Scope:
    """Make this the thread's scope, and return the one that puts everything back."""
    switches, mode = read_switches([device for device, _, _ in scope.switches]), None
    # Not with `torch.autocast`, which would leave a node in an exported graph.
    for device, enabled, dtype in scope.switches:
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    if scope.switches:
        torch.clear_autocast_cache()  # TorchScript functions and extensions fill it
    if scope.mode is not None:
        mode = placement.uninstall() or False
        if not isinstance(scope.mode, bool):
            placement.install(scope.mode)
    earlier = Scope(thread.policy, thread.disabled, thread.level, thread.outer_autocasts, switches, mode)
    thread.policy, thread.disabled, thread.level, thread.outer_autocasts = scope[:4]
    _autocast.thread.amps_dtype = scope.policy.dtype if has_switch(scope.policy, scope.disabled) else None
    if not thread.traced_scopes:
        thread.real_scope = scope[:2]
    return earlier


def has_switch(policy: Policy | None, disabled: bool) -> TypeGuard[Policy]:
    return policy is not None and policy.has_switch and not disabled


def read_switches(device_types: list[str] | tuple[str, ...]) -> tuple[Switch, ...]:
    return tuple([(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in device_types])


@functools.cache
def switch_devices(policy: Policy) -> tuple[str, ...]:
    """The meta device has no switch, and follows the CPU's."""
    return tuple({d if torch.amp.is_autocast_available(d) else "cpu": None for d in policy.device_types})


def autocast_dtypes(policy: Policy) -> set[torch.dtype | None]:
    """On the policy's devices, with None where autocast is off."""
    return {
        torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in switch_devices(policy)
    }


def ours() -> Policy | None:
    """The policy for which autocast is enabled, if any. amp has to keep autocast's own lists from each op."""
    policy, disabled = thread.policy, thread.disabled
    if not thread.level and torch_autograd.backward_pass_id() != -1:  # `custom_bwd` brings the switch back
        record = getattr(torch_autograd.running_node(), "amp_record", None)
        policy, disabled = (None, False) if record is None else record.scope[:2]
    return policy if has_switch(policy, disabled) and policy.dtype in autocast_dtypes(policy) else None


def autocast_depth() -> int:
    autocast_increment_nesting()
    return autocast_decrement_nesting()


def opt_outs() -> int:
    """How many autocast blocks have been opened in this scope."""
    depth = autocast_depth()
    thread.outer_autocasts = min(thread.outer_autocasts, depth)
    return depth - thread.outer_autocasts
