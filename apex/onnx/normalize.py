"""Bring any model to the one form that the later stages expect, without changing what it computes.

- Functions are inlined, nodes and values have unique names, and constants are initializers.
- Every float is fp32, as far as the operators are known, and no Cast is idle.
- Arithmetic on constants alone is done.
- Values have types, as far as inference reaches.
"""

import fnmatch
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from apex.onnx import ops
from apex.onnx.emulator import Emulator, widen
from apex.onnx.files import Refusal
from apex.onnx.graph import (
    FLOAT,
    HALF_TYPES,
    fresh_name,
    give_own_node,
    graphs_of,
    initializers_of,
    inputs_of,
    is_float32,
    lazy,
    name_of,
    nodes_in,
    op_of,
    read,
    size_of,
    subgraphs_of,
    upstream,
    values_of,
)
from apex.onnx.job import Job
from apex.onnx.providers import widened

_KEEP = "apex.onnx.keep_fp32"  # a mark that the inliner hands down from a call to the function's nodes
_RESHAPES = {"Cast", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_LARGEST_LITERAL = 16
_SMALL = 4096  # elements that may be stored twice


@dataclass(frozen=True)
class Source:
    """Nodes and values are given by name."""

    model: ir.Model
    kept: dict[str, str]  # nodes that somebody wants in fp32, and who
    weights: Collection[str]  # the constants that are more than literals
    io: dict[str, ir.DataType]  # the inputs and outputs that are to be 16-bit
    described: set[str]  # the values that the file gave a type
    fault: str | None  # why the file fails ONNX's check


def normalize(model: ir.Model, job: Job) -> Source:
    """Changes `model` in place."""
    model.ir_version = max(model.ir_version, 4)  # before that, every weight had to be an input
    name_uniquely(model)
    unmatched = _mark_kept(model, job.keep_fp32)
    described = {name_of(value) for value in values_of(model) if value.type and value.producer()}
    passes.InlinePass()(model)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    lift_constants(model)
    name_uniquely(model)
    if unmatched := unmatched & _mark_kept(model, job.keep_fp32):  # a function's nodes have new names now
        _refuse_pattern(model, min(unmatched))
    if fault := _fault_of(model):  # tools that edit a graph often leave the old shapes behind
        for value in values_of(model):
            if (node := value.producer()) and not node.domain and value not in model.graph.outputs:
                value.type = value.shape = None
        fault = _fault_of(model)
    infer_types(model)
    kept = {
        name_of(node): "keep_fp32" for node in model.graph.all_nodes() if node.metadata_props.pop(_KEEP, "")
    }
    products = [node for node in model.graph.all_nodes() if op_of(node) in ops.PRODUCTS]
    if any(node.outputs[0].dtype in HALF_TYPES for node in products):
        wide = (name_of(node) for node in products if is_float32(node.outputs[0]))
        kept = dict.fromkeys(wide, "the source keeps it in fp32") | kept
    half_io = _widen(model)
    simplify_casts(model)
    _fold_constants(model)
    _separate_transposes_from_products(model)
    passes.RemoveUnusedNodesPass()(model)
    name_uniquely(model)
    io = {} if job.origin else half_io
    if job.options.io == "fp16":
        edges = filter(is_float32, (*model.graph.inputs, *model.graph.outputs))
        io = dict.fromkeys(map(name_of, edges), ir.DataType.FLOAT16)
    weights = {name_of(value) for value in initializers_of(model) if size_of(value) > _LARGEST_LITERAL}
    return Source(model, kept, job.origin.weights if job.origin else weights, io, described, fault)


def name_uniquely(model: ir.Model) -> None:
    """Across subgraphs too, which onnx_ir's own pass allows to share names."""
    values, nodes = values_of(model), list(model.graph.all_nodes())
    groups: list[Sequence[ir.Value | ir.Node]] = [values, nodes]
    for items in groups:
        taken, seen = {name_of(item) for item in items} | {""}, {""}
        for index, item in enumerate(items):
            if name_of(item) in seen:
                item.name = fresh_name(item.name or f"{nodes[index].op_type}_{index}", taken)
            seen.add(name_of(item))


def lift_constants(model: ir.Model) -> None:
    for graph in model.graphs():
        for index, value in enumerate(graph.outputs):
            producer = value.producer()
            if value.is_initializer() or (producer is not None and op_of(producer) == "Constant"):
                name, value.name = name_of(value), f"{value.name}_value"
                give_own_node(graph, index, name)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)


