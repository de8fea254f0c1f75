"""The steps of an export, in order: one fp32 graph here, then precision and checks in the worker."""

import dataclasses
import itertools
import shutil
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from tqdm import tqdm

from apex.amp.export.mode import export_mode
from apex.amp.export.onnx.capture import capture_with_dynamo, capture_with_torchscript
from apex.amp.export.onnx.cases import Cases
from apex.amp.export.onnx.destination import Destination
from apex.amp.export.onnx.graph import files
from apex.amp.export.onnx.graph.job import PASSED, Job, Outcome, UnseenInputFailed, unverified
from apex.amp.export.onnx.reference import evaluating, run_eagerly, undoing_forward
from apex.amp.export.onnx.report import ExportReport
from apex.amp.export.onnx.request import Request
from apex.amp.export.onnx.scopes import modules_of_nodes
from apex.amp.export.onnx.tidy import tidy
from apex.amp.export.onnx.worker import Build
from apex.amp.stand_ins import fp32_weights

_RETRIES = 2
# torch's exporters keep their state in globals, so two at once would break each other.
_EXPORTING = threading.RLock()


def run(request: Request, destination: Destination, scratch: Path, build: Build) -> ExportReport:
    # disable=None shows the line on a terminal only.
    with tqdm(bar_format="export_onnx [{elapsed}] {desc}", disable=None, leave=False) as progress:
        announce = progress.set_description_str
        announce("exporting in fp32")
        model = request.model
        with _EXPORTING, evaluating(model), export_mode("fp32") as export, fp32_weights([model]):
            job, cases = _export_fp32(request, scratch, destination.path.name)
            cases.add_samples(request.samples)
            outcome = _build(job, cases, build, announce)
    if not request.verify:
        outcome.checks = {"verification": unverified("verify=False")}
    # bf16 is expected to be beyond onnxruntime's CPU provider; anything else is worth a warning.
    for check, status in outcome.checks.items():
        if request.verify and status != PASSED and (check, request.precision) != ("onnxruntime", "bf16"):
            warnings.warn(f"export_onnx: {check} is {status}", stacklevel=3)
    written = destination.commit(job.target)
    return ExportReport(
        path=destination.path,
        precision=request.precision,
        size_bytes=sum(path.stat().st_size for path in written),
        fp32_size_bytes=sum(path.stat().st_size for path in job.source.parent.iterdir()),
        tolerance=request.tolerance,
        captured=tuple(export.captured),
        **dataclasses.asdict(outcome),
    )


def _export_fp32(request: Request, scratch: Path, file_name: str) -> tuple[Job, Cases]:
    """Leave the fp32 graph on disk, so that none of the exporter's copies of the weights stays in memory."""
    model, example, options = request.model, request.example, request.exporter
    traced, source, target = (scratch / name for name in ("traced", "fp32", "new"))
    for folder in (traced, source, target):
        folder.mkdir()
    results = run_eagerly(model, example)
    with undoing_forward(model):
        if options["dynamo"]:
            capture = capture_with_dynamo(model, example, options)
        else:
            capture = capture_with_torchscript(model, example, options, results, traced)
    graph = capture.model
    asked, written = options.get("opset_version"), graph.opset_imports.get("")
    if asked and written != asked:
        message = f"export_onnx: torch could not convert to opset {asked}, and wrote {written}."
        warnings.warn(f"{message} dynamo=False reaches older opsets.", stacklevel=4)
    state: dict[str, torch.Tensor] = {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    weights = tidy(graph, state, dynamo=options["dynamo"], optimize=options.get("optimize", True))
    modules = modules_of_nodes(graph.graph, model, weights)
    # Stack traces can outweigh the weights of a small model, and they hold the paths of this machine.
    ClearMetadataAndDocStringPass()(graph)
    cases = Cases(model, capture, example, results)
    files.save(graph, source / "model.onnx", external_data=True)
    shutil.rmtree(traced, ignore_errors=True)
    job = Job(
        source=source / "model.onnx",
        target=target / file_name,
        precision=request.precision,
        tolerance=request.tolerance,
        verify=request.verify,
        external_data=options.get("external_data", options["dynamo"]),
        initializers_as_inputs=bool(options.get("keep_initializers_as_inputs")),
        modules=modules,
        requested={node for node, module in modules.items() if module in request.kept_modules},
        weights=weights,
    )
    if request.kept_modules and not job.requested:
        warnings.warn("export_onnx: no node of the graph comes from a module in keep_fp32.", stacklevel=4)
    return job, cases


def _build(job: Job, cases: Cases, build: Build, announce: Callable[[str], None]) -> Outcome:
    """An unseen input that rounding hurts joins the samples, and a fresh one takes its place."""
    samples = list(cases.samples)
    for attempt in itertools.count():
        unseen, status = cases.unseen(seed=attempt) if job.verify else (None, PASSED)
        try:
            outcome = build(
                dataclasses.replace(job, samples=samples, unseen=unseen, may_retry=attempt < _RETRIES),
                announce,
            )
            break
        except UnseenInputFailed:
            assert unseen is not None
            samples.append(unseen)
    ran = bool(outcome.errors) or outcome.checks.get("rounded run") == PASSED
    outcome.checks["unseen input"] = status if ran else unverified("no output could be compared")
    return outcome
