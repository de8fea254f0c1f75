"""Loss scalers for training loops that unscale their gradients themselves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex.fp16_utils.fp16util import to_python_float as to_python_float


class LossScaler:
    """A fixed scale, which never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """A fixed scale stays."""

    def scale_gradient(self, module: Any, grad_in: Sequence[Any], grad_out: Any) -> tuple[Any, ...]:
        """A backward hook for a module."""
        return tuple(None if grad is None else grad * float(self.loss_scale) for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        (wide * float(self.loss_scale)).backward(retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    """Divides the scale on overflow, down to 1, and multiplies it after `scale_window` clean iterations."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        super().__init__(init_scale)
        self.scale_factor = scale_factor
        self.scale_window = scale_window
        self.cur_iter = 0
        self.last_overflow_iter = -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        grads = (param.grad for param in params if param.grad is not None)
        values = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
        finite = [tensor.isfinite().all() for tensor in values]
        return bool(finite) and not torch.stack([flag.to(finite[0].device) for flag in finite]).all()

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
            self.last_overflow_iter = self.cur_iter
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1
