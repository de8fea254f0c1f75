"""Layer-wise adaptive rate clipping, around any optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex import kernels
from apex.amp import interop

__all__ = ["LARC"]


class LARC:
    """Rescales each gradient to its weight's norm, then steps `optimizer`, which stays in `.optim`.

    rate = trust_coefficient * |p| / (|g| + weight_decay * |p| + eps). With `clip` that rate caps the group's
    learning rate; without, it multiplies it. Give an LR scheduler the inner optimizer.
    """

    # GradScaler must unscale and skip by itself: the rates need true gradients, whatever `optim` can do.
    _step_supports_amp_scaling = False

    def __init__(
        self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"LARC wraps an optimizer, not {type(optimizer).__name__}.")
        self.optim = optimizer
        self.trust_coefficient = trust_coefficient
        self.clip = clip
        self.eps = eps

    def __getattr__(self, name: str) -> Any:
        """Everything but `step` is the inner optimizer's."""
        if name == "optim" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __repr__(self) -> str:
        return f"LARC({self.optim!r}, trust_coefficient={self.trust_coefficient}, clip={self.clip})"

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optim.param_groups = value

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A closure is evaluated once, first, and its value returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        interop.settle(self.optim)
        with interop.without_casts(), torch.no_grad():
            weights = interop.master_params(self.optim)  # ZeRO's groups have no masters
            for group in self.param_groups:
                self._rescale(group, [next(weights) for _ in group["params"]])
        decays = [(group, group["weight_decay"]) for group in self.param_groups if "weight_decay" in group]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0  # it is in the gradients now
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss

    def _rescale(self, group: dict[str, Any], weights: list[Tensor]) -> None:
        params = [param for param in weights if param.grad is not None]
        if not params:
            return
        grads, decay = [_dense(param) for param in params], group.get("weight_decay", 0)
        param_norms, grad_norms = kernels.l2_norms(params), kernels.l2_norms(grads)
        rates = self.trust_coefficient * param_norms / (grad_norms + decay * param_norms + self.eps)
        if self.clip:
            rates = (rates / group["lr"]).clamp(max=1)
        adapted = (param_norms != 0) & (grad_norms != 0)
        kernels.axpby(rates.where(adapted, 1), grads, (rates * decay).where(adapted, 0), params, grads)


def _dense(param: Any) -> Tensor:
    if param.grad.is_sparse:
        param.grad = param.grad.to_dense()
    return param.grad
