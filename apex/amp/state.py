"""What amp remembers: for the process, and for each thread."""

from __future__ import annotations

import dataclasses
import sys
import threading
import warnings
import weakref
from typing import TYPE_CHECKING

import torch
from torch import nn

from apex import _is_rank_zero

if TYPE_CHECKING:
    from apex.amp.handle import AmpHandle
    from apex.amp.levels import Properties
    from apex.amp.scaler import LossScaler


@dataclasses.dataclass(frozen=True)
class Policy:
    """How the listed ops are cast."""

    dtype: torch.dtype
    device_types: tuple[str, ...]
    to_half: bool = True  # off: an op of FP16_FUNCS is only promoted when its operands are mixed
    to_float: bool = True  # the same for FP32_FUNCS
    caching: bool = True
    allow_banned: bool = False
    verbose: bool = False

    @property
    def promoting_only(self) -> Policy:
        """For code that chose its own precision, but may be handed 16-bit tensors by ours."""
        return Policy(self.dtype, self.device_types, to_half=False, to_float=False, caching=self.caching)


class ProcessState:
    # Absent until `initialize`: programs ask `hasattr` to learn whether amp is in use.
    opt_properties: Properties
    loss_scalers: list[LossScaler]
    handle: AmpHandle

    def __init__(self) -> None:
        self.policy: Policy | None = None
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.verbosity = 1
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.disabled = 0  # open `disable_casts` blocks
        self.forwards = 0  # running forward calls of initialised models
        self.outer_autocasts = 0  # autocast blocks that were open around the latest of them
        self.exporting = False
        self.export_precision: str | None = None
        self.export_policy: Policy | None = None


process = ProcessState()
thread = ThreadState()


def half_dtype_of(model: nn.Module) -> torch.dtype | None:
    """The 16-bit type that `initialize` gave this model or a part of it, if any."""
    for module in model.modules():
        if (properties := getattr(vars(module).get("_amp_forward"), "properties", None)) is not None:
            return properties.half_dtype
    return None


def maybe_print(msg: str, rank0: bool = False) -> None:
    if process.verbosity > 0 and (not rank0 or _is_rank_zero()):
        print(msg)


def refuse(msg: str) -> None:
    """Raise, unless the user has set `_amp_state.hard_override`."""
    if not process.hard_override:
        raise RuntimeError(msg)
    print(f"Warning: {msg}")


def warn(msg: str) -> None:
    """Warn in the name of the nearest caller outside apex."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("apex", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(msg, stacklevel=level)
