"""Round weights to 8 bits, so that what they compute on the samples changes least.

Each weight's error is made up for by those that are rounded after it (GPTQ, Frantar et al. 2023, in the
form that needs no inverse: LDLQ, Chee et al. 2023). Arrays have a first axis for a convolution's groups.
"""

from typing import NamedTuple

import numpy as np

# x86 without VNNI adds the products of two neighbouring inputs in 16 bits, with saturation. 255 x 128 fits.
PAIR_LIMIT = 128
LARGEST = 127
TINY = 1e-30
# How much a guess at the covariance counts beside the samples' own, for as many rows as channels, and the
# limits of that. Few rows leave many directions unseen.
_DAMPING, _DAMPINGS = 2.0, (0.01, 4.0)
_WIDEST = 1536  # inputs that make up for each other. Time grows with its cube.
_MOST_PASSING = 8192 * _WIDEST  # elements. Beyond that, the runs get shorter.
_BLOCK = 64


class Feedback(NamedTuple):
    order: np.ndarray  # in which the inputs are rounded. It parts no pair.
    passing: list[np.ndarray]  # for each run of inputs in that order, how their errors are passed on


class Rounded(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray  # by group and output


def feedback(rows: np.ndarray, taps: int = 1) -> Feedback:
    """`rows` is (groups, samples, inputs), about their mean. Inputs are by tap and then by channel."""
    groups, count, inputs = rows.shape
    rows = rows / (np.abs(rows).max((1, 2), keepdims=True) + TINY)
    by_tap = rows.reshape(groups, count, taps, -1)
    variances = np.einsum("gntc,gntc->gc", by_tap, by_tap) / taps
    tap, channel = np.divmod(np.arange(inputs), inputs // taps)
    order = _loudest_first(variances.sum(0)[channel])
    # The guess: channels are independent, and the taps of each are as alike as those of all the others.
    usual, likeness = (variances + variances.mean(1, keepdims=True)) / 2 + TINY, _likeness(by_tap)
    runs = -(-inputs // min(max(_MOST_PASSING // (groups * inputs), 2 * _BLOCK), _WIDEST))
    width, passing = 2 * -(-inputs // (2 * runs)), []
    for start in range(0, inputs, width):
        run = order[start : start + width][::-1]  # which makes the lower factor an upper one
        covariance = np.stack([part.T @ part for part in rows.take(run, 2)])
        damping = np.clip(_DAMPING * len(run) / (taps * count), *_DAMPINGS)
        first, second = np.nonzero(channel[run, None] == channel[run])
        guess = usual[:, channel[run[first]]] * likeness[tap[run[first]], tap[run[second]]]
        covariance[:, first, second] += damping * guess
        lower = np.linalg.cholesky(covariance)
        lower /= np.einsum("gii->gi", lower)[:, None].copy()
        passing.append(np.ascontiguousarray(lower[:, ::-1, ::-1].swapaxes(1, 2)))
    return Feedback(order, passing)


def _loudest_first(variances: np.ndarray) -> np.ndarray:
    """The errors that matter most then have the most inputs after them to make up for them."""
    paired = len(variances) // 2 * 2
    pairs = np.arange(paired).reshape(-1, 2)
    ranks = np.argsort(-variances[pairs].sum(1), kind="stable")
    return np.concatenate([pairs[ranks].ravel(), np.arange(paired, len(variances))])


def _likeness(by_tap: np.ndarray) -> np.ndarray:
    """Of each two taps, and some more: an error that is the same all over a map survives pooling."""
    taps = by_tap.shape[2]
    some = np.moveaxis(by_tap[:, :: by_tap.shape[1] // 256 + 1], 2, 0).reshape(taps, -1)
    products = some @ some.T
    return 0.7 * products / (products.trace() / taps + TINY) + 0.28 + 0.02 * np.eye(taps)


def rounded(weights: np.ndarray, feedback: Feedback, *, for_integers: bool) -> Rounded:
    """`weights` is (groups, inputs, outputs). Floats need no limit on pairs, and so get finer steps."""
    pair_limit = PAIR_LIMIT if for_integers else 2 * LARGEST
    sizes = np.abs(weights)
    pairs = sizes[:, :-1:2] + sizes[:, 1::2]
    scales = np.maximum(np.maximum(pairs.max(1, initial=0) / pair_limit, sizes.max(1) / LARGEST), TINY)
    codes, start = np.empty(weights.shape, np.int8), 0
    for passing in feedback.passing:
        run = feedback.order[start : (start := start + passing.shape[1])]
        codes[:, run] = _with_feedback(weights.take(run, 1) / scales[:, None], passing, pair_limit)
    return Rounded(codes, scales)


def _with_feedback(exact: np.ndarray, passing: np.ndarray, pair_limit: int) -> np.ndarray:
    codes, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, exact.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = exact[:, block] + passing[:, block, :start] @ errors[:, :start]
        for row in range(start, start + targets.shape[1]):
            recent = passing[:, row : row + 1, start:row] @ errors[:, start:row]
            limit = np.minimum(pair_limit - np.abs(codes[:, row - 1]), LARGEST) if row % 2 else LARGEST
            codes[:, row] = np.minimum(
                np.maximum(np.rint(targets[:, row - start] + recent[:, 0]), -limit), limit
            )
            errors[:, row] = exact[:, row] - codes[:, row]
    return codes
