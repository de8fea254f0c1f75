"""The ways to say how far an output is from the right one, each with its own unit and tolerance."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from apex.onnx import spectrum
from apex.onnx.arrays import MASK_FILL, is_float, peak_of

# Masked logits hold values like finfo.min. As the scale of an output they would hide every error.
_MASKED = 1e30
# Milder fills are known by being alike and this far from the rest.
_FILL_GAP = 100
# Rows or columns that are this much smaller than all larger ones are a part of their own.
_SCALE_GAP = 8
_MANY = 16
_DEAD = 1e-5


class Score(NamedTuple):
    """An error as a fraction, so that the errors of many inputs can be taken together."""

    amount: float
    whole: float = 1.0


_WRONG = Score(math.inf)


@dataclass(frozen=True)
class Measure:
    name: str
    tolerance: float
    # Of the actual and the expected array: of one shape, finite, and with any classes on the last axis.
    compare: Callable[[np.ndarray, np.ndarray], Score]
    # Is this a sensible way to judge such an array?
    suits: Callable[[np.ndarray], bool] = is_float
    # All inputs are judged together, by this root of their summed scores. With 0 the worst input counts.
    root: int = 0
    unit: str = ""
    masked_as: float = 0.0  # what stands in for a masked value
    lets_time_move: bool = False  # the phase and the length of a signal do not count

    def scores(self, actual: Any, expected: Any, axis: int = -1) -> list[Score]:
        """One for each array in an output."""
        if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
            actual, expected = np.array([actual[key] for key in expected]), np.array(list(expected.values()))
        if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
            return [
                score for pair in zip(actual, expected, strict=True) for score in self.scores(*pair, axis)
            ]
        if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
            return [] if actual is None and expected is None else [_WRONG]
        if actual.size == expected.size == 0:
            return []
        if actual.shape != expected.shape:
            return [self.compare(actual, expected) if self.lets_time_move else _WRONG]
        if is_float(expected):
            if not (expected.min() > MASK_FILL and expected.max() < _MASKED):
                ordinary = unmasked(expected)
                if not np.allclose(actual[~ordinary], expected[~ordinary], rtol=1e-2, atol=0, equal_nan=True):
                    return [_WRONG]
                actual, expected = (np.where(ordinary, x, self.masked_as) for x in (actual, expected))
            if not np.isfinite(actual).all():
                return [_WRONG]
        with np.errstate(over="ignore", invalid="ignore"):
            return [self.compare(*(np.moveaxis(np.atleast_1d(x), axis, -1) for x in (actual, expected)))]

    def total(self, scores: Iterable[Score]) -> float:
        amounts, wholes = zip(Score(0.0, 0.0), *scores, strict=True)
        if any(map(math.isnan, amounts)):
            return math.inf
        return (sum(amounts) / (sum(wholes) or 1.0)) ** (1 / self.root) if self.root else max(amounts)

    def error(self, actual: Any, expected: Any) -> float:
        return self.total(self.scores(actual, expected))


def unmasked(values: np.ndarray) -> np.ndarray:
    """Where the values are neither infinite, NaN, nor the fill of a mask."""
    ordinary = np.abs(values) < _MASKED
    low = ordinary & (values <= MASK_FILL)
    fills, rest = values[low], values[ordinary & ~low]
    is_fill = fills.size and rest.size and fills.max() <= min(0.99 * fills.min(), -_FILL_GAP * peak_of(rest))
    return ordinary & ~low if is_fill else ordinary


def _difference(actual: np.ndarray, expected: np.ndarray) -> Score:
    """For floats, the largest difference over the largest expected value, in the worst part of the array.
    For anything else, the share that differs, in the worst class."""
    if not is_float(expected):
        return Score(_class_error(actual, expected))
    differences, sizes = np.abs(actual - expected), np.abs(expected)
    whole = float(differences.max()) / (float(sizes.max()) or 1.0)
    if not math.isfinite(whole):
        return _WRONG
    parts = (_part_error(differences, sizes, axis) for axis in range(sizes.ndim) if sizes.shape[axis] > 1)
    return Score(max([whole, *parts]))


def _part_error(differences: np.ndarray, sizes: np.ndarray, axis: int) -> float:
    """The slices along `axis` are sorted by scale, and each run between two gaps is judged by its own.

    A few that differ widely are columns with a meaning each, and are judged one by one.
    """
    others = tuple(other for other in range(sizes.ndim) if other != axis)
    peaks = sizes.max(others).astype(np.float64)
    # Small values count as scores, of scale 1: they may be near zero by chance, or a few dead units.
    # Only many slices that are small throughout have a finer scale of their own.
    unit = min(peaks.max(), 1.0) or 1.0
    is_fine = (peaks * _SCALE_GAP < unit) & (peaks > unit * _DEAD) & (sizes.mean(others) * _SCALE_GAP > peaks)
    is_fine &= _MANY * is_fine.sum() >= len(peaks) and sizes.size >= _MANY * len(peaks)
    scales = np.where(is_fine, peaks, np.maximum(peaks, unit))
    order = np.argsort(scales)
    scales, errors = scales[order], differences.max(others)[order]
    if len(scales) <= _MANY and scales[-1] > _SCALE_GAP * scales[0]:
        return float((errors / scales).max())
    starts = np.flatnonzero(np.r_[True, scales[1:] > _SCALE_GAP * scales[:-1]])
    return float((np.maximum.reduceat(errors, starts) / np.maximum.reduceat(scales, starts)).max())


def _class_error(actual: np.ndarray, expected: np.ndarray) -> float:
    wrong = actual != expected
    if not wrong.any():
        return 0.0
    classes, index = np.unique(np.concatenate([expected.ravel(), actual[wrong]]), return_inverse=True)
    right, given = index[: expected.size], index[expected.size :]
    members, missed, added = (
        np.bincount(x, minlength=len(classes)) for x in (right, right[wrong.ravel()], given)
    )
    return min(float((np.maximum(missed, added) / np.maximum(members, 1)).max()), 1.0)


def _probability(actual: np.ndarray, expected: np.ndarray) -> Score:
    return Score(float(np.abs(actual - expected).max()))


def _softmax(logits: np.ndarray) -> np.ndarray:
    """A single logit stands against zero, as in a sigmoid."""
    if logits.shape[-1] == 1:
        logits = np.concatenate([logits, np.zeros_like(logits)], -1)
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _logits(actual: np.ndarray, expected: np.ndarray) -> Score:
    return _probability(_softmax(actual), _softmax(expected))


def _is_probability(array: np.ndarray) -> bool:
    return is_float(array) and bool(((array >= 0) & (array <= 1)).all())


def _top1(actual: np.ndarray, expected: np.ndarray) -> Score:
    if is_float(expected) and expected.shape[-1] == 1:  # yes or no
        threshold = 0.5 if _is_probability(expected) else 0.0
        actual, expected = actual > threshold, expected > threshold
    elif is_float(expected):
        actual, expected = actual.argmax(-1), expected.argmax(-1)
    return Score(float(np.sum(actual != expected)), float(np.size(expected)))


def _cosine(actual: np.ndarray, expected: np.ndarray) -> Score:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    lengths = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
    cosines = np.where(lengths > 0, (actual * expected).sum(-1) / lengths, (actual == expected).all(-1))
    return Score(max(1 - float(cosines.min()), 0.0))


def _l2(actual: np.ndarray, expected: np.ndarray) -> Score:
    def about_mean(rows: np.ndarray) -> np.ndarray:
        return rows - rows.mean(-1, keepdims=True) if rows.shape[-1] > 1 else rows

    squares = (np.square(x, dtype=np.float64).sum() for x in map(about_mean, (actual - expected, expected)))
    return Score(*map(float, squares))


def _has_rows(array: np.ndarray) -> bool:
    return is_float(array) and array.ndim > 0 and array.shape[-1] > 1


DIFFERENCE = Measure("difference", 0.02, _difference, lambda _: True)
PROBABILITY = Measure("probability", 0.02, _probability, _is_probability)
LOGITS = Measure("logits", 0.02, _logits, lambda x: is_float(x) and peak_of(x) > 1, masked_as=-_MASKED)
TOP1 = Measure(
    "top1",
    0.02,
    _top1,
    lambda x: not is_float(x) or _has_rows(x) or _is_probability(x),
    1,
    masked_as=-_MASKED,
)
COSINE = Measure("cosine", 0.001, _cosine, _has_rows)
SPECTRUM = Measure(
    "spectrum", 2.0, lambda *pair: Score(spectrum.distance(*pair)), spectrum.is_sound, 0, " dB", 0.0, True
)
L2 = Measure("l2", 0.05, _l2, root=2)
MEASURES = {
    measure.name: measure for measure in (DIFFERENCE, PROBABILITY, LOGITS, TOP1, COSINE, SPECTRUM, L2)
}
