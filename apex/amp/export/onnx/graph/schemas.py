"""Which inputs and outputs of a node change type when it computes in 16 bits."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.values import is_float32, op_of, subgraphs_of


class Slots(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def half_slots(node: ir.Node, opset: int, dtype: ir.DataType) -> Slots | None:
    """The positions that hold `dtype` in the node's 16-bit form, or None if it has no such form."""
    op = op_of(node)
    if node.domain or subgraphs_of(node) or op in ops.RANDOM or op == "BitCast":
        return None
    present = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if not all(isinstance(value.type, ir.TensorType) for value in present):
        return None
    takes, gives = _accepts(op, opset, f"tensor({dtype.name.lower()})")
    inputs = [index for index in _floats(node.inputs) if index not in ops.SETTINGS.get(op, ())]
    outputs = _floats(node.outputs)
    # Without a float input to follow, the type of a result is an attribute; only these two are retyped.
    if not inputs and op not in ("Cast", "ConstantOfShape"):
        return None
    if "dtype" in node.attributes or (op == "Cast" and not inputs and not outputs):
        return None
    # The last formal parameter stands for all of a variadic list.
    allowed = [takes[min(i, len(takes) - 1)] for i in inputs] + [
        gives[min(i, len(gives) - 1)] for i in outputs
    ]
    return Slots(tuple(inputs), tuple(outputs)) if allowed and all(allowed) else None


def _floats(values: Sequence[ir.Value | None]) -> list[int]:
    return [index for index, value in enumerate(values) if value and value.name and is_float32(value)]


@functools.cache
def _accepts(op: str, opset: int, type_name: str) -> tuple[list[bool], list[bool]]:
    try:
        schema = onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return [False], [False]
    return [type_name in x.types for x in schema.inputs], [type_name in y.types for y in schema.outputs]
