"""Find the nodes and constants that must stay in fp32, each with its reason.

Rules, from the most telling reason to the least:
- the caller asked for the node's module;
- it reads a constant that does not fit (a mask of finfo.min, an epsilon), or a schedule;
- on the samples a value comes within HEADROOM of overflow, or is wholly subnormal;
- its weights let a rare input overflow it (see spikes.py);
- it is a norm whose squares overflow;
- no sample reaches it, so nothing is known of its range;
- it is a matrix product that the opset does not have in 16 bits;
- it feeds an angle, a coordinate or a logarithm, or is fragile by nature (see ops.py).
"""

import enum
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import onnx_ir as ir

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.ranges import Ranges, misfit
from apex.amp.export.onnx.graph.schemas import half_slots
from apex.amp.export.onnx.graph.values import (
    initializers_of,
    inputs_of,
    is_float32,
    name_of,
    op_of,
    peak_of,
    read,
    upstream,
)

HEADROOM = 8
_SPIKE_HEADROOM = 4  # a spike is estimated for one neuron, and several may fire together
# A constant this small that is no weight costs nothing to keep in the type of whichever node reads it.
_LITERAL_SIZE = 256
_FREQUENCY_TABLE_SIZE = 1024
_SCHEDULE_SIZE = 16_384
_HAVE_BIAS = ops.NORMS | {"BatchNormalization", "Conv", "ConvTranspose", "Gemm"}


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
    nodes: dict[str, Reason] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)  # stored in fp32, and why
    literals: set[str] = field(default_factory=set)


def find_hazards(
    model: ir.Model, dtype: ir.DataType, ranges: Ranges, weights: Collection[str], requested: Collection[str]
) -> Hazards:
    hazards = Hazards()
    peaks = dict(ranges.peaks)
    for value in filter(is_float32, initializers_of(model)):
        name, array = name_of(value), read(value.const_value)
        if name not in weights and array.size <= _LITERAL_SIZE:
            hazards.literals.add(name)
        # A bias that training has left near zero must not drag its whole layer to fp32.
        is_bias = all(index >= 2 and op_of(node) in _HAVE_BIAS for node, index in value.uses())
        if (why := misfit(array, dtype, each=name in hazards.literals)) and not (
            is_bias and peak_of(array) < 1
        ):
            hazards.constants[name] = why
    exact = _feeding_exact_inputs(model, ranges, hazards)

    def reasons(node: ir.Node) -> Iterator[Reason]:
        op = op_of(node)
        if name_of(node) in requested:
            yield Reason(Cause.REQUESTED, "keep_fp32")
        for value in inputs_of(node):
            if why := hazards.constants.get(name_of(value)):
                subject = "a constant" if name_of(value) not in weights else "a weight"
                yield Reason(Cause.CONSTANT, f"{subject} {why}")
        if op == "ConstantOfShape" and "value" in node.attributes and is_float32(node.outputs[0]):
            fill = node.attributes["value"].as_tensor().numpy()
            if why := misfit(fill, dtype, each=True):
                yield Reason(Cause.CONSTANT, f"a constant {why}", peak_of(fill))
        if op in ops.MOVES:
            return
        yield from _out_of_range(node, dtype, peaks)
        risk = ranges.spikes.risks.get(name_of(node), 0.0)
        if risk * _SPIKE_HEADROOM > float(ml_dtypes.finfo(dtype.numpy()).max):
            yield Reason(Cause.SPIKE, f"rare inputs may reach {risk:.3g}", risk)
        if name_of(node) not in ranges.reached and dtype == ir.DataType.FLOAT16:
            yield Reason(Cause.UNREACHED, "no sample reaches it")
        if op in ops.PRODUCTS and half_slots(node, model.opset_imports[""], dtype) is None:
            yield Reason(Cause.UNSUPPORTED, f"no 16-bit {op} in opset {model.opset_imports['']}")
        if op in ops.FRAGILE:
            yield Reason(Cause.FRAGILE, f"{op} {ops.FRAGILE[op]}")
        if op.startswith("Scatter") and node.attributes.get_string("reduction", "none") != "none":
            yield Reason(Cause.FRAGILE, f"{op} accumulates")
        if op == "Mul" and node.inputs[0] is node.inputs[1]:
            yield Reason(Cause.FRAGILE, "a square magnifies its input")
        if node in exact:
            yield Reason(Cause.FRAGILE, f"feeds {exact[node]}")

    for node in model.graph.all_nodes():
        if any(map(is_float32, (*node.inputs, *node.outputs))) and (found := list(reasons(node))):
            hazards.nodes[name_of(node)] = min(found, key=lambda reason: reason.cause)
    return hazards


