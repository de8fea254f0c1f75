"""How far apart two sounds are to the ear, which hears neither their phase nor a small shift in time."""

import functools
import math

import numpy as np

from apex.onnx.arrays import is_float

# In samples, since a file does not state its rate. They suit 16 to 48 kHz.
_FRAME, _HOP = 1024, 128
_BANDS = 64
_NYQUIST = 11_025  # only spaces the bands
_RANGE = 60  # dB below the loudest band, where the rest is masked
_STRETCH = 0.1  # of the length. Beyond that, something has been lost or added.
# By how much the alignment may stray, besides the difference in length: a share of the frames, within limits.
_SLACK, _LEAST_SLACK, _MOST_SLACK = 0.05, 8, 64


def is_sound(array: np.ndarray) -> bool:
    """One long signal, or a few."""
    return is_float(array) and max(array.shape, default=0) >= max(2 * _FRAME, array.size // 16)


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """In dB: the mean difference of the audible bands, in the worst signal. Time is the longest axis."""
    axis = int(np.argmax(expected.shape))
    if actual.ndim != expected.ndim or not (actual.size and expected.size and np.isfinite(actual).all()):
        return math.inf
    actual, expected = (np.moveaxis(x, axis, -1) for x in (actual, expected))
    lengths = actual.shape[-1], expected.shape[-1]
    if actual.shape[:-1] != expected.shape[:-1] or abs(lengths[0] - lengths[1]) > _STRETCH * lengths[1]:
        return math.inf
    return max(map(_aligned, *(map(_levels, x.reshape(-1, x.shape[-1])) for x in (actual, expected))))


@functools.cache
def _filters() -> np.ndarray:
    """Triangles on the mel scale."""
    mels = np.log1p(np.linspace(0, _NYQUIST, _FRAME // 2 + 1) / 700)
    places = mels / mels[-1] * (_BANDS + 1)
    return np.maximum(1 - np.abs(places[:, None] - np.arange(1, _BANDS + 1)), 0)


def _levels(signal: np.ndarray) -> np.ndarray:
    padded = np.pad(signal.astype(np.float64), _FRAME // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[::_HOP]
    return 10 * np.log10(np.abs(np.fft.rfft(frames * np.hanning(_FRAME))) ** 2 @ _filters() + 1e-12)


def _aligned(actual: np.ndarray, expected: np.ndarray) -> float:
    """Dynamic time warping: for each expected frame, the actual sound advances by none, one or two."""
    floor = expected.max() - _RANGE
    actual, expected = np.maximum(actual, floor), np.maximum(expected, floor)
    slack = min(max(int(_SLACK * len(expected)), _LEAST_SLACK), _MOST_SLACK)
    reach = abs(len(actual) - len(expected)) + slack
    # By actual frame, after two places before the start: the least summed difference, and its audible bands.
    sums, counts = np.full(len(actual) + 2, np.inf), np.zeros(len(actual) + 2)
    sums[1] = 0
    for number, frame in enumerate(expected):
        near = np.arange(max(number - reach, 0), min(number + reach, len(actual)))
        before = near + np.argmin([sums[near], sums[near + 1], sums[near + 2]], 0)
        reached = sums[before] + np.abs(actual[near] - frame).sum(1)
        counts[near + 2] = counts[before] + (np.maximum(actual[near], frame) > floor).sum(1)
        sums[:] = np.inf
        sums[near + 2] = reached
    return float(sums[-1] / max(counts[-1], 1))
