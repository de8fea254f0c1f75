"""Which policy holds at this point of the program: opt-outs, backward passes and checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import traceback as fx_traceback
from torch.utils.data import get_worker_info

from apex import _torch_private
from apex._tracing import is_symbolic_tracing
from apex.amp.state import Policy, process, thread


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Run a block of this thread without O1's casts. It nests, at any level or before `initialize`."""
    thread.disabled += 1
    try:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo's graph may be run under the mode again, and of all our opt-outs it records only this.
            with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu")):
                yield
        else:
            yield
    finally:
        thread.disabled -= 1


def configured_policy() -> Policy | None:
    """The policy of `export_mode` if that sets one, else that of the latest `initialize`."""
    if thread.export_precision is None and thread.export_policy is None:
        return process.policy
    return thread.export_policy


def policy_in_force() -> Policy | None:
    """The policy for an op that runs now, or None if it is to be left alone."""
    policy = configured_policy()
    if torch.compiler.is_dynamo_compiling():
        return _apply_opt_outs(policy, thread.disabled, _opt_out_blocks())
    if is_symbolic_tracing() or get_worker_info() is not None or _is_marked_as_cast():
        return None
    disabled, blocks = thread.disabled, _opt_out_blocks()
    in_backward = _torch_private.backward_pass_id() != -1
    if in_backward or _torch_private.may_be_in_checkpoint():
        recording, recomputed = _torch_private.checkpoints_on_stack()
        if (record := _record_to_replay(recomputed)) is not None:
            policy, disabled, blocks = record.replay()
        elif in_backward and recomputed is None and policy is not None:
            policy = policy.promoting_only
        for checkpoint in recording:
            if not hasattr(checkpoint, "amp_record"):
                checkpoint.amp_record = _Record(policy, disabled, blocks)
    return _apply_opt_outs(policy, disabled, blocks)


def marked_as_cast() -> contextlib.AbstractContextManager[Any]:
    """A strict torch.export traces dynamo's graph again, without the opt-outs. That pass must not cast."""
    return (
        fx_traceback.annotate({"apex": "cast"}) if torch.compiler.is_exporting() else contextlib.nullcontext()
    )


def _is_marked_as_cast() -> bool:
    return torch.compiler.is_exporting() and "apex" in fx_traceback.get_current_meta().get("custom", ())


def _apply_opt_outs(policy: Policy | None, disabled: int, autocast_blocks: int) -> Policy | None:
    if policy is None or disabled > 0:
        return None
    for device_type in policy.device_types:
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            return None
    return policy.promoting_only if autocast_blocks > 0 else policy


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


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


@dataclasses.dataclass
class _Record:
    """The scope of the first op in a checkpoint's forward.

    The recomputation starts with the same op and opens the same blocks after it, so lining the two up there
    gives every later op the scope that it had in forward, whatever is open around the backward pass.
    """

    policy: Policy | None
    disabled: int
    blocks: int
    pass_id: int | None = None
    disabled_offset: int = 0
    blocks_offset: int = 0

    def replay(self) -> tuple[Policy | None, int, int]:
        disabled, depth, pass_id = thread.disabled, _autocast_depth(), _torch_private.backward_pass_id()
        if self.pass_id != pass_id:
            self.pass_id = pass_id
            self.disabled_offset, self.blocks_offset = self.disabled - disabled, self.blocks - depth
        return self.policy, disabled + self.disabled_offset, depth + self.blocks_offset


class _BackwardCall:
    creates_graph = False


@contextlib.contextmanager
def backward_call(create_graph: bool) -> Iterator[None]:
    earlier, _BackwardCall.creates_graph = _BackwardCall.creates_graph, create_graph
    try:
        yield
    finally:
        _BackwardCall.creates_graph = earlier


def _record_to_replay(recomputed: Any) -> _Record | None:
    if recomputed is not None:
        return getattr(recomputed, "amp_record", None)
    node = _torch_private.running_autograd_node()
    record: _Record | None = getattr(node, "amp_record", None)
    if record is None or _torch_private.is_reentrant_checkpoint(node):
        return record
    # Another library's checkpoint gives itself away by switching grad mode on inside backward.
    started = record.pass_id == _torch_private.backward_pass_id()
    return record if started or (torch.is_grad_enabled() and not _BackwardCall.creates_graph) else None