def _out_of_range(node: ir.Node, dtype: ir.DataType, peaks: dict[str, float]) -> Iterator[Reason]:
    limits = ml_dtypes.finfo(dtype.numpy())
    taken, given = ([peaks.get(name_of(v), 0.0) for v in side] for side in (inputs_of(node), node.outputs))
    peak = max(taken + given)
    # What a mask reaches is told better by the rule on constants, which also holds for other inputs.
    cause = Cause.RANGE if peak < 1e30 else Cause.CONSTANT
    if peak * HEADROOM > float(limits.max):
        yield Reason(cause, f"{'values reach' if cause is Cause.RANGE else 'a mask holds'} {peak:.3g}", peak)
    if 0 < (least := min(filter(None, taken + given), default=0.0)) < float(limits.smallest_normal):
        yield Reason(Cause.RANGE, f"values are as small as {least:.3g}")
    # Runtimes differ in whether they widen what these two compute inside.
    if op_of(node) in ops.NORMS and taken[0] ** 2 > float(limits.max):
        yield Reason(Cause.FRAGILE, f"squares values up to {taken[0]:.3g}", taken[0])
    if op_of(node) == "Attention" and taken[0] * taken[1] * HEADROOM > float(limits.max):
        yield Reason(Cause.RANGE, f"scores may reach {taken[0] * taken[1]:.3g}")


def _feeding_exact_inputs(model: ir.Model, ranges: Ranges, hazards: Hazards) -> dict[ir.Node, str]:
    """The nodes between the last real matrix product and each input in EXACT_INPUT.

    A rotary embedding looks harmless on a short sample, and is noise at position 4,096.
    """

    def is_dense(node: ir.Node) -> bool:
        return op_of(node) in ops.PRODUCTS and name_of(node) not in ranges.outer_products

    def through(node: ir.Node) -> bool:
        return not is_dense(node) and op_of(node) not in ops.BOUNDED and is_float32(node.outputs[0])

    feeders: dict[ir.Node, str] = {}
    tables = {node: table for node in model.graph.all_nodes() if (table := _looked_up_numbers(node))}
    for reader in model.graph.all_nodes():
        op = op_of(reader)
        if tables and op in ops.STEEP_INPUT:  # the entries that rounding ruins may be in no sample
            for node in tables.keys() & upstream([inputs_of(reader)[ops.STEEP_INPUT[op]]], through=through):
                hazards.constants.setdefault(tables[node], f"feeds {op}")
        if op not in ops.EXACT_INPUT:
            continue
        source = inputs_of(reader)[ops.EXACT_INPUT[op]]
        found = [node for node in upstream([source], through=through) if not is_dense(node)]
        feeders.update(dict.fromkeys(found, op))
        if op in ("Sin", "Cos"):
            for value in (value for node in filter(through, found) for value in inputs_of(node)):
                tensor = value.const_value
                if is_float32(value) and tensor is not None and tensor.size <= _FREQUENCY_TABLE_SIZE:
                    hazards.constants.setdefault(name_of(value), "sets an angle")
    return feeders


def _looked_up_numbers(node: ir.Node) -> str | None:
    """The name of the table, if the node picks single numbers from one, as from a diffusion schedule."""
    if not op_of(node).startswith("Gather") or not is_float32(table := inputs_of(node)[0]):
        return None
    tensor = table.const_value
    is_list = tensor is not None and tensor.size == max(tensor.shape.numpy(), default=0) <= _SCHEDULE_SIZE
    return name_of(table) if is_list else None
