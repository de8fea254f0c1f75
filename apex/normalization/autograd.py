"""The norms' kernels as one autograd node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex.kernels import norms
from apex.kernels.autograd import has_memory
from apex.normalization.standard import norm_in_dtype


class Settings(NamedTuple):
    shape: Sequence[int]
    centered: bool
    eps: float
    dtype: torch.dtype  # of the output
    memory_efficient: bool


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, ops: Any, settings: Settings
    ) -> Tensor:
        norm = norms.Norm(settings.shape, weight, bias, settings.centered)
        y, statistics = norms.forward(ops, x, norm, settings.eps, settings.dtype)
        ctx.from_output = settings.memory_efficient and _is_invertible(
            x, y, statistics[1], norm, settings.eps
        )
        ctx.settings, ctx.input_dtype = settings, x.dtype
        ctx.save_for_backward(y if ctx.from_output else x, statistics, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, statistics, weight, bias = ctx.saved_tensors
        needed, settings = ctx.needs_input_grad, ctx.settings
        if torch.is_grad_enabled():
            if ctx.from_output:
                raise RuntimeError("A second derivative needs the norm's input: set memory_efficient=False.")
            return _differentiable_backward(dy, [saved, weight, bias], needed, settings)
        norm = norms.Norm(settings.shape, weight, bias, settings.centered)
        ops = norms.kernel_for(norm, dy, saved) if has_memory(dy) else None
        grads = norms.backward(
            ops,
            dy,
            saved,
            statistics,
            norm,
            ctx.input_dtype,
            saved_is_output=ctx.from_output,
            parameter_grads=needed[1] or needed[2],
        )
        return *grads, None, None


def _differentiable_backward(
    dy: Tensor, inputs: list[Any], needed: Sequence[bool], settings: Settings
) -> tuple[Tensor | None, ...]:
    # Views, so that hooks on the tensors themselves do not fire for this inner pass.
    views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    x, weight, bias = views
    y = norm_in_dtype(torch.float32, x, settings.shape, weight, bias, settings.eps, settings.centered)
    wanted = [view for view, need in zip(views, needed, strict=False) if need]
    grads = iter(torch.autograd.grad(y, wanted, dy.float(), create_graph=True))
    return tuple(next(grads) if need else None for need in needed)


def _is_invertible(x: Tensor, y: Tensor, rstd: Tensor, norm: norms.Norm, eps: float) -> bool:
    """Whether (y - bias) / weight gives the normalized input back about as exactly as `x` holds it."""
    limits = torch.finfo(y.dtype)
    if limits.eps > torch.finfo(x.dtype).eps:
        return False
    if norm.weight is None:
        return norm.bias is None
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return False  # the answer would have to come back from the device
    size = norm.weight.float().abs()
    safe = (size >= 256 * limits.tiny) & (size <= limits.max / (size.numel() ** 0.5 + 1))
    if norm.bias is not None:
        safe &= norm.bias.abs() <= size
    # Where eps outweighs the variance, the normalized values are tiny and drown in the bias.
    return bool(safe.all() & (rstd.square().mean() * eps <= 0.5))
