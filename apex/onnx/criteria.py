"""Choose how each output is judged: as the user says, or by what the graph and the samples show."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.arrays import Arrays, is_float, peak_of
from apex.onnx.bounds import Bounds
from apex.onnx.graph import branch_results, inputs_of, is_float32, name_of, op_of, upstream
from apex.onnx.job import EVERY_OUTPUT, Callbacks, Case, Options
from apex.onnx.measures import (
    COSINE,
    DIFFERENCE,
    LOGITS,
    MEASURES,
    PROBABILITY,
    TOP1,
    Measure,
    Score,
    unmasked,
)
from apex.onnx.norms import is_norm

_ENOUGH = 4  # values, to show an offset
_OFFSET = 2  # times the values' range
_FINEST = 1e-4  # of an offset. A smaller range is taken for a constant.
_VOCABULARY = 256
_LOGIT_SPREADS = (0.1, 30.0)
_ACTIVATIONS = ops.RECTIFIERS | ops.BOUNDED - {"Tanh"}  # some models cap their logits with a tanh
_MOVE_AXES = {"Flatten", "Gather", "GatherND", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_LARGE = 8  # beside a score
_FEW_COLUMNS = 16  # so that each may have a meaning of its own
_MANY_VALUES = 64  # which are not all near zero by chance
_GROSS = 0.2  # an l2 error that no other input makes up for


@dataclass(frozen=True, eq=False)
class Criterion:
    key: str  # the name of its one value, or "metric" for a function of all outputs
    names: tuple[str, ...]
    measure: Measure
    tolerance: float
    axis: int = -1  # of the classes
    function: Callable[[Arrays, Arrays, Arrays], float] | None = None
    is_amount: bool = False  # integers that count as floats
    is_asked_for: bool = False

    def scores(self, case: Case, actual: Arrays) -> list[Score]:
        sides = [{name: side[name] for name in self.names} for side in (case.expected or {}, actual)]
        if self.function:
            return [Score(self.function(case.feeds, *sides))]
        right, given = (
            side[self.key].astype(np.float64) if self.is_amount else side[self.key] for side in sides
        )
        return self.measure.scores(given, right, self.axis)

    def share(self, error: float) -> float:
        """Of the tolerance. Where that is zero, any error is past it, and a larger one is still worse."""
        return (
            error / self.tolerance if self.tolerance else 2 + error / self.measure.tolerance if error else 0.0
        )


def require_outputs(graph: ir.Graph, options: Options) -> None:
    outputs = list(map(name_of, graph.outputs))
    for what, given in (("metric", options.metrics), ("tolerance", options.tolerances)):
        if unknown := sorted(given.keys() - {*outputs, EVERY_OUTPUT}):
            raise ValueError(f"A {what} is given for {unknown[0]!r}, but the model's outputs are {outputs}.")


class Chooser:
    """`usual` is the number format's own measure for floats, if it has one."""

    def __init__(
        self,
        graph: ir.Graph,
        cases: Sequence[Case],
        options: Options,
        callbacks: Callbacks,
        usual: Measure | None,
    ) -> None:
        self._graph, self._cases, self._options, self._usual = graph, cases, options, usual
        self._call, self._bounds = callbacks.metric, Bounds(graph)

    def for_outputs(self, states: Collection[str]) -> list[Criterion]:
        """Of the outputs that could be computed. `states` are those that are fed back."""
        known = [v for v in dict.fromkeys(self._graph.outputs) if self._items(v)]
        named = {v: self._options.metrics[name_of(v)] for v in known if v.name in self._options.metrics}
        rest = [value for value in known if value not in named]
        general = self._options.metrics.get(EVERY_OUTPUT, "")
        if general in MEASURES:  # it is for the outputs that it suits: a voice's sound, and not its lengths
            taken = [value for value in rest if self._takes(value, general)]
            suited = [
                v
                for v in taken
                if v.name not in states and all(map(MEASURES[general].suits, self._arrays(v)))
            ]
            named |= dict.fromkeys(suited or taken, general)
        elif general and rest and len(known) == len(set(self._graph.outputs)):
            return [self._own(EVERY_OUTPUT, rest), *(self._named(*pair) for pair in named.items())]
        return [self._named(v, named[v]) if v in named else self._default(v) for v in known]

    def for_inner(self, value: ir.Value) -> Criterion:
        """For a value that is judged in place of an output."""
        measure = self._usual or _about_offset(self._arrays(value))
        return Criterion(
            name_of(value), (name_of(value),), measure, self._tolerance(EVERY_OUTPUT, measure, False)
        )

    def alternatives(self, output: str) -> Iterable[Criterion]:
        """The measures that suit it, each with the stricter of its tolerance and the user's."""
        value = next(value for value in self._graph.outputs if value.name == output)
        for name, measure in MEASURES.items():
            if self._takes(value, name) and all(map(measure.suits, self._arrays(value))):
                found = self._named(value, name)
                yield dataclasses.replace(found, tolerance=min(found.tolerance, measure.tolerance))

    def _items(self, value: ir.Value) -> list[Any]:
        return [
            case.expected[name_of(value)]
            for case in self._cases
            if case.expected and value.name in case.expected
        ]

    def _arrays(self, value: ir.Value) -> list[np.ndarray]:
        arrays = [array for item in self._items(value) for array in _arrays_in(item) if array.size]
        return [array.astype(np.float64) for array in arrays] if _is_amount(value) else arrays

    def _takes(self, value: ir.Value, name: str) -> bool:
        return name in (DIFFERENCE.name, TOP1.name) or all(map(is_float, self._arrays(value)))

    def _tolerance(self, output: str, measure: Measure, is_asked_for: bool) -> float:
        """A tolerance that comes with a metric is in that one's unit, and loosens no other."""
        given = self._options.tolerances
        general = given.get(EVERY_OUTPUT, measure.tolerance)
        general = general if is_asked_for or not self._options.metrics else min(general, measure.tolerance)
        return given.get(output, general) if output else general

    def _criterion(self, value: ir.Value, measure: Measure, *, is_asked_for: bool = False) -> Criterion:
        name, rank = name_of(value), min((x.ndim for x in self._arrays(value)), default=0)
        axis = _class_axis(value) if measure.name in ("cosine", "logits", "top1") else -1
        axis = axis if -rank <= axis < rank else -1
        if measure is COSINE and (arrays := list(map(np.atleast_1d, self._arrays(value)))):
            axis = axis if any(x.shape[axis] > 1 for x in arrays) else -1
            if all(x.shape[axis] == 1 for x in arrays):
                raise ValueError(
                    f"The output {name!r} has one column, so it has no cosine: change the metric."
                )
        return Criterion(
            name,
            (name,),
            measure,
            self._tolerance(name, measure, is_asked_for),
            axis,
            None,
            _is_amount(value),
            is_asked_for,
        )

    def _own(self, key: str, values: Sequence[ir.Value]) -> Criterion:
        measure = dataclasses.replace(DIFFERENCE, name=self._options.metrics[key])
        tolerance, names = self._tolerance(key, self._usual or measure, True), tuple(map(name_of, values))
        return Criterion(
            key or "metric",
            names,
            measure,
            tolerance,
            function=lambda *x: self._call(key, *x),
            is_asked_for=True,
        )

    def _named(self, value: ir.Value, name: str) -> Criterion:
        if name not in MEASURES:
            return self._own(name_of(value), [value])
        if not self._takes(value, name):
            raise ValueError(
                f"The output {value.name!r} holds no floats, so judge it by top1 and not by {name}."
            )
        return self._criterion(value, MEASURES[name], is_asked_for=True)

    def _default(self, value: ir.Value) -> Criterion:
        arrays = self._arrays(value)
        if is_label(value):
            is_strict = all(map(is_label, self._graph.outputs)) and not self._options.tolerances.keys() & {
                value.name,
                EVERY_OUTPUT,
            }
            found = self._criterion(value, _LABELS)
            return dataclasses.replace(found, tolerance=0.0) if is_strict else found
        if self._usual or not all(map(is_float, arrays)):
            return self._criterion(
                value, _with_small_parts(self._usual, arrays) if self._usual else DIFFERENCE
            )
        if self._is_probability(value, arrays):
            return self._criterion(value, PROBABILITY)
        measure = _about_offset(arrays)
        return self._criterion(value, _with_logits(measure) if _is_logits(value, arrays) else measure)

    def _is_probability(self, value: ir.Value, arrays: Sequence[np.ndarray]) -> bool:
        low, high, _ = self._bounds[value]
        is_shared_out = all(x.ndim and x.shape[-1] > 1 and np.allclose(x.sum(-1), 1, 0, 1e-4) for x in arrays)
        return all(map(PROBABILITY.suits, arrays)) and (
            (low, high) == (0, 1) or (bool(arrays) and is_shared_out)
        )


