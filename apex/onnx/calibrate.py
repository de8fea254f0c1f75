"""Run the fp32 graph on the samples, for the right outputs and for the evidence that a choice rests on."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from apex.onnx import ops, samples, streams, synthetic
from apex.onnx.arrays import Arrays, has_nan, is_float, peak_of
from apex.onnx.blame import TRACING_ADVICE, Blame
from apex.onnx.criteria import Chooser, Criterion, is_label, require_outputs
from apex.onnx.graph import is_float32, name_of, op_of, reads_of, small_constant
from apex.onnx.job import PASSED, Callbacks, Case, Job, Picks, VerificationError, unverified
from apex.onnx.judge import Errors, Judge, Rankings, worst_share
from apex.onnx.measures import Measure
from apex.onnx.ranges import Ranges
from apex.onnx.runtimes.emulator import Emulator, RunError
from apex.onnx.runtimes.sessions import plain_outputs
from apex.onnx.states import State, find_states
from apex.onnx.sums import term_count

_MADE_UP_SAMPLES = 3
_MOST_RESIZINGS = 12
_LOUDER = 8
_HELD_OUT = 3  # one sample in so many


class Calibration:
    """`measure` is the number format's own, if any. If `is_fitted`, it fits its rounding to samples."""

    def __init__(
        self, job: Job, callbacks: Callbacks, fp32: ir.Model, measure: Measure | None, *, is_fitted: bool
    ) -> None:
        self._job, self._callbacks, self._fp32, graph = job, callbacks, fp32, fp32.graph
        require_outputs(graph, job.options)
        given = samples.load(job.samples, graph)
        self.sample_count = len(given)
        given, held_out = _split(given, job.options.precision) if is_fitted else (given, [])
        self.emulator, self._rankings = Emulator(fp32), Rankings(graph)
        self.ranges, self.blame = Ranges(self.emulator), Blame(job, graph, self._rankings)
        self.cannot_run: dict[str, str] = {}  # an operator, and why
        self.random_outputs = {
            name for name, nodes in self._rankings.behind.items() if any(map(ops.is_random, nodes))
        }
        self._inner: list[
            ir.Value
        ] = []  # what is computed before an operator that cannot run, and read after it
        self.cases: list[Case] = []
        given += held_out
        for number, case in enumerate(given, 1):
            callbacks.announce(f"measuring ranges, sample {number} of {len(given)}")
            self._add(case)
        for seed in range(0 if given else _MADE_UP_SAMPLES):
            callbacks.announce("measuring ranges on made-up inputs")
            if guess := self._first_usable(synthetic.made_up(graph, job.source, seed)):
                self._add(guess)
        self.states = find_states(graph, self.cases)
        chooser = Chooser(graph, list(self.cases), job.options, callbacks, measure)
        self.judge = Judge(chooser, self._rankings, self._inner, [state.output for state in self.states])
        self.cases[: len(given)] = map(self._as_the_caller_knows, given, self.cases)
        if job.options.verify and not job.origin:
            self._require_faithful()
        self.stream = self._record_stream() if self.states and given else None
        self.drifting: State | None = None  # a doubtful state whose stream no choice can hold
        # A file is judged on the cases that took no part in a fit.
        self.fitting = self.cases[: len(given) - len(held_out)] if is_fitted else []
        self.cases = self.cases[len(self.fitting) :]

    def adopt(self, case: Case) -> None:
        """From now on it is a sample."""
        self._add(case)
        self.cases[-1] = case

    def give_up_doubtful_stream(self, results: Sequence[Errors]) -> bool:
        """If only that misses the tolerance. A model that is never fed back must not be refused for it."""
        steps = [errors for errors in results if not errors.is_stream]
        if not (
            self.stream and self.states[0].is_doubtful and worst_share(steps) <= 1 < worst_share(results)
        ):
            return False
        self.stream, self.drifting = None, self.states[0]
        return True

    def varied(self, seed: int) -> tuple[Case | None, str]:
        """An input that has taken no part in the choice, and the status of the check that it serves."""
        job, graph = self._job, self._fp32.graph
        if self._callbacks.vary:
            case, status = self._callbacks.vary(seed)
            return case and self._as_the_caller_knows(case, self._run(case)), status
        if self.sample_count:
            feeds = self.cases[seed % min(self.sample_count, len(self.cases))].feeds
            case = self._first_usable(map(synthetic.made_up_case, synthetic.varied(feeds, seed)))
        else:
            case = self._first_usable(synthetic.made_up(graph, job.source, _MADE_UP_SAMPLES + seed))
        if case or len(self.cases) > 1 or not graph.inputs:
            return case, PASSED
        return None, unverified("no other input that the model takes could be made up; pass more samples")

    def fixed_length(self, node: ir.Node) -> float:
        """The length of the node's sum, or the size that it casts. Infinite if an input can change it."""
        shapes = [value.shape.dims if value and value.shape is not None else None for value in node.inputs]
        if count := term_count(node, shapes, [small_constant(value) for value in node.inputs[:2]]):
            return count
        lengths = self.ranges.lengths[name_of(node)]
        is_known = len(lengths) == 1 and self._has_varied_all_sizes  # which may add to the lengths
        return min(lengths) if is_known and len(lengths) == 1 else math.inf

    @functools.cached_property
    def _has_varied_all_sizes(self) -> bool:
        """Where the samples are all of one size, a resized one shows which lengths follow it."""
        feeds = [case.feeds for case in (*self.fitting, *self.cases)]
        first = {name: x for name, x in feeds[0].items() if isinstance(x, np.ndarray)}
        axes = {
            name_of(v): {
                a: synthetic.ANY_SIZE
                for a, size in enumerate(first[name_of(v)].shape)
                if size and (v.shape is None or samples.fixed_size(v.shape[a]) is None)
            }
            for v in self._fp32.graph.inputs
            if v.name in first
        }

        def changed(other: Arrays) -> set[tuple[str, int]]:
            return {
                (n, a) for n in axes for a in axes[n] if np.shape(other[n])[a : a + 1] != (first[n].shape[a],)
            }

        pending = {(name, axis) for name in axes for axis in axes[name]}.difference(*map(changed, feeds))
        others = (other for other in synthetic.resized(first, axes) if changed(other) & pending)
        run = self.emulator.runner(self._fp32, (), self.ranges.note_length)
        for other in itertools.islice(others, _MOST_RESIZINGS):
            with contextlib.suppress(RunError):
                run(feeds[0] | other)
                pending -= changed(other)
        return not pending

    def _add(self, case: Case) -> None:
        self.emulator.cannot_run.clear()
        found = self._run(case, self.ranges)
        self.cannot_run |= self.emulator.cannot_run
        self.emulator.skips_loops = "Loop" in self.cannot_run  # waiting for it once is enough
        if self.cannot_run and not self.cases:
            stuck = (node for node in self._fp32.graph if node.name not in self.ranges.ran)
            read = dict.fromkeys(value for node in stuck for value in reads_of(node) if is_float32(value))
            self._inner = [
                v
                for v in read
                if (node := v.producer()) and node.name in self.ranges.ran and not v.is_graph_output()
            ]
            found = self._run(case)
        self.cases.append(found)

    def _run(self, case: Case, ranges: Ranges | None = None) -> Case:
        """The case with the fp32 graph's results."""
        picks: Picks = {}

        def observe(node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
            if op_of(node) in ops.RANKINGS or node in self._rankings.steps:
                picks.setdefault(name_of(node), []).append(list(results))
            if ranges:
                ranges(node, inputs, results)

        watched = self._rankings.watched | set(map(name_of, self._inner))
        try:
            found = self.emulator.runner(self._fp32, watched, observe)(case.feeds)
        except RunError as error:
            if not self._job.origin:
                raise ValueError(
                    f"{self._job.source} cannot run {case.label}. At node {error.node.name!r}, {error} "
                    "Check the sample's shapes and values."
                ) from None
            if self._job.options.verify:
                message = f"The exported graph cannot run {case.label}: {error}"
                raise self.blame.failure(message, error.node, TRACING_ADVICE) from None
            found = {}
        return dataclasses.replace(case, expected=found, picks=picks)

    def _as_the_caller_knows(self, given: Case, found: Case) -> Case:
        """The PyTorch model's outputs go before the fp32 graph's, and must agree. Its draws are its own."""
        if not (given.expected and self._job.options.verify):
            return found
        actual = found.expected or {}
        known = {name: x for name, x in given.expected.items() if name in actual.keys() - self.random_outputs}
        case = dataclasses.replace(found, expected=actual | known)
        for criterion, error in self._departures(actual, case):
            raise self.blame.for_export(criterion, error, case, actual)
        # Between two fp32 programs, too, a label may change where its scores are all but equal.
        labels = {
            name_of(v): actual[name_of(v)]
            for v in self._fp32.graph.outputs
            if v.name in known and is_label(v)
        }
        return dataclasses.replace(found, expected=actual | known | labels)

    def _require_faithful(self) -> None:
        """All else is judged by the fp32 graph, so that has to give what the source gives."""
        if (
            self.cannot_run
            or not self.cases
            or not (actual := plain_outputs(self._job.source, self.cases[0].feeds))
        ):
            return
        case = self.cases[0]
        same_draws = {name: (case.expected or {})[name] for name in self.random_outputs}
        for criterion, error in self._departures(actual | same_draws, case):
            raise VerificationError(
                f"On {case.label}, the source differs by {error:.2g} in {criterion.key!r} from its own "
                "graph in fp32, which the new file would follow. If it has 16-bit parts, convert its fp32 "
                "original."
            )

    def _departures(self, actual: Arrays, case: Case) -> Iterable[tuple[Criterion, float]]:
        """Where two fp32 runs differ by more than the tolerance."""
        for criterion in self.judge.criteria:
            if set(criterion.names) <= actual.keys():
                error = criterion.measure.total(criterion.scores(case, actual))
                if error > (criterion.tolerance or criterion.measure.tolerance):
                    yield criterion, error

    def _record_stream(self) -> streams.Stream | None:
        self._callbacks.announce("running a stream")
        run = self.emulator.runner(self._fp32, self.judge.watched)
        stream = streams.record(run, self.states, self.cases, self.ranges.work / len(self.cases))
        if stream:  # its last step shows how large the values get
            work = self.ranges.multiply_adds.copy()
            self._run(stream.checkpoints[max(stream.checkpoints)], self.ranges)
            self.ranges.multiply_adds = work
        return stream

    def _first_usable(self, guesses: Iterable[Case]) -> Case | None:
        """The first made-up input that the model runs, and that gives no NaN where the samples give none.
        One that drives the outputs far beyond the samples' is nonsense to the model, and is taken last."""
        had_nan = bool(self.cases) and has_nan(self.cases[0].expected or {})
        limit, loud = _LOUDER * max(map(_loudness, self.cases), default=math.inf), None
        for guess in guesses:
            try:
                guess = self._run(guess)
            except ValueError:
                continue
            found = guess.expected or {}
            if (had_nan or not has_nan(found)) and (found or self.cannot_run or not self.cases):
                if _loudness(guess) <= limit:
                    return guess
                loud = loud or guess
        return loud


def _loudness(case: Case) -> float:
    return max(map(peak_of, filter(is_float, (case.expected or {}).values())), default=0.0)


def _split(cases: Sequence[Case], precision: str) -> tuple[list[Case], list[Case]]:
    """Those to fit to, and those to check on. A sample that is given twice must not be on both sides."""
    distinct = list({hashlib.sha256(pickle.dumps(case.feeds)).digest(): case for case in cases}.values())
    if len(distinct) < 2:
        raise ValueError(
            f"{precision} needs real samples: some to fit the rounding to, and others to check it on. "
            "Pass at least 2 different ones, and better 16, in `samples`; "
            f"there {'is 1' if distinct else 'are none'}."
        )
    return [case for n, case in enumerate(distinct) if n % _HELD_OUT != 1], distinct[1::_HELD_OUT]
