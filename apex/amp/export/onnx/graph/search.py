"""When the rules leave too much error, find a small set of nodes and weights to keep in fp32.

Rounding does its harm far from where it happens (a later subtraction, a sharp softmax), so the only
judge is the outputs. The search starts from fp32 arithmetic and releases whole groups to 16 bits,
halving each group that costs too much. A few culprits among n nodes take O(log n) runs each.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.hazards import Cause, Hazards, Reason
from apex.amp.export.onnx.graph.values import initializers_of, is_float32, name_of, op_of

_RUNS_PER_STAGE = 32
_ACCURACY = Reason(Cause.ACCURACY, "loses accuracy in 16 bits")


def refine(
    model: ir.Model, hazards: Hazards, tolerance: float, error_with: Callable[[Hazards], float]
) -> Hazards:
    """`hazards` with what else the tolerance needs. If nothing can meet it, the most accurate choice."""
    nodes = [
        node
        for node in model.graph.all_nodes()
        if op_of(node) not in ops.MOVES
        and name_of(node) not in hazards.nodes
        and any(map(is_float32, node.inputs))
    ]
    kept_nodes = set(map(name_of, nodes))
    sizes = {
        name_of(value): value.const_value.size
        for value in initializers_of(model)
        if is_float32(value)
        and value.const_value is not None
        and name_of(value) not in hazards.literals
        and name_of(value) not in hazards.constants
    }

    def keeping(node_names: Collection[str], weights: Collection[str]) -> Hazards:
        return dataclasses.replace(
            hazards,
            nodes=hazards.nodes | dict.fromkeys(node_names, _ACCURACY),
            constants=hazards.constants | dict.fromkeys(weights, _ACCURACY.text),
        )

    kept_weights: set[str] = set()
    floor = error_with(keeping(kept_nodes, ()))
    if floor > tolerance:
        largest_first = sorted(sizes, key=lambda name: -sizes[name])
        needed = _release(
            set(sizes), largest_first, lambda kept: error_with(keeping(kept_nodes, kept)) <= tolerance / 2
        )
        # Beyond this the file is not a 16-bit file, and the caller should hear that the tolerance is too tight.
        if 2 * sum(sizes[name] for name in needed) > sum(sizes.values()):
            return keeping(kept_nodes, ())
        kept_weights = needed
        floor = error_with(keeping(kept_nodes, kept_weights))

    def is_accurate(kept: set[str]) -> bool:
        # Half of what the weights leave is spent here; the other half is the margin for unseen inputs.
        return error_with(keeping(kept, kept_weights)) <= (floor + tolerance) / 2

    for products in (True, False):
        stage = [name_of(node) for node in nodes if (op_of(node) in ops.PRODUCTS) == products]
        kept_nodes = _release(kept_nodes, stage, is_accurate)
    return keeping(kept_nodes, kept_weights)


def _release(kept: set[str], candidates: Sequence[str], is_accurate: Callable[[set[str]], bool]) -> set[str]:
    """What remains of `kept` after dropping as many of the candidates as accuracy and the budget allow."""
    groups = deque([candidates] if candidates else [])
    for _ in range(_RUNS_PER_STAGE):
        if not groups:
            break
        group = groups.popleft()
        if is_accurate(kept.difference(group)):
            kept = kept.difference(group)
        elif len(group) > 1:
            groups += (group[: len(group) // 2], group[len(group) // 2 :])
    return kept
