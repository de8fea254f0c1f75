"""Read the source, and bring it to the one form that the later stages expect, without changing its function.

- Functions are inlined, nodes and values have unique names, and constants are initializers.
- Every float is fp32, as far as the operators are known, and no Cast is idle.
- Arithmetic on constants alone is done.
- Values have types, as far as inference reaches.
"""

import fnmatch
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from apex.onnx import ops
from apex.onnx.files import Refusal
from apex.onnx.graph import (
    HALF_TYPES,
    graphs_of,
    initializers_of,
    is_float32,
    name_of,
    nodes_in,
    op_of,
    size_of,
    values_of,
)
from apex.onnx.job import Job
from apex.onnx.passes.casts import simplify_casts
from apex.onnx.passes.constants import lift_constants
from apex.onnx.passes.fold import fold_weights
from apex.onnx.passes.inference import infer_types
from apex.onnx.passes.names import name_uniquely
from apex.onnx.passes.traces import drop_traces
from apex.onnx.passes.transposes import separate_transposes_from_products
from apex.onnx.passes.widen import widen

_KEEP = "apex.onnx.keep_fp32"  # a mark that the inliner hands down from a call to the function's nodes
_LARGEST_LITERAL = 16


@dataclass(frozen=True)
class Source:
    """Nodes and values are given by name."""

    model: ir.Model
    kept: dict[str, str]  # nodes that somebody wants in fp32, and who
    weights: Collection[str]  # the constants that are more than literals
    half_edges: dict[str, ir.DataType]  # the inputs and outputs that the file had in 16 bits
    narrowed_edges: set[str]  # those that somebody wants in fp16
    described: set[str]  # the values that the file gave a type
    fault: str | None  # why the file fails ONNX's check
    size: int  # in bytes, with its external data
    has_data: bool  # and so is the new file to have


def normalize(
    model: ir.Model, job: Job, more: Sequence[Callable[[ir.Model], None]], data: set[Path]
) -> Source:
    """Changes `model` in place. `more` are the passes that the number format asks for, and `data`
    the files of the external data."""
    model.ir_version = max(model.ir_version, 4)  # before that, every weight had to be an input
    name_uniquely(model)
    unmatched = _mark_kept(model, job.keep_fp32)
    described = {name_of(value) for value in values_of(model) if value.type and value.producer()}
    passes.InlinePass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    drop_traces(model)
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
    half_io = widen(model)
    simplify_casts(model)
    fold_weights(model)
    separate_transposes_from_products(model)
    for apply in more:
        apply(model)
    passes.RemoveUnusedNodesPass()(model)
    name_uniquely(model)
    for node in model.graph.all_nodes():
        node.version = model.opset_imports.get(node.domain)  # by which some attributes change their meaning
    edges = filter(
        is_float32, (*model.graph.inputs, *model.graph.outputs) if job.options.io == "fp16" else ()
    )
    weights = {name_of(value) for value in initializers_of(model) if size_of(value) > _LARGEST_LITERAL}
    size = sum(path.stat().st_size for path in (job.source, *data))
    source = Source(
        model, kept, weights, half_io, set(map(name_of, edges)), described, fault, size, bool(data)
    )
    if origin := job.origin:  # a 16-bit model gets fp32 inputs and outputs too
        return replace(source, weights=origin.weights, half_edges={}, has_data=origin.external_data)
    return source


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
