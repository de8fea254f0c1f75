"""`scale_loss`, and the weights whose gradients it leaves unscaled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from apex._torch import modes
from apex._tracing import is_capturing_graph, never_compiled
from apex.amp.scaler import LossScaler
from apex.amp.state import process
from apex.amp.training import buffers, ranks, sharding
from apex.amp.training.bystanders import find_bystanders, mark_as_scaled
from apex.amp.training.stash import Stash, find_stash, wrapped_optimizers


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield the scaled loss to call `backward` on. On exit the optimizers' gradients are unscaled.

    If one of them is not finite, the scale drops and each optimizer skips its next step.

        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    `optimizers` is one or a list. `loss_id` picks one of `initialize`'s `num_losses` scales. `delay_unscale`
    leaves the gradients scaled for a later pass to add to. `delay_overflow_check` leaves the scale and the
    skipping to the caller. `model` is ignored.
    """
    given = optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]
    if not hasattr(process, "opt_properties"):
        raise RuntimeError("amp.scale_loss needs model, optimizer = amp.initialize(model, optimizer) first.")
    if not (process.opt_properties.enabled or any(map(find_stash, given))):
        yield loss
        return
    stashes = list(dict.fromkeys(map(_stash_of, given)))
    # Of optimizers from several calls of `initialize`, the one that needs a scale most decides.
    choices = [stash.scalers for stash in stashes] or [process.loss_scalers]
    scalers = max(choices, key=lambda choice: (choice[0].dynamic, choice[0].loss_scale()))
    if not -len(scalers) <= loss_id < len(scalers):
        raise IndexError(
            f"loss_id={loss_id} needs num_losses={loss_id + 1} in amp.initialize; it was {len(scalers)}."
        )
    with scaled(loss, stashes, scalers[loss_id], delay_unscale, delay_overflow_check) as result:
        yield result


def _stash_of(optimizer: Any) -> Stash:
    if (stash := find_stash(optimizer)) is None:
        raise RuntimeError(
            f"This {type(optimizer).__name__} has not been through amp.initialize. Call "
            "model, optimizer = amp.initialize(model, optimizer, ...) with every optimizer, copies included."
        )
    return stash


@contextlib.contextmanager
def scaled(
    loss: Tensor,
    stashes: list[Stash],
    scaler: LossScaler,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    if not isinstance(loss, Tensor):
        raise TypeError(f"scale_loss takes the loss as a tensor, not as {type(loss).__name__}.")
    running = _begin(loss, stashes, scaler)
    if running is None:
        yield loss.float()
        return
    try:
        yield loss.float() * scaler.loss_scale()
    except BaseException:
        with modes.without_function_modes():
            for stash in running.begun:
                if stash.open_pass is not None:
                    stash.open_pass.abandon()
                    stash.open_pass = None
        raise
    _finish(running, loss, stashes, scaler, delay_unscale, delay_overflow_check)


class _Running(NamedTuple):
    ddps: list[Any]
    begun: list[Stash]  # those that do not go on with an earlier pass
    bystanders: list[Stash]  # which the pass reaches too
    inputs: list[Tensor]  # likewise. Their gradients stay scaled.


@never_compiled
def _begin(loss: Tensor, stashes: list[Stash], scaler: LossScaler) -> _Running | None:
    """Returns None if there is nothing to do about the gradients."""
    if scaler.dynamic and is_capturing_graph():
        raise RuntimeError(
            "A dynamic loss scale reads the overflow flag on the host, which a CUDA graph cannot capture. "
            "Pass amp.initialize a static one, such as loss_scale=1024.0, or train in bfloat16 (O4 or O5)."
        )
    with modes.without_function_modes():
        ddps = ranks.prepare_pass(stashes)
        is_scaled = scaler.dynamic or scaler.loss_scale() != 1.0
        taken: set[int] = set()
        bystanders, inputs = find_bystanders(loss, stashes, is_scaled, taken)
        for stash in stashes + bystanders:
            stash.spread.rescale_held(scaler.loss_scale())
            if not is_scaled:
                stash.adopt()
        if not (
            is_scaled
            or bystanders
            or any(s.properties.master_weights or s.masters or s.open_pass for s in stashes)
        ):
            return None
        begun = [stash for stash in stashes + bystanders if stash.begin(scaler, taken)]
        return _Running(ddps, begun, bystanders, inputs)


@never_compiled
def _finish(
    running: _Running, loss: Tensor, stashes: list[Stash], scaler: LossScaler, delay: bool, delay_check: bool
) -> None:
    with modes.without_function_modes():
        mark_as_scaled(running.inputs)
        holds_back = any(stash.spread.holds_back() for stash in stashes)
        if delay and not holds_back:
            return
        scaler.clear_overflow_state()
        unreduced = ranks.left_unreduced(running.ddps) or holds_back
        for stash in stashes:
            _unscale(stash, scaler, unreduced, delay_check)
            stash.has_gradients = True
        has_ranks = dist.is_available() and dist.is_initialized()
        reached = [stash for stash in running.bystanders if _unscale_bystander(stash, scaler, has_ranks)]
        # An overflow on one rank must wait for the reduction, or the ranks' scales would part.
        if delay_check or unreduced:
            return
        ranks.share_overflow(running.ddps, scaler)
        sharding.share_overflow(sharding.groups_of(stash.spread for stash in stashes), scaler)
        # The loss decides the scale's floor, but each rank has a loss of its own.
        overflowed = scaler.update_scale(None if has_ranks else loss)
        if scaler.dynamic:
            buffers.follow_verdict(
                [model for stash in stashes + reached for model in stash.models], overflowed
            )
        for stash in stashes + reached if overflowed else ():
            stash.arm_skip(scaler)
            stash.is_defused |= stash in reached  # as a rule its script clears these, and goes on


def _unscale_bystander(stash: Stash, scaler: LossScaler, has_ranks: bool) -> bool:
    """Returns whether it has to follow the pass's verdict."""
    if not has_ranks:
        return _unscale(stash, scaler, unreduced=False, delay_check=False)
    # Only some ranks may reach it, so its overflow must not move the scale that all share.
    own = LossScaler("dynamic" if scaler.dynamic else 1.0, scaler.loss_scale())
    unreduced = ranks.left_unreduced(ranks.wrappers_of(stash)) or stash.spread.holds_back()
    if _unscale(stash, own, unreduced, delay_check=False) and not unreduced:
        stash.judge(own)
        stash.is_defused = stash.skip_message is not None
    return False


def _unscale(stash: Stash, scaler: LossScaler, unreduced: bool, delay_check: bool) -> bool:
    if stash.open_pass is not None:
        stash.open_pass.scaler = scaler
    stash.holds_unreduced = unreduced
    stash.unreduced_by = scaler if unreduced and not delay_check else None
    return stash.unscale()


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The tensors that the optimizer updates. After `scale_loss` each shares its weight's gradient."""
    stash = find_stash(optimizer)
    if stash and stash.partition and stash.partition.zero in wrapped_optimizers(optimizer):
        yield from stash.weights()
        return
    for group in optimizer.param_groups:
        yield from group["params"]
