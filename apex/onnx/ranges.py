"""Watch the fp32 graph run: how large its values and its sums get, and what a rare input could do."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.arrays import MASK_FILL, Arrays, longest_row, peak_of, sketch
from apex.onnx.graph import inputs_of, name_of, op_of
from apex.onnx.runtimes.emulator import Emulator
from apex.onnx.sums import summed_axes, term_count

_NODE_COST = 20_000  # what starting a node costs, in elements
_FP16_LIMIT = 65_504
_FEW = 8


class Ranges:
    """An observer for the emulator. It also gives a type to each value that inference could not reach."""

    def __init__(self, emulator: Emulator) -> None:
        self._emulator = emulator
        self.peaks: dict[str, float] = {}  # by value: the largest magnitude
        self.work = 0  # the elements that have been read
        self.masks_whole_rows = False
        # All the rest is by node.
        self.ran: set[str] = set()
        self.reached: set[str] = set()  # ran, and gave more than nothing
        self.multiply_adds: collections.Counter[str] = collections.Counter()
        self.sketches: Arrays = {}  # some of its first result
        self.outer_products: set[str] = set()
        self.risks: dict[str, float] = collections.defaultdict(float)  # the largest value that it might meet
        self.lengths: dict[str, set[float]] = collections.defaultdict(
            set
        )  # of its sums, or the size it casts
        self.sums: dict[str, float] = collections.defaultdict(
            float
        )  # the most that a sum inside it can reach
        # For each operand of a product: the least and the most that its largest sum of weights has been.
        self.shares: dict[tuple[str, int], tuple[float, float]] = {}
        self._spikes: dict[ir.Value, float] = {}
        self._weights: dict[ir.Node, tuple[float, float]] = {}  # the longest column and the largest element

    def __call__(self, node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        name, op = name_of(node), op_of(node)
        self.ran.add(name)
        if name not in self.sketches and isinstance(results[0], np.ndarray):
            self.sketches[name] = sketch(results[0])
        self.work += sum(getattr(array, "size", 0) for array in inputs) + _NODE_COST
        fed = [(v, x) for v, x in zip(node.inputs, inputs, strict=True) if v and v.is_graph_input()]
        for value, array in (*fed, *zip(node.outputs, results, strict=True)):
            if isinstance(array, np.ndarray) and value.type is None and array.dtype.kind in "fiub":
                value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            if isinstance(array, np.ndarray) and array.dtype == np.float32:
                self.peaks[name_of(value)] = max(self.peaks.get(name_of(value), 0.0), peak_of(array))
        if not any(getattr(result, "size", 1) for result in results):  # an empty result shows no range
            return
        self.reached.add(name)
        count = self.note_length(node, inputs, results)
        if op in ops.PRODUCTS:
            self._note_product(node, inputs, next(y for y in results if y is not None), count)
        elif op in ops.MEANS | ops.MEANS_OF_SQUARES and count:
            self._note_mean(node, inputs, count)
        elif op == "Softmax" and self.peaks.get(name_of(inputs_of(node)[0]), 0) >= -MASK_FILL:
            self.masks_whole_rows |= bool(
                inputs[0].max(node.attributes.get_int("axis", -1)).min() <= MASK_FILL
            )
        if isinstance(results[0], np.ndarray) and results[0].dtype == np.float32:
            self._follow_spike(node, inputs)

    def note_length(self, node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> int:
        """An observer by itself, for an input that shows nothing but which sizes can change."""
        if op_of(node) == "Cast" and inputs[0].dtype.kind in "iu" and 0 < inputs[0].size <= _FEW:
            self.lengths[name_of(node)].add(float(inputs[0].sum()))
        if count := term_count(node, [getattr(x, "shape", None) for x in inputs], inputs):
            self.lengths[name_of(node)].add(count)
        return count or 0

    def _note_mean(self, node: ir.Node, inputs: Sequence[Any], count: int) -> None:
        terms = np.abs(inputs[0]) if op_of(node) in ops.MEANS else np.square(inputs[0], dtype=np.float64)
        axes = summed_axes(node, [inputs[0].shape], inputs).get(0)
        largest = peak_of(np.asarray(terms.sum(tuple(axes)))) if axes else peak_of(terms) * count
        self.sums[name_of(node)] = max(self.sums[name_of(node)], largest)

    def _note_product(self, node: ir.Node, inputs: Sequence[Any], result: np.ndarray, count: int) -> None:
        name, op = name_of(node), op_of(node)
        self.multiply_adds[name] += _multiply_adds(node, inputs, result, count)
        if op not in ("Conv", "Einsum", "Gemm", "MatMul") or result.dtype != np.float32:
            return
        if any(x.ndim == 1 for x in inputs) if op == "Einsum" else op == "MatMul" and count == 1:
            self.outer_products.add(name)
        operands = list(zip(inputs_of(node), inputs if op == "Einsum" else inputs[:2], strict=False))
        if not any(_is_constant(value) for value, _ in operands):
            for index, axes in summed_axes(node, [x.shape for _, x in operands], inputs).items():
                share = float(inputs[index].sum(tuple(axes)).max()) if inputs[index].min() >= 0 else math.inf
                least, most = self.shares.get((name, index), (share, share))
                self.shares[name, index] = min(least, share), max(most, share)
        # A running sum may overflow before its terms cancel. At worst, those of one sign come first.
        if op == "MatMul" and inputs[1].ndim == 2 and _is_constant(operands[1][0]):
            ceiling = longest_row(inputs[0]) * self._weight(node, inputs[1])[0]
        else:
            ceiling = count * math.prod(self.peaks.get(name_of(value)) or peak_of(x) for value, x in operands)
        if ceiling > _FP16_LIMIT:
            feeds = {f"x{index}": np.abs(x) for index, x in enumerate(inputs) if x is not None}
            magnitudes = self._emulator.kernel(node, feeds)(feeds)[0]
            largest = peak_of(np.abs(magnitudes) + np.abs(result)) / 2
            self.sums[name] = max(
                self.sums[name], largest / (abs(node.attributes.get_float("alpha", 1.0)) or 1)
            )

    def _weight(self, node: ir.Node, matrix: np.ndarray) -> tuple[float, float]:
        if node not in self._weights:
            columns = matrix if node.attributes.get_int("transB", 0) else matrix.T
            self._weights[node] = longest_row(columns), peak_of(columns)
        return self._weights[node]

    def _follow_spike(self, node: ir.Node, inputs: Sequence[Any]) -> None:
        """A few neurons of a trained network fire only for rare tokens, and then a hundred times above
        anything else, which no headroom covers. The weights show it in advance. An input as long as the
        samples', but pointing along a neuron's weights, gives the product of the two lengths. That spike is
        carried through biases, activations and gates to the next product, where it meets the largest weight.
        """
        op, values = op_of(node), inputs_of(node)
        spikes = [self._spikes.get(value, 0.0) for value in values]
        spike = risk = 0.0
        if op in ("MatMul", "Gemm") and _is_constant(values[1]) and inputs[1].ndim == 2:
            longest, largest = self._weight(node, inputs[1])
            spike, risk = longest_row(inputs[0]) * longest, spikes[0] * largest
        elif op == "Mul" and any(spikes):
            spike = risk = math.prod(known or peak_of(x) for known, x in zip(spikes, inputs, strict=True))
        elif op in ops.MOVES | ops.RECTIFIERS or (op in ("Add", "Sub") and any(map(_is_constant, values))):
            spike = max(spikes, default=0.0)
        if spike:
            self._spikes.update(dict.fromkeys(node.outputs, spike))
        self.risks[name_of(node)] = max(self.risks[name_of(node)], risk)


def _multiply_adds(node: ir.Node, inputs: Sequence[Any], result: np.ndarray, count: int) -> int:
    op, x = op_of(node), inputs[0]
    if op in ("DeformConv", "ConvTranspose"):
        return (x if op == "ConvTranspose" else result).size * math.prod(inputs[1].shape[1:])
    if op in ops.RECURRENT:
        return math.prod(x.shape[:2]) * (inputs[1].size + inputs[2].size)
    return (2 * x.size if ops.is_attention(node) else result.size) * count


def _is_constant(value: ir.Value) -> bool:
    while (producer := value.producer()) is not None and op_of(producer) == "Transpose":
        value = inputs_of(producer)[0]
    return value.is_initializer()