def _worst_class(actual: np.ndarray, expected: np.ndarray) -> Score:
    """A rare class would vanish in the share of all choices."""
    return DIFFERENCE.compare(*(x.round().astype(np.int64) if is_float(x) else x for x in (actual, expected)))


_LABELS = dataclasses.replace(TOP1, compare=_worst_class, root=0, masked_as=0.0)


def _arrays_in(item: Any) -> list[np.ndarray]:
    if isinstance(item, list):
        return [array for part in item for array in _arrays_in(part)]
    return [] if item is None else [np.array(list(item.values())) if isinstance(item, dict) else item]


def _about_offset(arrays: Sequence[np.ndarray]) -> Measure:
    """`difference`, without an offset that all values share, since over that any error looks small.
    A lone number may be near zero by chance, so it takes its scale from all the samples."""
    ends = np.array([end(kept) for x in arrays if (kept := x[unmasked(x)]).size for end in (np.min, np.max)])
    if not ends.size:
        return DIFFERENCE
    nearest, extent = float(np.clip(0, ends.min(), ends.max())), float(np.ptp(ends))
    has_offset = (
        sum(x.size for x in arrays) >= _ENOUGH and _FINEST * abs(nearest) < extent < abs(nearest) / _OFFSET
    )
    is_table = all(x.ndim in (1, 2) and unmasked(x).all() for x in arrays)
    is_table = is_table and len({x.shape[-1] for x in arrays}) == 1
    if is_table and not has_offset and 1 < arrays[0].shape[-1] <= _FEW_COLUMNS:
        rows = np.vstack(arrays)
        if len(rows) >= _ENOUGH:
            return _by_columns(rows)
    offset = nearest if has_offset else 0.0
    scale = peak_of(ends - offset)

    def compare(actual: np.ndarray, expected: np.ndarray) -> Score:
        if expected.size == 1:
            return Score(
                abs(float(actual.item()) - expected.item()) / (max(scale, abs(expected.item() - offset)) or 1)
            )
        shift = np.where(expected == 0, 0, offset) if offset else 0  # a masked value has become zero
        return DIFFERENCE.compare(actual - shift, expected - shift)

    return dataclasses.replace(DIFFERENCE, compare=compare)


