from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.kernels import updates
from apex.optimizers.base import Batch, FusedOptimizer


class FusedAdagrad(FusedOptimizer):
    """torch.optim.Adagrad in one pass over memory. `adagrad_w_mode` decouples the weight decay."""

    _state_keys = ("sum",)
    _counts_steps = False
    _options = (*FusedOptimizer._options, "adagrad_w_mode")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self.adagrad_w_mode = int(adagrad_w_mode)
        self.set_grad_none = set_grad_none

    def _update(self, batches: list[Batch]) -> None:
        for batch in batches:
            decay = updates.Decay.of(batch.group["weight_decay"], bool(self.adagrad_w_mode))
            updates.adagrad(batch.weights, batch.buffers[0], batch.group["lr"], batch.group["eps"], decay)
