"""LayerNorm (`centered`) and RMSNorm over the last dimensions, forward and backward, outside autograd.

The statistics are [2, rows]: each row's mean (0 for RMSNorm), then 1 / sqrt(variance + eps).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex.kernels.backends import NATIVE_DTYPES, native_ops, translated


class Norm(NamedTuple):
    shape: Sequence[int]
    weight: Tensor | None
    bias: Tensor | None
    centered: bool

    def operands(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor for tensor in (*tensors, self.weight, self.bias) if tensor is not None]


def check_operands(x: Tensor, norm: Norm) -> None:
    shape, device = tuple(norm.shape), x.device
    if not shape or x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"The input's shape {list(x.shape)} must end in normalized_shape, {list(shape)}.")
    if not x.is_floating_point():
        raise RuntimeError(f"The input has dtype {x.dtype}; convert it to a floating dtype.")
    for name, parameter in (("weight", norm.weight), ("bias", norm.bias)):
        if parameter is None:
            continue
        if parameter.shape != shape:
            raise RuntimeError(
                f"The {name}'s shape {list(parameter.shape)} must be normalized_shape, {list(shape)}."
            )
        if parameter.device != device:
            raise RuntimeError(
                f"The input is on {device} but the {name} on {parameter.device}; use one device."
            )
        if not parameter.is_floating_point():
            raise RuntimeError(f"The {name} has dtype {parameter.dtype}; convert it to a floating dtype.")


def kernel_for(norm: Norm, *tensors: Tensor) -> Any:
    """The compiled ops that can take these operands, or None."""
    operands = norm.operands(*tensors)
    if tensors[0].numel() == 0 or any(tensor.dtype not in NATIVE_DTYPES for tensor in operands):
        return None
    return native_ops(tensors[0].device, operands)


def forward(ops: Any, x: Tensor, norm: Norm, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output in `dtype`, and the statistics. `ops` comes from `kernel_for`; None runs the reference."""
    if ops is None:
        return _forward_reference(x, norm, eps, dtype)
    shape = x.shape
    y = x.new_empty(shape, dtype=dtype)
    statistics = x.new_empty((2, math.prod(shape[: -len(norm.shape)])), dtype=torch.float32)
    weight, bias = _contiguous(norm.weight), _contiguous(norm.bias)
    ops.norm_forward.default(x.contiguous(), weight, bias, eps, norm.centered, y, statistics)
    return y, statistics


def backward(
    ops: Any,
    dy: Tensor,
    saved: Tensor,
    statistics: Tensor,
    norm: Norm,
    dtype: torch.dtype,
    *,
    saved_is_output: bool = False,
    parameter_grads: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the input (in `dtype`), the weight and the bias. `saved` is the input or output."""
    dweight, dbias = (
        p.new_empty(norm.shape) if p is not None and parameter_grads else None
        for p in (norm.weight, norm.bias)
    )
    if ops is None:
        dx, *sums = _backward_reference(dy, saved, statistics, norm, saved_is_output)
        dweight, dbias = (
            None if like is None else total.view_as(like).to(like.dtype)
            for like, total in zip((dweight, dbias), sums, strict=True)
        )
        return dx.view_as(dy).to(dtype), dweight, dbias
    dx = dy.new_empty(dy.shape, dtype=dtype)
    weight, bias = _contiguous(norm.weight), _contiguous(norm.bias)
    dy, saved = dy.contiguous(), saved.contiguous()
    try:
        ops.norm_backward.default(
            dy, saved, saved_is_output, statistics, weight, bias, norm.centered, dx, dweight, dbias
        )
    except RuntimeError as error:
        raise translated(error) from None
    return dx, dweight, dbias


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _as_rows(norm: Norm, *tensors: Tensor) -> list[Any]:
    """The tensors as [rows, columns], then the weight and the bias, all in the dtype of the arithmetic."""
    dtype = torch.float64 if any(t.dtype == torch.float64 for t in norm.operands(*tensors)) else torch.float32
    rows, columns = math.prod(tensors[0].shape[: -len(norm.shape)]), math.prod(norm.shape)
    weight = 1.0 if norm.weight is None else norm.weight.to(dtype).flatten()
    bias = 0.0 if norm.bias is None else norm.bias.to(dtype).flatten()
    return [*(tensor.to(dtype).reshape(rows, columns) for tensor in tensors), weight, bias]


def _forward_reference(x: Tensor, norm: Norm, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, weight, bias = _as_rows(norm, x)
    mean = rows.mean(1, keepdim=True) if norm.centered else rows.new_zeros(len(rows), 1)
    rstd = ((rows - mean).square().mean(1, keepdim=True) + eps).rsqrt()
    y = (rows - mean) * rstd * weight + bias
    return y.view(x.shape).to(dtype), torch.cat([mean.T, rstd.T])


def _backward_reference(
    dy: Tensor, saved: Tensor, statistics: Tensor, norm: Norm, saved_is_output: bool
) -> tuple[Tensor, Tensor, Tensor]:
    dy, saved, weight, bias = _as_rows(norm, dy, saved)
    mean, rstd = statistics.unsqueeze(2)
    normalized = (saved - bias) / weight if saved_is_output else (saved - mean) * rstd
    g = dy * weight
    dx = g - normalized * (g * normalized).mean(1, keepdim=True)
    if norm.centered:
        dx = dx - g.mean(1, keepdim=True)
    return dx * rstd, (dy * normalized).sum(0), dy.sum(0)
