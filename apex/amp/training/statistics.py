"""The running statistics of batch norms, which an overflow in a forward pass would leave NaN for good."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from apex import _torch_private

_STARTS = {"running_mean": 0.0, "running_var": 1.0}


class RunningStatistics:
    def __init__(self, models: Iterable[nn.Module]) -> None:
        buffers = (_torch_private.own_buffers(module) for model in models for module in model.modules())
        self._slots = [(of_module, name) for of_module in buffers for name in _STARTS if name in of_module]
        self._saved: list[Tensor] = []
        self.save()

    def _current(self) -> dict[Tensor, float]:
        tensors = ((buffers[name], _STARTS[name]) for buffers, name in self._slots if name in buffers)
        return {t: start for t, start in tensors if t is not None and not nn.parameter.is_lazy(t)}

    def save(self) -> None:
        """After a clean pass."""
        if current := list(self._current()):
            if self._fits(current):
                torch._foreach_copy_(self._saved, current)
            else:
                with torch.inference_mode(False):
                    self._saved = [tensor.detach().clone() for tensor in current]

    def repair(self) -> None:
        """After an overflow: each element that is not finite gets back its last value that was."""
        current = self._current()
        saved = self._saved if self._fits(list(current)) else list(current)
        for (tensor, start), earlier in zip(current.items(), saved, strict=True):
            # Through `.data`: another loss's backward pass may be waiting.
            tensor.data.copy_(tensor.where(tensor.isfinite(), earlier.nan_to_num(start, start, start)))

    def _fits(self, current: list[Tensor]) -> bool:
        return [(t.shape, t.device) for t in current] == [(t.shape, t.device) for t in self._saved]
