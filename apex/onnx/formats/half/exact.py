"""The places where any rounding is too much, although the samples may not show it."""

import itertools

import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.criteria import last_makers
from apex.onnx.formats.half.findings import Evidence, Findings
from apex.onnx.formats.reasons import Cause, Reason
from apex.onnx.graph import inputs_of, is_float32, name_of, op_of, size_of, spread, upstream
from apex.onnx.norms import is_norm
from apex.onnx.states import carries

_FREQUENCY_TABLE_SIZE = 1024
_SCHEDULE_SIZE = 16_384
_COARSE = 1 / 32  # a step between logits that changes choices, once a runtime has added in such steps
_LINEAR = (ops.MOVES - ops.SHAPE_READERS) | {"Add", "Einsum", "Gemm", "MatMul", "Mul", "Sub"}
_JUDGED_BY_CHOICE = ("logits", "probability", "top1")


def keep_feeders(evidence: Evidence, found: Findings) -> None:
    """The nodes between the last real matrix product and each input in EXACT_INPUTS.

    A rotary embedding looks harmless on a short sample, and is noise at position 4,096.
    """
    nodes = evidence.nodes

    def is_dense(node: ir.Node) -> bool:
        return op_of(node) in ops.PRODUCTS and name_of(node) not in evidence.ranges.outer_products

    def through(node: ir.Node) -> bool:
        is_tame = op_of(node) in ops.BOUNDED or op_of(node) == "BatchNormalization"
        return not is_dense(node) and not is_tame and is_float32(node.outputs[0])

    for op, index in ops.STEEP_INPUT.items():  # the entries that rounding ruins may be in no sample
        for node in upstream((inputs_of(node)[index] for node in nodes if op_of(node) == op), through):
            if op_of(node).startswith("Gather") and _is_schedule(table := inputs_of(node)[0]):
                found.constants.setdefault(name_of(table), f"feeds {op}")
    for op, where in ops.EXACT_INPUTS.items():
        sources = (value for node in nodes if op_of(node) == op for value in inputs_of(node)[where])
        feeders = [node for node in upstream(sources, through) if not is_dense(node)]
        found.keep(feeders, Reason(Cause.FRAGILE, f"feeds {op}"))
        for value in (value for node in filter(through, feeders) for value in inputs_of(node)):
            if op in ("Sin", "Cos") and is_float32(value) and 0 < size_of(value) <= _FREQUENCY_TABLE_SIZE:
                found.constants.setdefault(name_of(value), "sets an angle")


def _is_schedule(table: ir.Value) -> bool:
    """A list from which single numbers are picked, as in a diffusion model."""
    return is_float32(table) and _is_vector(table) and 1 < size_of(table) <= _SCHEDULE_SIZE


def keep_states(evidence: Evidence, found: Findings) -> None:
    """What carries a state onward, with its gates. 16 bits lose a small step on a large state."""
    graph = evidence.graph
    edges = {name_of(value): value for value in (*graph.inputs, *graph.outputs)}

    def is_elementwise(node: ir.Node) -> bool:
        return op_of(node) not in ops.PRODUCTS | ops.NORMS and is_float32(node.outputs[0])

    def is_linear(node: ir.Node, _: object = None) -> bool:
        return op_of(node) in _LINEAR

    # A product usually makes a state forget. Where the stream shows otherwise, it carries the state too.
    stream = evidence.calibration.stream
    ways = (carries, is_linear) if stream and stream.is_slow else (carries,)
    for state, passes_on in itertools.product(evidence.calibration.states, ways):
        carried = spread(graph, [edges[state.input]], passes_on)
        way = [n for n in upstream([edges[state.output]], passes_on) if not carried.isdisjoint(n.outputs)]
        if steps := [node for node in way if op_of(node) not in ops.MOVES | {"If"}]:
            gates = upstream((v for n in steps if is_elementwise(n) for v in inputs_of(n)), is_elementwise)
            found.keep([*steps, *filter(is_elementwise, gates)], Reason(Cause.FRAGILE, "carries a state"))
            found.states |= {state.input, state.output}
            readers = (node for node in steps if op_of(node) not in ops.RECURRENT)
            for value in (value for node in readers for value in inputs_of(node) if is_float32(value)):
                if 0 < size_of(value) <= _SCHEDULE_SIZE and value.name not in found.literals:
                    found.constants.setdefault(name_of(value), "acts on a state at every step")


def keep_heads(evidence: Evidence, found: Findings) -> None:
    """The layer that gives large logits, from its norm on. Their offset dwarfs their differences."""

    def through(node: ir.Node) -> bool:
        return not is_norm(node) and op_of(node) not in ops.PRODUCTS | ops.SHAPE_READERS

    judged = {c.key for c in evidence.calibration.judge.criteria if c.measure.name in _JUDGED_BY_CHOICE}
    for output in (value for value in evidence.graph.outputs if value.name in judged):
        head = last_makers(output)
        head = head.union(*(last_makers(inputs_of(node)[0]) for node in head if op_of(node) in ops.SOFTMAXES))
        products = [node for node in head if op_of(node) in ops.PRODUCTS]
        peak = max(
            (evidence.peak(v) for node in head for v in node.outputs if evidence.peak(v) < 1e3), default=0
        )
        if products and peak * evidence.eps > _COARSE:
            before = upstream((inputs_of(node)[0] for node in products), through)
            reason = Reason(Cause.FRAGILE, f"gives logits as large as {peak:.3g}", peak)
            found.keep(head.union(n for n in before if op_of(n) not in ops.PRODUCTS), reason)
            for value in (value for node in head for value in inputs_of(node) if is_float32(value)):
                if (
                    value.is_initializer()
                    and _is_vector(value)
                    and evidence.bounds[value].size * evidence.eps > _COARSE / 4
                ):
                    found.constants.setdefault(name_of(value), "holds the offset of logits")


def _is_vector(value: ir.Value) -> bool:
    return value.const_value is not None and size_of(value) == max(value.const_value.shape.numpy(), default=1)