def _by_columns(rows: np.ndarray) -> Measure:
    """`difference` for a few columns, each of which has the offset and the scale that all samples show."""
    nearest, extents = np.clip(0, rows.min(0), rows.max(0)), np.ptp(rows, axis=0)
    sizes = np.abs(nearest)
    offsets = np.where(
        (sizes > _LARGE) & (_FINEST * sizes < extents) & (extents * _LARGE < sizes), nearest, 0
    )
    peaks = np.abs(rows - offsets).max(0)

    def compare(actual: np.ndarray, expected: np.ndarray) -> Score:
        if expected.shape[-1] != len(peaks) or expected.ndim > 2:  # a varied input may have another shape
            return DIFFERENCE.compare(actual, expected)
        # One more row, which is right, keeps a value that is near zero by chance from setting a scale.
        scales = np.minimum(peaks, peak_of(expected - offsets))
        return DIFFERENCE.compare(*(np.vstack([x - offsets, scales]) for x in (actual, expected)))

    return dataclasses.replace(DIFFERENCE, compare=compare)


def _with_logits(measure: Measure) -> Measure:
    """That they are logits is a guess, so the values themselves have to hold as well."""

    def compare(actual: np.ndarray, expected: np.ndarray) -> Score:
        plain = (np.where(expected == LOGITS.masked_as, 0, x) for x in (actual, expected))
        return max(LOGITS.compare(actual, expected), measure.compare(*plain))

    return dataclasses.replace(LOGITS, compare=compare)


def _with_small_parts(measure: Measure, arrays: Sequence[np.ndarray]) -> Measure:
    """In a sum of squares, coordinates hide the errors of scores, and loud inputs those of quiet ones."""
    wholes = [score.whole for x in arrays for score in measure.scores(x, x)]
    typical = sum(wholes) / max(len(wholes), 1)

    def compare(actual: np.ndarray, expected: np.ndarray) -> Score:
        amount, whole = measure.compare(actual, expected)
        if expected.size >= _MANY_VALUES and 0 < whole < typical and amount > _GROSS**2 * whole:
            amount, whole = amount * typical / whole, typical
        for axis in range(expected.ndim):
            others = tuple(other for other in range(expected.ndim) if other != axis)
            is_score = (expected.min(others) >= 0) & (expected.max(others) <= 1)
            if 0 < is_score.sum() < len(is_score) and np.abs(expected).max(others)[~is_score].min() > _LARGE:
                part = measure.compare(*(x.compress(is_score, axis) for x in (actual, expected)))
                amount = max(amount, whole * part.amount / max(part.whole, 1.0))
        return Score(amount, whole)

    return dataclasses.replace(measure, compare=compare)


