"""The fixed 8-bit range of each feature map between convolutions.

A range is wider than the samples'. A map's channels are first brought to like sizes. That costs nothing as
the file runs, since the convolutions on both sides take the factors into their weights.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from apex.onnx.formats.int8.layers import Layer, sole_reader
from apex.onnx.graph import inputs_of, op_of, small_constant

# On the samples' range, if that is trusted in full and if not at all.
_MARGINS = (1.3, 1.8)
_SUM_SHARE = 0.8  # of that. A residual sum's range is wide already, as its terms have to share their factors.
_RISE = 0.4  # of a channel's spread
_TELLING = 100_000  # positions, from which on a channel's range on the samples is trusted in full
_QUIETEST = 0.05  # of the loudest channel

Families = Mapping[ir.Value, set[ir.Value]]


class Grid(NamedTuple):
    """A map is `factors * step * (code - zero)`."""

    factors: np.ndarray  # by channel, with an axis of size 1 for each axis of space
    step: float
    zero: int


def _ceiling_of(node: ir.Node | None) -> float | None:
    """Of a Relu, or a Clip from zero. A grid that starts at zero does their work."""
    if node is None or op_of(node) != "Clip":
        return np.inf if node and op_of(node) == "Relu" else None
    ends: list[float | None] = [node.attributes.get_float(name) for name in ("min", "max")]  # up to opset 10
    for place, value in enumerate(node.inputs[1:]):
        ends[place] = None if (given := small_constant(value)) is None else given.item()
    low, high = ends
    return high if low == 0 and high is not None and high > 0 else None


def rectified(value: ir.Value) -> ir.Value:
    """What becomes of the value, if nothing but a rectifier reads it."""
    reader = sole_reader(value)
    return reader.outputs[0] if reader and _ceiling_of(reader) else value


def before_rectifier(value: ir.Value) -> ir.Value:
    node = value.producer()
    return inputs_of(node)[0] if node and _ceiling_of(node) else value


def families(nodes: Iterable[ir.Node], layers: Sequence[Layer]) -> Families:
    """The maps that may be in 8 bits, each with those that must share its factors, as in a residual sum."""
    found = {value: {value} for layer in layers for value in (layer.data, rectified(layer.result))}
    for node in nodes:
        inputs = inputs_of(node)
        if op_of(node) in ("Add", "MaxPool") and len(node.outputs) == 1 and all(v in found for v in inputs):
            result = rectified(node.outputs[0]) if op_of(node) == "Add" else node.outputs[0]
            family = found.get(result, {result}).union(*(found[value] for value in inputs))
            found |= dict.fromkeys(family, family)
    return found


def fit(
    maps: Families, ends: Mapping[ir.Value, np.ndarray], positions: Mapping[ir.Value, int]
) -> dict[ir.Value, Grid]:
    """`ends` has the least and the largest value of each channel, also before each rectifier."""
    found: dict[ir.Value, Grid] = {}
    usable = {value: x.astype(np.float64) for value, x in ends.items() if np.isfinite(x).all()}
    for value in (value for value in maps if value in usable and value not in found):
        trust = min(np.log(positions[value]) / np.log(_TELLING), 1)
        margin = np.interp(1 - trust, (0, 1), _MARGINS) * (_SUM_SHARE if len(maps[value]) > 2 else 1)
        members = (m for m in usable if m in maps[value] and usable[m].shape == usable[value].shape)
        ranges = {member: _widened(member, usable, margin) for member in members}
        for member, own in ranges.items():
            if (other := _other_term(member)) in ranges:  # below this, their rectified sum is zero anyway
                own[0] = np.maximum(own[0], -ranges[other][1])
        factors = _factors(ranges, trust)
        for member, (low, high) in ranges.items():
            step = ((high / factors).max() - (low / factors).min()) / 255 or 1e-6
            found[member] = Grid(factors, step, round(-(low / factors).min() / step))
    return found


def _widened(value: ir.Value, ends: Mapping[ir.Value, np.ndarray], margin: float) -> np.ndarray:
    """A channel that no sample has lifted above zero may still rise by as much as it varies."""
    low, high = ends[value]
    spread = np.ptp(ends.get(before_rectifier(value), ends[value]), axis=0)
    low, high = margin * np.minimum(low, 0), margin * np.maximum(high, _RISE * spread)
    return np.stack([low, np.minimum(high, _ceiling_of(value.producer()) or np.inf)])


def _factors(ranges: Mapping[ir.Value, np.ndarray], trust: float) -> np.ndarray:
    sizes = np.linalg.norm([np.abs(own).max(0) for own in ranges.values()], axis=0)
    if any((_ceiling_of(member.producer()) or np.inf) < np.inf for member in ranges):
        return np.ones_like(sizes)  # the top of the grid has to be the ceiling in every channel
    return np.maximum(sizes / (sizes.max() or 1), _QUIETEST) ** trust


def _other_term(value: ir.Value) -> ir.Value | None:
    node = sole_reader(value)
    if node is None or op_of(node) != "Add" or rectified(node.outputs[0]) is node.outputs[0]:
        return None
    return next((term for term in node.inputs if term is not value), None)
