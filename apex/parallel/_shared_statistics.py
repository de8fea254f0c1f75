"""Batch normalisation over the batches of several ranks: one all-reduce forward, and one backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def shared_statistics(input: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean and biased variance over the group, and the number of values behind them."""
    channels = input.shape[1]
    count = input.numel() // channels
    # float64, or the variance is lost in the difference of two large numbers.
    sums = input.new_zeros(3, channels, dtype=torch.float64)
    if count:
        var, mean = torch.var_mean(_widened(input.detach()), _other_dims(input), correction=0)
        mean = mean.double()
        sums = count * torch.stack([torch.ones_like(mean), mean, var + mean * mean])
    dist.all_reduce(sums, group=group)
    total = sums[0, 0]
    if count < 2 and total.item() < 2:  # reading it stalls a GPU, so only where it can matter
        raise ValueError(
            f"SyncBatchNorm needs more than 1 value per channel when training, but all ranks together have "
            f"{int(total)}. Use a larger batch, or drop the last one."
        )
    mean = sums[1] / total
    return mean, (sums[2] / total - mean * mean).clamp_(min=0), total


class Normalize(torch.autograd.Function):
    """Normalises by `shared_statistics`, and differentiates through them."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: tuple[Tensor, Tensor, Tensor],
        eps: float,
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        dtype = torch.promote_types(input.dtype, torch.float32)
        mean, var, total = (tensor.to(dtype) for tensor in statistics)
        weight, bias = (None if tensor is None else tensor.to(dtype) for tensor in (weight, bias))
        ctx.save_for_backward(input, weight, mean, (var + eps).rsqrt(), total)
        ctx.group = group
        return torch.nn.functional.batch_norm(input, mean, var, weight, bias, training=False, eps=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inv_std, total = ctx.saved_tensors
        dims, per_channel = _other_dims(input), (-1, *[1] * (input.dim() - 2))
        grad = _widened(grad)
        normalized = (_widened(input) - mean.view(per_channel)).mul_(inv_std.view(per_channel))
        grad_weight, grad_bias = (grad * normalized).sum(dims), grad.sum(dims)
        sums = torch.stack([grad_weight, grad_bias])
        dist.all_reduce(sums, group=ctx.group)  # another rank's input may need a gradient where ours does not
        grad_input = None
        if ctx.needs_input_grad[0]:
            slope, offset = (row.view(per_channel) for row in sums / total)
            gain = inv_std if weight is None else inv_std * weight
            grad_input = normalized.mul_(-slope).add_(grad).sub_(offset).mul_(gain.view(per_channel))
        # The engine casts each gradient to its tensor's dtype.
        _, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        return (
            grad_input,
            grad_weight if wants_weight else None,
            grad_bias if wants_bias else None,
            *[None] * 3,
        )


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]
