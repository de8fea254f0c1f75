"""Find the nodes and constants that must stay in fp32, each with its reason.

Rules, from the most telling reason to the least:
- somebody asked for the node;
- on the samples a value comes within HEADROOM of overflow, or is wholly subnormal;
- its weights let a rare input overflow it (see calibrate.py);
- it reads a constant that does not fit, or a schedule;
- no sample reaches it, so nothing is known of its range;
- it is a matrix product that is quantised, or that the opset does not have in 16 bits;
- it feeds an angle, a coordinate, a logarithm or a ranking, or is fragile by nature (see ops.py).

Attention masks and written-out layer norms would break these rules. They are recognised and stay in 16 bits
where that is safe, since runtimes fuse attention only when no Cast interrupts it.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.calibrate import Ranges
from apex.onnx.graph import (
    downstream,
    initializers_of,
    inputs_of,
    is_float32,
    name_of,
    op_of,
    peak_of,
    read,
    size_of,
    upstream,
)
from apex.onnx.normalize import Source
from apex.onnx.ops import MASK_FILL

HEADROOM = 8
_SPIKE_HEADROOM = 4  # a spike is estimated for one neuron, and several may fire together
# A constant this small that is no weight costs nothing to keep in the type of whichever node reads it.
_LITERAL_SIZE = 256
_LARGEST_WIDTH = 2048  # fp16 holds every integer up to this
_FREQUENCY_TABLE_SIZE = 1024
_SCHEDULE_SIZE = 16_384
_HAVE_BIAS = ops.NORMS | {"BatchNormalization", "Conv", "ConvTranspose", "Gemm"}
_LAYER_NORM = ("ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul")
_CARRY_MASKS = (ops.MOVES - ops.SHAPE_READERS) | {"Add", "Mul"}


class Cause(enum.IntEnum):
    REQUESTED = enum.auto()
    RANGE = enum.auto()
    SPIKE = enum.auto()
    ACCURACY = enum.auto()
    CONSTANT = enum.auto()
    UNREACHED = enum.auto()
    UNSUPPORTED = enum.auto()
    FRAGILE = enum.auto()


class Reason(NamedTuple):
    cause: Cause
    text: str
    severity: float = 0.0


@dataclass
class Hazards:
    """Nodes and constants are given by name."""

    nodes: dict[str, Reason] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)  # stored in fp32, and why
    literals: set[str] = field(default_factory=set)  # stored in the type of each reader
    fills: set[str] = field(default_factory=set)  # constants and nodes whose mask value is raised to fit
    followers: set[str] = field(default_factory=set)  # make a mask or a scale, in the type of its readers
    bounded: set[str] = field(default_factory=set)  # these give moderate values whatever the input


def find_hazards(source: Source, dtype: ir.DataType, ranges: Ranges) -> Hazards:
    model, weights, kept = source.model, source.weights, source.kept
    hazards, limits, nodes = Hazards(), ml_dtypes.finfo(dtype.numpy()), list(model.graph.all_nodes())
    peaks, limit = dict(ranges.peaks), float(limits.max)
    sizes = _computed_from_sizes(nodes)
    norms = [chain for node in nodes if op_of(node) == "ReduceMean" and (chain := _layer_norm_from(node))]
    hazards.bounded = {name_of(chain[-2]) for chain in norms}
    scales = sizes & upstream((n.outputs[0] for n in sizes if op_of(n) == "Sqrt"), sizes.__contains__)
    if all(peaks.get(name_of(node.outputs[0]), 0) <= _LARGEST_WIDTH for node in scales):
        hazards.followers = set(map(name_of, scales))
    in_safe_norm = {
        node for c in norms if peaks.get(name_of(c[2].outputs[0]), 0) * HEADROOM < limit for node in c
    }
    fills = []
    for value, array in _constants(model):
        if value.is_initializer() and name_of(value) not in weights and array.size <= _LITERAL_SIZE:
            hazards.literals.add(name_of(value))
        if array.size and array.min() <= MASK_FILL and peak_of(array[array > MASK_FILL]) <= 1:
            fills.append(value)
        peak = peak_of(array)
        # A bias that training has left near zero must not drag its layer to fp32, nor a safe norm's epsilon.
        may_vanish = all(
            node in in_safe_norm
            or (index >= 2 and op_of(node) in _HAVE_BIAS)
            or (op_of(node) == "Add" and array.size > 1 and array.min() <= 0)
            for node, index in value.uses()
        )
        if peak > limit or (0 < peak < float(limits.smallest_normal) and not may_vanish):
            hazards.constants[name_of(value)] = f"holds {peak:.3g}"
        elif peak > 2 / float(limits.eps) and _loses_whole_numbers(array, dtype):
            hazards.constants[name_of(value)] = "holds whole numbers that 16 bits would round"
        elif any(map(ops.is_quantized, value.consumers())):
            hazards.constants[name_of(value)] = "is a quantisation scale"
    if not ranges.masks_whole_rows:  # there the fill must swallow the scores, as it does in fp32
        _admit_masks(fills, hazards, peaks, limit)
    exact = _feeding_exact_inputs(nodes, ranges, hazards)

    def reasons(node: ir.Node) -> Iterator[Reason]:
        op, name = op_of(node), name_of(node)
        if name in kept:
            yield Reason(Cause.REQUESTED, kept[name])
        for value in (*inputs_of(node), *node.outputs):
            if (why := hazards.constants.get(name_of(value))) and (
                value.is_initializer() or value.producer() is node
            ):
                yield Reason(
                    Cause.CONSTANT, f"{'a weight' if name_of(value) in weights else 'a constant'} {why}"
                )
        if op in ops.MOVES or node in sizes:
            return
        yield from _out_of_range(node, limits, peaks)
        if (risk := ranges.risks.get(name, 0.0)) * _SPIKE_HEADROOM > limit:
            yield Reason(Cause.SPIKE, f"rare inputs may reach {risk:.3g}", risk)
        if name not in ranges.reached and dtype == ir.DataType.FLOAT16:
            yield Reason(Cause.UNREACHED, "no sample reaches it")
        if op in ops.PRODUCTS and ops.half_slots(node, model.opset_imports, dtype) is None:
            yield Reason(Cause.UNSUPPORTED, f"no 16-bit {op} in opset {model.opset_imports['']}")
        if op in ops.PRODUCTS and any(map(ops.is_quantized, node.predecessors())):
            yield Reason(Cause.UNSUPPORTED, "runtimes compute it in integers")
        if op in ops.FRAGILE and node not in in_safe_norm:
            yield Reason(Cause.FRAGILE, f"{op} {ops.FRAGILE[op]}")
        if op.startswith("Scatter") and node.attributes.get_string("reduction", "none") != "none":
            yield Reason(Cause.FRAGILE, f"{op} accumulates")
        if op == "Mul" and node.inputs[0] is node.inputs[1]:
            yield Reason(Cause.FRAGILE, "a square magnifies its input")
        if node in exact:
            yield Reason(Cause.FRAGILE, f"feeds {exact[node]}")

    for node in nodes:
        if any(map(is_float32, (*node.inputs, *node.outputs))) and (found := list(reasons(node))):
            hazards.nodes[name_of(node)] = min(found, key=lambda reason: reason.cause)
    for chain in norms:
        if reason := next(filter(None, (hazards.nodes.get(name_of(node)) for node in chain)), None):
            # onnxruntime would fuse a Cast right before the norm into a mix of types that WebGPU cannot run.
            residual = [node for node in chain[0].predecessors() if op_of(node) == "Add"]
            hazards.nodes = dict.fromkeys(map(name_of, [*residual, *chain[:-1]]), reason) | hazards.nodes
    return hazards


def _constants(model: ir.Model) -> Iterator[tuple[ir.Value, np.ndarray]]:
    for value in filter(is_float32, initializers_of(model)):
        yield value, read(value.const_value)
    for node in model.graph.all_nodes():
        if op_of(node) == "ConstantOfShape" and "value" in node.attributes and is_float32(node.outputs[0]):
            yield node.outputs[0], node.attributes["value"].as_tensor().numpy()


def _loses_whole_numbers(table: np.ndarray, dtype: ir.DataType) -> bool:
    is_whole = table.size > 1 and table.min() > MASK_FILL and np.array_equal(table, table.round())
    return is_whole and not np.array_equal(table, table.astype(dtype.numpy()).astype(table.dtype))


def _out_of_range(node: ir.Node, limits: np.finfo, peaks: Mapping[str, float]) -> Iterator[Reason]:
    taken, given = ([peaks.get(name_of(v), 0.0) for v in side] for side in (inputs_of(node), node.outputs))
    peak, limit = max(taken + given), float(limits.max)
    # What a mask reaches is told better by the rule on constants, which also holds for other inputs.
    cause = Cause.RANGE if peak < 1e30 else Cause.CONSTANT
    if peak * HEADROOM > limit:
        yield Reason(cause, f"{'values reach' if cause is Cause.RANGE else 'a mask holds'} {peak:.3g}", peak)
    if 0 < (least := min(filter(None, taken + given), default=0.0)) < float(limits.smallest_normal):
        yield Reason(Cause.RANGE, f"values are as small as {least:.3g}")
    # Runtimes differ in whether they widen what these two compute inside.
    if op_of(node) in ops.NORMS and taken[0] ** 2 > limit:
        yield Reason(Cause.FRAGILE, f"squares values up to {taken[0]:.3g}", taken[0])
    if node.op_type.endswith("Attention") and (scores := taken[0] * max(taken[:2])) * HEADROOM > limit:
        yield Reason(Cause.RANGE, f"scores may reach {scores:.3g}", scores)


def _computed_from_sizes(nodes: list[ir.Node]) -> set[ir.Node]:
    """Such as attention's 1 / sqrt(width), which touches no data."""
    found: set[ir.Node] = set()
    for node in nodes:
        sources = [value.producer() in found for value in inputs_of(node) if not 0 < size_of(value) <= 8]
        if op_of(node) in ops.SHAPE_READERS or (
            sources and all(sources) and op_of(node) not in ("ConstantOfShape", "Expand", "Range")
        ):
            found.add(node)
    return found


