"""`scale_loss`, and the weights whose gradients it leaves unscaled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from apex._torch_private import without_function_modes
from apex._tracing import is_capturing_graph, never_compiled
from apex.amp.casting.policy import follow_devices
from apex.amp.scaler import LossScaler
from apex.amp.state import listed, process
from apex.amp.training import ranks, sharding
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
        torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()

    `optimizers` is one or a list. `loss_id` picks one of `initialize`'s `num_losses` scales. `delay_unscale`
    leaves the gradients scaled for a later pass to add to. `delay_overflow_check` leaves the scale and the
    skipping to the caller. `model` is ignored.
    """
    if not hasattr(process, "opt_properties"):
        raise RuntimeError("amp.scale_loss needs model, optimizer = amp.initialize(model, optimizer) first.")
    if not process.opt_properties.enabled:
        yield loss
        return
    count = len(process.loss_scalers)
    if not -count <= loss_id < count:
        raise IndexError(
            f"loss_id={loss_id} needs num_losses={loss_id + 1} in amp.initialize; it was {count}."
        )
    listed = optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]
    stashes = list(dict.fromkeys(map(_stash_of, listed)))
    with scaled(loss, stashes, process.loss_scalers[loss_id], delay_unscale, delay_overflow_check) as result:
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
    ddps, begun = _begin(stashes, scaler)
    if begun is None:
        yield loss.float()
        return
    try:
        yield loss.float() * scaler.loss_scale()
    except BaseException:
        for stash in begun:
            if stash.open_pass is not None:
                stash.open_pass.abandon()
                stash.open_pass = None
        raise
    if not delay_unscale or any(stash.spread.holds_back() for stash in stashes):
        _finish(loss, stashes, scaler, ddps, delay_overflow_check)


@never_compiled
def _begin(stashes: list[Stash], scaler: LossScaler) -> tuple[list[Any], list[Stash] | None]:
    """Returns the DDP wrappers of this pass, and the stashes that start one; None if nothing is scaled."""
    if scaler.dynamic and is_capturing_graph():
        raise RuntimeError(
            "A dynamic loss scale reads the overflow flag on the host, which a CUDA graph cannot capture. "
            "Pass amp.initialize a static one, such as loss_scale=1024.0, or train in bfloat16 (O4 or O5)."
        )
    with without_function_modes():
        for stash in stashes:
            for model in stash.models:  # for one that is never called itself, such as a ModuleList
                follow_devices(model)
        ddps = ranks.prepare_pass(stashes)
        for stash in stashes:
            stash.spread.rescale_held(scaler.loss_scale())
        in_use = any(stash.properties.master_weights or stash.open_pass for stash in stashes)
        if not (in_use or scaler.dynamic or scaler.loss_scale() != 1.0):
            return ddps, None
        for optimizer in listed(process.optimizers):  # this pass may add to the scaled gradients of any
            optimizer._amp_stash.make_master_grads()
        taken: set[int] = set()
        return ddps, [stash for stash in stashes if stash.begin(scaler, taken)]


@never_compiled
def _finish(
    loss: Tensor, stashes: list[Stash], scaler: LossScaler, ddps: list[Any], delay_overflow_check: bool
) -> None:
    with without_function_modes():
        scaler.clear_overflow_state()
        unreduced = ranks.left_unreduced(ddps) or any(stash.spread.holds_back() for stash in stashes)
        for stash in stashes:
            if stash.open_pass is not None:
                stash.open_pass.scaler = scaler
            stash.unscale()
            stash.holds_unreduced = unreduced
            stash.unreduced_by = scaler if unreduced and not delay_overflow_check else None
        # An overflow on one rank must wait for the reduction, or the ranks' scales would part.
        if delay_overflow_check or unreduced:
            return
        ranks.share_overflow(ddps, scaler)
        sharding.share_overflow(sharding.groups_of(stash.spread for stash in stashes), scaler)
        # The loss decides the scale's floor, but each rank has a loss of its own.
        overflowed = scaler.update_scale(None if dist.is_available() and dist.is_initialized() else loss)
        for stash in stashes:
            stash.follow_verdict(scaler, overflowed)


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The tensors that the optimizer updates: clip these, since their gradients are the unscaled ones."""
    stash = find_stash(optimizer)
    if stash and stash.partition and stash.partition.zero in wrapped_optimizers(optimizer):
        yield from stash.weights()
        return
    for group in optimizer.param_groups:
        yield from group["params"]
