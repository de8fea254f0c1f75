"""The measure of error."""

import math
from typing import Any

import numpy as np

from apex.amp.export.onnx.graph.values import peak_of

# Masked logits hold values like finfo.min. As the scale of an output they would hide every error.
_MASKED = 1e30
# Milder fills, from -1e4 on, are known by being alike and far from the rest.
_MILDEST_FILL = -9e3
_FILL_GAP = 100


def error_of(actual: Any, expected: np.ndarray) -> float:
    """The largest difference over the largest expected value; for integers, the share that differs."""
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return math.inf
    if expected.size == 0:
        return 0.0
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    if not (expected.min() > _MILDEST_FILL and expected.max() < _MASKED):
        ordinary = _unmasked(expected)
        if not np.allclose(actual[~ordinary], expected[~ordinary], rtol=1e-2, atol=0, equal_nan=True):
            return math.inf
        actual, expected = actual[ordinary], expected[ordinary]
    with np.errstate(over="ignore", invalid="ignore"):
        difference = float(np.abs(actual - expected).max(initial=0.0))
    return difference / (peak_of(expected) or 1.0) if math.isfinite(difference) else math.inf


def _unmasked(values: np.ndarray) -> np.ndarray:
    ordinary = np.abs(values) < _MASKED
    low = ordinary & (values <= _MILDEST_FILL)
    fills, rest = values[low], values[ordinary & ~low]
    is_fill = fills.size and rest.size and fills.max() <= min(0.99 * fills.min(), -_FILL_GAP * peak_of(rest))
    return ordinary & ~low if is_fill else ordinary