def _layer_norm_from(node: ir.Node) -> list[ir.Node]:
    """The nodes of a layer norm as exporters write it before opset 17, if one starts at `node`."""
    chain = [node]
    for op in _LAYER_NORM[1:]:
        chain += [reader for reader in chain[-1].successors() if op_of(reader) == op][:1]
    return chain if tuple(map(op_of, chain)) == _LAYER_NORM else []


def _admit_masks(fills: list[ir.Value], hazards: Hazards, peaks: dict[str, float], limit: float) -> None:
    """If every fill such as finfo.min only ever hides scores from a softmax, a milder one does as well."""

    def carries(node: ir.Node) -> bool:
        return op_of(node) in _CARRY_MASKS and is_float32(node.outputs[0])

    readers = downstream(fills, carries)
    carriers = set(filter(carries, readers))
    masked = {*fills, *(value for node in carriers for value in node.outputs)}
    ends = {op_of(node) for node in readers - carriers} - ops.SHAPE_READERS - {"Equal"}
    others = [(node, v) for node in carriers for v in inputs_of(node) if is_float32(v) and v not in masked]
    switches = {value: _makers_of_switch(value, peaks) for _, value in others}
    if (
        not ends
        or not ends <= {"Softmax", "Attention"}
        or any(value.is_graph_output() for value in masked)
        or any(peaks.get(name_of(value), 0.0) * HEADROOM > limit for _, value in others)
        or any(op_of(node) == "Mul" and switches[value] is None for node, value in others)
    ):
        return
    hazards.fills = set(map(name_of, fills))
    hazards.followers |= set(map(name_of, carriers.union(*filter(None, switches.values()))))
    hazards.literals |= {name_of(value) for value in fills if 0 < size_of(value) <= _LITERAL_SIZE}
    for name in map(name_of, masked):
        hazards.constants.pop(name, None)
        peaks.pop(name, None)


