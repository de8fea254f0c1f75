"""Reading FP16_Optimizer's state dicts, which hold a pickled loss scaler."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from apex.amp.scaler import LossScaler, usable_scale
from apex.fp16_utils import loss_scaler

# Plain data, so torch.load may build them without `weights_only=False`.
torch.serialization.add_safe_globals([LossScaler, loss_scaler.LossScaler, loss_scaler.DynamicLossScaler])


def checked_masters(state_dict: dict[str, Any], groups: list[list[Tensor]]) -> list[Tensor]:
    """The saved masters, in one list."""
    if missing := {"loss_scaler", "overflow", "optimizer_state_dict", "fp32_from_fp16"} - state_dict.keys():
        raise ValueError(
            f"This is not the state dict of an FP16_Optimizer: it lacks {sorted(missing)}. Load a plain "
            "optimizer's with .optimizer.load_state_dict."
        )
    saved = state_dict["fp32_from_fp16"]
    if [[t.shape for t in group] for group in saved] != [[t.shape for t in group] for group in groups]:
        raise ValueError(
            "The saved master weights do not fit this optimizer's. Build it over the same 16-bit parameters, "
            "in the same groups and order."
        )
    return [tensor for group in saved for tensor in group]


def scaler_from(state_dict: dict[str, Any]) -> LossScaler:
    """Checkpoints from 2018 hold one of `fp16_utils`' own scalers, and later ones amp's."""
    saved = state_dict["loss_scaler"]
    if isinstance(saved, loss_scaler.DynamicLossScaler):
        limit = max(saved.cur_scale, 2.0**24)
        scaler = LossScaler("dynamic", saved.cur_scale, saved.scale_factor, saved.scale_window, None, limit)
        scaler._unskipped = (saved.cur_iter - saved.last_overflow_iter - 1) % saved.scale_window
        return scaler
    if isinstance(saved, loss_scaler.LossScaler):
        return LossScaler(saved.cur_scale)
    scaler = copy.copy(saved)
    scaler._overflow_buf = torch.zeros(1, dtype=torch.int32, device="cpu")  # the saved one may be on any GPU
    scaler._loss_scale = usable_scale(scaler._loss_scale, instead=2.0**16 if scaler.dynamic else 1.0)
    return scaler
