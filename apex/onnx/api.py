"""The public call, and the part of it that `amp.export_onnx` shares."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from apex.onnx import arguments, worker
from apex.onnx.destination import Destination
from apex.onnx.job import Callbacks, Case, Job, Options, Origin, Vary, VerificationError, require_packages
from apex.onnx.report import Report

Sample = Mapping[str, Any] | str | os.PathLike[str]

PRECISIONS = ("fp16", "bf16", "int8")


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    samples: Iterable[Sample] | Sample = (),
    precision: str = "fp16",
    io: str = "fp32",
    keep_fp32: Iterable[str] | str = (),
    tolerance: arguments.Tolerance = None,
    provider: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
    metric: arguments.Metric = None,
    verify: bool = True,
) -> Report:
    """Write the ONNX file `source` at a half or a quarter of its size, and show that the result is right.

        report = apex.onnx.convert("model.onnx", "small.onnx", samples="samples/", precision="int8")
        print(report)

    Only what would overflow or lose accuracy keeps a wider type. A file that misses its tolerance is never
    written, and an earlier file is replaced only once the new one has passed.

    Args:
        source: The file to read.
        destination: The path to write. External data goes beside it.
        samples: Real inputs: dicts from input names to arrays, or paths of .npz and .npy files, folders
            and globs. Without any, little more than the storage can be halved. int8 needs at least two.
        precision: "fp16", "bf16" or "int8".
        io: "fp16" makes the fp32 inputs and outputs fp16.
        keep_fp32: Globs on the names of nodes that compute in fp32.
        tolerance: The largest error, in the metric's unit, or a dict of them by output. None takes each
            metric's own.
        provider: The onnxruntime provider to choose and check on, such as "webgpu", "cuda" or "tensorrt".
            With None, 16-bit rounding is emulated, and int8 runs on the CPU provider.
        provider_options: Passed on to the provider.
        metric: How outputs are judged: "difference", "probability", "logits", "top1", "cosine", "spectrum",
            "l2", "package.module:function", or a function `metric(inputs, expected, actual)` from three
            dicts of arrays to the error. For single outputs, give "OUTPUT=NAME", a list of those, or a
            dict. None chooses for each output.
        verify: False chooses precisions in the same way, and skips the checks of the finished file.

    Raises:
        VerificationError: The file failed a check and was not written.
    """
    require_packages("apex.onnx")
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be 'fp16', 'bf16' or 'int8', not {precision!r}.")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path (str or Path), not {type(source).__name__}.")
    patterns = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"keep_fp32 takes patterns for node names, such as '/head/*', not {patterns!r}.")
    listed = [samples] if isinstance(samples, Mapping | str | os.PathLike) else samples
    cases = [_case(f"samples[{number}]", sample) for number, sample in enumerate(listed)]
    given = arguments.checked(precision, io, metric, tolerance, provider, provider_options, verify)
    with conversion("apex.onnx", os.fspath(source), destination, given) as running:
        return running.finish(Path(source), cases, patterns)


def _case(label: str, sample: Any) -> Case | Path:
    if isinstance(sample, str | os.PathLike):
        return Path(sample)
    if not isinstance(sample, Mapping):
        raise TypeError(
            f"{label} must map input names to arrays: pass a dict or an .npz file, not {type(sample)}."
        )

    def plain(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        return [*map(plain, item)] if isinstance(item, list) else None if item is None else np.asarray(item)

    return Case(label, {name: plain(item) for name, item in sample.items()})


@dataclasses.dataclass(frozen=True)
class Conversion:
    """A destination with its scratch folder, and a worker that is ready for the source."""

    destination: Destination
    options: Options
    scratch: Path
    call: worker.Call
    end_worker: Callable[[], object]
    callbacks: Callbacks

    def finish(
        self,
        source: Path,
        samples: Sequence[Case | Path],
        keep_fp32: Sequence[str],
        origin: Origin | None = None,
        vary: Vary | None = None,
        accept: Callable[[Report], object] = lambda report: None,
    ) -> Report:
        """`accept` may still refuse the file."""
        job = Job(source, self.destination, self.scratch, self.options, samples, keep_fp32, origin)
        job.staged.parent.mkdir()
        report: Report = self.call("convert", job, dataclasses.replace(self.callbacks, vary=vary))
        accept(report)
        for message in report.warnings:
            warnings.warn(message, stacklevel=3)
        self.end_worker()  # Windows does not replace a file that a process has mapped
        self.destination.commit(job.staged)
        return report


@contextlib.contextmanager
def conversion(
    title: str, source: str, path: str | os.PathLike[str], given: arguments.Arguments
) -> Iterator[Conversion]:
    from tqdm import tqdm

    destination, options = Destination(path), given.options
    with (
        destination.scratch() as scratch,
        contextlib.ExitStack() as child,
        # disable=None shows the line on a terminal only.
        tqdm(bar_format=f"{title} [{{elapsed}}] {{desc}}", disable=None, leave=False) as progress,
    ):
        call = child.enter_context(worker.started(scratch / "worker.log"))
        callbacks = Callbacks(progress.set_description_str, given.call_metric, None)
        try:
            if options.provider is not None:
                call("check_provider", options, callbacks)
            yield Conversion(destination, options, scratch, call, child.close, callbacks)
        except VerificationError as error:
            report = error.report or Report(destination.path, source, options.precision)
            error.report = dataclasses.replace(report, refusal=str(error))
            raise
