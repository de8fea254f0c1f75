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

Shape = Sequence[int]


@torch.no_grad()
def _forward(x: Tensor, norm: norms.Norm, eps: float, dtype: torch.dtype) -> tuple[Tensor, ...]:
    norms.check_operands(x, norm)
    y, (mean, invvar) = norms.forward(norms.kernel_for(norm, x), x, norm, eps, dtype)
    return (y, mean, invvar) if norm.centered else (y, invvar)


@torch.no_grad()
def _backward(
    dy: Tensor, mean: Tensor | None, invvar: Tensor, saved: Tensor, norm: norms.Norm, is_output: bool
) -> Any:
    norms.check_operands(saved, norm)
    if dy.shape != saved.shape or dy.device != saved.device or not dy.is_floating_point():
        raise RuntimeError(
            "The gradient must be floating, with the shape and the device of the saved tensor."
        )
    if mean is None and norm.centered and not is_output:
        raise RuntimeError("LayerNorm's backward needs the mean, unless memory_efficient is set.")
    statistics = [torch.zeros_like(invvar) if mean is None else mean, invvar]
    rows = math.prod(saved.shape[: -len(norm.shape)])
    if any(vector.numel() != rows or vector.device != saved.device for vector in statistics):
        raise RuntimeError(f"mean and invvar must each hold {rows} values, on {saved.device}.")
    if is_output and norm.weight is not None and not norm.weight.all():
        raise RuntimeError(
            "The weight has zeros, so the output has lost the input: set memory_efficient=False."
        )
    ops = norms.kernel_for(norm, dy, saved)
    table = torch.stack([vector.flatten() for vector in statistics])
    return norms.backward(
        ops, dy, saved, table if ops is None else table.float(), norm, saved.dtype, saved_is_output=is_output
    )


def forward(x: Tensor, shape: Shape, eps: float) -> tuple[Tensor, ...]:
    return _forward(x, norms.Norm(shape, None, None, True), eps, x.dtype)


def forward_affine(x: Tensor, shape: Shape, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    return _forward(x, norms.Norm(shape, weight, bias, True), eps, x.dtype)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, ...]:
    return _forward(x, norms.Norm(shape, weight, bias, True), eps, weight.dtype)


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _backward(dy, mean, invvar, saved, norms.Norm(shape, None, None, True), memory_efficient)[0]


def backward_affine(
    dy: Tensor, mean: Tensor | None, invvar: Tensor, saved: Tensor, shape: Shape, weight: Tensor,
    bias: Tensor, eps: float, memory_efficient: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _backward(dy, mean, invvar, saved, norms.Norm(shape, weight, bias, True), memory_efficient)


def rms_forward(x: Tensor, shape: Shape, eps: float) -> tuple[Tensor, ...]:
    return _forward(x, norms.Norm(shape, None, None, False), eps, x.dtype)


def rms_forward_affine(x: Tensor, shape: Shape, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    return _forward(x, norms.Norm(shape, weight, None, False), eps, x.dtype)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, weight: Tensor, eps: float
) -> tuple[Tensor, ...]:
    return _forward(x, norms.Norm(shape, weight, None, False), eps, weight.dtype)


def rms_backward(
    dy: Tensor, invvar: Tensor, saved: Tensor, shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensor:
    return _backward(dy, None, invvar, saved, norms.Norm(shape, None, None, False), memory_efficient)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    return _backward(dy, None, invvar, saved, norms.Norm(shape, weight, None, False), memory_efficient)[:2]
