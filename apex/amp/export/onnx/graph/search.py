"""When the rules leave too much error, find a small set of nodes and weights to keep in fp32.

Rounding does its harm far from where it happens (a later subtraction, a sharp softmax), so the only
judge is the outputs. The search starts from fp32 arithmetic and releases whole groups to 16 bits,
halving each group that costs too much. One culprit among n nodes takes about log2(n) runs. The number
of runs depends on the model's size, never on the clock, so the same inputs give the same file.
"""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Sequence

import onnx_ir as ir

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.hazards import Cause, Hazards, Reason
from apex.amp.export.onnx.graph.values import initializers_of, is_float32, name_of, op_of

Names = frozenset[str]

_FEWEST_RUNS, _MOST_RUNS = 4, 40
_ELEMENT_BUDGET = 1_000_000_000
_ACCURACY = Reason(Cause.ACCURACY, "loses accuracy in 16 bits")


def refine(
    model: ir.Model, hazards: Hazards, tolerance: float, error_with: Callable[[Hazards], float], cost: int
) -> Hazards:
    """`hazards` with what else the tolerance needs; if nothing can meet it, with fp32 arithmetic throughout.

    `cost` is the number of elements that one call of `error_with` reads.
    """
    candidates = [
        node
        for node in model.graph.all_nodes()
        if op_of(node) not in ops.MOVES
        and name_of(node) not in hazards.nodes
        and any(map(is_float32, node.inputs))
    ]
    order = [name_of(node) for node in candidates]
    nodes = frozenset(order)
    products = frozenset(name_of(node) for node in candidates if op_of(node) in ops.PRODUCTS)
    runs = max(_FEWEST_RUNS, _ELEMENT_BUDGET // max(cost, 1))

    def keeping(kept_nodes: Names, kept_weights: Names) -> Hazards:
        return dataclasses.replace(
            hazards,
            nodes=hazards.nodes | dict.fromkeys(kept_nodes, _ACCURACY),
            constants=hazards.constants | dict.fromkeys(sorted(kept_weights), _ACCURACY.text),
        )

    error = functools.cache(lambda kept_nodes, kept_weights: error_with(keeping(kept_nodes, kept_weights)))
    weights: Names = frozenset()
    if error(nodes, weights) > tolerance:
        sizes = _weight_sizes(model, hazards)
        weights = _needed(
            sorted(sizes, key=sizes.__getitem__),
            lambda kept: error(nodes, kept) <= tolerance / 2,
            lambda kept, done: done >= runs and 50 * sum(map(sizes.__getitem__, kept)) <= sum(sizes.values()),
        )
        # Beyond this it is no 16-bit file, and the caller should hear that the tolerance is too tight.
        if 2 * sum(map(sizes.__getitem__, weights)) > sum(sizes.values()):
            return keeping(nodes, frozenset())

    def is_accurate(kept: Names) -> bool:
        # Half of what the weights leave is spent here; the other half is the margin for unseen inputs.
        return error(kept, weights) <= (error(nodes, weights) + tolerance) / 2

    if is_accurate(nodes - products):
        order = [name for name in order if name not in products]
    needed = _needed(
        order, is_accurate, lambda kept, done: done >= runs and 4 * len(kept & products) <= len(products)
    )
    return keeping(needed, weights)


def _weight_sizes(model: ir.Model, hazards: Hazards) -> dict[str, int]:
    decided = hazards.literals | hazards.constants.keys()
    return {
        name_of(value): value.const_value.size
        for value in initializers_of(model)
        if is_float32(value) and value.const_value is not None and name_of(value) not in decided
    }


def _needed(
    names: Sequence[str], is_accurate: Callable[[Names], bool], is_enough: Callable[[Names, int], bool]
) -> Names:
    """A subset of `names` that is accurate, given that the whole is and the empty set is not.

    The later half of a group is released first, as early errors have more layers to grow in.
    `is_enough` takes the subset so far and the number of runs made.
    """
    kept = frozenset(names)
    tried: set[Names] = {frozenset()}
    groups = deque([names])
    while groups and len(tried) <= _MOST_RUNS and not is_enough(kept, len(tried) - 1):
        group = groups.popleft()
        rest = kept.difference(group)
        if rest not in tried and is_accurate(rest):
            kept = rest
        elif len(group) > 1:
            groups += (group[len(group) // 2 :], group[: len(group) // 2])
        tried.add(rest)
    return kept
