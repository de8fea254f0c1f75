"""The Adam kernel of apex's first releases, which OpenNMT-py's `fusedadam` calls."""

import os

from torch import Tensor

from apex.contrib.optimizers.fused_adam import legacy_adam
from apex.kernels.updates import Weights

if os.environ.get("APEX_DEPRECATED_FUSED_ADAM") != "1":
    raise ImportError(
        "fused_adam_cuda imports only with APEX_DEPRECATED_FUSED_ADAM=1 in the environment, because fairseq "
        "changes its optimizer, and fails on its own checkpoints, as soon as it finds this module."
    )

__all__ = ["adam"]


def adam(
    p: Tensor,
    p_copy: Tensor,
    m: Tensor,
    v: Tensor,
    g: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    grad_scale: float | Tensor,
    step: int,
    mode: int,
    bias_correction: int,
    decay: float,
) -> None:
    """Step `p` in place by `g / grad_scale`, and write it to `p_copy` unless that is empty.

    `mode` 1 adds eps to the root of `v`, and 0 to `v` itself.
    """
    weights = Weights([g], [p], [p_copy] if p_copy.numel() else None, 1 / grad_scale)
    legacy_adam(
        weights,
        [m],
        [v],
        step,
        lr=lr,
        betas=(beta1, beta2),
        eps=eps,
        eps_inside_sqrt=mode != 1,
        bias_correction=bool(bias_correction),
        weight_decay=decay,
    )
