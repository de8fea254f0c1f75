from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.optimizers import whole_norms
from apex.optimizers.base import Batch, Closure, Group, refuse_amsgrad
from apex.optimizers.fused_lamb import LambRule
from apex.optimizers.on_device import OnDeviceOptimizer


class FusedMixedPrecisionLamb(LambRule, OnDeviceOptimizer):
    """FusedLAMB that takes over GradScaler's unscaling, and never waits for the device.

    Parameters of `reduced_precision_dtype` get float32 masters.
    """

    _options = (*OnDeviceOptimizer._options, "adam_w_mode", "use_nvlamb", "reduced_precision_dtype")
    set_grad_none = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        refuse_amsgrad("FusedMixedPrecisionLamb", amsgrad)
        if reduced_precision_dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(
                f"reduced_precision_dtype must be float16, bfloat16 or None, not {reduced_precision_dtype}."
            )
        defaults: Group = {
            "lr": lr,
            "step": step,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
        }
        defaults |= {
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        master_dtypes = tuple(
            dtype for dtype in (torch.float16, torch.bfloat16) if dtype == reduced_precision_dtype
        )
        super().__init__(params, defaults, on_device=True, master_dtypes=master_dtypes)
        self.adam_w_mode = int(adam_w_mode)
        self.use_nvlamb = use_nvlamb
        self.reduced_precision_dtype = reduced_precision_dtype
        whole_norms.prepare(self)

    @property
    def param_groups_full_precision(self) -> list[Group]:
        """For each group, each parameter's master, or None."""
        return self._master_groups()

    def step(self, closure: Closure = None, **options: Any) -> Any:
        """Update every parameter that has a gradient, and return the closure's value."""
        return self._step_with(closure, **options)

    def _update(self, batches: list[Batch]) -> None:
        for group in self.param_groups:
            self._advance(group)
        self._apply_lamb(batches, [self._scaled_weights(batch) for batch in batches])
