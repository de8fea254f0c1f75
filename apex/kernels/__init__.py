"""One Python signature per fused op: native where a kernel is built, else its PyTorch reference.

This is the layer under apex's own optimizers, norms and amp. Programs use those, or `amp_C`.
"""

from apex import _needs_torch  # noqa: F401
from apex.kernels.arithmetic import (
    axpby,
    check_finite,
    l2_norms,
    max_norms,
    scale,
    show_edits,
    take_edits,
    total_norm,
)

__all__ = [
    "axpby",
    "check_finite",
    "l2_norms",
    "max_norms",
    "scale",
    "show_edits",
    "take_edits",
    "total_norm",
]
