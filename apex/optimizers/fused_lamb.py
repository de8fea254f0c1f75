from __future__ import annotations

import functools

from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.kernels import updates
from apex.optimizers import whole_norms
from apex.optimizers.base import Batch, FusedOptimizer, Group, averaging_of, refuse_amsgrad


class LambRule(FusedOptimizer):
    """The update of both LAMB optimizers."""

    _state_keys = ("exp_avg", "exp_avg_sq")
    adam_w_mode: int
    use_nvlamb: bool

    def _apply_lamb(self, batches: list[Batch], all_weights: list[updates.Weights]) -> None:
        if limit := self.defaults["max_grad_norm"]:
            all_weights = whole_norms.clip(self, slice(None), batches, all_weights, limit)
        rescaled, norms, steps = [], [], []
        for batch, weights in zip(batches, all_weights, strict=True):
            group, (m, v) = batch.group, batch.buffers
            rule = averaging_of(group), updates.Decay.of(group["weight_decay"], bool(self.adam_w_mode))
            if group["weight_decay"] or self.use_nvlamb:
                rescaled.append(batch)
                norms.append(updates.lamb_moments(weights, m, v, *rule))
                steps.append(functools.partial(updates.lamb_step, weights, m, v, group["lr"], *rule))
            else:  # without the trust ratio, LAMB is Adam
                updates.adam(weights, m, v, group["lr"], *rule)
        norms = whole_norms.join(self.param_groups, rescaled, norms, rows=(2,))
        for step, whole in zip(steps, norms, strict=False):
            step(whole)


class FusedLAMB(LambRule):
    """LAMB: Adam on globally clipped gradients, with each tensor's update rescaled to its weights' norm.

    Groups without weight decay are not rescaled, unless `use_nvlamb`.
    A `max_grad_norm` of None or 0 turns clipping off.
    """

    _options = (*FusedOptimizer._options, "adam_w_mode", "use_nvlamb")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse_amsgrad("FusedLAMB", amsgrad)
        defaults: Group = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults)
        self.adam_w_mode = int(adam_w_mode)
        self.set_grad_none = set_grad_none
        self.use_nvlamb = use_nvlamb
        whole_norms.prepare(self)

    def _update(self, batches: list[Batch]) -> None:
        self._count_steps()
        self._apply_lamb(batches, [batch.weights for batch in batches])
