"""The worker's job: from the fp32 graph to a checked 16-bit file."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import AddInitializersToInputsPass

from apex.amp.export.onnx.errors import VerificationError
from apex.amp.export.onnx.graph import files, ops
from apex.amp.export.onnx.graph.convert import convert
from apex.amp.export.onnx.graph.hazards import Cause, Hazards, Reason, find_hazards
from apex.amp.export.onnx.graph.job import PASSED, Case, Job, Outcome, UnseenInputFailed, unverified
from apex.amp.export.onnx.graph.judge import Judge, worst
from apex.amp.export.onnx.graph.kernels import NoKernelError
from apex.amp.export.onnx.graph.plan import make_plan
from apex.amp.export.onnx.graph.ranges import Ranges
from apex.amp.export.onnx.graph.search import refine
from apex.amp.export.onnx.graph.values import (
    DTYPES,
    FLOAT,
    HALF_TYPES,
    inputs_of,
    name_of,
    op_of,
    products_of,
)


def build(job: Job, announce: Callable[[str], None]) -> Outcome:
    """Write `job.target`. Raises VerificationError if it must not be kept."""
    return _Build(job, announce).run()


class _Build:
    def __init__(self, job: Job, announce: Callable[[str], None]) -> None:
        self._job = job
        self._announce = announce
        self._dtype = DTYPES[job.precision]
        self._fp32 = files.load(job.source)
        self._judge = Judge(job, self._fp32)
        self._cannot_run: str | None = None

    def run(self) -> Outcome:
        job = self._job
        self._announce("measuring ranges")
        ranges, is_sound = self._calibrate()
        hazards = Hazards()
        if self._dtype != FLOAT:
            hazards = find_hazards(self._fp32, self._dtype, ranges, job.weights, job.requested)
        written = self._write(hazards)
        errors = self._errors(written, job.samples) if is_sound else []
        if self._dtype != FLOAT and max(map(worst, errors), default=0.0) > job.tolerance / 2:
            hazards = refine(self._fp32, hazards, job.tolerance, self._trial, ranges.elements_read)
            written = self._write(hazards)
            errors = self._errors(written, job.samples)
        outcome = self._summary(written, hazards)
        if job.verify:
            self._verify(written, errors, outcome)
        return outcome

    def _calibrate(self) -> tuple[Ranges, bool]:
        """The ranges, and whether the fp32 graph gives PyTorch's outputs."""
        ranges, is_sound = Ranges(), True
        try:
            for case in self._job.samples:
                errors = self._judge.errors(self._fp32, case, ranges)
                if self._job.verify:
                    self._judge.require_sound_export(case, errors)
                is_sound &= worst(errors) <= self._job.tolerance
        except NoKernelError as error:
            self._cannot_run = str(error)
        return ranges, is_sound and not self._cannot_run

    def _converted(self, hazards: Hazards) -> ir.Model:
        if self._dtype == FLOAT:
            return self._fp32.clone()
        return convert(self._fp32, make_plan(self._fp32, self._dtype, hazards))

    def _write(self, hazards: Hazards) -> ir.Model:
        """Write the file and read it back, so that every later figure is about the file itself."""
        self._announce("writing the file")
        model = self._converted(hazards)
        if self._job.initializers_as_inputs:
            AddInitializersToInputsPass()(model)
        files.save(model, self._job.target, external_data=self._job.external_data)
        return files.load(self._job.target)

    def _errors(self, model: ir.Model, cases: Sequence[Case]) -> list[dict[str, float]]:
        self._announce("running with real rounding")
        try:
            return [self._judge.errors(model, case) for case in cases]
        except NoKernelError as error:
            self._cannot_run = str(error)
            return []

    def _trial(self, hazards: Hazards) -> float:
        self._announce("searching for what loses accuracy")
        model = self._converted(hazards)
        return max(worst(self._judge.errors(model, case)) for case in self._job.samples)

    def _verify(self, written: ir.Model, errors: list[dict[str, float]], outcome: Outcome) -> None:
        job, judge = self._job, self._judge
        self._announce("checking the file")
        outcome.checks["onnx check"] = files.check_with_onnx(job.target)
        cases = [*job.samples, job.unseen] if job.unseen else job.samples
        if errors and job.unseen:
            errors = errors + self._errors(written, [job.unseen])
        for case, found in zip(cases, errors, strict=False):
            if worst(found) > job.tolerance:
                judge.require_sound_export(case, judge.errors(self._fp32, case))
                if case is job.unseen and job.may_retry:
                    raise UnseenInputFailed
                raise judge.blame_rounding(written, case, found)
        self._announce("loading the file in onnxruntime")
        outcome.checks["onnxruntime"] = files.check_with_onnxruntime(
            job.target, cases[-1:], self._accept_runtime, is_bf16=job.precision == "bf16"
        )
        outcome.errors = {
            name: max(found[name] for found in errors) for name in (errors[0] if errors else ())
        }
        outcome.checks["rounded run"] = PASSED
        if judge.random_outputs:
            outcome.checks["rounded run"] = unverified(f"random outputs {sorted(judge.random_outputs)}")
        if judge.nan_outputs:
            outcome.checks["rounded run"] = unverified(f"the model gives only NaN in {judge.nan_outputs}")
        if self._cannot_run:
            outcome.checks["rounded run"] = unverified(self._cannot_run)

    def _accept_runtime(self, actual: Sequence[Any], case: Case) -> None:
        for output, error in self._judge.compare(actual, case).items():
            if error > self._job.tolerance:
                raise VerificationError(
                    f"In onnxruntime with default options, on {case.label}, output {output!r} differs from "
                    f"the fp32 model by {error:.2g}, and the tolerance is {self._job.tolerance:g}. "
                    "Raise `tolerance`, or name the last layers in `keep_fp32`.",
                    output=output,
                )

    def _summary(self, written: ir.Model, hazards: Hazards) -> Outcome:
        products = products_of(written)
        half = [node for node in products if any(value.dtype in HALF_TYPES for value in node.outputs)]
        outcome = Outcome(products=len(products), half_products=len(half))
        reasons: dict[str, list[Reason]] = {}
        for node in self._fp32.graph.all_nodes():
            reason = hazards.nodes.get(name_of(node))
            if reason and _is_worth_telling(node, reason):
                reasons.setdefault(self._job.modules.get(name_of(node), ""), []).append(reason)
        for module, found in reasons.items():
            outcome.kept_fp32[module] = min(found, key=lambda reason: (reason.cause, -reason.severity)).text
        outcome.fp32_weights = {
            name: why for name, why in hazards.constants.items() if name in self._job.weights
        }
        return outcome


def _is_worth_telling(node: ir.Node, reason: Reason) -> bool:
    """Not for arithmetic on sizes, such as attention's 1 / sqrt(width), which touches no data."""

    def is_from_sizes(value: ir.Value, depth: int = 12) -> bool:
        if (producer := value.producer()) is None:
            return value.const_value is not None and value.const_value.size <= 8
        if op_of(producer) in ops.SHAPE_READERS:
            return True
        return depth > 0 and all(is_from_sizes(source, depth - 1) for source in inputs_of(producer))

    return reason.cause is not Cause.FRAGILE or not all(map(is_from_sizes, inputs_of(node)))
