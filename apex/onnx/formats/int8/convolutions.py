"""Convolutions in int8.

They are fast only if the feature maps stay in 8 bits from one to the next, so each map has a fixed range, wider
than the samples'. Its channels are first brought to like sizes. That costs nothing as the file runs, since the
convolutions on both sides take the factors into their weights.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from apex.onnx.formats.int8 import rounding
from apex.onnx.formats.int8.layers import Layer, sole_reader
from apex.onnx.graph import FLOAT, Builder, inputs_of, is_float32, name_of, op_of, read, small_constant

# On the samples' range. That of a residual sum is wide already, as its terms have to share their factors.
_MARGIN, _SUM_MARGIN = 1.6, 1.2
_RISE = 0.3  # of its spread
_TELLING = 100_000  # positions, from which on a channel's range on the samples is trusted in full
_QUIETEST = 0.05  # of the loudest channel


class Grid(NamedTuple):
    """A map is `factors * step * (code - zero)`."""

    factors: np.ndarray  # by channel, with an axis of size 1 for each axis of space
    step: float
    zero: int


@dataclass(frozen=True)
class Kernel:
    codes: np.ndarray
    scales: np.ndarray  # by output channel
    bias: np.ndarray


def ceiling_of(node: ir.Node | None) -> float | None:
    """Of a Relu, or a Clip from zero. A grid that starts at zero does their work."""
    if node is None or op_of(node) not in ("Clip", "Relu"):
        return None
    given = [small_constant(value) for value in node.inputs[1:]]
    ends = [node.attributes.get_float(name) for name in ("min", "max")] if not given else [None if x is None else x.item() for x in given]
    return np.inf if op_of(node) == "Relu" else ends[1] if len(ends) == 2 and ends[0] == 0 and ends[1] else None


def rectified(value: ir.Value) -> ir.Value:
    """What becomes of the value, if nothing but a rectifier reads it."""
    reader = sole_reader(value)
    return reader.outputs[0] if reader and ceiling_of(reader) else value


def families(nodes: Iterable[ir.Node], layers: Sequence[Layer]) -> dict[ir.Value, set[ir.Value]]:
    """The maps that may be in 8 bits, each with all those that must share its factors, as in a residual sum."""
    found = {value: {value} for layer in layers for value in (layer.data, rectified(layer.result))}
    for node in nodes:
        inputs = inputs_of(node)
        if op_of(node) in ("Add", "MaxPool") and len(node.outputs) == 1 and all(value in found for value in inputs):
            result = rectified(node.outputs[0]) if op_of(node) == "Add" else node.outputs[0]
            family = found.get(result, {result}).union(*(found[value] for value in inputs))
            found |= dict.fromkeys(family, family)
    return found


def before_rectifier(value: ir.Value) -> ir.Value:
    node = value.producer()
    return inputs_of(node)[0] if node and ceiling_of(node) else value


def grids(maps: Mapping[ir.Value, set[ir.Value]], ends: Mapping[ir.Value, np.ndarray], positions: Mapping[ir.Value, int]) -> dict[ir.Value, Grid]:
    """`ends` has the least and the largest value of each channel, also before each rectifier."""
    found = {}
    usable = {value: x.astype(np.float64) for value, x in ends.items() if np.isfinite(x).all()}

    def expected(value: ir.Value) -> np.ndarray:
        """A channel that no sample has lifted above zero may still rise by as much as it varies."""
        low, high = usable[value]
        spread = np.ptp(usable.get(before_rectifier(value), usable[value]), axis=0)
        margin = _SUM_MARGIN if len(maps[value]) > 2 else _MARGIN
        low, high = margin * np.minimum(low, 0), margin * np.maximum(high, _RISE * spread)
        return np.stack([low, np.minimum(high, ceiling_of(value.producer()) or np.inf)])

    for value in (value for value in maps if value in usable and value not in found):
        ranges = {m: expected(m) for m in maps[value] if m in usable and usable[m].shape == usable[value].shape}
        for member, own in ranges.items():
            if (other := _other_term(member)) in ranges:  # below this, their rectified sum is zero anyway
                own[0] = np.maximum(own[0], -ranges[other][1])
        sizes = np.linalg.norm([np.abs(own).max(0) for own in ranges.values()], axis=0)
        relative = sizes / (sizes.max() or 1)
        evening = min(np.log(positions[value]) / np.log(_TELLING), 1)
        has_ceiling = any((ceiling_of(member.producer()) or np.inf) < np.inf for member in ranges)
        factors = np.maximum(relative, _QUIETEST) ** (0 if has_ceiling else evening)  # it is one for all channels
        for member, (low, high) in ranges.items():
            step = ((high / factors).max() - (low / factors).min()) / 255 or 1e-6
            found[member] = Grid(factors, step, round(-(low / factors).min() / step))
    return found


def _other_term(value: ir.Value) -> ir.Value | None:
    node = sole_reader(value)
    if node is None or op_of(node) != "Add" or rectified(node.outputs[0]) is node.outputs[0]:
        return None
    return next((term for term in node.inputs if term is not value), None)


def fit(layer: Layer, patches: np.ndarray, grid: Grid) -> tuple[Kernel, Kernel]:
    """For float arithmetic, and for integers."""
    return _kernel(layer, patches, None), _kernel(layer, patches, grid)


def _kernel(layer: Layer, patches: np.ndarray, grid: Grid | None) -> Kernel:
    """onnxruntime goes through a kernel tap by tap, so the neighbours that it pairs are input channels."""
    weight, groups = read(layer.weight.const_value), layer.node.attributes.get_int("group", 1)
    outputs, inputs = len(weight) // groups, weight.shape[1]
    factors = (grid.factors if grid else np.ones(groups * inputs)).astype(np.float32).reshape(groups, 1, inputs, 1)
    gain = layer.gain.astype(np.float32).reshape(groups, outputs, 1, 1)
    exact = (weight.reshape(groups, outputs, inputs, -1) * gain * factors).transpose(0, 3, 2, 1)
    exact = exact.reshape(groups, -1, outputs)
    rows = (patches.reshape(len(patches), groups, inputs, -1) / factors[:, 0]).transpose(1, 0, 3, 2)
    rows = rows.reshape(groups, len(patches), -1)
    mean = rows.mean(1, keepdims=True)
    codes, scales = rounding.rounded(exact, rounding.feedback(rows - mean), for_integers=grid is not None)
    bias = layer.offset + (mean @ (exact - codes * scales[:, None])).reshape(-1)
    codes = codes.reshape(groups, -1, inputs, outputs).transpose(0, 3, 2, 1).reshape(weight.shape)
    return Kernel(codes, scales.reshape(-1).astype(np.float64), bias)


class ConvolutionWriter:
    """Writes into one model, in the graph's order. Maps are known by their names."""

    def __init__(self, build: Builder, all_grids: Mapping[ir.Value, Grid]) -> None:
        self._build, self._grids = build, {name_of(value): grid for value, grid in all_grids.items()}
        self._coded: dict[str, tuple[ir.Value, Grid]] = {}  # the maps that are computed in 8 bits
        self._rounded: dict[tuple[str, object], ir.Value] = {}  # and those that are rounded for a convolution

    def in_integers(self, layer: Layer, data: ir.Value, kernel: Kernel, result: ir.Value) -> None:
        build, unrectified, result = self._build, result, rectified(result)
        if unrectified is not result:
            build.retire(unrectified)
        codes, before = self._codes_of(data)
        after = self._grids[name_of(result)]
        # A channel whose weights are all but zero needs a coarser scale for its bias to fit 32 bits.
        scales = np.maximum(kernel.scales, np.abs(kernel.bias) / (before.step * 2**30))
        weights = np.trunc(kernel.codes * _by_output(kernel.scales / scales, kernel)) if (scales > kernel.scales).any() else kernel.codes
        convolved = build(
            "QLinearConv",
            *(codes, *self._settings(before)),
            build.constant(weights.astype(np.int8, copy=False), f"{layer.weight.name}_int8"),
            build.constant((scales / after.factors.reshape(-1)).astype(np.float32), "scale"),
            build.setting(0, np.int8),
            *self._settings(after),
            build.constant(np.rint(kernel.bias / (scales * before.step)).astype(np.int32), "bias"),
            **layer.node.attributes,
        )
        build.name(convolved)
        self._define(result, convolved, after)

    def in_floats(self, layer: Layer, data: ir.Value, kernel: Kernel, result: ir.Value) -> None:
        build = self._build
        weights = build("Cast", build.constant(kernel.codes, f"{layer.weight.name}_int8"), to=FLOAT)
        weights = build("Mul", weights, build.constant(_by_output(kernel.scales, kernel).astype(np.float32), "scale"))
        bias = build.constant(kernel.bias.astype(np.float32), "bias")
        build.name(convolved := build("Conv", data, weights, bias, **layer.node.attributes))
        build.replace(result, convolved)

    def pass_on(self, node: ir.Node) -> None:
        """A sum or a pool of maps that are in 8 bits stays there."""
        build, op = self._build, op_of(node)
        given = [self._coded.get(name_of(value)) for value in inputs_of(node)]
        coded = [pair for pair in given if pair]
        if len(coded) < len(given) or len(node.outputs) > 1 or not is_float32(node.outputs[0]):
            return
        if op == "MaxPool" and build.opset >= 12:
            self._define(node.outputs[0], build("MaxPool", coded[0][0], **node.attributes), coded[0][1])
        elif op == "Add" and (after := self._grids.get(name_of(result := rectified(node.outputs[0])))):
            if all(grid.factors is after.factors for _, grid in coded):
                terms = (build("DequantizeLinear", codes, *self._settings(grid)) for codes, grid in coded)
                self._define(result, build("QuantizeLinear", build("Add", *terms), *self._settings(after)), after)

    def _settings(self, grid: Grid) -> tuple[ir.Value, ir.Value]:
        return self._build.setting(grid.step, np.float32), self._build.setting(grid.zero, np.uint8)

    def _scaled(self, value: ir.Value, factors: np.ndarray) -> ir.Value:
        return value if (factors == 1).all() else self._build("Mul", value, self._build.setting(factors, np.float32))

    def _codes_of(self, value: ir.Value) -> tuple[ir.Value, Grid]:
        build, name = self._build, name_of(value)
        if name in self._coded:
            return self._coded[name]
        grid = self._grids[name]
        if (key := (name, build.place.graph)) not in self._rounded:
            even = self._scaled(value, 1 / grid.factors)
            self._rounded[key] = build("QuantizeLinear", even, *self._settings(grid))
        return self._rounded[key], grid

    def _define(self, result: ir.Value, codes: ir.Value, grid: Grid) -> None:
        """Its floats are there for any reader that needs them."""
        self._coded[name_of(result)] = codes, grid
        floats = self._build("DequantizeLinear", codes, *self._settings(grid))
        self._build.replace(result, self._scaled(floats, grid.factors))


def _by_output(values: np.ndarray, kernel: Kernel) -> np.ndarray:
    return values.reshape(-1, *[1] * (kernel.codes.ndim - 1))