def _makers_of_switch(value: ir.Value, peaks: dict[str, float]) -> set[ir.Node] | None:
    """The nodes that compute it, if `value` only says where a mask applies, as 1 - attention_mask does."""

    def is_plain(node: ir.Node) -> bool:
        return op_of(node) in _CARRY_MASKS | {"Sub"}

    makers = upstream(
        [value], lambda node: is_plain(node) and is_float32(node.outputs[0]) and op_of(node) != "Cast"
    )
    floats = {node for node in makers if is_float32(node.outputs[0])}
    return floats if peaks.get(name_of(value), 0.0) <= 1 and all(map(is_plain, floats)) else None


def _feeding_exact_inputs(nodes: list[ir.Node], ranges: Ranges, hazards: Hazards) -> dict[ir.Node, str]:
    """The nodes between the last real matrix product and each input in EXACT_INPUTS.

    A rotary embedding looks harmless on a short sample, and is noise at position 4,096.
    """

    def is_dense(node: ir.Node) -> bool:
        return op_of(node) in ops.PRODUCTS and name_of(node) not in ranges.outer_products

    def through(node: ir.Node) -> bool:
        return not is_dense(node) and op_of(node) not in ops.BOUNDED and is_float32(node.outputs[0])

    for op, index in ops.STEEP_INPUT.items():  # the entries that rounding ruins may be in no sample
        for node in upstream((inputs_of(node)[index] for node in nodes if op_of(node) == op), through):
            if op_of(node).startswith("Gather") and _is_schedule(table := inputs_of(node)[0]):
                hazards.constants.setdefault(name_of(table), f"feeds {op}")
    feeders: dict[ir.Node, str] = {}
    for op, where in ops.EXACT_INPUTS.items():
        sources = (value for node in nodes if op_of(node) == op for value in inputs_of(node)[where])
        found = [node for node in upstream(sources, through) if not is_dense(node)]
        feeders.update(dict.fromkeys(found, op))
        for value in (value for node in filter(through, found) for value in inputs_of(node)):
            if op in ("Sin", "Cos") and is_float32(value) and 0 < size_of(value) <= _FREQUENCY_TABLE_SIZE:
                hazards.constants.setdefault(name_of(value), "sets an angle")
    return feeders


def _is_schedule(table: ir.Value) -> bool:
    """A list from which single numbers are picked, as in a diffusion model."""
    tensor = table.const_value
    return (
        is_float32(table)
        and tensor is not None
        and tensor.size == max(tensor.shape.numpy(), default=0) <= _SCHEDULE_SIZE
    )
