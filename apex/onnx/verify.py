"""Judge a model's outputs against the right ones, and say where a failure begins."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.graph import inputs_of, is_float32, name_of, nodes_in, op_of, peak_of, reads_of, upstream
from apex.onnx.job import Arrays, Case, Job, Metric, VerificationError
from apex.onnx.ops import MASK_FILL

# Masked logits hold values like finfo.min. As the scale of an output they would hide every error.
_MASKED = 1e30
# Milder fills are known by being alike and this far from the rest.
_FILL_GAP = 100
# Rows or columns that are this much smaller than all larger ones are a part of their own.
_SCALE_GAP = 8
_MANY = 16
_DEAD = 1e-5
_DEVIATIONS = 2.8  # the 97.5% prediction bound from six samples
_WIDEST_SPREAD = 4  # beyond this, some samples are merely harmless
_SKETCH_SIZE = 4096
_NOISE = 1e-5
_FP32_ADVICE = "Even the fp32 graph differs this much: raise `tolerance`."
_NOISE_ADVICE = "It is all but zero, so rounding noise is its whole size: leave it out, or pass other inputs."
TRACING_ADVICE = (
    "Precision is not the cause: the fp32 graph does the same. Tracing has probably fixed a size, a branch "
    "or a Python number at its value for the example; torch's TracerWarnings point at such lines. "
    "If the model never gets such an input, pass real ones in `samples`."
)


def error_of(actual: Any, expected: Any) -> float:
    """For floats, the largest difference over the largest expected value, in the worst part of the array.
    For anything else, the share that differs, in the worst class."""
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        actual, expected = np.array([actual[key] for key in expected]), np.array(list(expected.values()))
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return max(map(error_of, actual, expected), default=0.0)
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return 0.0 if actual is None and expected is None else math.inf
    if actual.size == expected.size == 0:
        return 0.0
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return _class_error(actual, expected)
    if not (expected.min() > MASK_FILL and expected.max() < _MASKED):
        ordinary = _unmasked(expected)
        if not np.allclose(actual[~ordinary], expected[~ordinary], rtol=1e-2, atol=0, equal_nan=True):
            return math.inf
        actual, expected = np.where(ordinary, actual, 0), np.where(ordinary, expected, 0)
    with np.errstate(over="ignore", invalid="ignore"):
        differences, sizes = np.abs(actual - expected), np.abs(expected)
    whole = float(differences.max()) / (float(sizes.max()) or 1.0)
    if not math.isfinite(whole):
        return math.inf
    return max(
        [
            whole,
            *(_part_error(differences, sizes, axis) for axis in range(sizes.ndim) if sizes.shape[axis] > 1),
        ]
    )


def _part_error(differences: np.ndarray, sizes: np.ndarray, axis: int) -> float:
    """The slices along `axis` are sorted by scale, and each run between two gaps is judged by its own.

    A few that differ widely are columns with a meaning each, and are judged one by one.
    """
    others = tuple(other for other in range(sizes.ndim) if other != axis)
    peaks = sizes.max(others).astype(np.float64)
    # Small values count as scores, of scale 1: they may be near zero by chance, or a few dead units.
    # Only many slices that are small throughout have a finer scale of their own.
    unit = min(peaks.max(), 1.0) or 1.0
    is_fine = (peaks * _SCALE_GAP < unit) & (peaks > unit * _DEAD) & (sizes.mean(others) * _SCALE_GAP > peaks)
    is_fine &= _MANY * is_fine.sum() >= len(peaks) and sizes.size >= _MANY * len(peaks)
    scales = np.where(is_fine, peaks, np.maximum(peaks, unit))
    order = np.argsort(scales)
    scales, errors = scales[order], differences.max(others)[order]
    if len(scales) <= _MANY and scales[-1] > _SCALE_GAP * scales[0]:
        return float((errors / scales).max())
    starts = np.flatnonzero(np.r_[True, scales[1:] > _SCALE_GAP * scales[:-1]])
    return float((np.maximum.reduceat(errors, starts) / np.maximum.reduceat(scales, starts)).max())


def _class_error(actual: np.ndarray, expected: np.ndarray) -> float:
    wrong = actual != expected
    if not wrong.any():
        return 0.0
    classes, index = np.unique(np.concatenate([expected.ravel(), actual[wrong]]), return_inverse=True)
    right, given = index[: expected.size], index[expected.size :]
    members, missed, added = (
        np.bincount(x, minlength=len(classes)) for x in (right, right[wrong.ravel()], given)
    )
    return min(float((np.maximum(missed, added) / np.maximum(members, 1)).max()), 1.0)


def _unmasked(values: np.ndarray) -> np.ndarray:
    ordinary = np.abs(values) < _MASKED
    low = ordinary & (values <= MASK_FILL)
    fills, rest = values[low], values[ordinary & ~low]
    is_fill = fills.size and rest.size and fills.max() <= min(0.99 * fills.min(), -_FILL_GAP * peak_of(rest))
    return ordinary & ~low if is_fill else ordinary


def sketch(array: np.ndarray) -> np.ndarray:
    """An evenly spaced few of the elements."""
    return array.reshape(-1)[:: (array.size // _SKETCH_SIZE) | 1].copy()


@dataclass
class Errors:
    judged: dict[str, float] = field(default_factory=dict)
    # Outputs behind a ranking that chose otherwise. Its scores are judged in their place.
    reordered: dict[str, float] = field(default_factory=dict)

    @property
    def worst(self) -> float:
        return max(self.judged.values(), default=0.0)


def projected(results: Iterable[Errors]) -> float:
    """What one other input in forty may reach, taking the errors to be log-normal."""
    errors = [result.worst for result in results if result.worst > 0]
    if len(errors) < 2 or math.inf in errors:
        return max(errors, default=0.0)
    logs = list(map(math.log, errors))
    likely = statistics.fmean(logs) + _DEVIATIONS * statistics.stdev(logs)
    return max(*errors, math.exp(min(likely, max(logs) + math.log(_WIDEST_SPREAD))))


class Judge:
    def __init__(self, job: Job, fp32: ir.Model, metric: Metric | None) -> None:
        self._job, self._metric, self._tolerance = job, metric, job.options.tolerance
        self.outputs = {name_of(value): value for value in fp32.graph.outputs}
        self._behind = {name: upstream([value]) for name, value in self.outputs.items()}
        self._random = {node for node in fp32.graph if any(map(ops.is_random, nodes_in(node)))}
        self.random_outputs = [
            name for name, nodes in self._behind.items() if nodes & self._random and not metric
        ]
        self._amounts = {name for name, value in self.outputs.items() if _is_amount(value)}
        rankings = (node for node in fp32.graph if not metric and _ranking_in(node))
        self._scores = {node: scores for node in rankings if (scores := _scores_of(node))}
        self._earlier = {node: upstream(reads_of(node)) & self._scores.keys() for node in self._scores}
        # What a run has to give beside the outputs.
        self.watched = {
            name_of(v) for node, scores in self._scores.items() for v in (*scores, *_picks_of(node))
        }

    def errors(self, actual: Arrays, case: Case) -> Errors:
        expected = case.expected or {}
        names = [name for name in self.outputs if name in expected]
        if any(name not in actual for name in names):
            return Errors(dict.fromkeys(names, math.inf))
        if self._metric:
            sides = ({name: side[name] for name in names} for side in (expected, actual))
            return Errors(
                {"metric": self._metric(case.feeds, *sides)} if len(names) == len(self.outputs) else {}
            )
        errors, changed = Errors(), set()
        for node, scores in self._scores.items():
            picks = [name for name in map(name_of, _picks_of(node)) if name in expected]
            if not all(np.array_equal(actual.get(name, ()), expected[name]) for name in picks):
                changed.add(node)
                if not (self._earlier[node] & changed or upstream(scores) & self._random):
                    seen = [name for name in map(name_of, scores) if name in actual and name in expected]
                    errors.judged |= {name: _score_error(actual[name], expected[name]) for name in seen}
        for name in names:
            if name in self.random_outputs:
                if _is_finite(expected[name]) and not _is_finite(actual[name]):
                    errors.judged[name] = math.inf
                continue
            pair = actual[name], expected[name]
            error = (
                error_of(*(x.astype(np.float64) for x in pair)) if name in self._amounts else error_of(*pair)
            )
            (errors.reordered if self._behind[name] & changed else errors.judged)[name] = error
        return errors

    def ranking_behind(self, output: str) -> str | None:
        found = (_ranking_in(node) for node in self._behind.get(output, ()) if node in self._scores)
        return max(filter(None, found), key=lambda op: (op in ops.ORDERINGS, op), default=None)

    def blame_export(self, actual: Arrays, case: Case, errors: Errors) -> VerificationError:
        """For an fp32 graph that does not give the PyTorch model's outputs."""
        output = max(errors.judged, key=errors.judged.__getitem__)
        message = self._excess(output, errors.worst, case)
        advice = TRACING_ADVICE if errors.worst > 1e-4 else _FP32_ADVICE
        if output not in self.outputs:
            return self.failure(message, None, advice)
        given, expected = np.asarray(actual[output]), (case.expected or {})[output]
        if given.shape != expected.shape:
            message = f"On {case.label}, output {output!r} has shape {given.shape}, not {expected.shape}."
        elif expected.dtype.kind == "f" and max(peak_of(expected), peak_of(given)) < _NOISE:
            advice = _NOISE_ADVICE
        return self.failure(message, self.outputs[output].producer(), advice, output)

    def blame_rounding(
        self, case: Case, errors: Mapping[str, float], strays: Mapping[ir.Node, float], advice: str
    ) -> VerificationError:
        """Names the first node whose result strays from the fp32 graph's."""
        output = max(errors, key=errors.__getitem__)
        behind = self._behind.get(output, strays)
        node = next(
            (node for node, error in strays.items() if error > self._tolerance and node in behind), None
        )
        if output in self.outputs:
            node = node or self.outputs[output].producer()
        message = self._excess(output, errors[output], case)
        return self.failure(message, node, advice, output if output in self.outputs else None)

    def failure(
        self, message: str, node: ir.Node | None, advice: str, output: str | None = None
    ) -> VerificationError:
        if ranking := output and self.ranking_behind(output):
            advice += (
                f" This output passes through {ranking}, where any rounding can reorder close scores: judge "
                "it by a `metric` of your own."
            )
        if node is None:
            return VerificationError(f"{message} {advice}", output=output)
        place, module = f"It first shows at node {node.name!r} ({op_of(node)})", None
        if self._job.origin:
            module = self._job.origin.modules.get(name_of(node), "")
            place += f" in module {module!r}" if module else " in the model's own forward"
        return VerificationError(f"{message} {place}. {advice}", node=node.name, module=module, output=output)

    def _excess(self, name: str, error: float, case: Case) -> str:
        subject = (
            f"output {name!r}"
            if name in self.outputs
            else "the metric"
            if self._metric
            else f"the score {name!r}"
        )
        if error == math.inf:
            return f"On {case.label}, {subject} differs from the fp32 model in shape, inf or NaN."
        limit = f"the tolerance is {self._tolerance:g}"
        return f"On {case.label}, {subject} differs from the fp32 model by {error:.2g}, and {limit}."


