"""LayerNorm (`centered`) and RMSNorm over the last dimensions, forward and backward, outside autograd.

The statistics are [2, rows]: each row's mean (0 for RMSNorm), then 1 / sqrt(variance + eps).
`ops` comes from `backends.layer_ops`, and None runs the reference.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex.kernels.backends import call

Parameter = Tensor | None


class Norm(NamedTuple):
    shape: Sequence[int]
    centered: bool
    eps: float
    dtype: torch.dtype  # of the result: the output, or the input's gradient


def check_operands(x: Tensor, weight: Parameter, bias: Parameter, normalized_shape: Sequence[int]) -> None:
    shape, device = tuple(normalized_shape), x.device
    if not shape or x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"The input's shape {list(x.shape)} must end in normalized_shape, {list(shape)}.")
    if not x.is_floating_point():
        raise RuntimeError(f"The input has dtype {x.dtype}; convert it to a floating dtype.")
    for name, parameter in (("weight", weight), ("bias", bias)):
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


def forward(ops: Any, x: Tensor, weight: Parameter, bias: Parameter, norm: Norm) -> tuple[Tensor, Tensor]:
    """The output and the statistics."""
    shape, centered, eps, dtype = norm
    try:
        if ops is not None:
            return call(ops.norm_forward, x, shape, weight, bias, eps, centered, dtype)
    except RuntimeError:
        check_operands(x, weight, bias, shape)  # the kernel's checks are quicker, and these explain
        raise
    check_operands(x, weight, bias, shape)
    rows, factors, offsets = _as_rows(shape, [x], weight, bias)
    mean = rows.mean(1, keepdim=True) if centered else rows.new_zeros(len(rows), 1)
    rstd = ((rows - mean).square().mean(1, keepdim=True) + eps).rsqrt()
    y = (rows - mean) * rstd * factors + offsets
    return y.view(x.shape).to(dtype), torch.cat([mean.T, rstd.T])


def backward(
    ops: Any,
    dy: Tensor,
    saved: Tensor,
    statistics: Tensor,
    weight: Parameter,
    bias: Parameter,
    norm: Norm,
    saved_is_output: bool = False,
    parameter_grads: bool = True,
) -> tuple[Tensor, Parameter, Parameter]:
    """The gradients of the input, the weight and the bias. `saved` is the input or the output."""
    shape, centered, _, dtype = norm
    if ops is not None:
        options = centered, dtype, saved_is_output, parameter_grads
        return call(ops.norm_backward, dy, saved, statistics, len(shape), weight, bias, *options)
    slopes, saved, factors, offsets = _as_rows(shape, [dy, saved], weight, bias)
    mean, rstd = statistics.unsqueeze(2)
    normalized = (saved - offsets) / factors if saved_is_output else (saved - mean) * rstd
    g = slopes * factors
    dx = g - normalized * (g * normalized).mean(1, keepdim=True)
    if centered:
        dx = dx - g.mean(1, keepdim=True)
    dweight, dbias = (
        terms.sum(0).view_as(like).to(like.dtype) if like is not None and parameter_grads else None
        for like, terms in ((weight, slopes * normalized), (bias, slopes))
    )
    return (dx * rstd).view_as(dy).to(dtype), dweight, dbias


def _as_rows(shape: Sequence[int], tensors: list[Tensor], weight: Parameter, bias: Parameter) -> list[Any]:
    """The tensors as [rows, columns], then the weight and the bias, all in the dtype of the arithmetic."""
    wide = any(t is not None and t.dtype == torch.float64 for t in (*tensors, weight, bias))
    dtype = torch.float64 if wide else torch.float32
    rows, columns = math.prod(tensors[0].shape[: -len(shape)]), math.prod(shape)
    return [
        *(tensor.to(dtype).reshape(rows, columns) for tensor in tensors),
        1.0 if weight is None else weight.to(dtype).flatten(),
        0.0 if bias is None else bias.to(dtype).flatten(),
    ]
