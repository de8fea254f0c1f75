"""What amp has to know of DistributedDataParallel, which itself sees only the 16-bit weights."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from apex import _torch_private
from apex.amp.masters import take_model_edits
from apex.amp.state import process

if TYPE_CHECKING:
    from apex.amp.stash import Stash

# The wrappers that have run an initialised model, and their weights.
_ddps: weakref.WeakKeyDictionary[DistributedDataParallel, set[Tensor]] = weakref.WeakKeyDictionary()


@_torch_private.constant_under_dynamo
def note_running_ddp() -> None:
    if (ddp := _torch_private.running_ddp()) is not None and ddp not in _ddps:
        _ddps[ddp] = set(ddp.parameters())


def prepare_pass(stash: Stash) -> bool:
    """Before a backward pass. Returns whether DDP will leave its gradients unreduced (`no_sync`)."""
    if not _ddps:
        return False
    plain, masters = stash.split()
    params = [*plain, *(master.param for master in masters)]
    ddps = [ddp for ddp, weights in _ddps.items() if not weights.isdisjoint(params)]
    # DDP sets this in each forward: true if the backward pass that follows it reduces.
    reducing = [ddp for ddp in ddps if ddp.require_forward_param_sync]
    for ddp in reducing:
        if ddp not in stash.synced_ddps:
            stash.synced_ddps.add(ddp)
            _take_first_ranks_state(stash, ddp)
    return bool(ddps) and not reducing


def _take_first_ranks_state(stash: Stash, ddp: DistributedDataParallel) -> None:
    """DDP's own broadcast leaves the low bits of the masters, and the loss scales, as each rank had them."""
    ignored = {param for name, param in ddp.module.named_parameters() if name in ddp.parameters_to_ignore}
    masters = [m for m in stash.split()[1] if m.param in _ddps[ddp] and m.param not in ignored]
    take_model_edits(masters)
    scalers = getattr(process, "loss_scalers", [])
    scales = torch.tensor(
        [(s._loss_scale, s._unskipped) for s in scalers], dtype=torch.float64, device=ddp.device
    )
    for tensor in (scales, *(master.weight.detach() for master in masters)):
        packed = tensor.contiguous()
        dist.broadcast(packed, dist.get_global_rank(ddp.process_group, 0), ddp.process_group)
        tensor.copy_(packed)
    for scaler, (scale, unskipped) in zip(scalers, scales.tolist(), strict=True):
        scaler._loss_scale, scaler._unskipped = scale, int(unskipped)
