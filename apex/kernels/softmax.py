"""softmax(scale * x) over the last dimension, plain, masked or causal, outside autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._torch.tracers import tensors_are_virtual
from apex.kernels.backends import are_plain, call, layer_ops
from apex.kernels.calls import Scalar

HIDDEN_SCORE = -10000.0


@torch.no_grad()
def forward(x: Tensor, scale: Scalar, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    """x is [n, s, s] if `causal`, else [b, heads, q, k]. A row that `mask` wholly hides gives zeros."""
    _check_scores("input", x, causal)
    if mask is not None:
        _check_mask(mask, x)
    if (ops := _ops(scale, x)) is not None and (mask is None or are_plain([mask])):
        return call(ops.softmax_forward, x, mask, float(scale), causal)
    return _forward_reference(x, scale, mask, causal)


@torch.no_grad()
def backward(dy: Tensor, y: Tensor, scale: Scalar, causal: bool = False) -> Tensor:
    """The input's gradient, as a new tensor of dy's dtype."""
    _check_scores("gradient", dy, causal)
    _check_scores("output", y, causal)
    if (dy.shape, dy.device) != (y.shape, y.device):
        raise RuntimeError(
            f"The gradient is {list(dy.shape)} on {dy.device}, but the output {list(y.shape)} on {y.device}."
        )
    if (ops := _ops(scale, dy, y)) is not None:
        return call(ops.softmax_backward, dy, y, float(scale), causal)
    return _backward_reference(dy, y, scale, causal)


def _ops(scale: Scalar, *operands: Tensor) -> Any:
    """The kernels take their scale on the host, and reading one from a device would wait for it."""
    is_on_device = isinstance(scale, Tensor) and not scale.is_cpu
    return None if (ops := layer_ops(*operands)) is None or is_on_device or tensors_are_virtual() else ops


def _check_scores(name: str, x: Tensor, causal: bool) -> None:
    if x.dim() != (3 if causal else 4) or (causal and x.shape[1] != x.shape[2]):
        wanted = "[batch, length, length]" if causal else "[batch, heads, queries, keys]"
        raise RuntimeError(f"The softmax's {name} must have shape {wanted}, not {list(x.shape)}.")
    if not x.is_floating_point():
        raise RuntimeError(f"The softmax's {name} has dtype {x.dtype}; convert it to a floating dtype.")


def _check_mask(mask: Tensor, x: Tensor) -> None:
    batch, _, queries, keys = x.shape
    if mask.shape[1:] != (1, queries, keys) or mask.shape[0] not in (1, batch):
        raise RuntimeError(
            f"The mask must have shape [{batch} or 1, 1, {queries}, {keys}], not {list(mask.shape)}."
        )
    if mask.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(f"The mask has dtype {mask.dtype}; use bool or uint8, with 1 for a hidden key.")
    if mask.device != x.device:
        raise RuntimeError(f"The input is on {x.device} but the mask on {mask.device}; use one device.")


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _future(x: Tensor) -> Tensor:
    positions = torch.arange(x.shape[-1], device=x.device)
    return positions > positions.unsqueeze(1)


def _forward_reference(x: Tensor, scale: Scalar, mask: Tensor | None, causal: bool) -> Tensor:
    scores = _widened(x) * scale
    if causal:
        future = _future(x)
        y = scores.masked_fill(future, -torch.inf).softmax(-1).masked_fill(future, 0)
    elif mask is not None:
        hidden = mask.bool()
        y = scores.masked_fill(hidden, HIDDEN_SCORE).softmax(-1).masked_fill(hidden.all(-1, keepdim=True), 0)
    else:
        y = scores.softmax(-1)
    return y.to(x.dtype)


def _backward_reference(dy: Tensor, y: Tensor, scale: Scalar, causal: bool) -> Tensor:
    def visible(values: Tensor) -> Tensor:
        return values.masked_fill(_future(y), 0) if causal else values

    products = visible(_widened(dy) * y)
    return visible((products - y * products.sum(-1, keepdim=True)) * scale).to(dy.dtype)
