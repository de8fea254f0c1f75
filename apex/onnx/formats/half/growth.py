"""Values that grow with the input, of which samples promise nothing: sums over a dynamic axis, and counts.

They stay in fp32, and so does all that derives from them, until something bounds it again.
"""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.arrays import is_float, is_sorted, is_whole, peak_of
from apex.onnx.formats.half.findings import HEADROOM, Evidence, Findings
from apex.onnx.formats.reasons import Cause, Reason
from apex.onnx.graph import (
    downstream,
    initializers_of,
    inputs_of,
    is_float32,
    name_of,
    op_of,
    spread,
    upstream,
)
from apex.onnx.norms import mean_square_behind

WHOLE_CONSTANT = "holds whole numbers that 16 bits would round"
_LONG_MEAN = 1024  # terms. Added one by one in 16 bits, more lose their last digits.
_LONG_ROW = 8192  # of a softmax, whose sum is at most its length
_DYNAMIC = Reason(Cause.FRAGILE, "sums over a dynamic axis")
_GROWING = Reason(Cause.FRAGILE, "its values grow with the input")
_WHOLE = Reason(Cause.FRAGILE, "16 bits would round its whole numbers")
_PHASE = "feeds a phase that is added up"
_READ_SETTINGS = {"AffineGrid", "CenterCropPad", "GridSample", "Resize", "RoiAlign", "Upsample"}


def keep_sums(evidence: Evidence, found: Findings, in_safe_norm: Collection[ir.Node]) -> None:
    """A runtime may add up in the type of the input, as WebGPU does, even inside a mean or a softmax."""
    ranges = evidence.ranges
    totals: list[ir.Value] = []
    for node in evidence.nodes:
        op, name = op_of(node), name_of(node)
        if not (ranges.lengths.get(name) and is_float32(node.outputs[0])) or op == "Cast":
            continue
        length, total = max(ranges.lengths[name]), ranges.sums[name]
        is_mean = op in ops.MEANS | ops.MEANS_OF_SQUARES and node not in in_safe_norm
        if (
            total * (HEADROOM if is_mean else 1)
            > evidence.largest
            >= evidence.peak(node.outputs[0]) * HEADROOM
        ):
            found.keep([node], Reason(Cause.RANGE, f"a sum inside it may reach {total:.3g}", total))
        is_attention = ops.is_attention(node) or (op == "Softmax" and _feeds_a_product(node))
        weights = _averaging_weights(node, evidence)
        is_attention |= weights is not None and _is_from_softmax(weights)
        if length > (
            _LONG_MEAN if is_mean else _LONG_ROW if is_attention or op in ops.SOFTMAXES else math.inf
        ):
            found.keep([node], Reason(Cause.FRAGILE, f"the terms of its sum number {length:g}", length))
        if not is_attention and op not in ops.NORMS - ops.MEANS_OF_SQUARES and _is_dynamic(node, evidence):
            found.keep([node], _DYNAMIC)
            is_total = op not in ops.MEANS | ops.SOFTMAXES | ops.NORMS and weights is None
            totals += node.outputs if is_total else []
    stream = evidence.calibration.stream
    states = [value for value in evidence.graph.inputs if stream and value.name in stream.growing]
    _keep_derived([*totals, *states], _GROWING, evidence, found)
    if not any(criterion.measure.lets_time_move for criterion in evidence.calibration.judge.criteria):
        _keep_phases(totals, evidence, found)


def keep_counts(evidence: Evidence, found: Findings, sizes: Collection[ir.Node]) -> None:
    """Positions, lengths and class numbers. `sizes` are the nodes that compute from shapes alone."""
    counts = [
        v for v in initializers_of(evidence.source.model) if found.constants.get(name_of(v)) == WHOLE_CONSTANT
    ]
    for node in evidence.nodes:
        result = node.outputs[0]
        if (
            is_float32(result)
            and node.name not in found.followers
            and _makes_counts(node, evidence, node in sizes)
        ):
            counts += [result] if evidence.bounds[result].size > evidence.last_whole else []
    cases, others = evidence.calibration.cases, []
    for value in filter(is_float32, evidence.graph.inputs):
        if _becomes_an_integer(value):
            found.unbounded.add(name_of(value))
        arrays = [x for case in cases if is_float(x := case.feeds[name_of(value)]) and x.size]
        if arrays and all(map(is_whole, arrays)) and (peak := max(map(peak_of, arrays))) > 1:
            is_count = all(map(is_sorted, arrays)) and any(x.size == 1 or np.ptp(x) for x in arrays)
            counts += [value] if is_count else []
            others += [value] if peak * HEADROOM > evidence.last_whole and peak > 255 else []
    _keep_derived(counts, _WHOLE, evidence, found)
    # Such as the samples of a sound: once they are scaled, they are numbers like any others.
    sketches = evidence.ranges.sketches
    whole = spread(
        evidence.graph, others, lambda node, _: is_whole(sketches.get(name_of(node), np.array(0.5)))
    )
    _keep_readers(whole, _WHOLE, evidence, found)


