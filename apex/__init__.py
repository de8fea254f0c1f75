"""Mixed precision that every PyTorch tracer can export, and fused kernels."""

import importlib
import types
import warnings

__version__ = "0.2.0"

_SUBPACKAGES: tuple[str, ...] = (
    "amp",
    "contrib",
    "fp16_utils",
    "multi_tensor_apply",
    "normalization",
    "optimizers",
    "parallel",
)
__all__ = [*_SUBPACKAGES]
_SUBPACKAGES += ("onnx",)  # `from apex import *` must not hide the onnx package


def __getattr__(name: str) -> types.ModuleType:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBPACKAGES})


class DeprecatedFeatureWarning(FutureWarning):
    """The category of `deprecated_warning`."""


def _is_rank_zero() -> bool:
    from torch import distributed  # not at the top: apex.onnx works without torch

    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0


def deprecated_warning(msg: str) -> None:
    """Warn on rank 0 only."""
    if _is_rank_zero():
        warnings.warn(msg, DeprecatedFeatureWarning, stacklevel=2)


def check_cudnn_version_and_warn(global_option: str, required_cudnn_version: int) -> bool:
    """Whether cuDNN is at least that version; if not, warn that `global_option` needs it."""
    import torch

    found = torch.backends.cudnn.version() if torch.backends.cudnn.is_available() else None
    if found is not None and found >= required_cudnn_version:
        return True
    warnings.warn(
        f"`{global_option}` needs cuDNN {required_cudnn_version} or later; found {found or 'none'}.",
        stacklevel=2,
    )
    return False
