"""Decide which nodes compute in 16 bits and which constants are stored in them.

Given the hazards:
- every constant that fits is stored in 16 bits, whatever reads it;
- a matrix product computes in 16 bits;
- any other node follows its inputs, so no value goes down and straight back up;
- what comes from an input, an integer or a hazard may be anything on unseen data. It stays in fp32
  up to the next product or bounded function, as a mask does up to its softmax;
- a cast down moves above the reshapes and transposes that only feed 16-bit nodes.
"""

import enum
from dataclasses import dataclass

import onnx_ir as ir

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.hazards import Cause, Hazards
from apex.amp.export.onnx.graph.schemas import Slots, half_slots
from apex.amp.export.onnx.graph.values import initializers_of, inputs_of, is_float32, name_of, op_of


@dataclass(frozen=True)
class Plan:
    dtype: ir.DataType
    nodes: dict[str, Slots]  # those that compute in 16 bits
    stored: set[str]  # constants stored in 16 bits
    literals: set[str]  # constants stored in the type of each reader


class _Kind(enum.Enum):
    HALF = enum.auto()
    WEIGHT = enum.auto()  # stored in 16 bits, and as good for an fp32 reader
    LITERAL = enum.auto()  # has either type for free
    TAME = enum.auto()  # fp32 that calibration can speak for
    WILD = enum.auto()  # fp32 that it cannot
    EXACT = enum.auto()  # a constant stored in fp32, which is never cast down


def make_plan(model: ir.Model, dtype: ir.DataType, hazards: Hazards) -> Plan:
    kinds = {value: _stored_as(value, hazards) for value in filter(is_float32, initializers_of(model))}
    stored = {name_of(value) for value, kind in kinds.items() if kind is _Kind.WEIGHT}
    half: dict[str, Slots] = {}
    undecided: list[tuple[ir.Node, Slots]] = []
    for node in model.graph.all_nodes():
        slots = half_slots(node, model.opset_imports.get("", 1), dtype)
        data = [node.inputs[index] for index in slots.inputs] if slots else filter(is_float32, node.inputs)
        taken = [kinds.get(value, _Kind.WILD) for value in data if value is not None]
        reason = hazards.nodes.get(name_of(node))
        # A move of 16-bit data gains nothing from fp32, even inside a module that is kept there.
        moves_freely = op_of(node) in ops.MOVES and not (reason and reason.cause is Cause.CONSTANT)
        free = moves_freely or reason is None
        if slots and free and _computes_in_half(node, taken):
            half[name_of(node)] = slots
            result = _Kind.HALF
        else:
            overflows = reason is not None and reason.cause in (Cause.RANGE, Cause.SPIKE)
            result = (
                _Kind.WILD if overflows and op_of(node) in ops.PRODUCTS else _fp32_result(node, taken, free)
            )
            if slots and slots.outputs and moves_freely and _Kind.EXACT not in taken:
                undecided.append((node, slots))
        kinds.update(dict.fromkeys(node.outputs, result))
    for node, slots in reversed(undecided):
        if all(_only_read_in_half(value, half) for value in node.outputs):
            half[name_of(node)] = slots
    return Plan(dtype, half, stored, hazards.literals)


def _stored_as(value: ir.Value, hazards: Hazards) -> _Kind:
    if name_of(value) in hazards.constants:
        return _Kind.EXACT
    return _Kind.LITERAL if name_of(value) in hazards.literals else _Kind.WEIGHT


def _computes_in_half(node: ir.Node, taken: list[_Kind]) -> bool:
    op, kinds = op_of(node), set(taken)
    if _Kind.EXACT in kinds:
        return False
    if op in ops.PRODUCTS:
        # Attention adds its mask inside, where the mask's range matters.
        return not (op == "Attention" and _Kind.WILD in taken[3:])
    if _Kind.WILD in kinds or (_Kind.TAME in kinds and op in ops.MOVES):
        return False
    return _Kind.HALF in kinds or (_Kind.WEIGHT in kinds and _Kind.TAME not in kinds)


def _fp32_result(node: ir.Node, taken: list[_Kind], free: bool) -> _Kind:
    op = op_of(node)
    if op in ops.PRODUCTS or op in ops.BOUNDED:
        return _Kind.TAME
    if op in ops.MOVES:
        is_lookup = op.startswith("Gather") and inputs_of(node)[1].const_value is None
        if _Kind.EXACT in taken and set(taken) <= {_Kind.EXACT, _Kind.LITERAL} and op != "Where":
            return _Kind.WILD if is_lookup else _Kind.EXACT
        from_integers = op == "Cast" and inputs_of(node)[0].dtype != ir.DataType.BOOL
        if free and not from_integers and set(taken) <= {_Kind.LITERAL}:
            return _Kind.LITERAL
    if not free or not taken or _Kind.WILD in taken or _Kind.EXACT in taken:
        return _Kind.WILD
    return _Kind.TAME


def _only_read_in_half(value: ir.Value, half: dict[str, Slots]) -> bool:
    uses = [(node, index) for node, index in value.uses() if op_of(node) not in ops.SHAPE_READERS]
    return (
        bool(uses)
        and not value.is_graph_output()
        and all(name_of(node) in half and index in half[name_of(node)].inputs for node, index in uses)
    )