def _becomes_an_integer(value: ir.Value) -> bool:
    """As an id does that is passed as a float."""

    def moves(node: ir.Node) -> bool:
        return op_of(node) in ops.MOVES and is_float32(node.outputs[0])

    types = (node.outputs[0].dtype for node in downstream([value], moves) if op_of(node) == "Cast")
    return any(dtype and dtype.is_integer() and dtype.bitwidth > 8 for dtype in types)


def _makes_counts(node: ir.Node, evidence: Evidence, is_size: bool) -> bool:
    op, peak = op_of(node), evidence.peak(node.outputs[0])
    if op in ops.STEPS:
        return peak * HEADROOM > evidence.last_whole
    if op != "Cast" or not (
        (source := inputs_of(node)[0]).dtype and source.dtype and source.dtype.is_integer()
    ):
        return op == "Range"
    if is_size:
        return peak > evidence.last_whole or _is_dynamic(node, evidence)
    makers = upstream(
        [source], lambda maker: op_of(maker) not in ops.SHAPE_READERS and not is_float32(maker.outputs[0])
    )
    is_counted = any(
        op_of(maker) in ("ArgMax", "ArgMin", "CumSum", "NonZero", "Range", "ReduceSum", "TopK")
        for maker in makers
    )
    is_mask = peak == 1 and evidence.ranges.sketches[name_of(node)].size > 1 and not is_counted
    return not is_mask and not any(map(ops.is_quantized, makers))


def _is_dynamic(node: ir.Node, evidence: Evidence) -> bool:
    return evidence.calibration.fixed_length(node) == math.inf


def _averaging_weights(node: ir.Node, evidence: Evidence) -> ir.Value | None:
    """The operand whose weights sum to one, so that the product is a mean however long the sum is."""
    for index, value in enumerate(inputs_of(node)):
        least, most = evidence.ranges.shares.get((name_of(node), index), (0.0, math.inf))
        is_shown = least > 0.99 and max(evidence.ranges.lengths[name_of(node)]) > 1
        if most < 1.01 and (is_shown or _is_from_softmax(value)):
            return value
    return None


def _keeps_shares(node: ir.Node) -> bool:
    return op_of(node) in (ops.MOVES - ops.SHAPE_READERS) | {"Mul"} and is_float32(node.outputs[0])


def _is_from_softmax(value: ir.Value) -> bool:
    return any(op_of(node) == "Softmax" for node in upstream([value], _keeps_shares))


def _feeds_a_product(node: ir.Node) -> bool:
    return any(op_of(reader) in ops.PRODUCTS for reader in downstream(node.outputs, _keeps_shares))


def _keep_derived(seeds: list[ir.Value], reason: Reason, evidence: Evidence, found: Findings) -> None:
    def stays_unbounded(node: ir.Node, derived: set[ir.Value]) -> bool:
        op, inputs = op_of(node), inputs_of(node)
        if op in ops.BOUNDED or mean_square_behind(node) or (op == "Div" and inputs[1] in derived):
            return False
        is_setting = op in _READ_SETTINGS and inputs[0] not in derived
        return not is_setting and evidence.bounds[node.outputs[0]].size > evidence.last_whole

    _keep_readers(spread(evidence.graph, seeds, stays_unbounded), reason, evidence, found)


def _keep_readers(values: set[ir.Value], reason: Reason, evidence: Evidence, found: Findings) -> None:
    readers = (node for node in evidence.nodes if not values.isdisjoint((*node.inputs, *node.outputs)))
    found.keep(readers, reason)
    found.unbounded |= set(map(name_of, values))


def _keep_phases(totals: list[ir.Value], evidence: Evidence, found: Findings) -> None:
    """An error of a thousandth in a frequency is a whole turn of its phase within seconds."""

    def is_elementwise(node: ir.Node) -> bool:
        return op_of(node) not in ops.PRODUCTS | ops.BOUNDED and is_float32(node.outputs[0])

    angles = (inputs_of(node)[0] for node in evidence.nodes if op_of(node) in ("Cos", "Sin"))
    adders = upstream(angles, is_elementwise)
    makers = upstream((v for v in totals if v.producer() in adders), lambda node: is_float32(node.outputs[0]))
    found.keep(makers, Reason(Cause.FRAGILE, _PHASE))
    for value in (value for node in makers if is_float32(node.outputs[0]) for value in inputs_of(node)):
        if is_float32(value) and value.is_initializer():
            found.constants.setdefault(name_of(value), _PHASE)
