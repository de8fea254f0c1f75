"""Keeps amp's state the same on every rank. Data parallelism itself sees only the model's weights."""

from __future__ import annotations

import dataclasses
import io
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from apex._torch.distributed import running_ddp, will_rebuild_bucket_views
from apex.amp.scaler import LossScaler
from apex.amp.state import listed, process, warn
from apex.amp.training.stash import Stash
from apex.optimizers.masters import Master, hide_wide_gradients, take_edits

_hidden: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Followed:
    weights: dict[Tensor, None]  # those that the wrapper reduces, in an order that all ranks share
    trains_with_local_weights: bool = False  # on some rank: their overflow would show there alone


def note_running_ddp() -> None:
    if (ddp := running_ddp()) is not None and ddp not in process.ddps:
        follow(ddp)
        ddp.amp_reduces = ddp.require_backward_grad_sync  # type: ignore[assignment]
        ddp.register_forward_hook(_put_gradients_back, always_call=True)
        ddp.register_forward_pre_hook(_before_ddp_call)


def _before_ddp_call(ddp: Any, *_: Any) -> None:
    """DDP's own record of `no_sync` is also set by a forward pass that no backward pass follows."""
    if torch.is_grad_enabled():
        ddp.amp_reduces = ddp.require_backward_grad_sync
    if will_rebuild_bucket_views(ddp):  # which would round the gradients into them
        _hidden[ddp] = hide_wide_gradients(ddp.parameters())


def _put_gradients_back(ddp: Any, *_: Any) -> None:
    if ddp.gradient_as_bucket_view and (put_back := _hidden.pop(ddp, None)) is not None:
        put_back()


def follow(ddp: DistributedDataParallel) -> None:
    """apex's wrapper calls this again and again, since it also reduces weights that came later."""
    named = ddp.module.named_parameters()
    weights = {param: None for name, param in named if name not in ddp.parameters_to_ignore}
    process.ddps.setdefault(ddp, _Followed(weights)).weights = weights


def prepare_pass(stashes: Sequence[Stash]) -> list[DistributedDataParallel]:
    """Before a backward pass, whose wrappers it returns. The first pass makes the ranks start alike."""
    for stash in (stash for stash in stashes if not stash.spread.is_synced):
        stash.spread.is_synced = True
        for group, device in stash.spread.groups.items():
            _take_first_ranks_scales(stash.scalers, group, device)
    if not process.ddps:
        return []
    involved: dict[DistributedDataParallel, None] = {}
    for stash in stashes:
        for ddp in wrappers_of(stash):
            involved[ddp] = None
            if ddp not in stash.synced_ddps:
                stash.synced_ddps.add(ddp)
                _take_first_ranks_state(stash, ddp, stashes)
    return list(involved)


def left_unreduced(ddps: Sequence[DistributedDataParallel]) -> bool:
    """Whether the pass ran under `no_sync`. torch's wrapper decides that in forward, and apex's now."""
    return not all(getattr(ddp, "amp_reduces", ddp.require_forward_param_sync) for ddp in ddps)


def wrappers_of(stash: Stash) -> list[DistributedDataParallel]:
    params = stash.model_weights() if process.ddps else {}
    return [ddp for ddp, known in listed(process.ddps.items()) if not known.weights.keys().isdisjoint(params)]


def share_overflow(ddps: Sequence[DistributedDataParallel], scaler: LossScaler) -> None:
    """Reduced gradients overflow on all ranks or on none, so only local weights cost a collective."""
    for ddp in ddps:
        if (
            process.ddps[ddp].trains_with_local_weights
            and (flag := scaler.overflow_flag(ddp.device)) is not None
        ):
            dist.all_reduce(flag, dist.ReduceOp.MAX, ddp.process_group)


def stashes_with(params: Iterable[Tensor]) -> list[Stash]:
    """Those of the optimizers that train any of these weights, in an order that all ranks share."""
    position = {param: index for index, param in enumerate(params)}
    found = []
    for optimizer in listed(process.optimizers):
        stash = vars(optimizer)["_amp_stash"]
        if held := [position[param] for param in stash.model_weights() if param in position]:
            found.append((min(held), len(held), type(optimizer).__name__, stash))
    return [entry[-1] for entry in sorted(found, key=lambda entry: entry[:-1])]


