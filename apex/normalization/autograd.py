"""The norms' kernels as one autograd node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex.kernels import norms
from apex.kernels.autograd import has_memory
from apex.kernels.backends import layer_ops
from apex.normalization.standard import norm_in_dtype


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        settings: tuple[Any, norms.Norm, bool],
    ) -> Tensor:
        ops, norm, memory_efficient = settings
        y, statistics = norms.forward(ops, x, weight, bias, norm)
        from_output = (
            memory_efficient
            and any(ctx.needs_input_grad)
            and _is_invertible(x, y, statistics[1], weight, bias, norm.eps)
        )
        ctx.settings = norm if y.dtype is x.dtype else norm._replace(dtype=x.dtype), from_output
        ctx.save_for_backward(y if from_output else x, statistics, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, statistics, weight, bias = ctx.saved_tensors
        needed, (norm, from_output) = ctx.needs_input_grad, ctx.settings
        if torch.is_grad_enabled():
            if from_output:
                raise RuntimeError("A second derivative needs the norm's input: set memory_efficient=False.")
            return _differentiable_backward(dy, [saved, weight, bias], needed, norm)
        ops = layer_ops(dy, saved) if has_memory(dy) else None
        grads = norms.backward(
            ops, dy, saved, statistics, weight, bias, norm, from_output, needed[1] or needed[2]
        )
        return *grads, None


def _differentiable_backward(
    dy: Tensor, inputs: list[Any], needed: Sequence[bool], norm: norms.Norm
) -> tuple[Tensor | None, ...]:
    # Views, so that hooks on the tensors themselves do not fire for this inner pass.
    views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    x, weight, bias = views
    y = norm_in_dtype(torch.float32, x, norm.shape, weight, bias, norm.eps, norm.centered)
    wanted = [view for view, need in zip(views, needed, strict=False) if need]
    grads = iter(torch.autograd.grad(y, wanted, dy.float(), create_graph=True))
    return tuple(next(grads) if need else None for need in needed)


def _is_invertible(
    x: Tensor, y: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> bool:
    """Whether (y - bias) / weight gives the normalized input back about as exactly as `x` holds it."""
    limits = torch.finfo(y.dtype)
    if limits.eps > torch.finfo(x.dtype).eps:
        return False
    if weight is None:
        return bias is None
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return False  # the answer would have to come back from the device
    size = weight.float().abs()
    safe = (size >= 256 * limits.tiny) & (size <= limits.max / (size.numel() ** 0.5 + 1))
    if bias is not None:
        safe &= bias.abs() <= size
    # Where eps outweighs the variance, the normalized values are tiny and drown in the bias.
    return bool(safe.all() & (rstd.square().mean() * eps <= 0.5))
