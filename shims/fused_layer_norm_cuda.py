"""The norms' kernels outside autograd, for programs that bring their own Function. Any device, built or not.

`mean` and `invvar`, which is 1 / sqrt(variance + eps), have one entry for each row.
With `memory_efficient`, a backward function takes the forward's output in place of its input.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex.kernels import norms
from apex.kernels.backends import layer_ops

Shape = Sequence[int]


@torch.no_grad()
def _forward(
    x: Tensor, shape: Shape, weight: Any, bias: Any, eps: float, centered: bool, mixed: bool = False
) -> tuple[Tensor, ...]:
    norm = norms.Norm(shape, centered, eps, (weight if mixed else x).dtype)
    y, (mean, invvar) = norms.forward(layer_ops(x, weight, bias), x, weight, bias, norm)
    return (y, mean, invvar) if centered else (y, invvar)


@torch.no_grad()
def _backward(
    dy: Tensor, mean: Tensor | None, invvar: Tensor, saved: Tensor, shape: Shape, weight: Any, bias: Any,
    centered: bool, is_output: bool,
) -> Any:  # fmt: skip
    norms.check_operands(saved, weight, bias, shape)
    if dy.shape != saved.shape or dy.device != saved.device or not dy.is_floating_point():
        raise RuntimeError(
            "The gradient must be floating, with the shape and the device of the saved tensor."
        )
    if mean is None and centered and not is_output:
        raise RuntimeError("LayerNorm's backward needs the mean, unless memory_efficient is set.")
    statistics = [torch.zeros_like(invvar) if mean is None else mean, invvar]
    rows = math.prod(saved.shape[: -len(shape)])
    if any(vector.numel() != rows or vector.device != saved.device for vector in statistics):
        raise RuntimeError(f"mean and invvar must each hold {rows} values, on {saved.device}.")
    if is_output and weight is not None and not weight.all():
        raise RuntimeError(
            "The weight has zeros, so the output has lost the input: set memory_efficient=False."
        )
    ops, norm = layer_ops(dy, saved, weight, bias), norms.Norm(shape, centered, 0.0, saved.dtype)
    table = torch.stack([vector.flatten() for vector in statistics])
    return norms.backward(
        ops, dy, saved, table if ops is None else table.float(), weight, bias, norm, is_output
    )


def forward(x: Tensor, shape: Shape, eps: float) -> tuple[Tensor, ...]:
    return _forward(x, shape, None, None, eps, centered=True)


def forward_affine(x: Tensor, shape: Shape, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    return _forward(x, shape, weight, bias, eps, centered=True)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, ...]:
    return _forward(x, shape, weight, bias, eps, centered=True, mixed=True)


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _backward(dy, mean, invvar, saved, shape, None, None, True, memory_efficient)[0]


def backward_affine(
    dy: Tensor, mean: Tensor | None, invvar: Tensor, saved: Tensor, shape: Shape, weight: Tensor,
    bias: Tensor, eps: float, memory_efficient: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _backward(dy, mean, invvar, saved, shape, weight, bias, True, memory_efficient)


def rms_forward(x: Tensor, shape: Shape, eps: float) -> tuple[Tensor, ...]:
    return _forward(x, shape, None, None, eps, centered=False)


def rms_forward_affine(x: Tensor, shape: Shape, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    return _forward(x, shape, weight, None, eps, centered=False)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, weight: Tensor, eps: float
) -> tuple[Tensor, ...]:
    return _forward(x, shape, weight, None, eps, centered=False, mixed=True)


def rms_backward(
    dy: Tensor, invvar: Tensor, saved: Tensor, shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensor:
    return _backward(dy, None, invvar, saved, shape, None, None, False, memory_efficient)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    return _backward(dy, None, invvar, saved, shape, weight, None, False, memory_efficient)[:2]
