"""The loss scale, and how it follows overflows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from apex import kernels
from apex.amp.levels import parse_loss_scale
from apex.amp.state import warn

# Without `min_loss_scale`. Below 1 the scale helps only a finite loss with very large gradients.
_FLOOR = 2.0**-10
_FLOOR_FOR_NON_FINITE_LOSS = 1.0


class LossScaler:
    """One for each loss. Programs read and assign the underscored attributes, so they keep their names."""

    # For a scaler that NVIDIA's FP16_Optimizer pickled, which lacks these two.
    _scale_factor = 2.0
    _warned_at_floor = False

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        parsed = parse_loss_scale(loss_scale)
        if not max_loss_scale > 0 or not 0 <= (min_loss_scale or 0) <= max_loss_scale:
            raise ValueError(
                f"Loss scales need 0 <= min_loss_scale <= max_loss_scale and a positive maximum, not "
                f"min_loss_scale={min_loss_scale} and max_loss_scale={max_loss_scale}."
            )
        self.dynamic = isinstance(parsed, str)
        start = max(min(init_scale, max_loss_scale), min_loss_scale or 0)
        self._loss_scale = float(start if self.dynamic else parsed)
        self._scale_factor = scale_factor
        self._scale_seq_len = scale_window
        self._min_loss_scale = min_loss_scale
        self._max_loss_scale = max_loss_scale
        self._unskipped = 0
        self._has_overflow = False
        self._overflow_buf = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._warned_at_floor = False

    def loss_scale(self) -> float:
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        self._has_overflow = False
        self._overflow_buf.zero_()

    def overflow_flag(self, device: torch.device) -> Tensor | None:
        """The flag for kernels to set, where the gradients are. A static scale checks nothing."""
        if not self.dynamic:
            return None
        if self._overflow_buf.is_cpu and device.type != "cpu":
            self._overflow_buf = self._overflow_buf.to(device, non_blocking=True)
        return self._overflow_buf

    def unscale(
        self,
        model_grads: Sequence[Tensor],
        master_grads: Sequence[Tensor],
        unused_scale: object,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """master = model / scale, noting any gradient that is not finite."""
        scale = self._loss_scale if scale_override is None else scale_override
        if model_grads:
            kernels.scale(model_grads, master_grads, 1 / scale, self.overflow_flag(model_grads[0].device))

    def unscale_with_stashed(
        self,
        model_grads: Sequence[Tensor],
        stashed_master_grads: Sequence[Tensor],
        master_grads: Sequence[Tensor],
        scale_override: tuple[float, float, float] | None = None,
    ) -> None:
        """master = model / scale + stashed. The override gives the scales of model, stashed and master."""
        new, stashed, out = scale_override or (self._loss_scale, 1.0, 1.0)
        if model_grads:
            flag = self.overflow_flag(model_grads[0].device)
            kernels.axpby(out / new, model_grads, out / stashed, stashed_master_grads, master_grads, flag, 0)

    def found_overflow(self) -> bool:
        """The one place where a step waits for the device."""
        if self.dynamic and not self._has_overflow:
            self._has_overflow = bool(self._overflow_buf.item())
        return self.dynamic and self._has_overflow

    def update_scale(self, loss: Tensor | None = None) -> bool:
        """Adjust the scale after a backward pass. Returns whether the step has to be skipped."""
        if self.found_overflow():
            is_low = self._loss_scale < _FLOOR_FOR_NON_FINITE_LOSS * self._scale_factor or (
                self._loss_scale <= (self._min_loss_scale or 0)
            )
            self._back_off(loss is None or not is_low or bool(loss.isfinite().all()))
            return True
        self._unskipped += 1
        if self.dynamic and self._unskipped >= self._scale_seq_len:
            self._loss_scale = min(self._loss_scale * self._scale_factor, self._max_loss_scale)
            self._unskipped = 0
        return False

    def _back_off(self, loss_is_finite: bool) -> None:
        floor = self._min_loss_scale or (_FLOOR if loss_is_finite else _FLOOR_FOR_NON_FINITE_LOSS)
        self._unskipped = 0
        if self._loss_scale > floor:
            self._loss_scale = max(self._loss_scale / self._scale_factor, floor)
        elif not self._warned_at_floor:
            self._warned_at_floor = True
            warn(
                f"The {'gradients are' if loss_is_finite else 'loss itself is'} inf or NaN with the loss "
                f"scale at its floor of {self._loss_scale}, so loss scaling cannot help, and such steps are "
                "skipped. Look for inf or NaN in the data and the forward pass, lower the learning rate, or "
                "train in bfloat16 (O4 or O5)."
            )


def usable_scale(loaded: float, instead: float) -> float:
    """NVIDIA's apex could halve a scale all the way to zero, and save that."""
    if 0 <= loaded < math.inf:
        return loaded or 1.0
    warn(f"The checkpoint's loss scale is {loaded}, at which nothing can be learnt. It is {instead} instead.")
    return instead
