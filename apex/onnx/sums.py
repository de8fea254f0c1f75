"""What an operator adds up: along which axes of which inputs, and so how many terms."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.graph import op_of

Shape = Sequence[Any] | None  # a size that is not known is no int


def summed_axes(node: ir.Node, shapes: Sequence[Shape], settings: Sequence[Any]) -> dict[int, list[int]]:
    """By the number of the input. `settings` holds the values of the inputs that are known."""
    op, get = op_of(node), node.attributes.get_int
    ranks = [len(shape or ()) for shape in shapes]
    setting = settings[1] if len(settings) > 1 else None
    if op in ("Gemm", "MatMul", "com.microsoft::FusedMatMul"):
        return {0: [-2 if get("transA", 0) else -1], 1: [-1 if get("transB", 0) or ranks[1] == 1 else -2]}
    if op == "Einsum":
        return _einsum_axes(node, ranks)
    if op == "Conv":
        return {1: list(range(1, ranks[1]))}
    if ops.is_attention(node):
        return {1: [-2]} if op != "com.microsoft::Attention" and ranks[1:2] > [2] else {0: [-2]}
    if op in ops.SOFTMAXES | {"LpNormalization"}:
        is_flattened = op in ops.SOFTMAXES and (node.version or 13) < 13
        return {0: list(range(ranks[0]))[get("axis", 1) :] if is_flattened else [get("axis", -1)]}
    if op in ("GlobalAveragePool", "GlobalLpPool", "InstanceNormalization"):
        return {0: list(range(2, ranks[0]))}
    if op in ("GroupNormalization", "LayerNormalization", "RMSNormalization"):
        return {0: list(range(ranks[0]))[get("axis", 1 if op.startswith("Group") else -1) :]}
    if op in ops.TOTALS | ops.MEANS | ops.MEANS_OF_SQUARES and "kernel_shape" not in node.attributes:
        axes = node.attributes.get_ints("axes") or (() if setting is None else setting.reshape(-1).tolist())
        return {0: list(axes or range(ranks[0]))}
    if op.startswith("Scatter") and node.attributes.get_string("reduction", "none") == "add":
        return {1: [get("axis", 0)]}
    return {}


def term_count(node: ir.Node, shapes: Sequence[Shape], settings: Sequence[Any]) -> int | None:
    """How many values go into each sum: 0 if there is no sum, and None if the shapes do not tell."""
    if op_of(node) in ("AveragePool", "LpPool"):
        return math.prod(node.attributes["kernel_shape"].as_ints())
    counts = []
    for index, axes in (summed := summed_axes(node, shapes, settings)).items():
        shape = shapes[index]
        if shape is not None and all(-len(shape) <= axis < len(shape) for axis in axes):
            sizes = [shape[axis] for axis in axes]
            counts += [math.prod(sizes)] if all(isinstance(size, int) and size >= 0 for size in sizes) else []
    is_told = len(counts) == len(summed) or (counts and op_of(node) != "Einsum")
    return max(counts, default=0) if is_told else None


def _einsum_axes(node: ir.Node, ranks: Sequence[int]) -> dict[int, list[int]]:
    terms, arrow, kept = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    summed = {
        label
        for label in terms
        if label.isalpha() and (label not in kept if arrow else terms.count(label) > 1)
    }
    found = {}
    for index, (term, rank) in enumerate(zip(terms.split(","), ranks, strict=False)):
        labels = term.replace("...", "." * max(rank - len(term) + 3, 0))
        found[index] = [axis for axis, label in enumerate(labels) if label in summed]
    return found
