"""What a value can be whatever the input, from the graph and its weights alone: interval arithmetic."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.arrays import longest_row
from apex.onnx.graph import branch_results, in_order, inputs_of, op_of, read, small_constant
from apex.onnx.norms import mean_square_behind


class Bound(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    # Of the L2 norm along the last axis, which a norm bounds far better than it bounds each element. There is
    # none for an axis of size 1, which broadcasting may lengthen.
    row: float = math.inf

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


_ANY, _UNIT, _SIGNED = Bound(), Bound(0, 1), Bound(-1, 1)
_FIXED = {
    **dict.fromkeys(("HardSigmoid", "Hardmax", "Sigmoid", "Softmax"), _UNIT),
    **dict.fromkeys(("Cos", "Erf", "LpNormalization", "Sign", "Sin", "Softsign", "Tanh"), _SIGNED),
}
# The inputs whose values these pass on, or lie between.
_PASSED_ON = {
    **dict.fromkeys(ops.MOVES - ops.RANKINGS - ops.SHAPE_READERS | {"Compress"}, slice(0, 1)),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "MaxPool", "TopK"), slice(0, 1)),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "Resize"), slice(0, 1)),
    **dict.fromkeys(("Concat", "Max", "Mean", "Min"), slice(None)),
    "Where": slice(1, 3),
}
_SHRINKING = {
    "Gelu",
    "HardSwish",
    "Mish",
    "Relu",
    "Swish",
    *(f"com.microsoft::{n}Gelu" for n in ("", "Quick")),
}


class Bounds:
    """`fixed_length` gives the number of terms in a node's sum, if no input can change that.

    Without it no large weight is read, and so nothing is known of products and norms.
    """

    def __init__(self, graph: ir.Graph, fixed_length: Callable[[ir.Node], float] | None = None) -> None:
        self._fixed_length = fixed_length
        self._found: dict[ir.Value, Bound] = {}
        for node in in_order(graph):
            for index, value in enumerate(node.outputs):
                low, high, row = self._of_result(node, index)
                if not math.isnan(low) and not math.isnan(high) and (low, high, row) != _ANY:
                    self._found[value] = Bound(max(low, -row), min(high, row), row)

    def __getitem__(self, value: ir.Value | None) -> Bound:
        if value is None:
            return Bound(0, 0, 0)
        if value not in self._found:
            self._found[value] = self._of_source(value)
        return self._found[value]

    def _constant(self, value: ir.Value) -> np.ndarray | None:
        is_read = self._fixed_length and value.const_value is not None
        array = read(value.const_value) if is_read else small_constant(value)
        return array if array is not None and array.size and array.dtype.kind in "fiub" else None

    def _of_source(self, value: ir.Value) -> Bound:
        if (array := self._constant(value)) is not None and not np.isnan(low := float(array.min())):
            is_row = array.ndim and array.shape[-1] > 1
            return Bound(
                low,
                float(array.max()),
                longest_row(array.astype(np.float32, copy=False)) if is_row else math.inf,
            )
        if value.dtype == ir.DataType.BOOL:
            return _UNIT
        if value.dtype and value.dtype.is_integer():
            return Bound(float(value.dtype.min), float(value.dtype.max))
        return _ANY

    def _of_result(self, node: ir.Node, index: int) -> Bound:
        op, get = op_of(node), node.attributes
        given = [self[value] for value in node.inputs]
        if op == "If":
            return _hull(self[value] for value in branch_results(node, index))
        if op in ("ArgMax", "ArgMin") or (op, index) == ("TopK", 1):
            shape, axis = inputs_of(node)[0].shape, get.get_int("axis", -1 if index else 0)
            count = shape[axis] if shape and -len(shape) <= axis < len(shape) else None
            return Bound(0, count - 1) if isinstance(count, int) else _ANY
        if op == "LSTM" and index < 2 and "activations" not in get:
            return _SIGNED
        if index and op != "Split" or node.outputs[index].dtype == ir.DataType.BOOL or ops.is_random(node):
            return _ANY
        if op in _FIXED:
            return _FIXED[op]
        if op == "ConstantOfShape":
            return Bound(*[float(get["value"].as_tensor().numpy().item()) if "value" in get else 0.0] * 2)
        if op in ("AveragePool", "Pad", "Trilu"):
            fill = get.get_float("value", 0.0)
            return _hull([given[0], Bound(fill, fill), *given[2:3]])
        if op in _PASSED_ON and get.get_string("mode") != "cubic":
            return given[0] if op == "Identity" else _hull(given[_PASSED_ON[op]])
        if op in ("Conv", "Gemm", "MatMul"):
            return self._of_product(node, given)
        if op in ("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"):
            return _sum(
                _product(self._normalised(node), given[1]._replace(row=math.inf)), [*given, self[None]][2]
            )
        if mean := mean_square_behind(node):
            return self._normalised(mean)
        if op == "Clip":
            limits = [self[value] if value else None for value in (*node.inputs, None, None)[1:3]]
            low = limits[0] or Bound(*[get.get_float("min", -math.inf)] * 2)
            high = limits[1] or Bound(*[get.get_float("max", math.inf)] * 2)
            return Bound(*(min(max(given[0][end], low[end]), high[end]) for end in (0, 1)))
        return _of_arithmetic(op, given, small_constant(node.inputs[1]) if op == "Pow" else None)

    def _normalised(self, node: ir.Node) -> Bound:
        """n values whose mean square is 1 have the length sqrt(n), and so has any part of them at most."""
        length = math.sqrt(self._fixed_length(node)) if self._fixed_length else math.inf
        width = (inputs_of(node)[0].shape or [None])[-1]
        is_by_row = op_of(node) != "ReduceMean" or width == round(min(length, 1e9) ** 2)
        return Bound(-length, length, length if is_by_row else math.inf)

    def _of_product(self, node: ir.Node, given: list[Bound]) -> Bound:
        if not self._fixed_length or given[0].size == math.inf:
            return _ANY
        op, get = op_of(node), node.attributes
        (data, weight), bias = inputs_of(node)[:2], [*given, self[None]][2]
        is_turned = bool(get.get_int("transB", 0))
        if (
            (turn := weight.producer())
            and op_of(turn) == "Transpose"
            and turn.attributes.get_ints("perm") != (0, 1)
        ):
            weight, is_turned = inputs_of(turn)[0], not is_turned
        array = self._constant(weight)
        if array is None or (op != "Conv" and array.ndim != 2):
            size = given[1].size * (
                1 if op == "MatMul" and _sums_to_one(data) else given[0].size * self._fixed_length(node)
            )
            return _sum(Bound(-size, size), bias)
        columns = array.reshape(len(array), -1) if op == "Conv" or is_turned else array.T
        row = given[0].row if op != "Conv" and not get.get_int("transA", 0) else math.inf
        size = min(given[0].size * float(np.abs(columns).sum(1).max()), row * longest_row(columns))
        gains = (Bound(*[get.get_float(name, 1.0)] * 2) for name in ("alpha", "beta"))
        longest = row * float(np.linalg.norm(columns)) if len(columns) > 1 and row < math.inf else math.inf
        return _sum(*map(_product, (Bound(-size, size, longest), bias), gains))


def _sums_to_one(value: ir.Value) -> bool:
    node, last = value.producer(), (-1, len(value.shape or ()) - 1)
    return node is not None and op_of(node) == "Softmax" and node.attributes.get_int("axis", -1) in last


def _hull(bounds: Iterable[Bound]) -> Bound:
    lows, highs, _ = zip(*bounds, strict=True)
    return Bound(min(lows), max(highs))


def _sum(a: Bound, b: Bound) -> Bound:
    return Bound(a.low + b.low, a.high + b.high, a.row + b.row)


def _product(a: Bound, b: Bound) -> Bound:
    ends = [x * y if x and y else 0.0 for x in a[:2] for y in b[:2]]
    return Bound(min(ends), max(ends), min(x.row * y.size if y.size else 0.0 for x, y in ((a, b), (b, a))))


def _of_arithmetic(op: str, given: list[Bound], power: np.ndarray | None) -> Bound:
    a, b = [*given, _ANY, _ANY][:2]
    if op in ("Add", "Sub"):
        return _sum(a, b if op == "Add" else Bound(-b.high, -b.low, b.row))
    if op == "Mul":
        return _product(a, b)
    if op in ("Div", "Reciprocal"):
        a, b = (a, b) if op == "Div" else (Bound(1, 1), a)
        return _product(a, Bound(1 / b.high, 1 / b.low)) if b.low > 0 or b.high < 0 else _ANY
    if op == "Neg":
        return Bound(-a.high, -a.low, a.row)
    if op == "Abs":
        return Bound(0, a.size, a.row)
    if op in _SHRINKING:
        return Bound(0 if op == "Relu" else max(min(a.low, 0), -1), max(a.high, 0), a.row)
    with np.errstate(all="ignore"):
        if op in ("Exp", "Sqrt"):
            return Bound(*map(float, np.exp(a[:2]) if op == "Exp" else np.sqrt(np.maximum(a[:2], 0))))
        if power is not None and power.size == 1 and power.item() > 0:
            size = float(np.float64(a.size) ** power.item())
            return Bound(-size if power.item() % 2 else 0, size)
    return _ANY
