"""Undo a source's own 16-bit types. Values must have their types."""

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.graph import FLOAT, HALF_TYPES, lazy, name_of, op_of, values_of


def widen(model: ir.Model) -> dict[str, ir.DataType]:
    """Returns the inputs and outputs that were 16-bit. Nothing is changed if an operator that we do not
    know may depend on the types."""
    halves = [value for value in values_of(model) if value.dtype in HALF_TYPES]
    for node in {node for value in halves for node in (value.producer(), *value.consumers()) if node}:
        schema = ops.schema_of(node.domain, node.op_type, model.opset_imports.get(node.domain, 1))
        if schema is None or op_of(node) == "BitCast":
            return {}
    edges = [value for value in (*model.graph.inputs, *model.graph.outputs) if value.dtype in HALF_TYPES]
    if not all(isinstance(value.type, ir.TensorType) for value in edges):
        return {}
    half_io = {name_of(value): value.dtype for value in edges if value.dtype}
    for value in halves:
        value.dtype = FLOAT
        if value.const_value is not None:
            value.const_value = lazy(value.const_value, FLOAT, lambda array: array.astype(np.float32))
    for node in model.graph.all_nodes():
        node.attributes.update({name: widened_attribute(attr) for name, attr in node.attributes.items()})
    return half_io


def widened_attribute(attr: ir.Attr) -> ir.Attr:
    """With fp32 in place of a 16-bit type or tensor."""
    if attr.name in ops.TYPE_ATTRIBUTES and attr.value in HALF_TYPES:
        return ir.AttrInt64(attr.name, FLOAT)
    if attr.type == ir.AttributeType.TENSOR and attr.value.dtype in HALF_TYPES:
        return ir.AttrTensor(attr.name, ir.tensor(attr.value.numpy().astype(np.float32)))
    return attr
