"""Recognise the norms that exporters write out as single operators."""

from collections.abc import Iterable

import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.graph import inputs_of, op_of, small_constant

_LAYER_NORM = ("ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul")


def layer_norms(nodes: Iterable[ir.Node]) -> list[list[ir.Node]]:
    """The nodes of each layer norm as it is written before opset 17, which is the form that runtimes fuse."""
    chains = [[node] for node in nodes if op_of(node) == _LAYER_NORM[0]]
    for chain in chains:
        for op in _LAYER_NORM[1:]:
            chain += [reader for reader in chain[-1].successors() if op_of(reader) == op][:1]
    return [chain for chain in chains if tuple(map(op_of, chain)) == _LAYER_NORM]


def is_norm(node: ir.Node) -> bool:
    """An operator that is one, or the step that gives a written-out one its unit size."""
    return op_of(node) in ops.NORMS or mean_square_behind(node) is not None


def mean_square_behind(node: ir.Node) -> ir.Node | None:
    """If the node divides a value by its own root mean square, the ReduceMean that takes that."""
    if op_of(node) not in ("Div", "Mul"):
        return None
    first, second = inputs_of(node)
    readings = [(first, second, 1)] if op_of(node) == "Div" else [(first, second, -1), (second, first, -1)]
    for value, scale, sign in readings:
        mean, power = _unwound(scale)
        if mean and op_of(mean) == "ReduceMean" and power * sign == 0.5:
            square = inputs_of(mean)[0].producer()
            if square and (_power_of(square) == (value, 2) or _is_product_of(square, value)):
                return mean
    return None


def _is_product_of(node: ir.Node, value: ir.Value) -> bool:
    return op_of(node) == "Mul" and inputs_of(node) == [value, value]


def _unwound(value: ir.Value) -> tuple[ir.Node | None, float]:
    """The node that `value` is a power of, an epsilon aside, and that power."""
    power = 1.0
    while (node := value.producer()) and (step := _power_of(node)):
        value, power = step[0], power * step[1]
    if node and op_of(node) == "Add" and (_number(node.inputs[1]) or 0) > 0:
        node = inputs_of(node)[0].producer()
    return node, power


def _power_of(node: ir.Node) -> tuple[ir.Value, float] | None:
    op, inputs = op_of(node), inputs_of(node)
    if op == "Div" and _number(inputs[0]) == 1:
        return inputs[1], -1
    power = _number(inputs[1]) if op == "Pow" else {"Reciprocal": -1.0, "Sqrt": 0.5}.get(op)
    return None if power is None else (inputs[0], power)


def _number(value: ir.Value | None) -> float | None:
    array = small_constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None
