"""The functions of `amp_C` for optimizers. `mode` is 0 for L2 weight decay and 1 for the decoupled kind."""

from __future__ import annotations

from torch import Tensor

from apex.kernels import updates
from apex.kernels.calls import Scalar, beside
from apex.kernels.checks import Lists, check_arguments
from apex.kernels.updates import Averaging, Decay, Weights
from apex.multi_tensor_apply.scaling_ops import checked_lists


def multi_tensor_sgd(
    chunk_size: int, flag: Tensor, lists: Lists, wd: float, momentum: float, dampening: float, lr: Scalar,
    nesterov: bool, first_run: bool, wd_after_momentum: bool, scale: Scalar,
) -> None:  # fmt: skip
    g, p, buffers, *copies = checked_lists("multi_tensor_sgd", flag, lists, 3, 4)
    weights = Weights(g, p, copies[0] if copies else None, scale, skip=flag)
    decay = Decay.of(wd, wd_after_momentum)
    updates.sgd(
        weights,
        buffers,
        lr,
        decay,
        momentum=momentum,
        dampening=dampening,
        nesterov=nesterov,
        first_run=first_run,
    )


def multi_tensor_adam(
    chunk_size: int, flag: Tensor, lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    step: Scalar, mode: int, bias_correction: bool, weight_decay: float,
) -> None:  # fmt: skip
    g, p, m, v = checked_lists("multi_tensor_adam", flag, lists, 4)
    averaging = Averaging((beta1, beta2), eps, step, bias_correction)
    updates.adam(Weights(g, p), m, v, lr, averaging, Decay.of(weight_decay, mode == 1))


def multi_tensor_adam_capturable(
    chunk_size: int, flag: Tensor, lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    step: Scalar, mode: int, bias_correction: bool, weight_decay: float, inv_scale: Scalar,
) -> None:  # fmt: skip
    """A fifth list holds float32 masters of the parameters."""
    g, p, m, v, *masters = checked_lists("multi_tensor_adam_capturable", flag, lists, 4, 5)
    weights = Weights(g, masters[0] if masters else p, p if masters else None, inv_scale, skip=flag)
    averaging = Averaging((beta1, beta2), eps, step, bias_correction)
    updates.adam(weights, m, v, lr, averaging, Decay.of(weight_decay, mode == 1), unscale_grads=True)


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


def multi_tensor_adagrad(
    chunk_size: int, flag: Tensor, lists: Lists, lr: Scalar, eps: float, mode: int, weight_decay: float
) -> None:
    g, p, sums = checked_lists("multi_tensor_adagrad", flag, lists, 3)
    updates.adagrad(Weights(g, p), sums, lr, eps, Decay.of(weight_decay, mode == 1))


def multi_tensor_novograd(
    chunk_size: int, flag: Tensor, lists: Lists, norms: Tensor, lr: Scalar, beta1: float, beta2: float,
    eps: float, step: Scalar, bias_correction: bool, weight_decay: float, grad_averaging: bool, mode: int,
    norm_type: int,
) -> None:  # fmt: skip
    g, p, m = checked_lists("multi_tensor_novograd", flag, lists, 3)
    if norms.shape != (len(g),) or not norms.is_floating_point():
        raise RuntimeError(f"multi_tensor_novograd needs one floating norm for each of its {len(g)} tensors.")
    averaging = Averaging((beta1, beta2), eps, step, bias_correction, grad_averaging)
    norms.copy_(
        updates.novograd(
            Weights(g, p),
            m,
            norms,
            lr,
            averaging,
            weight_decay=weight_decay,
            reg_inside_moment=mode == 0,
            norm_type=norm_type,
        )
    )


def multi_tensor_lamb(
    chunk_size: int, flag: Tensor, lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    step: Scalar, bias_correction: bool, weight_decay: float, grad_averaging: bool, mode: int,
    global_grad_norm: Tensor, max_grad_norm: Scalar | None, use_nvlamb: bool | None = None,
) -> None:  # fmt: skip
    """Leaves the updates in the gradients."""
    g, p, m, v = checked_lists("multi_tensor_lamb", flag, lists, 4)
    weights = Weights(g, p, grad_scale=updates.clip_factor(global_grad_norm, max_grad_norm))
    averaging = Averaging((beta1, beta2), eps, step, bias_correction, grad_averaging)
    norms = updates.lamb_moments(weights, m, v, averaging, Decay.of(weight_decay, mode == 1), updates=g)
    _descend(weights, norms[0], norms[1], lr, bool(weight_decay or use_nvlamb))


def multi_tensor_lamb_mp(
    chunk_size: int, flag: Tensor, lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    step: Scalar, bias_correction: bool, weight_decay: float, grad_averaging: bool, mode: int,
    global_grad_norm: Tensor, max_grad_norm: Scalar | None, use_nvlamb: bool | None, found_inf: Tensor,
    inv_scale: Scalar,
) -> None:  # fmt: skip
    """A fifth list receives copies of the weights. Give both norms scaled, or both unscaled."""
    g, p, m, v, *copies = checked_lists("multi_tensor_lamb_mp", flag, lists, 4, 5)
    grad_scale = beside(inv_scale, global_grad_norm) * updates.clip_factor(global_grad_norm, max_grad_norm)
    weights = Weights(g, p, copies[0] if copies else None, grad_scale, skip=flag)
    averaging = Averaging((beta1, beta2), eps, step, bias_correction, grad_averaging)
    norms = updates.lamb_moments(weights, m, v, averaging, Decay.of(weight_decay, mode == 1), updates=g)
    _descend(weights, norms[0], norms[1], lr, bool(weight_decay or use_nvlamb))


def multi_tensor_lamb_stage1_cuda(
    chunk_size: int, flag: Tensor, lists: Lists, per_tensor_decay: Tensor, step: int, beta1: float,
    beta2: float, eps: float, global_grad_norm: Tensor, max_global_grad_norm: float,
) -> None:  # fmt: skip
    """`step` counts from 0."""
    g, p, m, v, u = checked_lists("multi_tensor_lamb_stage1_cuda", flag, lists, 5)
    weights = Weights(g, p, grad_scale=updates.clip_factor(global_grad_norm, max_global_grad_norm))
    averaging = Averaging((beta1, beta2), eps, step + 1)
    updates.lamb_moments(weights, m, v, averaging, Decay.of(per_tensor_decay, decoupled=True), updates=u)


def multi_tensor_lamb_stage2_cuda(
    chunk_size: int, flag: Tensor, lists: Lists, param_norms: Tensor, update_norms: Tensor, lr: Scalar,
    weight_decay: float, use_nvlamb: bool | None = None,
) -> None:  # fmt: skip
    p, u = checked_lists("multi_tensor_lamb_stage2_cuda", flag, lists, 2)
    check_arguments("multi_tensor_lamb_stage2_cuda", [p], [param_norms, update_norms])
    _descend(Weights(u, p), param_norms, update_norms, lr, bool(weight_decay or use_nvlamb))


def _descend(
    weights: Weights, param_norms: Tensor, update_norms: Tensor, lr: Scalar, use_trust: bool
) -> None:
    """Plain SGD along the updates, which stand in `weights.grads`."""
    rates = beside(lr, param_norms) * updates.trust_ratios(param_norms, update_norms) if use_trust else lr
    weights = weights._replace(grad_scale=1.0)
    updates.sgd(weights, [], rates, Decay(0.0, 0.0), momentum=0, dampening=0, nesterov=False, first_run=False)
