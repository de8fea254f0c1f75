"""Where a fill such as finfo.min only hides scores from a softmax, a milder one that fits does as well."""

import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.formats.half.findings import HEADROOM, LITERAL_SIZE, Evidence, Findings
from apex.onnx.graph import downstream, inputs_of, is_float32, name_of, op_of, size_of, upstream

_CARRY_MASKS = (ops.MOVES - ops.SHAPE_READERS) | {"Add", "Mul"}


def admit(fills: list[ir.Value], evidence: Evidence, found: Findings) -> None:
    ranges, peaks, limit = evidence.ranges, evidence.peaks, evidence.largest
    # Where a whole row is masked, the fill must swallow the scores, as it does in fp32.
    if ranges.masks_whole_rows or not evidence.calibration.sample_count:
        return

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
        or any(node.name not in ranges.ran for node in carriers)
        or any(value.is_graph_output() for value in masked)
        or any(peaks.get(name_of(value), 0.0) * HEADROOM > limit for _, value in others)
        or any(op_of(node) == "Mul" and switches[value] is None for node, value in others)
    ):
        return
    found.fills = set(map(name_of, fills))
    found.followers |= set(map(name_of, carriers.union(*filter(None, switches.values()))))
    found.literals |= {name_of(value) for value in fills if 0 < size_of(value) <= LITERAL_SIZE}
    for name in map(name_of, masked):
        found.constants.pop(name, None)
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
