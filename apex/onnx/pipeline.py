"""The stages in order, as the worker runs them: read, measure, choose, write, check, report."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import AddInitializersToInputsPass

from apex.onnx import emulator, files, ops
from apex.onnx.calibrate import Calibration
from apex.onnx.graph import HALF_TYPES, is_float32, name_of, op_of, values_of
from apex.onnx.hazards import Hazards, Reason
from apex.onnx.job import OLDEST_OPSETS, PASSED, Callbacks, Case, Job, VerificationError, unverified
from apex.onnx.normalize import Source, normalize
from apex.onnx.providers import Provider, ProviderError
from apex.onnx.report import Layer, Report
from apex.onnx.search import Search
from apex.onnx.verify import Errors, error_of, is_vacuous, projected, sketch

_RETRIES = 2
_MOST_WATCHED = 64
_SPILL_BYTES = 1 << 26


def check_provider(name: str, callbacks: Callbacks) -> None:
    callbacks.announce(f"starting {name}")
    with tempfile.TemporaryDirectory() as folder:
        Provider(name, Path(folder)).require_working()


def convert(job: Job, callbacks: Callbacks) -> Report:
    """Write `job.staged`. Raises VerificationError if it must not be kept."""
    callbacks.announce("reading the file")
    source, source_size, has_data = _read(job)
    calibration = Calibration(job, callbacks, source.model)
    search, seed = Search(job, callbacks, source, calibration), 0
    while True:
        try:
            hazards = search.choose(is_last_resort=seed > _RETRIES)
            candidate = _Candidate(job, callbacks, source, calibration, search, hazards)
            size = candidate.write(job.origin.external_data if job.origin else has_data)
            if not job.options.verify or candidate.check(seed):
                return candidate.report(size, source_size)
            seed += 1
        except ProviderError as error:
            search.avoid(error)


def _read(job: Job) -> tuple[Source, int, bool]:
    """The source, its size, and whether it has external data."""
    model, data = files.load(job.source)
    for written in (job.destination.path, job.destination.data):
        if written.resolve() in data and job.source.resolve() != job.destination.path.resolve():
            raise ValueError(f"{written} is the external data of {job.source}: choose another name.")
    if (opset := model.opset_imports[""]) < (oldest := OLDEST_OPSETS[job.options.precision]):
        raise ValueError(
            f"{job.source} has opset {opset}, and {job.options.precision} needs {oldest} or later. Export it "
            "with a newer opset, or raise it with onnx.version_converter."
        )
    with files.reading(job.source):
        source = normalize(model, job)
    if source.fault and job.origin and job.options.verify:
        raise VerificationError(f"The exported graph fails ONNX's own check: {source.fault}")
    # Files that fail ONNX's check and run all the same are common, so onnxruntime has the last word.
    if source.fault and not job.origin and not Provider("cpu", job.scratch).can_run(model, []):
        raise ValueError(f"{job.source} is not valid ONNX: {source.fault.rstrip('.')}. Export it again.")
    if job.source.stat().st_size > _SPILL_BYTES:  # from disk, the weights are read one at a time
        files.save(model, spilled := job.scratch / "source.onnx", external_data=True)
        source = dataclasses.replace(source, model=files.load(spilled)[0])
    return source, sum(path.stat().st_size for path in (job.source, *data)), bool(data)


class _Candidate:
    """One choice of precisions, on its way to be the file."""

    def __init__(
        self,
        job: Job,
        callbacks: Callbacks,
        source: Source,
        calibration: Calibration,
        search: Search,
        hazards: Hazards,
    ) -> None:
        self._job, self._options, self._announce = job, job.options, callbacks.announce
        self._source, self._calibration, self._judge = source, calibration, calibration.judge
        self._search, self._hazards, self._model = search, hazards, search.converted(hazards)
        self._results: list[Errors] = []
        self._checks = {"verification": unverified("verify=False")}

    def write(self, external_data: bool) -> int:
        self._announce("writing the file")
        job, model = self._job, self._model.clone()
        for value in values_of(model):  # what inference can tell need not take up room
            is_inner = (node := value.producer()) and not node.domain and not value.is_graph_output()
            if is_inner and value.name not in self._source.described:
                value.type = value.shape = None
        if job.origin and job.origin.initializers_as_inputs:
            AddInitializersToInputsPass()(model)
        size = files.save(model, job.staged, external_data=external_data and job.destination.allows_data)
        if size > job.staged.stat().st_size and not job.destination.allows_data:
            raise ValueError(
                f"This model's external data cannot follow a link: write to {job.destination.path}."
            )
        return size

    def check(self, seed: int) -> bool:
        """False if rounding hurt only the unseen input, which is a sample from now on."""
        search, tolerance, cases = self._search, self._options.tolerance, list(self._calibration.cases)
        for number, errors in search.errors(self._hazards, tolerance).items():
            if errors.worst > tolerance:
                raise self._blame(cases[number], errors.judged)
            self._results.append(errors)
        self._require_a_stable_order()
        self._announce("checking on an unseen input")
        unseen, status = self._calibration.unseen(seed)
        if unseen:
            cases.append(unseen)
            errors = search.judge_of(self._model.clone())(unseen)
            had_headroom = projected(self._results) <= tolerance
            self._results.append(errors)
            if errors.worst > tolerance or (had_headroom and projected(self._results) > tolerance):
                self._calibration.add(unseen)
                if seed <= _RETRIES:
                    return False
            if errors.worst > tolerance:
                raise self._blame(unseen, errors.judged)
        if projected(self._results) > tolerance:
            status = unverified(
                "the error varies so much between inputs that others may miss the tolerance, even with all "
                "arithmetic in fp32. Raise `tolerance`, or judge by a `metric`"
            )
        self._checks = {"onnx check": self._check_with_onnx()}
        loaded, compared = self._check_with_provider(cases[-1:]), self._comparison_status()
        if provider := self._options.provider:
            self._checks[provider] = loaded if compared == PASSED else compared
        else:
            self._checks |= {"onnxruntime": loaded, "rounded run": compared}
        is_judged = compared == PASSED or any(errors.judged for errors in self._results)
        if not is_judged:
            self._checks["unseen input"] = unverified("no output could be compared")
        elif unseen or status != PASSED:
            self._checks["unseen input"] = status
        return True

    def _reordered(self, results: Iterable[Errors]) -> dict[str, float]:
        tolerance = self._options.tolerance
        return {name: x for errors in results for name, x in errors.reordered.items() if x > tolerance}

    def _require_a_stable_order(self) -> None:
        """Refuse a file that gives nothing but an order, if rounding the weights is enough to change it."""
        judge, search = self._judge, self._search
        is_order = (
            not is_float32(v) and judge.ranking_behind(name) in ops.ORDERINGS
            for name, v in judge.outputs.items()
        )
        if self._reordered(self._results) and all(is_order):
            for number, errors in search.errors(search.in_fp32(self._hazards)).items():
                if reordered := self._reordered([errors]):
                    raise self._blame(self._calibration.cases[number], reordered)

    def _comparison_status(self) -> str:
        judge, calibration = self._judge, self._calibration
        expected = [case.expected or {} for case in calibration.cases]
        if not expected:
            return unverified("the model refused every made-up input; pass real samples")
        if calibration.cannot_run:
            return unverified(
                "; ".join(f"{op} cannot be run: {why}" for op, why in calibration.cannot_run.items())
            )
        if calibration.departure:
            return unverified(calibration.departure)
        if judge.random_outputs:
            return unverified(f"random outputs {judge.random_outputs}")
        if nan := [name for name in judge.outputs if all(is_vacuous(right.get(name)) for right in expected)]:
            return unverified(f"the model gives only NaN, or nothing, in {nan}")
        if moved := sorted(self._reordered(self._results)):
            return unverified(
                f"close scores change places at {judge.ranking_behind(moved[0])}, so {moved} differ. The "
                "scores hold the tolerance; pass a `metric` to judge the outputs"
            )
        return PASSED

    def _check_with_onnx(self) -> str:
        self._announce("checking the file")
        try:
            onnx.checker.check_model(self._job.staged, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            if self._source.fault:
                return unverified(f"the source fails it too: {self._source.fault}")
            raise VerificationError(f"The file fails ONNX's own check: {error}") from None
        return PASSED

    def _check_with_provider(self, cases: list[Case]) -> str:
        """Load and run the very file that will be kept."""
        self._announce("loading the file in onnxruntime")
        provider, is_named = self._search.provider, bool(self._options.provider)
        if self._calibration.cannot_run or not cases:
            return unverified("the fp32 graph could not be run")
        if not is_named and any(value.dtype == ir.DataType.BFLOAT16 for value in values_of(self._model)):
            return unverified("its CPU provider has no bf16 arithmetic")
        (case,), tolerance = cases, self._options.tolerance
        try:
            actual = provider.open_file(self._job.staged, self._model)(case.feeds)
        except ProviderError as error:
            if is_named or provider.can_run(self._source.model, cases):
                raise
            return unverified(f"its CPU provider cannot run the fp32 graph either ({error})")
        if (errors := self._judge.errors(actual, case)).worst <= tolerance:
            return PASSED
        # A quantised model can change that much with nothing but the provider's fusions.
        fused = provider.open(self._source.model.clone())(case.feeds)
        if not self._job.origin and self._judge.errors(fused, case).worst > tolerance / 2:
            if self._judge.errors(actual, dataclasses.replace(case, expected=fused)).worst <= tolerance:
                return PASSED
            return unverified("the source itself gives other outputs there than node by node")
        advice = f"That is on {provider.name}, with default options. Raise `tolerance`, or use `keep_fp32`."
        raise self._judge.blame_rounding(case, errors.judged, {}, advice)

    def _blame(self, case: Case, errors: dict[str, float]) -> VerificationError:
        edges = " and fp16 inputs and outputs" if self._options.io == "fp16" else ""
        guessed = "" if self._job.samples else ", pass real samples"
        advice = (
            f"Keeping more arithmetic in fp32 does not help enough with {self._options.precision} weights"
            f"{edges}. Raise `tolerance`{guessed}, judge by a `metric`, or stay with fp32."
        )
        return self._judge.blame_rounding(case, errors, self._strays(case), advice)

    def _strays(self, case: Case) -> dict[ir.Node, float]:
        """How far the result of each node, or on a provider of each product, is from the fp32 graph's."""
        self._announce("measuring the error along the graph")
        calibration, fp32 = self._calibration, self._source.model
        nodes = {name_of(node): node for node in fp32.graph.all_nodes() if _computes_a_float(node)}
        right = calibration.ranges.sketches if case is calibration.cases[0] else self._sketches(fp32, case)
        if self._search.runtime is calibration.emulator:
            found = self._sketches(self._model, case)
        else:
            products = [node for node in nodes.values() if op_of(node) in ops.PRODUCTS]
            names = {
                name_of(n.outputs[0]): name_of(n) for n in products[:: len(products) // _MOST_WATCHED + 1]
            }
            results = self._search.runtime.open(self._model.clone(), names)(case.feeds)
            found = {names[name]: sketch(results[name]) for name in names.keys() & results.keys()}
        return {
            node: error_of(found[name], right[name])
            for name, node in nodes.items()
            if name in found and name in right
        }

    def _sketches(self, model: ir.Model, case: Case) -> dict[str, np.ndarray]:
        sketches = {}

        def observe(node: ir.Node, inputs: Any, results: Any) -> None:
            if isinstance(results[0], np.ndarray) and name_of(node) not in sketches:
                sketches[name_of(node)] = sketch(results[0])

        with contextlib.suppress(emulator.RunError):
            self._calibration.emulator.open(model, (), observe)(case.feeds)
        return sketches

    def report(self, size: int, source_size: int) -> Report:
        job, ranges, nodes = self._job, self._calibration.ranges, list(self._model.graph.all_nodes())
        halves = {name_of(node) for node in nodes if any(value.dtype in HALF_TYPES for value in node.outputs)}
        products = {name_of(node) for node in nodes if op_of(node) in ops.PRODUCTS}
        strays = self._strays(self._calibration.cases[0]) if self._results else {}
        reasons: dict[str, list[Reason]] = {}
        layers = []
        for node in self._source.model.graph.all_nodes():
            name = name_of(node)
            if reason := None if name in halves else self._hazards.nodes.get(name):
                reasons.setdefault(job.origin.modules.get(name, "") if job.origin else name, []).append(
                    reason
                )
            if _computes_a_float(node):
                peak = max(ranges.peaks.get(name_of(value), 0.0) for value in node.outputs)
                error = strays[node] if strays.get(node, math.inf) < math.inf else None
                layers.append(
                    Layer(name, op_of(node), name in halves, peak, error, reason.text if reason else None)
                )
        errors: dict[str, float] = {}
        reordered = self._reordered(self._results)
        for name, x in (pair for found in self._results for pair in (found.judged | found.reordered).items()):
            errors |= {} if name in reordered else {name: max(errors.get(name, 0.0), x)}
        is_emulated = self._search.runtime is self._calibration.emulator
        checked_on = emulator.DESCRIPTION if is_emulated else self._search.provider.name
        return Report(
            path=job.destination.path,
            precision=self._options.precision,
            size_bytes=size,
            fp32_size_bytes=source_size,
            products=len(products),
            half_products=len(products & halves),
            multiply_adds=sum(ranges.multiply_adds.values()),
            half_multiply_adds=sum(count for name, count in ranges.multiply_adds.items() if name in halves),
            casts=sum(op_of(node) == "Cast" for node in nodes),
            kept_fp32={
                name: min(found, key=lambda r: (r.cause, -r.severity)).text for name, found in reasons.items()
            },
            fp32_weights={
                name: why for name, why in self._hazards.constants.items() if name in self._source.weights
            },
            errors=errors,
            tolerance=float(self._options.tolerance),
            checks=self._checks,
            checked_on=checked_on if self._results else "nothing",
            samples=len(job.samples),
            layers=tuple(layers),
        )


def _computes_a_float(node: ir.Node) -> bool:
    return op_of(node) not in ops.MOVES and any(map(is_float32, node.outputs))