def last_makers(value: ir.Value) -> set[ir.Node]:
    """The nodes from the last products, norms or softmaxes to the value."""

    def through(node: ir.Node) -> bool:
        return not is_norm(node) and op_of(node) not in ops.PRODUCTS | ops.SOFTMAXES | ops.SHAPE_READERS | {
            "If"
        }

    found = upstream([value], through)
    branching = [(node, index) for node in found if op_of(node) == "If" for index in range(len(node.outputs))]
    results = (
        r
        for node, i in branching
        if _is_read_by(node.outputs[i], value, found)
        for r in branch_results(node, i)
    )
    return found.union(*map(last_makers, results))


def _is_read_by(value: ir.Value, end: ir.Value, nodes: set[ir.Node]) -> bool:
    return value is end or not nodes.isdisjoint(value.consumers())


def _is_logits(value: ir.Value, arrays: Sequence[np.ndarray]) -> bool:
    """A product's scores for some classes, a few units apart: very many, or all far from zero."""
    makers, axis = last_makers(value), _class_axis(value)
    if "LogSoftmax" in map(op_of, makers):
        return True
    products = collections.Counter(node.graph for node in makers if op_of(node) in ops.PRODUCTS)
    if set(products.values()) != {1} or any(map(is_norm, makers)):  # one in each branch
        return False
    if any(op_of(node) in _ACTIVATIONS for node in makers) or all(peak_of(x) < 1.001 for x in arrays):
        return False
    if not arrays or not all(-x.ndim <= axis < x.ndim for x in arrays):
        return False
    rows = [np.ma.array(x, mask=~unmasked(x), dtype=np.float64) for x in arrays]
    spread, offset = (
        np.ma.median(np.ma.concatenate([abs(f(x, axis, keepdims=True)).ravel() for x in rows]))
        for f in (np.ma.std, np.ma.mean)
    )
    is_plausible = _LOGIT_SPREADS[0] < spread < _LOGIT_SPREADS[1]
    return bool(
        is_plausible and (offset > _OFFSET * spread or (arrays[0].shape[axis] >= _VOCABULARY and spread < 10))
    )


def _class_axis(value: ir.Value) -> int:
    """The last, unless the graph shows that it is a softmax's or a convolution's channels."""

    def keeps_axes(node: ir.Node) -> bool:
        is_reshaped = op_of(node) in _MOVE_AXES or not node.attributes.get_int("keepdims", 1)
        return not is_reshaped and op_of(node) not in ops.PRODUCTS | ops.SOFTMAXES and bool(inputs_of(node))

    while (node := value.producer()) and keeps_axes(node):
        value = max(inputs_of(node), key=lambda given: (is_float32(given), given.const_value is None))
    if node and op_of(node) in ops.SOFTMAXES:
        return node.attributes.get_int("axis", -1) if (node.version or 13) >= 13 else -1
    return 1 if node and op_of(node) in ("Conv", "ConvTranspose") else -1


def is_label(value: ir.Value) -> bool:
    """Classes, places or yes and no, also where they have been cast to floats."""
    while (node := value.producer()) and is_float32(value) and op_of(node) in ops.MOVES - {"Concat", "Where"}:
        value = inputs_of(node)[0]
    is_tensor = isinstance(value.type, ir.TensorType) and value.dtype is not None
    return bool(is_tensor and value.dtype and not value.dtype.is_floating_point() and not _is_amount(value))


def _is_amount(value: ir.Value) -> bool:
    """Integers that are rounded floats, as a picture's bytes are, are near each other as classes are not."""

    def moves(node: ir.Node) -> bool:
        return op_of(node) in ops.MOVES - ops.RANKINGS - ops.SHAPE_READERS - {"Cast", "Gather"}

    def moves_floats(node: ir.Node) -> bool:
        return op_of(node) in ops.MOVES and is_float32(node.outputs[0])

    def rounds(node: ir.Node) -> bool:
        if op_of(node) != "Cast":
            return op_of(node) in ("QuantizeLinear", "DynamicQuantizeLinear")
        makers = upstream(inputs_of(node), moves_floats)  # labels that a float table holds are classes still
        return is_float32(node.inputs[0]) and any(
            op_of(maker) not in ops.MOVES and is_float32(maker.outputs[0]) for maker in makers
        )

    is_integer = bool(value.dtype and value.dtype.is_integer() and isinstance(value.type, ir.TensorType))
    return is_integer and any(map(rounds, upstream([value], moves)))
