"""Decide which nodes compute in 16 bits and which constants are stored in them.

Given what must stay in fp32:
- every constant that fits is stored in 16 bits, whatever reads it;
- a matrix product computes in 16 bits;
- any other node follows its inputs, so no value goes down and straight back up;
- what comes from an input, an integer or such an fp32 node may be anything on other data. It stays in fp32
  up to the next product or bounded function, as a mask does up to its softmax;
- a cast down moves above the reshapes and transposes that only feed 16-bit nodes.
"""

import enum
from collections.abc import Mapping

import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.formats.half.findings import Findings
from apex.onnx.formats.reasons import Cause
from apex.onnx.graph import FLOAT, initializers_of, inputs_of, is_float32, name_of, op_of
from apex.onnx.passes.narrow import Plan


class _Kind(enum.Enum):
    HALF = enum.auto()
    WEIGHT = enum.auto()  # stored in 16 bits, and as good for an fp32 reader
    LITERAL = enum.auto()  # has either type for free
    TAME = enum.auto()  # fp32 that calibration can speak for
    WILD = enum.auto()  # fp32 that it cannot
    EXACT = enum.auto()  # a constant stored in fp32, which is never cast down


def make_plan(model: ir.Model, dtype: ir.DataType, io: Mapping[str, ir.DataType], found: Findings) -> Plan:
    constants = list(filter(is_float32, initializers_of(model)))
    kinds = {value: _stored_as(value, found) for value in constants}
    kinds |= {value: _Kind.HALF for value in model.graph.inputs if io.get(name_of(value)) == dtype}
    half: dict[str, ops.Slots] = {}
    undecided: list[tuple[ir.Node, ops.Slots]] = []
    for node in model.graph.all_nodes():
        name, reason = name_of(node), found.nodes.get(name_of(node))
        slots = ops.half_slots(node, model.opset_imports, dtype) if dtype != FLOAT else None
        data = [node.inputs[index] for index in slots.inputs] if slots else filter(is_float32, node.inputs)
        taken = [kinds.get(value, _Kind.WILD) for value in data if value is not None]
        # A move of 16-bit data gains nothing from fp32, even inside a module that is kept there.
        moves = op_of(node) in ops.MOVES and not (
            reason and reason.cause in (Cause.CONSTANT, Cause.UNSUPPORTED)
        )
        follows = name in found.followers and set(taken) <= {_Kind.LITERAL} and (moves or not reason)
        if slots and (moves or reason is None) and _computes_in_half(node, taken):
            half[name], result = slots, _Kind.HALF
        else:
            result = _Kind.LITERAL if follows else _fp32_result(node, taken, found, moves)
            if slots and slots.outputs and (moves or follows) and _Kind.EXACT not in taken:
                undecided.append((node, slots))
        kinds.update(dict.fromkeys(node.outputs, result))
    for node, slots in reversed(undecided):
        if all(_only_read_in_half(value, half) for value in node.outputs):
            half[name_of(node)] = slots
    stored = {
        name_of(value)
        for value in constants
        if kinds[value] is _Kind.WEIGHT or (kinds[value] is _Kind.LITERAL and _only_read_in_half(value, half))
    }
    return Plan(dtype, io, half, stored, found.literals - stored, found.fills)


def _stored_as(value: ir.Value, found: Findings) -> _Kind:
    if name_of(value) in found.constants:
        return _Kind.EXACT
    return _Kind.LITERAL if name_of(value) in found.literals else _Kind.WEIGHT


def _computes_in_half(node: ir.Node, taken: list[_Kind]) -> bool:
    op, kinds = op_of(node), set(taken)
    if _Kind.EXACT in kinds:
        return False
    if op in ops.PRODUCTS:
        # Attention adds its mask inside, where the mask's range matters.
        return not (op.endswith("Attention") and _Kind.WILD in taken[3:])
    if _Kind.WILD in kinds or (_Kind.TAME in kinds and op in ops.MOVES):
        return False
    return _Kind.HALF in kinds or (_Kind.WEIGHT in kinds and _Kind.TAME not in kinds)


def _fp32_result(node: ir.Node, taken: list[_Kind], found: Findings, moves: bool) -> _Kind:
    op, reason = op_of(node), found.nodes.get(name_of(node))
    cause = reason.cause if reason and not moves else None
    if op in ops.PRODUCTS:
        return _Kind.WILD if cause in (Cause.RANGE, Cause.SPIKE) else _Kind.TAME
    if op in ops.BOUNDED | {"BatchNormalization"} or name_of(node) in found.bounded:
        return _Kind.TAME
    if op in ops.MOVES:
        is_lookup = op.startswith("Gather") and inputs_of(node)[1].const_value is None
        if _Kind.EXACT in taken and set(taken) <= {_Kind.EXACT, _Kind.LITERAL} and op != "Where":
            return _Kind.WILD if is_lookup else _Kind.EXACT
        from_integers = op == "Cast" and inputs_of(node)[0].dtype != ir.DataType.BOOL
        if moves and not from_integers and set(taken) <= {_Kind.LITERAL}:
            return _Kind.LITERAL
    is_safe = cause in (None, Cause.UNSUPPORTED)
    return _Kind.TAME if is_safe and taken and not {_Kind.WILD, _Kind.EXACT} & set(taken) else _Kind.WILD


def _only_read_in_half(value: ir.Value, half: dict[str, ops.Slots]) -> bool:
    uses = [(node, index) for node, index in value.uses() if not ops.takes_any_float(node)]
    return (
        bool(uses)
        and not value.is_graph_output()
        and all(name_of(node) in half and index in half[name_of(node)].inputs for node, index in uses)
    )
