"""What several stages ask of an array."""

from typing import Any

import numpy as np

Arrays = dict[str, Any]  # by name. ONNX's sequences are lists, its maps are dicts, and no optional is None.

# A value this low is a fill that masks a score.
MASK_FILL = -9e3
_SKETCH_SIZE = 4096


def is_float(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "f"


def peak_of(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    if array.size == 0:
        return 0.0
    peak = max(float(array.max()), -float(array.min()))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0.0))


def longest_row(array: np.ndarray) -> float:
    """The largest L2 norm along the last axis."""
    with np.errstate(over="ignore", invalid="ignore"):
        return peak_of(np.asarray(np.einsum("...i,...i->...", array, array))) ** 0.5


def sketch(array: np.ndarray) -> np.ndarray:
    """An evenly spaced few of the elements."""
    return array.reshape(-1)[:: (array.size // _SKETCH_SIZE) | 1].copy()


def is_whole(array: np.ndarray) -> bool:
    return bool(np.array_equal(array, array.round()))


def is_sorted(array: np.ndarray) -> bool:
    """Along the last axis, either way."""
    steps = np.diff(np.atleast_1d(array).astype(np.float64))
    return bool((steps >= 0).all() or (steps <= 0).all())


def has_nan(arrays: Arrays) -> bool:
    return any(is_float(x) and np.isnan(x).any() for x in arrays.values())


def is_vacuous(item: Any) -> bool:
    """Empty or all NaN, and so no evidence."""
    return isinstance(item, np.ndarray) and (not item.size or (is_float(item) and bool(np.isnan(item).all())))
