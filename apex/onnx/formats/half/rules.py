"""Find what must stay in fp32 before any trial is run. Each rule adds to the findings, with its reason.

Attention masks and written-out layer norms would break these rules. They are recognised and stay in 16 bits
where that is safe, since runtimes fuse attention only when no Cast interrupts it.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.arrays import MASK_FILL, is_whole, peak_of
from apex.onnx.formats.half import exact, growth, layer_norms, masks
from apex.onnx.formats.half.findings import HEADROOM, LITERAL_SIZE, Evidence, Findings
from apex.onnx.formats.reasons import UNREACHED, Cause, Reason
from apex.onnx.graph import initializers_of, inputs_of, is_float32, name_of, op_of, read, size_of, upstream
from apex.onnx.norms import layer_norms as written_out_norms

_SPIKE_HEADROOM = 4  # a spike is estimated for one neuron, and several may fire together
_LARGEST_WIDTH = 2048  # fp16 holds every integer up to this
_HAVE_BIAS = ops.NORMS | {"BatchNormalization", "Conv", "ConvTranspose", "Gemm"}
_UNBOUNDED = Reason(Cause.NO_EVIDENCE, "without samples, nothing bounds its values")


def apply_rules(evidence: Evidence) -> Findings:
    found, nodes = Findings(), evidence.nodes
    norms = written_out_norms(nodes)
    in_safe_norm = {node for chain in norms if layer_norms.is_safe(chain, evidence) for node in chain}
    found.bounded = {name_of(chain[-2]) for chain in norms}
    sizes = _computed_from_sizes(nodes)
    scales = sizes & upstream((n.outputs[0] for n in sizes if op_of(n) == "Sqrt"), sizes.__contains__)
    if all(evidence.peak(node.outputs[0]) <= _LARGEST_WIDTH for node in scales):
        found.followers = set(map(name_of, scales))
    masks.admit(_sort_constants(evidence, found, in_safe_norm), evidence, found)
    growth.keep_sums(evidence, found, in_safe_norm)
    growth.keep_counts(evidence, found, sizes)
    exact.keep_feeders(evidence, found)
    exact.keep_states(evidence, found)
    exact.keep_heads(evidence, found)
    for node in nodes:
        for reason in _asked_or_constant(node, evidence, found):
            found.keep([node], reason)
        if op_of(node) not in ops.MOVES and node not in sizes:
            fragile = () if node in in_safe_norm else _fragile(node)
            for reason in (
                *_out_of_range(node, evidence),
                *_unproven(node, evidence),
                *_unsupported(node, evidence),
                *fragile,
            ):
                found.keep([node], reason)
    found.spikes = [
        n for n in nodes if evidence.ranges.risks[name_of(n)] * _SPIKE_HEADROOM > evidence.largest
    ]
    layer_norms.keep_whole(norms, found)
    return found


def _sort_constants(evidence: Evidence, found: Findings, in_safe_norm: set[ir.Node]) -> list[ir.Value]:
    """Notes the literals, and the constants that do not fit. Returns those that may be a mask's fill."""
    fills = []
    for value, array in _constants(evidence.source.model):
        name, peak = name_of(value), peak_of(array)
        if value.is_initializer() and name not in evidence.source.weights and array.size <= LITERAL_SIZE:
            found.literals.add(name)
        if array.size and array.min() <= MASK_FILL and peak_of(array[array > MASK_FILL]) <= 1:
            fills.append(value)
        # A bias that training has left near zero must not drag its layer to fp32, nor a safe norm's epsilon.
        may_vanish = all(
            node in in_safe_norm
            or (index >= 2 and op_of(node) in _HAVE_BIAS)
            or (op_of(node) == "Add" and array.size > 1 and array.min() <= 0)
            for node, index in value.uses()
        )
        if peak > evidence.largest or (0 < peak < evidence.smallest and not may_vanish):
            found.constants[name] = f"holds {peak:.3g}"
        elif peak > evidence.last_whole and _loses_whole_numbers(array, evidence):
            found.constants[name] = growth.WHOLE_CONSTANT
        elif any(map(ops.is_quantized, value.consumers())):
            found.constants[name] = "is a quantisation scale"
    return fills