def _ranking_in(node: ir.Node) -> str | None:
    return next((op for op in map(op_of, nodes_in(node)) if op in ops.RANKINGS), None)


def _picks_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if not is_float32(value)] or list(node.outputs)


def _scores_of(node: ir.Node) -> list[ir.Value]:
    """The computed floats by which the node chooses, also where it only sees how they compare."""

    def compares(node: ir.Node) -> bool:
        return not is_float32(node.outputs[0]) and op_of(node) not in ops.SHAPE_READERS | ops.RANKINGS

    readers = (node, *filter(compares, upstream(reads_of(node), compares)))
    read = {value for reader in readers for value in reads_of(reader)}
    return sorted((v for v in read if is_float32(v) and v.producer() and v.graph is node.graph), key=name_of)


def _score_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """An offset changes no order, so it must not count as the scores' scale."""
    finite = expected[np.isfinite(expected)]
    offset = np.clip(0, finite.min(), finite.max()) if finite.size > 1 else 0
    return error_of(actual - offset, expected - offset)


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


def _is_finite(item: Any) -> bool:
    return not (isinstance(item, np.ndarray) and item.dtype.kind == "f") or bool(np.isfinite(item).all())


def is_vacuous(item: Any) -> bool:
    """Empty or all NaN, and so no evidence."""
    if not isinstance(item, np.ndarray):
        return False
    return not item.size or (item.dtype.kind == "f" and bool(np.isnan(item).all()))
