"""The list ops in plain PyTorch: the tests' oracle, and what runs where no kernel is built.

Operands arrive in float32 or float64. Names and argument order mirror csrc/common/list_ops.h.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from apex.kernels.calls import Scalar

Results = Sequence[Tensor | None]


def scale(x: Tensor, factor: Scalar) -> Results:
    return [x * factor]


def axpby(x: Tensor, y: Tensor, a: Scalar, b: Scalar, _watch_x: bool, _watch_y: bool) -> Results:
    return [a * x + b * y]


def check_finite(x: Tensor) -> Results:
    return []


def l2_norm(x: Tensor, factor: Scalar) -> Results:
    return [_times(x, factor)]


def max_norm(x: Tensor, factor: Scalar) -> Results:
    return [_times(x, factor)]


def edited(weight: Tensor, copy: Tensor, copy_dtype: torch.dtype) -> Tensor:
    return weight.where(weight.to(copy_dtype) == copy, copy)


def take_edits(p: Tensor) -> Results:
    return [p]  # it arrives edited


def show_edits(copy: Tensor, p: Tensor, seen: Tensor) -> Results:
    return [p.where((copy == seen) | (copy.isnan() & seen.isnan()), copy), p]


def adam(
    g: Tensor, p: Tensor, m: Tensor, v: Tensor,
    grad_scale: Scalar, l2: Scalar, beta1: float, beta3: float, beta2: float, beta4: float,
    inv_c1: Scalar, inv_c2: Scalar, eps: float, decay: Scalar, lr: Scalar,
) -> Results:  # fmt: skip
    unscaled = _times(g, grad_scale)
    m, v = _moments(_plus(unscaled, l2, p), m, v, beta1, beta3, beta2, beta4)
    p = _plus(p, -lr, _direction(p, m, v, inv_c1, inv_c2, eps, decay))
    return [p, m, v, p, unscaled]


def lamb_moments(
    g: Tensor, p: Tensor, m: Tensor, v: Tensor,
    grad_scale: Scalar, l2: Scalar, beta1: float, beta3: float, beta2: float, beta4: float,
    inv_c1: Scalar, inv_c2: Scalar, eps: float, decay: Scalar,
) -> Results:  # fmt: skip
    m, v = _moments(_plus(_times(g, grad_scale), l2, p), m, v, beta1, beta3, beta2, beta4)
    u = _direction(p, m, v, inv_c1, inv_c2, eps, decay)
    return [m, v, u, p, u]


def lamb_step(
    p: Tensor, m: Tensor, v: Tensor, inv_c1: Scalar, inv_c2: Scalar, eps: float, decay: Scalar, rate: Scalar
) -> Results:
    p = _plus(p, -rate, _direction(p, m, v, inv_c1, inv_c2, eps, decay))
    return [p, p]


def sgd(
    g: Tensor, p: Tensor, buffer: Tensor | None,
    grad_scale: Scalar, l2: Scalar, momentum: float, undamped: float, first_run: bool, nesterov: bool,
    decay: Scalar, lr: Scalar,
) -> Results:  # fmt: skip
    direction = g = _plus(_times(g, grad_scale), l2, p)
    if buffer is not None:
        buffer = g if first_run else _plus(momentum * buffer, undamped, g)
        direction = _plus(g, momentum, buffer) if nesterov else buffer
    p = _plus(p, -lr, _plus(direction, decay, p))
    return [p, buffer, p]


def novograd(
    g: Tensor, p: Tensor, m: Tensor,
    grad_scale: Scalar, l2: Scalar, beta1: float, beta3: float, moment_scale: Scalar, decay: Scalar,
    lr: Scalar,
) -> Results:  # fmt: skip
    m = _plus(beta1 * m, beta3, _plus(_times(g, grad_scale), l2, p))
    p = _plus(p, -lr, _plus(m * moment_scale, decay, p))
    return [p, m, p]


def adagrad(
    g: Tensor, p: Tensor, h: Tensor, grad_scale: Scalar, l2: Scalar, eps: float, decay: Scalar, lr: Scalar
) -> Results:
    g = _plus(_times(g, grad_scale), l2, p)
    h = h.addcmul(g, g)
    p = _plus(p, -lr, _plus(g / h.sqrt().add_(eps), decay, p))
    return [p, h, p]


def _moments(
    g: Tensor, m: Tensor, v: Tensor, beta1: float, beta3: float, beta2: float, beta4: float
) -> tuple[Tensor, Tensor]:
    return (beta1 * m).add_(g, alpha=beta3), (beta2 * v).addcmul_(g, g, value=beta4)


def _direction(
    p: Tensor, m: Tensor, v: Tensor, inv_c1: Scalar, inv_c2: Scalar, eps: float, decay: Scalar
) -> Tensor:
    return _plus((m * inv_c1).div_((v * inv_c2).sqrt_().add_(eps)), decay, p)


def is_exactly(scalar: Scalar, value: float) -> bool:
    """Whether the host knows `scalar` to be `value`."""
    return not isinstance(scalar, Tensor) and scalar == value


def _times(x: Tensor, factor: Scalar) -> Tensor:
    return x if is_exactly(factor, 1) else x * factor


def _plus(x: Tensor, factor: Scalar, y: Tensor) -> Tensor:
    """x + factor * y, in one launch or none."""
    if isinstance(factor, Tensor):
        return x.addcmul(factor, y)
    return x.add(y, alpha=factor) if factor else x
