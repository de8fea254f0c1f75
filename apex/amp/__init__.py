"""Automatic mixed precision that every PyTorch tracer can export."""

from apex import _needs_torch  # noqa: F401
from apex.amp import _initialize, lists, scaler, stored  # noqa: F401
from apex.amp._amp_state import _amp_state
from apex.amp.casting.cache import clear_cache
from apex.amp.casting.decorators import (
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from apex.amp.casting.scope import disable_casts
from apex.amp.export.mode import export_mode
from apex.amp.export.onnx import export_onnx
from apex.amp.frontend import initialize, load_state_dict, reset, state_dict
from apex.amp.handle import init
from apex.amp.training.scale_loss import master_params, scale_loss

__all__ = [
    "_amp_state",
    "_initialize",
    "clear_cache",
    "disable_casts",
    "export_mode",
    "export_onnx",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "lists",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "reset",
    "scale_loss",
    "scaler",
    "state_dict",
]
