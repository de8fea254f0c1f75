"""DTensors: the kernels work on the shards that this rank holds, and only norms need the other ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._torch.tensors import is_dtensor, local_shard
from apex.kernels.calls import Tensors


def are_in(tensors: Iterable[Tensor]) -> bool:
    return any(map(is_dtensor, set(map(type, tensors))))


def laid_out_like(tensor: Any, model: Any) -> Tensor:
    """Tensor parallelism can leave a gradient in another layout than its weight's, or not yet summed."""
    if is_dtensor(tensor) != is_dtensor(model):
        raise RuntimeError("A DTensor cannot be paired with a plain tensor; distribute both over one mesh.")
    if is_dtensor(tensor) and tensor.placements != model.placements:
        return tensor.redistribute(model.device_mesh, model.placements)
    return tensor


def summed(tensor: Any) -> Tensor:
    if not (is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)):
        return tensor
    from torch.distributed.tensor import Replicate  # slow to import, unless there are DTensors already

    return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])


def local(tensors: Tensors, models: Tensors) -> list[Tensor]:
    """Of each tensor, the part that matches this rank's part of its model."""
    return [local_shard(laid_out_like(tensor, model)) for tensor, model in zip(tensors, models, strict=True)]


def mesh_groups(tensor: Any) -> Iterator[tuple[dist.ProcessGroup, Any]]:
    """For each dimension of a DTensor's mesh that has other ranks: its group, and the placement along it."""
    if is_dtensor(tensor) and (mesh := tensor.device_mesh).get_coordinate() is not None:
        yield from ((mesh.get_group(dim), p) for dim, p in enumerate(tensor.placements) if mesh.size(dim) > 1)


def whole_norms(norms: Sequence[Tensor], tensors: Sequence[Any], order: float = 2) -> list[Tensor]:
    """From the norms of each tensor's local shard, with one collective for each group that shards any."""
    layouts: dict[Any, list[int]] = {}
    for row, tensor in enumerate(tensors):
        if is_dtensor(tensor):
            layouts.setdefault((tensor.device_mesh, tensor.placements), []).append(row)
    split: dict[dist.ProcessGroup, list[int]] = {}
    for rows in layouts.values():
        for group, placement in mesh_groups(tensors[rows[0]]):
            if not placement.is_replicate():
                split.setdefault(group, []).extend(rows)
    whole = list(norms)
    for group, rows in split.items():
        # With FSDP's CPU offload, the shards are not where the group can reach them.
        parts = torch.stack([whole[row] for row in rows])
        joined = _join(parts.to(tensors[rows[0]].device_mesh.device_type), order, group).to(parts.device)
        for row, norm in zip(rows, joined.unbind(), strict=True):
            whole[row] = norm
    return whole


def _join(norms: Tensor, order: float, group: dist.ProcessGroup) -> Tensor:
    if math.isinf(order):
        dist.all_reduce(norms, dist.ReduceOp.MAX if order > 0 else dist.ReduceOp.MIN, group)
        return norms
    powers = norms ** (order or 1)
    dist.all_reduce(powers, group=group)
    return powers ** (1 / (order or 1))
