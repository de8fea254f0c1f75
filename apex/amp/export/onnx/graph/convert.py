"""Apply a plan to a copy of the fp32 graph.

- Inputs and outputs of every graph, subgraphs included, stay fp32.
- A value is cast at most once per type, in the graph that defines it.
- A literal or a cast integer is made directly in the type that its reader needs.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.plan import Plan
from apex.amp.export.onnx.graph.rounding import cast
from apex.amp.export.onnx.graph.values import (
    FLOAT,
    initializers_of,
    is_float32,
    name_of,
    op_of,
    read,
    reads_of,
)

_SUFFIX = {FLOAT: "fp32", ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}


def convert(model: ir.Model, plan: Plan) -> ir.Model:
    converted = model.clone()
    _Conversion(converted, plan).apply()
    RemoveUnusedNodesPass()(converted)
    return converted


def _narrowed(tensor: ir.TensorProtocol | None, dtype: ir.DataType, name: str) -> ir.TensorProtocol:
    """Rounded only when read, so that the copy holds no weights."""
    assert tensor is not None

    def narrow() -> ir.TensorProtocol:
        return ir.Tensor(cast(read(tensor), dtype), dtype, name=name)

    return ir.LazyTensor(narrow, dtype, ir.Shape(tensor.shape.numpy()), name=name)


class _Conversion:
    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self._model = model
        self._plan = plan
        self._nodes = list(model.graph.all_nodes())
        self._copies: dict[ir.Value, ir.Value] = {}
        values = [*initializers_of(model), *(value for graph in model.graphs() for value in graph.inputs)]
        values += [value for node in self._nodes for value in node.outputs]
        self._first_readers = {
            (node.graph, value): node for node in reversed(self._nodes) for value in reads_of(node)
        }
        self._floats = set(filter(is_float32, values))
        self._names = {*map(name_of, values), *map(name_of, self._nodes)}

    def apply(self) -> None:
        dtype = self._plan.dtype
        for value in initializers_of(self._model):
            if name_of(value) in self._plan.stored:
                value.type = ir.TensorType(dtype)
                value.const_value = _narrowed(value.const_value, dtype, name_of(value))
        for node in self._nodes:
            self._retype(node)
        for graph in self._model.graphs():
            for index, value in enumerate(graph.outputs):
                if value in self._floats and value.dtype != FLOAT:
                    graph.outputs[index] = self._as_output(value)

    def _retype(self, node: ir.Node) -> None:
        dtype, op = self._plan.dtype, op_of(node)
        slots = self._plan.nodes.get(name_of(node))
        if op in ops.SHAPE_READERS:
            return
        for index, value in enumerate(node.inputs):
            if value is not None and value in self._floats:
                wanted = dtype if slots and index in slots.inputs else FLOAT
                node.replace_input_with(index, self._as(value, wanted))
        if not slots or not slots.outputs:
            return
        for index in slots.outputs:
            node.outputs[index].type = ir.TensorType(dtype)
        if op == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", dtype)
        elif op == "ConstantOfShape":
            fill = node.attributes["value"].as_tensor().numpy() if "value" in node.attributes else np.zeros(1)
            node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(fill.astype(dtype.numpy()), dtype))

    def _as(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value not in self._copies:
            name = self._fresh(f"{value.name}_{_SUFFIX[dtype]}")
            copy = self._copies[value] = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
            self._define(copy, value, dtype)
        return self._copies[value]

    def _define(self, copy: ir.Value, value: ir.Value, dtype: ir.DataType) -> None:
        graph, producer = value.graph, value.producer()
        assert isinstance(graph, ir.Graph)
        if name_of(value) in self._plan.literals:
            copy.const_value = _narrowed(value.const_value, dtype, name_of(copy))
            graph.register_initializer(copy)
            return
        source = producer.inputs[0] if producer is not None and op_of(producer) == "Cast" else value
        node = ir.node("Cast", [source], {"to": dtype}, outputs=[copy], name=self._fresh(f"Cast_{copy.name}"))
        if producer is not None:
            graph.insert_after(producer, node)
        elif (graph, value) in self._first_readers:
            graph.insert_before(self._first_readers[graph, value], node)
        else:
            graph.append(node)

    def _as_output(self, value: ir.Value) -> ir.Value:
        """The fp32 copy, under the name that the caller knows."""
        copy, name = self._as(value, FLOAT), name_of(value)
        if not value.is_initializer() and copy.name != name:
            value.name = self._fresh(f"{name}_{_SUFFIX[self._plan.dtype]}")
            copy.name = name
        return copy

    def _fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name
