"""Gives what a backward pass recomputes the scope that it had in the forward pass.

torch's checkpoints keep autocast's switch, but not whether they ran in a model or under `disable_casts`.
Other libraries' are custom Functions that may keep nothing, and recompute under `torch.enable_grad`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from apex._torch import autograd as torch_autograd
from apex._torch.autograd import checkpoint_behind, running_functions
from apex._torch.dynamo import passed_over_by_dynamo
from apex.amp.casting import placement, switch
from apex.amp.casting.policies import default_device_type
from apex.amp.state import thread


class Record:
    """A scope for another time or thread, where other autocast blocks may be open around it."""

    def __init__(self) -> None:
        self.first_opt_outs = switch.opt_outs()
        self.is_replaying = False
        self.take()

    def take(self) -> None:
        self.depth = thread.level + switch.autocast_depth()
        switches = switch.read_switches(list({"cpu", default_device_type()}))
        self.scope = switch.Scope(thread.policy, thread.disabled, thread.level + 1, -1, switches)

    def replay(self, mode: placement.CastingMode | None = None) -> switch.Scope:
        thread.replayed = self
        return switch.exchange(self.scope._replace(mode=mode))


def observe() -> None:
    """Before an op is cast, and before the scope changes."""
    if thread.replayed is not None:
        if thread.outer_autocasts < 0:  # this is the op that came first in the forward pass too
            thread.outer_autocasts = switch.autocast_depth() - thread.replayed.first_opt_outs
        thread.replayed = None
    if not is_observed(hooks := torch_autograd.saved_tensors_hooks(False)):
        if (checkpoint := checkpoint_behind(hooks[0])) is not None:
            checkpoint.recompute_fn = functools.partial(_recompute, Record(), checkpoint.recompute_fn)
        if getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
            hooks[0].amp_observed = True
    for context in running_functions():
        if (record := getattr(context, "amp_record", None)) is None:
            context.amp_record = Record()
        elif thread.level + switch.autocast_depth() < record.depth:  # its first op was in a block of its own
            record.take()


def is_observed(hooks: Any) -> bool:
    return hooks is None or hasattr(hooks[0], "amp_observed")


@passed_over_by_dynamo
def _recompute(record: Record, function: Callable[..., Any], /, *args: Any) -> Any:
    earlier = record.replay(placement.installed_mode() or placement.casting_mode)
    try:
        return function(*args)
    finally:
        switch.exchange(earlier)


def follow_grad_mode(caller: FrameType) -> None:
    """For the frame that sets the grad mode. In a Function's backward, a block that enables it recomputes."""
    record = getattr(torch_autograd.running_node(), "amp_record", None)
    block = record and caller.f_locals.get("self")
    if record is None or not (type(block) is torch.enable_grad or getattr(block, "mode", None) is True):
        return
    if caller.f_code.co_name == "__enter__" and not record.is_replaying:
        record.is_replaying, vars(block)["amp_earlier"] = True, record.replay()
    elif caller.f_code.co_name == "__exit__" and "amp_earlier" in vars(block):
        record.is_replaying = False
        switch.exchange(vars(block).pop("amp_earlier"))
