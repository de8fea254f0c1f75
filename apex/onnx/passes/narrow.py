"""Write a copy of an fp32 graph with some of its nodes and constants in 16 bits.

- The inputs and outputs of subgraphs stay fp32.
- A value is cast at most once per type, in the graph that defines it.
- A literal or a cast integer is made directly in the type that its reader needs.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.graph import (
    FLOAT,
    fresh_name,
    initializers_of,
    is_float32,
    lazy,
    name_of,
    op_of,
    reads_of,
    values_of,
)
from apex.onnx.runtimes.sessions import cast

TYPE_NAMES = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16", FLOAT: "fp32"}
# A mask this far towards overflow leaves room for the scores that are added to it.
_FILL = -0.75


@dataclass(frozen=True)
class Plan:
    dtype: ir.DataType
    io: Mapping[str, ir.DataType]  # the model's inputs and outputs that are not fp32
    nodes: dict[str, ops.Slots]  # those that compute in 16 bits
    stored: set[str]  # constants stored in 16 bits
    literals: set[str]  # constants stored in the type of each reader
    fills: set[str]  # masks, whose value is raised to fit


def narrowed(model: ir.Model, plan: Plan) -> ir.Model:
    """It may hold nodes that no output needs."""
    _Rewrite(converted := model.clone(), plan).apply()
    return converted


class _Rewrite:
    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self._model = model
        self._plan = plan
        self._limits = ml_dtypes.finfo(plan.dtype.numpy())
        self._nodes = list(model.graph.all_nodes())
        self._copies: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        self._first_readers = {(n.graph, value): n for n in reversed(self._nodes) for value in reads_of(n)}
        values = values_of(model)
        self._floats = set(filter(is_float32, values))
        self._names = {*map(name_of, values), *map(name_of, self._nodes)}

    def apply(self) -> None:
        plan, main = self._plan, self._model.graph
        for value in initializers_of(self._model):
            if name_of(value) in plan.stored | plan.fills:
                dtype = plan.dtype if name_of(value) in plan.stored else FLOAT
                value.type, value.const_value = ir.TensorType(dtype), self._constant(value, dtype)
        for value in main.inputs:
            if name_of(value) in plan.io:
                value.type = ir.TensorType(plan.io[name_of(value)])
        for node in self._nodes:
            self._retype(node)
        wanted = [plan.io.get(name_of(value), FLOAT) for value in main.outputs]
        for graph in self._model.graphs():
            for index, value in enumerate(graph.outputs):
                if value in self._floats:
                    graph.outputs[index] = self._as_output(value, wanted[index] if graph is main else FLOAT)

    def _constant(self, value: ir.Value, dtype: ir.DataType) -> ir.TensorProtocol:
        assert value.const_value is not None
        return lazy(value.const_value, dtype, functools.partial(self._narrowed, name_of(value), dtype))

    def _narrowed(self, name: str, dtype: ir.DataType, array: np.ndarray) -> np.ndarray:
        if name in self._plan.fills:
            array = np.where(np.isfinite(array), np.maximum(array, _FILL * float(self._limits.max)), array)
        elif array.size == 1 and array.item() > 0:  # an epsilon must not vanish
            array = np.maximum(array, 2 * float(self._limits.smallest_subnormal))
        return cast(np.asarray(array), dtype)

    def _retype(self, node: ir.Node) -> None:
        dtype, op = self._plan.dtype, op_of(node)
        slots = self._plan.nodes.get(name_of(node), ops.Slots((), ()))
        if ops.takes_any_float(node):
            return
        for index, value in enumerate(node.inputs):
            if value is not None and value in self._floats:
                node.replace_input_with(index, self._as(value, dtype if index in slots.inputs else FLOAT))
        for index in slots.outputs:
            node.outputs[index].type = ir.TensorType(dtype)
        if op == "Cast" and slots.outputs:
            node.attributes["to"] = ir.AttrInt64("to", dtype)
        elif op == "ConstantOfShape" and (slots.outputs or name_of(node.outputs[0]) in self._plan.fills):
            fill = node.attributes["value"].as_tensor().numpy() if "value" in node.attributes else np.zeros(1)
            fill = self._narrowed(name_of(node.outputs[0]), dtype if slots.outputs else FLOAT, fill)
            node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(fill))

    def _as(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._copies:
            name = fresh_name(f"{value.name}_{TYPE_NAMES[dtype]}", self._names)
            self._copies[value, dtype] = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
            self._define(self._copies[value, dtype], value, dtype)
        return self._copies[value, dtype]

    def _define(self, copy: ir.Value, value: ir.Value, dtype: ir.DataType) -> None:
        graph, producer = value.graph, value.producer()
        assert isinstance(graph, ir.Graph)
        if name_of(value) in self._plan.literals:
            copy.const_value = self._constant(value, dtype)
            graph.register_initializer(copy)
            return
        source = producer.inputs[0] if producer is not None and op_of(producer) == "Cast" else value
        name = fresh_name(f"Cast_{copy.name}", self._names)
        node = ir.node("Cast", [source], {"to": dtype}, outputs=[copy], name=name)
        if producer is not None:
            graph.insert_after(producer, node)
        elif (graph, value) in self._first_readers:
            graph.insert_before(self._first_readers[graph, value], node)
        else:
            graph.append(node)

    def _as_output(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """The value in `dtype`, under the name that the caller knows."""
        is_new = value.dtype != dtype and not self._as(value, dtype).is_graph_output()
        copy = self._as(value, dtype)
        if is_new and value.producer() is not None:
            name, value.name = (
                value.name,
                fresh_name(f"{value.name}_{TYPE_NAMES[value.dtype or FLOAT]}", self._names),
            )
            copy.name, copy.doc_string = name, value.doc_string
            copy.metadata_props.update(value.metadata_props)
        return copy