def infer_types(model: ir.Model) -> None:
    # Inference would rename the dynamic axes that the author has named.
    shapes = [(value, value.shape) for value in model.graph.outputs if value.shape is not None]
    maps = [node for node in model.graph if op_of(node) == "ai.onnx.ml::ZipMap"]
    for node in maps:
        node.op_type = "Hidden"  # onnx_ir could not read back the type that inference gives it
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for node in maps:
        node.op_type = "ZipMap"
    for value, shape in shapes:
        value.shape = shape


def simplify_casts(model: ir.Model) -> None:
    for graph in model.graphs():
        casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        for node in graph:
            if op_of(node) not in ("Cast", "CastLike") or not (dtype := node.outputs[0].dtype):
                continue
            source, result = inputs_of(node)[0], node.outputs[0]
            if node.op_type == "CastLike":
                node.op_type = "Cast"
                node.resize_inputs(1)
                node.attributes["to"] = ir.AttrInt64("to", dtype)
            same = source if source.dtype == dtype else casts.setdefault((source, dtype), result)
            if same is not result and not result.is_graph_output():
                result.replace_all_uses_with(same)
                graph.remove(node, safe=True)
            elif same is not result:
                node.op_type = "Identity"
                node.attributes.clear()
                node.replace_input_with(0, same)


def _mark_kept(model: ir.Model, patterns: Sequence[str]) -> set[str]:
    """Returns the patterns that match nothing."""
    nodes, unmatched = [node for graph in graphs_of(model) for node in graph], set(patterns)
    for pattern in patterns:
        named = [node for node in nodes if node.name == pattern]
        for outer in named or (node for node in nodes if fnmatch.fnmatchcase(name_of(node), pattern)):
            unmatched.discard(pattern)
            for node in nodes_in(outer):
                node.metadata_props[_KEEP] = "1"
    return unmatched


def _refuse_pattern(model: ir.Model, pattern: str) -> None:
    nodes = list(model.graph.all_nodes())
    examples = [node for node in nodes if op_of(node) in ops.PRODUCTS] or nodes
    raise Refusal(
        f"has no node named like {pattern!r}. A pattern in keep_fp32 must match a whole name, "
        f"such as {', '.join(repr(node.name) for node in examples[:5])}; '*' matches anything."
    )


