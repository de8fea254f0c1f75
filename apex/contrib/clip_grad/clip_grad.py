"""Gradient clipping on the fused list kernels."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from apex import kernels
from apex._torch.tensors import is_dtensor, local_shard
from apex.kernels import shards


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """As torch's, but the norm of 16-bit gradients is taken in float32, where it cannot overflow."""
    grads = gradient_values([parameters] if isinstance(parameters, Tensor) else parameters)
    if not grads:
        return torch.tensor(0.0)
    order = float(norm_type)
    if order == 2 and not any(grad.is_complex() for grad in grads):
        norms = kernels.l2_norms(grads)
    else:
        summed = list(map(shards.summed, grads))
        local = [_norm(local_shard(grad), order).to(grads[0].device) for grad in summed]
        norms = torch.stack(shards.whole_norms(local, summed, order))
    total = torch.linalg.vector_norm(norms, order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The gradients' norm of order {order} is non-finite, so they cannot be clipped. Pass "
            "error_if_nonfinite=False to scale them by it all the same."
        )
    real = [torch.view_as_real(grad) if grad.is_complex() else grad for grad in grads]
    kernels.scale(real, real, (float(max_norm) / (total + 1e-6)).clamp(max=1.0))
    return total


def gradient_values(params: Iterable[Tensor]) -> list[Tensor]:
    """The gradients as dense tensors to edit in place: of a sparse one, its coalesced values."""
    values = []
    for param in params:
        if (grad := param.grad) is not None:
            if grad.is_sparse:
                param.grad = grad.coalesce()
                grad = param.grad.values()
            values.append(grad)
        elif is_dtensor(param) and param.requires_grad:  # other ranks may have one, and wait for this norm
            values.append(torch.zeros_like(param))
    return values


def _norm(grad: Tensor, order: float) -> Tensor:
    wide = torch.promote_types(grad.dtype, torch.float32)
    return torch.linalg.vector_norm(grad if grad.numel() else grad.new_zeros(1), order, dtype=wide)
