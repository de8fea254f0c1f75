"""Round weights to 8 bits, so that what they compute on the samples changes least.

Each weight's error is made up for by those that are rounded after it (GPTQ, Frantar et al. 2023, in the form
that needs no inverse: LDLQ, Chee et al. 2023).
"""

from typing import NamedTuple

import numpy as np

# x86 without VNNI adds the products of two neighbouring inputs in 16 bits, with saturation. 255 x 128 fits.
PAIR_LIMIT = 128
_LARGEST = 127
# Of the mean variance, for as many rows as inputs, and its limits. Few rows leave many directions unseen.
_DAMPING, _DAMPINGS = 0.4, (0.01, 1.0)
_WIDEST = 1536  # inputs that make up for each other. Time grows with its cube.
_BLOCK = 64
_COLUMNS = 4096


class Rounded(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray  # by group and output


def feedback(rows: np.ndarray) -> list[np.ndarray]:
    """How each input's error is passed on, for each run of inputs. `rows` is (groups, samples, inputs)."""
    count = -(-rows.shape[2] // _WIDEST)
    width = 2 * -(-rows.shape[2] // (2 * count))  # so that no pair is parted
    found = []
    for start in range(0, rows.shape[2], width):
        part = rows[:, :, start : start + width][:, :, ::-1]  # which makes the lower factor an upper one
        part = part / (np.abs(part).max((1, 2), keepdims=True) + 1e-30)
        covariance = np.stack([group.T @ group for group in part])
        diagonal = np.einsum("gii->gi", covariance)
        damping = np.clip(_DAMPING * part.shape[2] / part.shape[1], *_DAMPINGS)
        diagonal += damping * diagonal.mean(1, keepdims=True) + 1e-30
        lower = np.linalg.cholesky(covariance)
        found.append(np.ascontiguousarray((lower / np.einsum("gii->gi", lower)[:, None])[:, ::-1, ::-1].swapaxes(1, 2)))
    return found


def rounded(weights: np.ndarray, passing: list[np.ndarray], *, for_integers: bool) -> Rounded:
    """`weights` is (groups, inputs, outputs). Float arithmetic needs no limit on pairs, and gets finer steps."""
    pair_limit = PAIR_LIMIT if for_integers else 2 * _LARGEST
    codes, scales = np.empty(weights.shape, np.int8), np.empty(weights.shape[::2], np.float32)
    for first in range(0, weights.shape[2], _COLUMNS):
        columns = slice(first, first + _COLUMNS)
        sizes = np.abs(weights[:, :, columns])
        pairs = np.add.reduceat(sizes, np.arange(0, sizes.shape[1], 2), 1)
        scales[:, columns] = np.maximum(np.maximum(pairs.max(1) / pair_limit, sizes.max(1) / _LARGEST), 1e-30)
        start = 0
        for matrix in passing:
            part = slice(None), slice(start, start := start + matrix.shape[1]), columns
            codes[part] = _with_feedback(np.ascontiguousarray(weights[part] / scales[:, None, columns]), matrix, pair_limit)
    return Rounded(codes, scales)


def _with_feedback(exact: np.ndarray, passing: np.ndarray, pair_limit: int) -> np.ndarray:
    codes, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, exact.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = exact[:, block] + passing[:, block, :start] @ errors[:, :start]
        for row in range(start, start + targets.shape[1]):
            target = targets[:, row - start] + (passing[:, row : row + 1, start:row] @ errors[:, start:row])[:, 0]
            limit = np.minimum(pair_limit - np.abs(codes[:, row - 1]), _LARGEST) if row % 2 else _LARGEST
            codes[:, row] = np.minimum(np.maximum(np.rint(target), -limit), limit)
            errors[:, row] = exact[:, row] - codes[:, row]
    return codes
