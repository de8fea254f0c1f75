"""Judge a model's outputs against the right ones."""

import collections
import math
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.arrays import Arrays
from apex.onnx.criteria import Chooser, Criterion, is_label
from apex.onnx.graph import is_float32, name_of, nodes_in, op_of, reads_of, upstream
from apex.onnx.job import Case
from apex.onnx.measures import TOP1, Score

_DEVIATIONS = 2.8  # the 97.5% prediction bound from six samples
ENOUGH_CASES = 5  # to tell a spread, or an odd one
_WIDEST_SPREAD = 4  # beyond this, some samples are merely harmless


@dataclass
class Errors:
    """Of one input, or of one stream."""

    case: Case  # of a stream, the worst step
    scores: dict[Criterion, list[Score]] = field(default_factory=dict)
    # Outputs past their tolerance behind a ranking that chose otherwise. Its scores are judged instead.
    reordered: set[Criterion] = field(default_factory=set)
    is_stream: bool = False

    @property
    def share(self) -> float:
        """Of the tolerance, by the measures that judge each input by itself."""
        own = (c for c in self.scores if self.is_stream or not c.measure.root)
        return max((c.share(c.measure.total(self.scores[c])) for c in own), default=0.0)


def totals(results: Iterable[Errors]) -> dict[Criterion, float]:
    """The errors of all inputs together. A stream, with its many steps, counts by itself."""
    groups: dict[tuple[Criterion, bool], list[Score]] = collections.defaultdict(list)
    for errors in results:
        for criterion, scores in errors.scores.items():
            groups[criterion, errors.is_stream] += scores
    found: dict[Criterion, float] = {}
    for (criterion, _), scores in groups.items():
        found[criterion] = max(found.get(criterion, 0.0), criterion.measure.total(scores))
    return found


def worst_share(results: Iterable[Errors], *, pooled_only: bool = False) -> float:
    """1 is the tolerance."""
    found = totals(results).items()
    return max((c.share(error) for c, error in found if c.measure.root or not pooled_only), default=0.0)


def projected(results: Iterable[Errors]) -> float:
    """The share that one other input in forty may reach, taking the errors to be log-normal."""
    shares = [errors.share for errors in results if errors.share > 0 and not errors.is_stream]
    if len(shares) < 2 or math.inf in shares:
        return max(shares, default=0.0)
    logs = list(map(math.log, shares))
    likely = statistics.fmean(logs) + _DEVIATIONS * statistics.stdev(logs)
    widest = _WIDEST_SPREAD if len(shares) >= ENOUGH_CASES else _WIDEST_SPREAD / 2
    return max(*shares, math.exp(min(likely, max(logs) + math.log(widest))))


class Rankings:
    """The nodes that choose among scores. In a file that gives only labels, so does whatever makes those."""

    def __init__(self, graph: ir.Graph) -> None:
        self.gives_only_labels = all(map(is_label, graph.outputs))
        self.behind = {name_of(value): upstream([value]) for value in graph.outputs}
        # A duration that is rounded the other way shifts every draw after it.
        sizes = (value for node in graph if ops.is_random(node) for value in reads_of(node))
        self.steps = {node for node in upstream(sizes) if op_of(node) in ops.STEPS}
        nodes = [node for node in graph if _ranking_in(node) or node in self.steps]
        nodes += upstream(graph.outputs, lambda _: False) - set(nodes) if self.gives_only_labels else []
        self.scores = {node: scores for node in graph if node in nodes and (scores := _scores_of(node))}
        self._earlier = {node: upstream(reads_of(node)) & self.scores.keys() for node in self.scores}
        self.watched = {
            name_of(v) for node, scores in self.scores.items() for v in (*scores, *_picks_of(node))
        }

    def changed(self, actual: Arrays, expected: Arrays) -> set[ir.Node]:
        def agrees(name: str) -> bool:
            return name not in expected or np.array_equal(actual.get(name, ()), expected[name])

        return {node for node in self.scores if not all(map(agrees, map(name_of, _picks_of(node))))}

    def telling_scores(self, changed: set[ir.Node]) -> list[ir.Value]:
        """Those that show what the outputs do not. Labels that stay the same on a few inputs prove little."""
        nodes = (node for node in self.scores if node in changed or self.gives_only_labels)
        return [value for node in nodes if not self._earlier[node] & changed for value in self.scores[node]]

    def before(self, output: str) -> str | None:
        """The operator of a ranking that the output passes through."""
        found = (_ranking_in(node) for node in self.behind.get(output, ()) if node in self.scores)
        return max(filter(None, found), key=lambda op: (op in ops.ORDERINGS, op), default=None)


class Judge:
    """`inner` are the values that stand for the outputs which cannot be computed, and `states` the
    outputs that are fed back."""

    def __init__(
        self, chooser: Chooser, rankings: Rankings, inner: Collection[ir.Value], states: Collection[str]
    ) -> None:
        self.chooser, self.rankings, self.criteria = chooser, rankings, chooser.for_outputs(states)
        self._inner = [chooser.for_inner(value) for value in inner]
        self._of_scores = {v: chooser.for_inner(v) for scores in rankings.scores.values() for v in scores}
        # What a run has to give beside the outputs.
        self.watched = rankings.watched | set(map(name_of, inner))

    def errors(self, actual: Arrays, case: Case) -> Errors:
        errors, expected = Errors(case), case.expected or {}
        changed, needs_scores = self.rankings.changed(actual, expected), False
        for criterion in (c for c in self.criteria if set(c.names) <= expected.keys()):
            scores = (
                criterion.scores(case, actual) if set(criterion.names) <= actual.keys() else [Score(math.inf)]
            )
            is_past = criterion.share(criterion.measure.total(scores)) > 1
            if criterion.function or (criterion.is_asked_for and criterion.measure is TOP1):
                errors.scores[criterion] = scores
            elif self.rankings.gives_only_labels:
                needs_scores = True
                errors.scores |= {criterion: scores} if case.is_real or not changed else {}
            elif self.rankings.behind[criterion.key] & self._excuses(criterion, changed, is_past):
                needs_scores = True
                errors.reordered.add(criterion)
            else:
                errors.scores[criterion] = scores
        telling = [self._of_scores[value] for value in self.rankings.telling_scores(changed)]
        for criterion in (*self._inner, *(telling if needs_scores else ())):
            if criterion.key in actual and criterion.key in expected:
                errors.scores[criterion] = criterion.scores(case, actual)
        return errors

    def _excuses(self, criterion: Criterion, changed: set[ir.Node], is_past: bool) -> set[ir.Node]:
        if criterion.measure.lets_time_move and changed & self.rankings.steps:
            return changed
        return changed - self.rankings.steps if is_past else set()

    def errors_of_stream(self, steps: Iterable[tuple[Case, Arrays]]) -> Errors:
        results = [self.errors(actual, case) for case, actual in steps]
        merged = Errors(max(results, key=lambda errors: worst_share([errors])).case, is_stream=True)
        for errors in results:
            merged.reordered |= errors.reordered
            for criterion, scores in errors.scores.items():
                merged.scores.setdefault(criterion, []).extend(scores)
        return merged

    def passing_metrics(self, output: str, runs: Sequence[tuple[Case, Arrays]]) -> list[str]:
        """The measures by which the output would have passed in these runs."""

        def passes(criterion: Criterion) -> bool:
            scores = (score for case, actual in runs for score in criterion.scores(case, actual))
            return criterion.share(criterion.measure.total(scores)) <= 1

        is_given = all(output in actual for _, actual in runs)
        return [c.measure.name for c in self.chooser.alternatives(output) if is_given and passes(c)]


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
