"""Convolutions in int8. They are fast only if the feature maps stay in 8 bits from one to the next."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from apex.onnx.formats.int8 import rounding
from apex.onnx.formats.int8.grids import Grid, rectified
from apex.onnx.formats.int8.layers import Layer
from apex.onnx.graph import FLOAT, Builder, inputs_of, is_float32, name_of, op_of, read

_LARGEST_BIAS = 2**30  # which leaves the sum as much again in 32 bits


class Kernel(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray  # by output channel
    bias: np.ndarray

    def by_output(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (self.codes.ndim - 1))


def fit(layer: Layer, patches: np.ndarray, grid: Grid | None) -> Kernel:
    """For integers on the input's `grid`, or without one for float arithmetic.

    onnxruntime goes through a kernel tap by tap, so the neighbours that it pairs are input channels.
    """
    weight, groups = read(layer.weight.const_value), layer.node.attributes.get_int("group", 1)
    outputs, inputs = len(weight) // groups, weight.shape[1]
    factors = grid.factors if grid else np.ones(groups * inputs)
    factors = factors.astype(np.float32).reshape(groups, 1, inputs, 1)
    gain = layer.gain.astype(np.float32).reshape(groups, outputs, 1, 1)
    exact = (weight.reshape(groups, outputs, inputs, -1) * gain * factors).transpose(0, 3, 2, 1)
    taps, exact = exact.shape[1], exact.reshape(groups, -1, outputs)
    rows = (patches.reshape(len(patches), groups, inputs, -1) / factors[:, 0]).transpose(1, 0, 3, 2)
    rows = rows.reshape(groups, len(patches), -1)
    mean = rows.mean(1, keepdims=True)
    feedback = rounding.feedback(rows - mean, taps)
    codes, scales = rounding.rounded(exact, feedback, for_integers=grid is not None)
    bias = layer.offset + (mean @ (exact - codes * scales[:, None])).reshape(-1)
    codes = codes.reshape(groups, -1, inputs, outputs).transpose(0, 3, 2, 1).reshape(weight.shape)
    return Kernel(np.ascontiguousarray(codes), scales.reshape(-1).astype(np.float64), bias)


def _with_room_for_bias(kernel: Kernel, step: float) -> Kernel:
    """A channel whose weights are all but zero needs a coarser scale, since its bias is in the same unit."""
    scales = np.maximum(kernel.scales, np.abs(kernel.bias) / (step * _LARGEST_BIAS))
    if (scales == kernel.scales).all():
        return kernel
    codes = np.trunc(kernel.codes * kernel.by_output(kernel.scales / scales))
    return Kernel(codes.astype(np.int8), scales, kernel.bias)


class ConvolutionWriter:
    """Writes into one model, in the graph's order. Maps are known by their names."""

    def __init__(self, build: Builder, grids: Mapping[ir.Value, Grid]) -> None:
        self._build, self._grids = build, {name_of(value): grid for value, grid in grids.items()}
        self._coded: dict[str, tuple[ir.Value, Grid]] = {}  # the maps that are computed in 8 bits
        self._rounded: dict[tuple[str, object], ir.Value] = {}  # and those that are rounded for a layer

    def in_integers(self, layer: Layer, data: ir.Value, kernel: Kernel, result: ir.Value) -> None:
        build, unrectified, result = self._build, result, rectified(result)
        if unrectified is not result:
            build.retire(unrectified)
        codes, before = self._codes_of(data)
        kernel, after = _with_room_for_bias(kernel, before.step), self._grids[name_of(result)]
        convolved = build(
            "QLinearConv",
            *(codes, *self._settings(before)),
            build.constant(kernel.codes, f"{layer.weight.name}_int8"),
            build.constant((kernel.scales / after.factors.reshape(-1)).astype(np.float32), "scale"),
            build.setting(0, np.int8),
            *self._settings(after),
            build.constant(np.rint(kernel.bias / (kernel.scales * before.step)).astype(np.int32), "bias"),
            **layer.node.attributes,
        )
        build.name(convolved)
        self._define(result, convolved, after)

    def in_floats(self, layer: Layer, data: ir.Value, kernel: Kernel, result: ir.Value) -> None:
        build = self._build
        codes = build.constant(kernel.codes, f"{layer.weight.name}_int8")
        scales = build.constant(kernel.by_output(kernel.scales).astype(np.float32), "scale")
        weights = build("Mul", build("Cast", codes, to=FLOAT), scales)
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
        elif op == "Add":
            after = self._grids.get(name_of(result := rectified(node.outputs[0])))
            if after and all(grid.factors is after.factors for _, grid in coded):
                terms = (build("DequantizeLinear", codes, *self._settings(grid)) for codes, grid in coded)
                total = build("QuantizeLinear", build("Add", *terms), *self._settings(after))
                self._define(result, total, after)

    def _settings(self, grid: Grid) -> tuple[ir.Value, ir.Value]:
        return self._build.setting(grid.step, np.float32), self._build.setting(grid.zero, np.uint8)

    def _codes_of(self, value: ir.Value) -> tuple[ir.Value, Grid]:
        build, name = self._build, name_of(value)
        if name in self._coded:
            return self._coded[name]
        grid = self._grids[name]
        if (key := (name, build.place.graph)) not in self._rounded:
            if (grid.factors != 1).any():
                value = build("Mul", value, build.setting(1 / grid.factors, np.float32))
            self._rounded[key] = build("QuantizeLinear", value, *self._settings(grid))
        return self._rounded[key], grid

    def _define(self, result: ir.Value, codes: ir.Value, grid: Grid) -> None:
        """Its floats are there for any reader that needs them.

        They always come from a Mul. Between a DequantizeLinear and a QuantizeLinear, onnxruntime would
        round a float layer's weights itself, and with no limit on pairs.
        """
        build = self._build
        self._coded[name_of(result)] = codes, grid
        halves = build("DequantizeLinear", codes, *self._settings(grid._replace(step=grid.step / 2)))
        build.replace(result, build("Mul", halves, build.setting(2 * grid.factors, np.float32)))
