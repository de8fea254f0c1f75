"""Norms for an update, when this rank holds only a part of each tensor, or updates only some of them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex import kernels
from apex._torch.distributed import is_flattened
from apex.kernels import shards, updates
from apex.kernels.updates import Weights
from apex.optimizers.base import Batch, Group
from apex.optimizers.partition import note_zero, partition_of


def prepare(optimizer: Optimizer) -> None:
    """At the end of the constructor of an optimizer that takes norms."""
    note_zero(optimizer)
    if any(map(is_flattened, _params(optimizer.param_groups))):
        warnings.warn(
            f"This {type(optimizer).__name__} takes norms, but FSDP1 gives it flat pieces of tensors, so its "
            "steps will differ from those of an unsharded run. Shard with FSDP2 (fully_shard).",
            stacklevel=3,
        )


def _params(groups: Sequence[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def join(
    groups: Sequence[Group],
    batches: list[Batch],
    norms: list[Tensor],
    order: float = 2,
    rows: tuple[int, ...] = (),
) -> list[Tensor]:
    """Each batch's norms, as [*rows, tensors]. With DTensors a last entry has those of no batch."""
    if not shards.are_in(params := _params(groups)):
        return norms
    owners = [list(map(id, batch.owners)) for batch in batches]
    local: dict[int, Tensor] = {}
    for keys, part in zip(owners, norms, strict=True):
        local.update(zip(keys, part.unbind(-1), strict=True))
    # All ranks send all tensors' norms, whichever of them have gradients.
    nothing = torch.zeros(rows, device=params[0].device)
    joined = shards.whole_norms([local.get(id(param), nothing) for param in params], params, order)
    whole = dict(zip(map(id, params), joined, strict=True))
    idle = [key for key in whole if key not in local]
    return [torch.stack([whole[key] for key in keys], dim=-1) for keys in (*owners, idle) if keys]


def clip(
    optimizer: Optimizer, span: slice, batches: list[Batch], all_weights: list[Weights], limit: Any
) -> list[Weights]:
    """Scale the gradients of that span of the groups, which these batches make up, down to a joint norm."""
    local = [kernels.l2_norms(weights.grads, weights.grad_scale) for weights in all_weights]
    norms = join(optimizer.param_groups[span], batches, local)
    if (partition := partition_of(optimizer)) is not None:
        norms += partition.gradient_norms_of_others(optimizer, span)
    if not norms:
        return all_weights
    total = kernels.total_norm(torch.cat([part.to(norms[0].device) for part in norms]))
    factor = updates.clip_factor(total, limit)
    return [w._replace(grad_scale=updates.beside(w.grad_scale, total) * factor) for w in all_weights]
