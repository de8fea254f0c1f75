"""The fp32 master of a 16-bit weight, in the form that lets a fused step save two passes over memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from apex import kernels

_stored_grad: Any = torch.Tensor.grad


class ScaledGrad(NamedTuple):
    """A 16-bit gradient that still carries the loss scale: the true one is `values * inv_scale`."""

    values: torch.Tensor
    inv_scale: float


class MasterParameter(nn.Parameter):
    """A master weight whose fp32 gradient is made only if somebody reads `.grad`.

    amp puts these into a fused optimizer's `param_groups`. The step reads `scaled_grad` when it is set,
    writes the rounded result to `model_param` in the same pass, and says so through `model_is_current`.
    """

    model_param: torch.Tensor | None = None
    scaled_grad: ScaledGrad | None = None
    model_is_current: bool = False

    @property
    def grad(self) -> torch.Tensor | None:
        if self.scaled_grad is not None:
            values, inv_scale = self.scaled_grad
            unscaled = torch.empty_like(self, requires_grad=False)
            kernels.scale([values], [unscaled], inv_scale)
            self.grad = unscaled
        return _stored_grad.__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self.scaled_grad = None
        _stored_grad.__set__(self, value)

    def __getstate__(self) -> dict[str, Any]:
        # A saved or copied master is an ordinary parameter, with no tie to this model.
        return {}
