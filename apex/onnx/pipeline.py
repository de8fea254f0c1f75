"""The stages in order, as the worker runs them: read, measure, choose, write, check, report."""

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Sequence

from apex.onnx import files, ops
from apex.onnx.calibrate import Calibration
from apex.onnx.candidate import Candidate
from apex.onnx.formats import FORMATS
from apex.onnx.formats.base import Format, Target
from apex.onnx.graph import initializers_of, is_float32, name_of, size_of
from apex.onnx.job import Callbacks, Job, Options, VerificationError
from apex.onnx.report import Report
from apex.onnx.runtimes.providers import Provider, ProviderError
from apex.onnx.search import LARGEST_SIZE, Search
from apex.onnx.source import Source, normalize
from apex.onnx.trials import Trials

_RETRIES = 2
_SPILL_BYTES = 1 << 26
_STRICT = 1 / 10  # of a measure's usual tolerance


def check_provider(options: Options, callbacks: Callbacks) -> None:
    callbacks.announce(f"starting {options.provider}")
    Provider(options.provider or "cpu", options.provider_options)


def convert(job: Job, callbacks: Callbacks) -> Report:
    """Write `job.staged`. Raises VerificationError if it must not be kept."""
    callbacks.announce("reading the file")
    form = FORMATS[job.options.precision]
    source = _read(job, form)
    calibration = Calibration(job, callbacks, source.model, form.measure, is_fitted=form.is_fitted)
    provider = Provider(job.options.provider or "cpu", job.options.provider_options, job.scratch)
    # Where the fp32 graph cannot be run to its end, a provider may never come back.
    is_emulated = calibration.cannot_run or not (job.options.provider or form.is_fitted)
    runtime = calibration.emulator if is_emulated else provider
    unsupported: set[str] = set()
    seed = 0
    while True:
        callbacks.announce("fitting the weights" if form.is_fitted else "applying the rules")
        writer = form.writer(source, calibration, Target(provider.name, unsupported))
        trials = Trials(writer, calibration, runtime, callbacks.announce, needs_headroom=not form.is_fitted)
        try:
            choice = _search(trials, source, calibration).choose(is_last_resort=seed > _RETRIES)
            if calibration.give_up_doubtful_stream(trials.results(choice)):
                continue
            candidate = Candidate(job, callbacks.announce, source, calibration, trials, provider, choice)
            if report := candidate.finish(seed, is_final=seed > _RETRIES):
                return report
            seed += 1
        except ProviderError as error:
            callbacks.announce(f"finding what {provider.name} cannot run")
            unsupported |= _culprits(error, form, source, calibration, provider, unsupported)


def _read(job: Job, form: Format) -> Source:
    model, data = files.load(job.source)
    destination = job.destination.path
    for written in (destination, destination.with_name(f"{destination.name}.data")):
        if written.resolve() in data and job.source.resolve() != destination.resolve():
            raise ValueError(f"{written} is the external data of {job.source}: choose another name.")
    if (opset := model.opset_imports[""]) < form.oldest_opset:
        raise ValueError(
            f"{job.source} has opset {opset}, and {form.name} needs {form.oldest_opset} or later. Export it "
            "with a newer opset, or raise it with onnx.version_converter."
        )
    with files.reading(job.source):
        source = normalize(model, job, form.passes, data)
    if source.fault and job.origin and job.options.verify:
        raise VerificationError(f"The exported graph fails ONNX's own check: {source.fault}")
    # Files that fail ONNX's check and run all the same are common, so onnxruntime has the last word.
    if source.fault and not job.origin and not Provider("cpu", {}, job.scratch).can_run(model, []):
        raise ValueError(f"{job.source} is not valid ONNX: {source.fault.rstrip('.')}. Export it again.")
    if job.source.stat().st_size > _SPILL_BYTES:  # from disk, the weights are read one at a time
        files.save(model, spilled := job.scratch / "source.onnx", external_data=True)
        source = dataclasses.replace(source, model=files.load(spilled)[0])
    return source


def _search(trials: Trials, source: Source, calibration: Calibration) -> Search:
    weights = 4 * sum(size_of(value) for value in initializers_of(source.model) if is_float32(value))
    graph = min(max(source.size / max(weights, 1) - 1, 0), 0.1)  # which does not shrink
    is_strict = any(0 < c.tolerance < _STRICT * c.measure.tolerance for c in calibration.judge.criteria)
    work = calibration.ranges.work / max(len(calibration.cases) + len(calibration.fitting), 1)
    return Search(trials, work, LARGEST_SIZE - (1 - LARGEST_SIZE) * graph, is_strict=is_strict)


def _culprits(
    error: ProviderError,
    form: Format,
    source: Source,
    calibration: Calibration,
    provider: Provider,
    known: set[str],
) -> set[str]:
    """The operators or nodes that the provider has stumbled on."""

    def runs_without(suspects: Collection[str]) -> bool:
        writer = form.writer(source, calibration, Target(provider.name, {*known, *suspects}))
        return provider.can_run(writer.write(frozenset()), calibration.cases[-1:])

    nodes = list(source.model.graph.all_nodes())
    operators = {*(node.op_type for node in nodes), *form.operators} - known
    if named := (operators | set(map(name_of, nodes)) - known).intersection(error.culprits):
        return named
    # Products are suspected last: with them in fp32, whatever follows them is in fp32 too.
    for suspects in (operators.intersection(form.operators), operators - ops.PRODUCTS, operators):
        if suspects and runs_without(suspects):
            return _needed(sorted(suspects), runs_without)
    raise VerificationError(f"{provider.name} cannot run the file, even with all arithmetic in fp32: {error}")


def _needed(names: Sequence[str], is_good: Callable[[Collection[str]], bool]) -> set[str]:
    """A subset that is good, given that the whole is and the empty set is not, by bisection."""
    kept, groups = set(names), deque([names])
    while groups:
        group = groups.popleft()
        if (rest := kept.difference(group)) and is_good(rest):
            kept = rest
        elif len(group) > 1:
            groups += (group[len(group) // 2 :], group[: len(group) // 2])
    return kept
