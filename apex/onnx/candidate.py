"""One choice on its way to be the file: written, checked, timed and reported."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import AddInitializersToInputsPass, RemoveUnusedNodesPass

from apex.onnx import files, ops
from apex.onnx.arrays import is_vacuous
from apex.onnx.calibrate import Calibration
from apex.onnx.criteria import Criterion
from apex.onnx.formats.base import Choice
from apex.onnx.formats.reasons import Reason
from apex.onnx.graph import name_of, op_of, reads_of, spread, subgraphs_of, values_of
from apex.onnx.job import PASSED, Case, Job, VerificationError, unverified
from apex.onnx.judge import projected, totals, worst_share
from apex.onnx.measures import DIFFERENCE
from apex.onnx.report import Layer, Report
from apex.onnx.runtimes.emulator import RunError
from apex.onnx.runtimes.providers import Provider, ProviderError
from apex.onnx.runtimes.timing import seconds_of
from apex.onnx.source import Source
from apex.onnx.strays import computes_a_float, strays
from apex.onnx.trials import Trials


class Candidate:
    def __init__(
        self,
        job: Job,
        announce: Callable[[str], object],
        source: Source,
        calibration: Calibration,
        trials: Trials,
        provider: Provider,
        choice: Choice,
    ) -> None:
        self._job, self._options, self._announce = job, job.options, announce
        self._source, self._calibration, self._judge = source, calibration, calibration.judge
        self._trials, self._provider, self._choice = trials, provider, choice
        self._results = trials.results(choice)
        self._checks = {"verification": unverified("verify=False")}
        self._model, self._size = self._write()

    def finish(self, seed: int, *, is_final: bool) -> Report | None:
        """None if rounding hurt only the varied input, which is a sample from now on."""
        try:
            self._require_within_tolerance()
            if not self._options.verify:
                self._results = []
                return self._report()
            if (varied := self._check_varied(seed, is_final)) is None:
                return None
            self._check_file(varied)
        except VerificationError as error:
            self._checks = {}
            error.report = self._report()
            raise
        return dataclasses.replace(self._report(), **self._timing())

    def _written(self) -> ir.Model:
        return self._trials.writer.write(self._choice)

    def _write(self) -> tuple[ir.Model, int]:
        self._announce("writing the file")
        job, destination = self._job, self._job.destination
        RemoveUnusedNodesPass()(typed := self._written())
        model = typed.clone()
        for value in values_of(model):  # what inference can tell need not take up room
            is_inner = (node := value.producer()) and not node.domain and not value.is_graph_output()
            if is_inner and value.name not in self._source.described:
                value.type = value.shape = None
        if job.origin and job.origin.initializers_as_inputs:
            AddInitializersToInputsPass()(model)
        for earlier in job.staged.parent.iterdir():
            earlier.unlink()
        wants_data = self._source.has_data and destination.allows_data
        size = files.save(model, job.staged, external_data=wants_data, data_name=destination.data_name())
        if size > job.staged.stat().st_size and not destination.allows_data:
            raise ValueError(f"This model's external data cannot follow a link: write to {destination.path}.")
        return typed, size

    def _require_within_tolerance(self) -> None:
        if worst_share(self._results) <= 1:
            return
        worst = max(self._results, key=lambda errors: worst_share([errors]))
        edges = " and fp16 inputs and outputs" if self._options.io == "fp16" else ""
        guessed = "" if self._calibration.sample_count else ", pass real samples"
        advice = (
            f"fp32 arithmetic does not help enough with 16-bit weights{edges}, nor do a few weights in fp32. "
            f"{self._passing_metrics() or 'Judge by a `metric` of your own'}, raise `tolerance`{guessed}, "
            "or stay with fp32."
        )
        raise self._calibration.blame.for_rounding(self._results, self._strays(worst.case), advice)

    def _passing_metrics(self) -> str:
        failing = {c.key for c, error in totals(self._results).items() if c.share(error) > 1}
        outputs = [c.key for c in self._judge.criteria if not c.function]
        if not (outputs := [name for name in outputs if name in failing or not failing <= set(outputs)]):
            return ""
        with contextlib.suppress(RunError), self._trials.runtime.open(self._written()) as run:
            runs = [
                (case, run(case.feeds))
                for case in self._calibration.cases
                if case.is_real or not self._calibration.sample_count
            ]
            runs += self._calibration.stream.replay(run) if self._calibration.stream else []
            found = {name: self._judge.passing_metrics(name, runs) for name in outputs}
            if all(found.values()):
                is_alone = len(self._source.model.graph.outputs) == 1
                flags = (
                    " or ".join(
                        f"`--metric {'' if is_alone else f'{name}='}{metric}`" for metric in found[name]
                    )
                    for name in outputs[:3]
                )
                return (
                    f"It would pass with {' and '.join(flags)}: use that if it suits the task. Otherwise "
                    "judge by a `metric` of your own"
                )
        return ""

    def _check_varied(self, seed: int, is_final: bool) -> dict[str, str] | None:
        """A fitted format has had its other samples already, so there it only tests an export's tracing."""
        if not (self._trials.needs_headroom or self._job.origin):
            return {}
        self._announce("checking on a varied input")
        case, status = self._calibration.varied(seed)
        if case and self._trials.needs_headroom:
            had_headroom = projected(self._results) <= 1
            with self._trials.opened(self._choice) as judged:
                self._results.append(judged(case))
            if not is_final and (
                worst_share(self._results) > 1 or (had_headroom and projected(self._results) > 1)
            ):
                self._calibration.adopt(case)
                return None
            self._require_within_tolerance()
        if self._trials.needs_headroom and projected(self._results) > 1:
            status = unverified(
                "the error varies so much between inputs that others may miss the tolerance, even with all "
                "arithmetic in fp32. Raise `tolerance`, or judge by a `metric`"
            )
        if not self._judge.criteria:
            status = unverified("no output could be compared")
        return {"varied input": status} if case or status != PASSED else {}

    def _check_file(self, varied: dict[str, str]) -> None:
        checks = {"onnx check": self._check_with_onnx()}
        loaded, compared = self._check_with_provider(), self._comparison_status()
        if self._trials.runtime is self._provider or self._options.provider:
            checks[self._options.provider or "onnxruntime"] = loaded if compared == PASSED else compared
        else:
            checks |= {"onnxruntime": loaded, "rounded run": compared}
        if state := self._calibration.drifting:
            checks["stream"] = unverified(
                f"single steps hold, but a long stream would not. If you feed {state.output!r} back as "
                f"{state.input!r}, stay with fp32"
            )
        if self._calibration.stream:
            checks[f"stream of {max(self._calibration.stream.checkpoints) + 1:,} steps"] = PASSED
        if not self._calibration.cannot_run and (branching := self._untaken_branch()):
            checks["branches"] = unverified(
                f"no sample takes a branch of {branching!r}, which keeps fp32 arithmetic"
            )
        self._checks = checks | varied

    def _comparison_status(self) -> str:
        calibration = self._calibration
        expected = [case.expected or {} for case in calibration.cases]
        if not expected:
            return unverified("the model refused every made-up input; pass real samples")
        if calibration.cannot_run:
            causes = "; ".join(f"{op} cannot be run: {why}" for op, why in calibration.cannot_run.items())
            return unverified(f"{causes}. Only what comes before was compared")
        outputs = map(name_of, self._source.model.graph.outputs)
        if nan := [name for name in outputs if all(is_vacuous(right.get(name)) for right in expected)]:
            return unverified(f"the model gives only NaN, or nothing, in {nan}")
        if moved := sorted(criterion.key for criterion in self._excused()):
            return unverified(
                f"close scores change places at {self._judge.rankings.before(moved[0])}, so {moved} differ. "
                "The scores hold the tolerance; pass a `metric` to judge the outputs"
            )
        return PASSED

    def _excused(self) -> set[Criterion]:
        """The outputs that differ behind a ranking. A sound that has only been shifted does not."""
        return {
            criterion
            for errors in self._results
            for criterion in errors.reordered
            if not (criterion.measure.lets_time_move and criterion in errors.scores)
        }

    def _untaken_branch(self) -> str | None:
        """A node with a subgraph that has never run, if that computes with anything that has been rounded."""
        graph, ran, notes = (
            self._source.model.graph,
            self._calibration.ranges.ran,
            self._trials.writer.notes(self._choice),
        )
        before = {name: value.dtype for name, value in graph.initializers.items()}
        after = {name: value.dtype for name, value in self._model.graph.initializers.items()}
        weights = {graph.initializers[name] for name in before if after.get(name) != before[name]}
        narrow = (value for node in graph.all_nodes() if node.name in notes.forms for value in node.outputs)
        changed = spread(graph, [*weights, *narrow], lambda node, _: op_of(node) not in ops.SHAPE_READERS)
        for node in (node for node in graph.all_nodes() if node.name in ran):
            for inner in (
                inner for body in subgraphs_of(node) for inner in body.all_nodes() if inner.name not in ran
            ):
                computes = op_of(inner) not in ops.MOVES and not subgraphs_of(inner)
                if not (changed if computes else weights).isdisjoint(reads_of(inner)):
                    return name_of(node)
        return None

    def _check_with_onnx(self) -> str:
        self._announce("checking the file")
        try:
            onnx.checker.check_model(self._job.staged, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            if self._source.fault:
                return f"skipped: the source fails it too, and runs all the same: {self._source.fault}"
            raise VerificationError(f"The file fails ONNX's own check: {error}") from None
        return PASSED

    def _check_with_provider(self) -> str:
        """Load and run the very file that will be kept."""
        self._announce("loading the file in onnxruntime")
        provider, calibration = self._provider, self._calibration
        if calibration.cannot_run or not calibration.cases:
            return unverified("the fp32 graph could not be run")
        if not self._options.provider and any(
            v.dtype == ir.DataType.BFLOAT16 for v in values_of(self._model)
        ):
            return unverified("its CPU provider has no bf16 arithmetic")
        # Samples that count together are checked together.
        is_pooled = any(criterion.measure.root for criterion in self._judge.criteria)
        cases = calibration.cases[: None if is_pooled or self._judge.rankings.gives_only_labels else 1]
        try:
            with provider.open_file(self._job.staged, self._model) as run:
                actual = [run(case.feeds) for case in cases]
        except ProviderError as error:
            if self._options.provider or provider.can_run(self._source.model, cases):
                raise
            return unverified(f"its CPU provider cannot run the fp32 graph either ({error})")
        if calibration.random_outputs:  # the file makes its own draws
            with provider.open(self._written()) as run:
                actual = [run(case.feeds) for case in cases]
        results = list(map(self._judge.errors, actual, cases))
        if worst_share(results) <= 1:
            return PASSED
        # A quantised source can change that much with nothing but the provider's fusions.
        with provider.open(self._source.model.clone()) as run:
            fused = [dataclasses.replace(case, expected=run(case.feeds)) for case in cases]
        if not self._job.origin and worst_share(map(self._judge.errors, actual, fused)) <= 1:
            return PASSED
        advice = f"That is on {provider.name}. Name it as the provider, or raise `tolerance`."
        raise calibration.blame.for_rounding(results, {}, advice)

    def _timing(self) -> dict[str, Any]:
        if not self._calibration.cases:
            return {}
        self._announce("timing the file")
        paths, feeds = (self._job.source, self._job.staged), self._calibration.cases[0].feeds
        if self._calibration.cannot_run or not (
            found := seconds_of(self._provider, paths, feeds, self._source.size)
        ):
            return {}
        return {"source_seconds": found[0], "seconds": found[1], "timed_on": self._provider.name}

    def _strays(self, case: Case) -> dict[ir.Node, float]:
        self._announce("measuring the error along the graph")
        return strays(
            self._source.model, self._written(), case, self._calibration.emulator, self._trials.runtime
        )

    def _report(self) -> Report:
        job, calibration, ranges = self._job, self._calibration, self._calibration.ranges
        notes, nodes = self._trials.writer.notes(self._choice), list(self._source.model.graph.all_nodes())
        along = self._strays(calibration.cases[0]) if self._results else {}
        reasons: dict[str, list[Reason]] = {}
        layers = []
        for node in nodes:
            name, reason = name_of(node), notes.reasons.get(name_of(node))
            if reason:
                reasons.setdefault(job.origin.modules.get(name, "") if job.origin else name, []).append(
                    reason
                )
            form = notes.forms.get(name, "fp32")
            if computes_a_float(node) or form not in ("fp32", "fp16", "bf16"):
                peak = max(ranges.peaks.get(name_of(value), 0.0) for value in node.outputs)
                error = along[node] if along.get(node, math.inf) < math.inf else None
                layers.append(
                    Layer(
                        name, op_of(node), form in ("fp16", "bf16"), peak, error, reason and reason.text, form
                    )
                )
        products = [name_of(node) for node in nodes if op_of(node) in ops.PRODUCTS]
        halves, integers = (
            [n for n in products if notes.forms.get(n) in forms] for forms in (("fp16", "bf16"), ("int8",))
        )
        excused = self._excused()
        # What is judged in place of an output is shown only where that output has no error to show.
        found = {
            c: error
            for c, error in totals(self._results).items()
            if (c not in excused if c in self._judge.criteria else excused or c.share(error) > 1)
        }
        criteria = [*self._judge.criteria, *found]
        return Report(
            path=job.destination.path,
            source=job.source_name,
            precision=self._options.precision,
            size_bytes=self._size,
            fp32_size_bytes=self._source.size,
            products=len(products),
            half_products=len(halves),
            int8_products=len(integers),
            multiply_adds=sum(ranges.multiply_adds.values()),
            half_multiply_adds=sum(ranges.multiply_adds[name] for name in halves),
            int8_multiply_adds=sum(ranges.multiply_adds[name] for name in integers),
            casts=sum(op_of(node) == "Cast" for node in self._model.graph.all_nodes()),
            kept_fp32={
                name: min(why, key=lambda r: (r.cause, -r.severity)).text for name, why in reasons.items()
            },
            fp32_weights={
                name: why for name, why in notes.fp32_weights.items() if name in self._source.weights
            },
            errors={criterion.key: error for criterion, error in found.items()},
            metrics={criterion.key: criterion.measure.name for criterion in criteria},
            tolerances={criterion.key: criterion.tolerance for criterion in criteria},
            tolerance=criteria[0].tolerance
            if criteria
            else self._options.tolerances.get("", DIFFERENCE.tolerance),
            checks=self._checks,
            checked_on=self._trials.runtime.name if self._results else "nothing",
            samples=calibration.sample_count,
            fitted_samples=len(calibration.fitting),
            layers=tuple(layers),
        )
