"""Find the outputs that a caller feeds back as inputs: a recurrent state, or a decoder's cache.

No file says which they are. They are told by their shapes, and by the way from one to the other. A wrong
guess costs some time and some 16-bit arithmetic, and a missed one may cost a stream its accuracy.
"""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.arrays import is_float, peak_of
from apex.onnx.graph import is_float32, name_of, op_of, spread, upstream
from apex.onnx.job import Case
from apex.onnx.synthetic import table_rows

_SLOW = 0.5  # of its size, by which a state changes in one step
_CHANCE_LIKENESS = 0.5  # of two names


class State(NamedTuple):
    input: str
    output: str
    axis: int | None  # along which a cache grows
    is_doubtful: bool  # it is the only output, and no name or sample speaks for it


def carries(node: ir.Node, found: object = None) -> bool:
    """Through such nodes a state stays itself, so that what each step rounds off adds up."""
    return op_of(node) not in (ops.PRODUCTS - ops.RECURRENT) | ops.BOUNDED | ops.SHAPE_READERS


def find_states(graph: ir.Graph, cases: Sequence[Case]) -> list[State]:
    states: list[State] = []
    signals = {name_of(value) for value in graph.inputs if _is_signal(value, cases)}
    for (is_sure, *_), state in sorted(_candidates(graph, cases), key=lambda pair: pair[0], reverse=True):
        is_free = all(state.input != other.input and state.output != other.output for other in states)
        if is_free and (is_sure or signals - {state.input}):  # something else has to drive the stream
            states.append(state)
            signals.discard(state.input)
    return states


def _candidates(graph: ir.Graph, cases: Sequence[Case]) -> Iterator[tuple[tuple[float, ...], State]]:
    """Each with what speaks for it, the weightiest first."""
    ways = (_moves, carries, lambda node, found: op_of(node) not in ops.SHAPE_READERS)
    for place, source in enumerate(graph.inputs[::-1]):
        reached: list[set[ir.Value]] = []
        for other_place, result in enumerate(graph.outputs[::-1]):
            names = name_of(source), name_of(result)
            pairs: list[tuple[Any, Any]] = [
                (case.feeds[names[0]], (case.expected or {}).get(names[1])) for case in cases
            ]
            if not (is_float32(source) and pairs and all(is_float(y) and x.ndim == y.ndim for x, y in pairs)):
                continue
            axes = {axis for x, y in pairs for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]}
            if len(axes) > 1 or all(np.array_equal(*pair) for pair in pairs):
                continue
            reached = reached or [spread(graph, [source], way) for way in ways]
            closeness = sum(result in found for found in reached)
            axis = min(axes, default=None)
            if axis is not None and not (closeness == len(ways) and _grows(source, axis, pairs)):
                continue
            is_chained = any(_is_same(x, y) for (_, y), (x, _) in zip(pairs, pairs[1:], strict=False))
            is_named = names[1].startswith(names[0]) or names[1].endswith(names[0])
            is_sure = is_chained or (is_named and len(graph.outputs) > 1)
            is_slow = axis is None and all(peak_of(y - x) < _SLOW * peak_of(x) for x, y in pairs)
            likeness = max(round(difflib.SequenceMatcher(None, *names).ratio(), 1), _CHANCE_LIKENESS)
            if closeness:
                depth = len(upstream([result]))  # the other outputs are computed from the new state
                signs = is_sure, closeness, is_slow, likeness, -depth, -abs(place - other_place), -place
                yield signs, State(*names, axis, not is_sure and axis is None and len(graph.outputs) == 1)


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    """As far as two fp32 runtimes agree."""
    return a.shape == b.shape and peak_of(a - b) <= 1e-4 * peak_of(b)


def _moves(node: ir.Node, found: object) -> bool:
    return op_of(node) in ops.MOVES - ops.SHAPE_READERS


def _grows(value: ir.Value, axis: int, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
    is_fixed = value.shape is not None and isinstance(value.shape[axis], int)
    return not is_fixed and all(x.shape[axis] <= y.shape[axis] for x, y in pairs)


def _is_signal(value: ir.Value, cases: Sequence[Case]) -> bool:
    """Data or tokens: no mask, and no setting such as a sampling rate."""
    arrays = [x for case in cases if isinstance(x := case.feeds[name_of(value)], np.ndarray)]
    if is_float32(value):
        return any(x.size <= 2 or len(np.unique(x)) != 2 for x in arrays)
    return bool(table_rows(value)) or any(len(np.unique(x)) > 2 for x in arrays)
