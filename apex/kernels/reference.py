"""The list ops in plain PyTorch, a row at a time: the tests' oracle, and what runs where no kernel is built.

Operands arrive in float32 or float64. Names and argument order mirror csrc/common/list_ops.h.
"""

from __future__ import annotations

from torch import Tensor

from apex.kernels.dispatch import Outcome, Scalar


def _l2(x: Tensor) -> Tensor:
    # sum() adds pairwise. On the CPU vector_norm does not, and loses digits on large tensors.
    return x.square().sum().sqrt()


def scale(x: Tensor, factor: Scalar) -> Outcome:
    return Outcome([x * factor], checked=[x])


def axpby(x: Tensor, y: Tensor, a: Scalar, b: Scalar, check_x: bool, check_y: bool) -> Outcome:
    return Outcome([a * x + b * y], checked=[x] * check_x + [y] * check_y)


def check_finite(x: Tensor) -> Outcome:
    return Outcome(checked=[x])


def l2_norm(x: Tensor, factor: Scalar) -> Outcome:
    return Outcome(checked=[x], norms=[_l2(x * factor)])


def max_norm(x: Tensor, factor: Scalar) -> Outcome:
    return Outcome(norms=[(x * factor).abs().max() if x.numel() else x.new_zeros(())])


def adam(
    g: Tensor, p: Tensor, m: Tensor, v: Tensor,
    grad_scale: Scalar, l2: Scalar, beta1: float, beta3: float, beta2: float, beta4: float,
    inv_c1: Scalar, inv_c2: Scalar, eps: float, decay: Scalar, lr: Scalar,
) -> Outcome:  # fmt: skip
    unscaled = g * grad_scale
    m, v = _moments(unscaled + l2 * p, m, v, beta1, beta3, beta2, beta4)
    p = p - lr * _direction(p, m, v, inv_c1, inv_c2, eps, decay)
    return Outcome([p, m, v, p, unscaled])


def lamb_moments(
    g: Tensor, p: Tensor, m: Tensor, v: Tensor,
    grad_scale: Scalar, l2: Scalar, beta1: float, beta3: float, beta2: float, beta4: float,
    inv_c1: Scalar, inv_c2: Scalar, eps: float, decay: Scalar,
) -> Outcome:  # fmt: skip
    m, v = _moments(g * grad_scale + l2 * p, m, v, beta1, beta3, beta2, beta4)
    u = _direction(p, m, v, inv_c1, inv_c2, eps, decay)
    return Outcome([m, v, u], norms=[_l2(p), _l2(u)])


def lamb_step(
    p: Tensor, m: Tensor, v: Tensor, inv_c1: Scalar, inv_c2: Scalar, eps: float, decay: Scalar, rate: Scalar
) -> Outcome:
    p = p - rate * _direction(p, m, v, inv_c1, inv_c2, eps, decay)
    return Outcome([p, p])


def sgd(
    g: Tensor, p: Tensor, buffer: Tensor | None,
    grad_scale: Scalar, l2: Scalar, momentum: float, undamped: float, first_run: bool, nesterov: bool,
    decay: Scalar, lr: Scalar,
) -> Outcome:  # fmt: skip
    direction = g = g * grad_scale + l2 * p
    if buffer is not None:
        buffer = g if first_run else momentum * buffer + undamped * g
        direction = g + momentum * buffer if nesterov else buffer
    p = p - lr * (direction + decay * p)
    return Outcome([p, buffer, p])


def novograd(
    g: Tensor, p: Tensor, m: Tensor,
    grad_scale: Scalar, l2: Scalar, beta1: float, beta3: float, moment_scale: Scalar, decay: Scalar,
    lr: Scalar,
) -> Outcome:  # fmt: skip
    m = beta1 * m + beta3 * (g * grad_scale + l2 * p)
    p = p - lr * (m * moment_scale + decay * p)
    return Outcome([p, m, p])


def adagrad(
    g: Tensor, p: Tensor, h: Tensor, grad_scale: Scalar, l2: Scalar, eps: float, decay: Scalar, lr: Scalar
) -> Outcome:
    g = g * grad_scale + l2 * p
    h = h + g * g
    p = p - lr * (g / (h.sqrt() + eps) + decay * p)
    return Outcome([p, h, p])


def _moments(
    g: Tensor, m: Tensor, v: Tensor, beta1: float, beta3: float, beta2: float, beta4: float
) -> tuple[Tensor, Tensor]:
    return beta1 * m + beta3 * g, beta2 * v + beta4 * g * g


def _direction(
    p: Tensor, m: Tensor, v: Tensor, inv_c1: Scalar, inv_c2: Scalar, eps: float, decay: Scalar
) -> Tensor:
    return m * inv_c1 / ((v * inv_c2).sqrt() + eps) + decay * p
