"""The optimizers' updates, in their usual hyperparameters."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex.kernels import arithmetic, reference
from apex.kernels.calls import ListOp, Scalar, Tensors, beside
from apex.kernels.dispatch import apply

_ADAM = ListOp(reference.adam, reads=4, writes=[1, 2, 3, 4, 5], weight=1, copy=4)
_LAMB_MOMENTS = ListOp(reference.lamb_moments, reads=4, writes=[2, 3, 4], norms=2, weight=1, copy=5)
_LAMB_STEP = ListOp(reference.lamb_step, reads=3, writes=[0, 3], weight=0, copy=3)
_SGD = ListOp(reference.sgd, reads=3, writes=[1, 2, 3], weight=1, copy=3)
_NOVOGRAD = ListOp(reference.novograd, reads=3, writes=[1, 2, 3], weight=1, copy=3)
_ADAGRAD = ListOp(reference.adagrad, reads=3, writes=[1, 2, 3], weight=1, copy=3)


class Weights(NamedTuple):
    """What an update works on. The true gradients are `grads * grad_scale`."""

    grads: Tensors
    params: Tensors
    copies: Tensors | None = None  # receive the new weights too, rounded to their dtype
    grad_scale: Scalar = 1.0
    skip: Tensor | None = None  # if non-zero, nothing is written
    take_edits: bool = False  # first do what `arithmetic.take_edits` does, in the same pass


class Decay(NamedTuple):
    """Weight decay as added to the gradient, and as added to the finished update."""

    l2: Scalar
    decoupled: Scalar

    @classmethod
    def of(cls, weight_decay: Scalar, decoupled: bool) -> Decay:
        return cls(0.0, weight_decay) if decoupled else cls(weight_decay, 0.0)


class Averaging(NamedTuple):
    """How Adam and its kin keep their two running averages. `step` counts from 1."""

    betas: tuple[float, float]
    eps: float
    step: Scalar
    bias_correction: bool = True
    grad_averaging: bool = True

    @property
    def grad_weight(self) -> float:
        return 1 - self.betas[0] if self.grad_averaging else 1.0

    def inverse_correction(self, which: int) -> Scalar:
        beta = float(self.betas[which])
        if not self.bias_correction or beta == 0:
            return 1.0
        if isinstance(self.step, Tensor):
            # In float32, 1 - beta**step would lose half its digits.
            return -1 / torch.expm1(self.step.float() * math.log(beta))
        return 1 / (1 - beta**self.step)


def _moment_scalars(weights: Weights, averaging: Averaging, decay: Decay) -> list[Scalar]:
    beta1, beta2 = averaging.betas
    return [weights.grad_scale, decay.l2, beta1, averaging.grad_weight, beta2, 1 - beta2]


def _direction_scalars(averaging: Averaging, decay: Decay) -> list[Scalar]:
    return [averaging.inverse_correction(0), averaging.inverse_correction(1), averaging.eps, decay.decoupled]


def _update(op: ListOp, weights: Weights, slots: list[Any], scalars: list[Scalar]) -> Any:
    return apply(op, slots, scalars, skip=weights.skip, take_edits=weights.take_edits)


def adam(
    weights: Weights,
    m: Tensors,
    v: Tensors,
    lr: Scalar,
    averaging: Averaging,
    decay: Decay,
    unscale_grads: bool = False,
) -> None:
    """With `unscale_grads`, the true gradients are written over the scaled ones."""
    slots = [weights.grads, weights.params, m, v, weights.copies, weights.grads if unscale_grads else None]
    scalars = [*_moment_scalars(weights, averaging, decay), *_direction_scalars(averaging, decay), lr]
    _update(_ADAM, weights, slots, scalars)


def lamb_moments(
    weights: Weights,
    m: Tensors,
    v: Tensors,
    averaging: Averaging,
    decay: Decay,
    updates: Tensors | None = None,
) -> Tensor:
    """Advance the moments, and return the norms of the weights and of their updates as [2, tensors]."""
    scalars = [*_moment_scalars(weights, averaging, decay), *_direction_scalars(averaging, decay)]
    copies = weights.copies if weights.take_edits else None
    return _update(_LAMB_MOMENTS, weights, [weights.grads, weights.params, m, v, updates, copies], scalars)


def trust_ratios(param_norms: Tensor, update_norms: Tensor) -> Tensor:
    return torch.where((param_norms != 0) & (update_norms != 0), param_norms / update_norms, 1.0)


def clip_factor(grad_norm: Tensor, max_grad_norm: Scalar | None) -> Scalar:
    """What scales gradients of that norm down to the limit. None or 0 is no limit."""
    limit = beside(0.0 if max_grad_norm is None else max_grad_norm, grad_norm)
    return torch.where((grad_norm > limit) & (limit > 0), limit / grad_norm, 1.0)


def lamb(weights: Weights, m: Tensors, v: Tensors, lr: Scalar, averaging: Averaging, decay: Decay) -> None:
    """Adam, with each tensor's update rescaled to its weights' norm. The moments must not be 16-bit."""
    lamb_step(weights, m, v, lr, averaging, decay, lamb_moments(weights, m, v, averaging, decay))


def lamb_step(
    weights: Weights, m: Tensors, v: Tensors, lr: Scalar, averaging: Averaging, decay: Decay, norms: Tensor
) -> None:
    """The second half of `lamb`, on the norms from `lamb_moments`."""
    scalars = [*_direction_scalars(averaging, decay), beside(lr, norms) * trust_ratios(*norms)]
    _update(_LAMB_STEP, weights, [weights.params, m, v, weights.copies], scalars)


def sgd(
    weights: Weights,
    buffers: Tensors,
    lr: Scalar,
    decay: Decay,
    *,
    momentum: float,
    dampening: float,
    nesterov: bool,
    first_run: bool,
) -> None:
    slots = [weights.grads, weights.params, buffers if momentum else None, weights.copies]
    scalars = [
        weights.grad_scale,
        decay.l2,
        momentum,
        1 - dampening,
        first_run,
        nesterov,
        decay.decoupled,
        lr,
    ]
    _update(_SGD, weights, slots, scalars)


def adagrad(weights: Weights, sums: Tensors, lr: Scalar, eps: float, decay: Decay) -> None:
    scalars = [weights.grad_scale, decay.l2, eps, decay.decoupled, lr]
    _update(_ADAGRAD, weights, [weights.grads, weights.params, sums, weights.copies], scalars)


def check_norm_type(norm_type: int) -> None:
    if norm_type not in (0, 2):
        raise RuntimeError(
            f"NovoGrad's norm_type must be 2 (L2) or 0 (largest magnitude), not {norm_type!r}."
        )


def gradient_norms(weights: Weights, norm_type: int) -> Tensor:
    check_norm_type(norm_type)
    norms = arithmetic.l2_norms if norm_type == 2 else arithmetic.max_norms
    return norms(weights.grads, weights.grad_scale)


def novograd(
    weights: Weights,
    m: Tensors,
    norms: Tensor | None,
    lr: Scalar,
    averaging: Averaging,
    *,
    weight_decay: float,
    reg_inside_moment: bool,
    norm_type: int,
    current: Tensor | None = None,
) -> Tensor:
    """Return the new running gradient norms. With `norms=None` they start from the `current` ones."""
    beta1, beta2 = averaging.betas
    current = gradient_norms(weights, norm_type) if current is None else current
    norms = current if norms is None else norms.to(current.device)
    if norm_type == 2:
        norms = (beta2 * norms.square() + (1 - beta2) * current.square()).sqrt()
    else:
        norms = beta2 * norms + (1 - beta2) * current
    divisors = norms * beside(averaging.inverse_correction(1), norms) ** 0.5 + averaging.eps
    grad_scale, moment_scale = (
        beside(weights.grad_scale, norms),
        beside(averaging.inverse_correction(0), norms),
    )
    if reg_inside_moment:
        grad_scale = grad_scale / divisors
    else:
        moment_scale = moment_scale / divisors
    decay = Decay.of(weight_decay, decoupled=not reg_inside_moment)
    scalars = [grad_scale, decay.l2, beta1, averaging.grad_weight, moment_scale, decay.decoupled, lr]
    _update(_NOVOGRAD, weights, [weights.grads, weights.params, m, weights.copies], scalars)
    return norms