def agree_on_skips(stashes: Sequence[Stash], device: torch.device) -> None:
    """After a reduction that came too late for `scale_loss`: all ranks follow the one that overflowed."""
    scalers = list({scaler: None for stash in stashes for scaler in stash.scalers})
    if not any(scaler.dynamic for scaler in scalers):
        return
    own = [stash.skip_message is None for stash in stashes] + _pack(scalers)
    least = _least(own, device, None)
    _unpack(least[len(stashes) :], scalers)
    for stash, all_clean in zip(stashes, least, strict=False):
        if not all_clean and stash.skip_message is None:
            stash.arm_skip(scalers[0])


def _has_local_weights(stash: Stash) -> bool:
    reduced = set().union(*(followed.weights for followed in process.ddps.values()))
    return any(param.requires_grad and param not in reduced for param in stash.model_weights())


def _take_first_ranks_state(stash: Stash, ddp: DistributedDataParallel, in_pass: Sequence[Stash]) -> None:
    """DDP's own broadcast misses the masters' low bits, the loss scales and the optimizer's state."""
    followed, own = process.ddps[ddp], stash.model_weights()
    updated = {id(weight) for group in stash.optimizer.param_groups for weight in group["params"]}
    held = [id(master.weight if (master := own.get(p)) else p) in updated for p in followed.weights]
    has_state, is_first = bool(stash.optimizer.state), dist.get_rank(ddp.process_group) == 0
    claims = [not any(map(_has_local_weights, in_pass)), has_state, has_state or not is_first]
    none_local, all_have_state, first_has_state, *held_by_all = _least(
        claims + held, ddp.device, ddp.process_group
    )
    followed.trains_with_local_weights |= not none_local
    shared = {
        param: own[param] for param, by_all in zip(followed.weights, held_by_all, strict=True) if by_all
    }
    _take_weights(shared, ddp)
    _take_first_ranks_scales(stash.scalers, ddp.process_group, ddp.device)
    if none_local and first_has_state and not all_have_state:
        (unsharded,) = _least([len(shared) == sum(held)], ddp.device, ddp.process_group)
        if unsharded:
            _take_optimizer_state(stash.optimizer, ddp)


def _take_first_ranks_scales(
    scalers: list[LossScaler], group: dist.ProcessGroup, device: torch.device
) -> None:
    scales = torch.tensor(_pack(scalers), dtype=torch.float64, device=device)
    dist.broadcast(scales, group=group, group_src=0)
    _unpack(scales.tolist(), scalers)


def _take_weights(weights: dict[Tensor, Master | None], ddp: DistributedDataParallel) -> None:
    masters = [master for master in weights.values() if master is not None]
    take_edits(masters)
    for master in masters:
        master.weight.detach().copy_(_first_ranks(master.weight, ddp))
    differed = False
    for param in weights:
        if not torch.equal(values := _first_ranks(param, ddp), param):
            param.data.copy_(values)  # the waiting backward pass would refuse a new version
            differed = True
    if differed:
        warn(
            "This rank's weights were not rank 0's in the first forward pass, and are now replaced by them. "
            "Load a checkpoint before wrapping the model in DistributedDataParallel, or on every rank."
        )


def _take_optimizer_state(optimizer: Optimizer, ddp: DistributedDataParallel) -> None:
    # Through torch.save: a plain pickle would put every rank's copy on the first rank's GPU.
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    message = [file.getvalue()]
    dist.broadcast_object_list(message, group=ddp.process_group, device=ddp.device, group_src=0)
    if dist.get_rank(ddp.process_group) != 0:
        optimizer.load_state_dict(torch.load(io.BytesIO(message[0]), map_location="cpu", weights_only=False))


def _first_ranks(tensor: Tensor, ddp: DistributedDataParallel) -> Tensor:
    values = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.broadcast(values, group=ddp.process_group, group_src=0)
    return values


def _least(values: Sequence[float], device: torch.device, group: dist.ProcessGroup | None) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MIN, group)
    return tensor.tolist()


def _pack(scalers: Sequence[LossScaler]) -> list[float]:
    return [value for scaler in scalers for value in (scaler._loss_scale, scaler._unskipped)]


def _unpack(values: Sequence[float], scalers: Sequence[LossScaler]) -> None:
    for scaler, scale, unskipped in zip(scalers, values[::2], values[1::2], strict=True):
        scaler._loss_scale, scaler._unskipped = scale, int(unskipped)