def _constants(model: ir.Model) -> Iterator[tuple[ir.Value, np.ndarray]]:
    for value in filter(is_float32, initializers_of(model)):
        yield value, read(value.const_value)
    for node in model.graph.all_nodes():
        if op_of(node) == "ConstantOfShape" and "value" in node.attributes and is_float32(node.outputs[0]):
            yield node.outputs[0], node.attributes["value"].as_tensor().numpy()


def _loses_whole_numbers(table: np.ndarray, evidence: Evidence) -> bool:
    """They may be one column of it."""
    large = table[np.abs(table) > evidence.last_whole]
    is_changed = not np.array_equal(large, large.astype(evidence.dtype.numpy()).astype(table.dtype))
    return bool(is_changed and table.min() > MASK_FILL and is_whole(large))


def _asked_or_constant(node: ir.Node, evidence: Evidence, found: Findings) -> Iterator[Reason]:
    source = evidence.source
    if node.name in source.kept:
        yield Reason(Cause.REQUESTED, source.kept[name_of(node)])
    for value in (*filter(ir.Value.is_initializer, inputs_of(node)), *node.outputs):
        if why := found.constants.get(name_of(value)):
            yield Reason(
                Cause.CONSTANT, f"{'a weight' if value.name in source.weights else 'a constant'} {why}"
            )


def _out_of_range(node: ir.Node, evidence: Evidence) -> Iterator[Reason]:
    taken, given = (list(map(evidence.peak, side)) for side in (inputs_of(node), node.outputs))
    peak, limit = max(taken + given), evidence.largest
    # What a mask reaches is told better by the rule on constants, which also holds for other inputs.
    cause = Cause.RANGE if peak < 1e30 else Cause.CONSTANT
    if peak * HEADROOM > limit:
        yield Reason(cause, f"{'values reach' if cause is Cause.RANGE else 'a mask holds'} {peak:.3g}", peak)
    if 0 < (least := min(filter(None, taken + given), default=0.0)) < evidence.smallest:
        yield Reason(Cause.RANGE, f"values are as small as {least:.3g}")
    # Runtimes differ in whether they widen what these two compute inside.
    if op_of(node) in ops.NORMS and taken[0] ** 2 > limit:
        yield Reason(Cause.FRAGILE, f"squares values up to {taken[0]:.3g}", taken[0])
    if ops.is_attention(node) and (scores := taken[0] * max(taken[:2])) * HEADROOM > limit:
        yield Reason(Cause.RANGE, f"scores may reach {scores:.3g}", scores)
    if (risk := evidence.ranges.risks[name_of(node)]) * _SPIKE_HEADROOM > limit:
        yield Reason(Cause.SPIKE, f"rare inputs may reach {risk:.3g}", risk)


def _unproven(node: ir.Node, evidence: Evidence) -> Iterator[Reason]:
    if not evidence.calibration.sample_count:
        sizes = [evidence.bounds[value].size for value in (*node.inputs, *node.outputs) if is_float32(value)]
        size, op = max(sizes, default=0.0), op_of(node)
        if op in ops.MEANS or op in ops.SOFTMAXES:  # the sum inside
            size = max(
                size,
                (size if op in ops.MEANS else 1) * max(evidence.ranges.lengths[name_of(node)], default=1),
            )
        if size * (size if op in ops.NORMS or ops.is_attention(node) else 1) > evidence.largest:
            yield _UNBOUNDED
    if node.name not in evidence.ranges.reached:
        yield UNREACHED


def _unsupported(node: ir.Node, evidence: Evidence) -> Iterator[Reason]:
    op, opsets = op_of(node), evidence.source.model.opset_imports
    if op in ops.PRODUCTS and ops.half_slots(node, opsets, evidence.dtype) is None:
        yield Reason(Cause.UNSUPPORTED, f"no 16-bit {op} in opset {opsets['']}")
    if op in ops.PRODUCTS and any(map(ops.is_quantized, node.predecessors())):
        yield Reason(Cause.UNSUPPORTED, "runtimes compute it in integers")


def _fragile(node: ir.Node) -> Iterator[Reason]:
    if (op := op_of(node)) in ops.FRAGILE:
        yield Reason(Cause.FRAGILE, f"{op} {ops.FRAGILE[op]}")
    if op.startswith("Scatter") and node.attributes.get_string("reduction", "none") != "none":
        yield Reason(Cause.FRAGILE, f"{op} accumulates")
    if op == "Mul" and node.inputs[0] is node.inputs[1]:
        yield Reason(Cause.FRAGILE, "a square magnifies its input")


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
