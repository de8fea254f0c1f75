from __future__ import annotations

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, required

from apex.kernels import updates
from apex.optimizers.base import Batch, FusedOptimizer


class FusedSGD(FusedOptimizer):
    """torch.optim.SGD in one pass over memory. `wd_after_momentum` keeps weight decay out of the momentum."""

    _state_keys = ("momentum_buffer",)
    _counts_steps = False
    _options = (*FusedOptimizer._options, "wd_after_momentum", "materialize_master_grads")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = required,  # type: ignore[assignment]
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults)
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads  # either way, they appear when they are read
        self.set_grad_none = set_grad_none

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        return param.dtype

    def _update(self, batches: list[Batch]) -> None:
        for batch in batches:
            group = batch.group
            updates.sgd(
                batch.weights,
                batch.buffers[0],
                group["lr"],
                updates.Decay.of(group["weight_decay"], self.wd_after_momentum),
                momentum=group["momentum"],
                dampening=group["dampening"],
                nesterov=group["nesterov"],
                first_run=batch.is_new,
            )
