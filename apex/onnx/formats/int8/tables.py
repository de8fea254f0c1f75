"""Any other weight in 8 bits, such as an embedding table: rounded to the nearest, with a scale by slice."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from apex.onnx.formats.int8.rounding import LARGEST, TINY
from apex.onnx.graph import FLOAT, Builder, read

_SHORTEST_SLICE = 16
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Table:
    codes: np.ndarray
    scales: np.ndarray  # of the same rank


def fit(weight: ir.Value, *, is_looked_up: bool) -> Table:
    """The slices are rows if those are looked up, and otherwise those whose sizes differ most."""
    array = read(weight.const_value)
    long_enough = [axis for axis, count in enumerate(array.shape) if array.size >= _SHORTEST_SLICE * count]
    axes = [0] if is_looked_up else long_enough
    others = [tuple(set(range(array.ndim)) - {axis}) for axis in axes] or [tuple(range(array.ndim))]
    peaks = (np.maximum(array.max(rest, keepdims=True), -array.min(rest, keepdims=True)) for rest in others)
    finest = min(peaks, key=lambda found: np.square(found, dtype=np.float64).mean())
    scales = np.maximum(finest / LARGEST, TINY)
    codes, step = np.empty(array.shape, np.int8), max(_CHUNK // math.prod(array.shape[1:]), 1)
    for rows in (slice(start, start + step) for start in range(0, len(array), step)):
        codes[rows] = np.rint(array[rows] / np.broadcast_to(scales, array.shape)[rows])
    return Table(codes, scales)


def values(build: Builder, stored: tuple[ir.Value, ir.Value], indices: ir.Value | None) -> ir.Value:
    """From the codes and the scales. With `indices`, only those rows are widened."""
    codes, scales = (value if indices is None else build("Gather", value, indices) for value in stored)
    return build("Mul", build("Cast", codes, to=FLOAT), scales)