def _fault_of(model: ir.Model) -> str | None:
    try:
        passes.CheckerPass(full_check=True)(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return " ".join(str(error).split())[:400]
    return None


def _widen(model: ir.Model) -> dict[str, ir.DataType]:
    """Undo the source's own 16-bit types, unless an operator that we do not know may depend on them."""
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
            value.const_value = lazy(value.const_value, FLOAT, widened)
    for node in model.graph.all_nodes():
        node.attributes.update({name: widen(attr) for name, attr in node.attributes.items()})
    return half_io


def _fold_constants(model: ir.Model) -> None:
    """As for a frozen batch norm's scale. Weights that are only moved keep their names and shapes."""
    emulator = Emulator(model)

    def is_reshaped(node: ir.Node) -> bool:
        return op_of(node) in _RESHAPES

    def constant(value: ir.Value | None) -> Any:
        if value is None or (node := value.producer()) is None:
            return value and read(value.const_value)
        return (emulator.evaluate(node, [constant(x) for x in node.inputs]) or [None])[0]

    for node in list(model.graph.all_nodes()):
        result = node.outputs[0] if len(node.outputs) == 1 else None
        if result is None or not is_float32(result) or result.is_graph_output() or op_of(node) in ops.MOVES:
            continue
        if node.domain or subgraphs_of(node) or ops.is_random(node) or ops.is_quantized(node):
            continue
        moves = upstream(inputs_of(node), is_reshaped)
        read_values = {value for reader in (node, *moves) for value in inputs_of(reader)}
        sources = [value for value in read_values if value.producer() is None]
        if (
            not all(map(is_reshaped, moves))
            or len(moves) > 32
            or not all(v.is_initializer() for v in sources)
        ):
            continue
        # The file must not grow, as it would for a tied weight or an integer one.
        is_shared = any(
            set(v.consumers()) - {node, *moves} for v in read_values if v.producer() or size_of(v) > _SMALL
        )
        freed = 0 if is_shared else sum(size_of(value) for value in sources if is_float32(value))
        shape = result.shape
        if shape is None or not shape.is_static() or math.prod(shape.numpy()) > max(freed, _SMALL):
            continue
        if results := emulator.evaluate(node, [constant(value) for value in node.inputs]):
            folded = ir.val(name_of(result), const_value=ir.tensor(results[0]), dtype=FLOAT, shape=shape)
            result.replace_all_uses_with(folded)
            assert node.graph is not None
            node.graph.remove(node, safe=True)
            model.graph.register_initializer(folded)


def _separate_transposes_from_products(model: ir.Model) -> None:
    """onnxruntime 1.32 dies in MatmulTransposeFusion on Transpose, Cast, MatMul, when the Transpose moves the
    first axis behind the other batch axes and the operands differ in rank. Its CPU provider adds that Cast to
    any fp16 MatMul, and batch-first attention has that Transpose. Two exact rewrites remove the pattern:

    - where the Transpose leaves the last axis alone and the other operand is a matrix, it follows the MatMul;
    - otherwise the operand of lower rank gets axes of size one.
    """

    def batch_order(value: ir.Value) -> list[int]:
        producer = value.producer()
        order = (
            list(producer.attributes.get_ints("perm") or ())
            if producer and op_of(producer) == "Transpose"
            else []
        )
        return order if len(order) > 2 and order[:-2] == list(range(1, len(order) - 1)) else []

    def beside(op: str, value: ir.Value, **attributes: list[int]) -> ir.Node:
        name, inputs = f"{node.outputs[0].name}_{op}", [value]
        if "axes" in attributes and model.opset_imports[""] >= 13:
            axes = ir.tensor(np.array(attributes.pop("axes"), np.int64))
            inputs.append(ir.val(f"{name}_axes", axes.dtype, [axes.size], const_value=axes))
            model.graph.register_initializer(inputs[1])
        return ir.node(op, inputs, attributes, outputs=[ir.val(name, value.dtype)], name=f"{node.name}_{op}")

    def follow(follower: ir.Node) -> None:
        old, new = node.outputs[0], follower.outputs[0]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        follower.replace_input_with(0, old)
        node.append(follower)
        old.name, new.name, old.shape, new.shape = new.name, old.name, None, old.shape

    for node in [node for node in model.graph.all_nodes() if op_of(node) == "MatMul"]:
        operands = inputs_of(node)
        orders = [batch_order(value) for value in operands]
        ranks = [len(order or value.shape or ()) for order, value in zip(orders, operands, strict=True)]
        if not any(orders) or not all(ranks) or ranks[0] == ranks[1]:
            continue
        if orders[0] and orders[0][-1] == ranks[0] - 1 and ranks[1] == 2:
            node.replace_input_with(0, operands[0].producer().inputs[0])  # type: ignore[union-attr]
            follow(beside("Transpose", node.outputs[0], perm=orders[0]))
            continue
        side, rank = ranks.index(min(ranks)), max(ranks)
        added = list(range(rank - ranks[side]))
        if ranks[1] == 1:  # a vector on the right is a column
            added[-1] = rank - 1
        node.prepend(unsqueeze := beside("Unsqueeze", operands[side], axes=added))
        node.replace_input_with(side, unsqueeze.outputs[0])
        if ranks[side] == 1:
            follow(beside("Squeeze", node.outputs[0], axes=[rank - 2 + side]))
