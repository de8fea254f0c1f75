"""The public call, and the part of it that `amp.export_onnx` shares."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from apex.onnx import worker
from apex.onnx.destination import Destination
from apex.onnx.job import Arrays, Callbacks, Case, Job, Metric, Options, Origin, Unseen, require_packages
from apex.onnx.report import Report

Sample = Mapping[str, Any] | str | os.PathLike[str]


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    samples: Iterable[Sample] | Sample = (),
    precision: str = "fp16",
    io: str = "fp32",
    keep_fp32: Iterable[str] | str = (),
    tolerance: float = 2e-2,
    provider: str | None = None,
    metric: Metric | None = None,
    verify: bool = True,
) -> Report:
    """Write the ONNX file `source` at half its size, and show that the result is right.

        report = apex.onnx.convert("model.onnx", "half.onnx", samples=["a.npz", "b.npz"], provider="cuda")
        print(report)

    Weights are stored in 16 bits, and only what would overflow or lose accuracy computes in fp32.
    An earlier file is replaced only once the new one has passed.

    Args:
        source: The file to read.
        destination: The path to write. External data goes beside it, to `<destination>.data`.
        samples: Real inputs, each a dict from input names to arrays or the path of an .npz file.
            Without any, inputs are made up and the ranges are guesses.
        precision: "fp16" or "bf16".
        io: "fp16" makes the fp32 inputs and outputs fp16.
        keep_fp32: Globs on the names of nodes that compute in fp32.
        tolerance: The most that an output may differ from the source's, relative to its scale.
        provider: The onnxruntime provider to choose and check on, such as "webgpu", "cuda" or "tensorrt".
            None emulates 16-bit rounding on the CPU.
        metric: `metric(inputs, expected, actual)` takes three dicts of arrays, and returns the error to
            compare with `tolerance`.
        verify: False chooses precisions in the same way, but checks nothing.

    Raises:
        VerificationError: The file failed a check and was not written.
    """
    require_packages("apex.onnx")
    if precision not in ("fp16", "bf16"):
        raise ValueError(f"precision must be 'fp16' or 'bf16', not {precision!r}.")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path (str or Path), not {type(source).__name__}.")
    patterns = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"keep_fp32 takes patterns for node names, such as '/head/*', not {patterns!r}.")
    given = [samples] if isinstance(samples, Mapping | str | os.PathLike) else samples
    cases = [_case(f"samples[{number}]", sample) for number, sample in enumerate(given)]
    options = Options(precision, io, tolerance, provider, verify)
    with conversion("apex.onnx", destination, options, metric) as running:
        return running.finish(Path(source), cases, patterns)


def _case(label: str, sample: Any) -> Case | Path:
    if isinstance(sample, str | os.PathLike):
        return Path(sample)
    if not isinstance(sample, Mapping):
        raise TypeError(
            f"{label} must map input names to arrays: pass a dict or an .npz file, not {type(sample)}."
        )

    def plain(item: Any) -> Any:
        return [*map(plain, item)] if isinstance(item, list) else None if item is None else np.asarray(item)

    return Case(label, {name: plain(item) for name, item in sample.items()})


@dataclasses.dataclass(frozen=True)
class Conversion:
    """A destination with its scratch folder, and a worker that is ready for the source."""

    destination: Destination
    options: Options
    scratch: Path
    call: worker.Call
    callbacks: Callbacks

    def finish(
        self,
        source: Path,
        samples: Sequence[Case | Path],
        keep_fp32: Sequence[str],
        origin: Origin | None = None,
        unseen: Unseen | None = None,
    ) -> Report:
        job = Job(source, self.destination, self.scratch, self.options, samples, keep_fp32, origin)
        job.staged.parent.mkdir()
        report: Report = self.call("convert", job, dataclasses.replace(self.callbacks, unseen=unseen))
        for message in report.warnings:
            warnings.warn(message, stacklevel=3)
        self.destination.commit(job.staged)
        return report


@contextlib.contextmanager
def conversion(
    title: str, path: str | os.PathLike[str], options: Options, metric: Metric | None
) -> Iterator[Conversion]:
    from tqdm import tqdm

    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function of (inputs, expected, actual), not {metric!r}.")
    destination = Destination(path)
    with (
        destination.scratch() as scratch,
        worker.started(scratch / "worker.log") as call,
        # disable=None shows the line on a terminal only.
        tqdm(bar_format=f"{title} [{{elapsed}}] {{desc}}", disable=None, leave=False) as progress,
    ):
        callbacks = Callbacks(
            progress.set_description_str, None if metric is None else partial(_measure, metric), None
        )
        if options.provider is not None:
            call("check_provider", options.provider, callbacks)
        yield Conversion(destination, options, scratch, call, callbacks)


def _measure(metric: Metric, inputs: Arrays, expected: Arrays, actual: Arrays) -> float:
    result = metric(inputs, expected, actual)
    try:
        error = float(result)
    except (TypeError, ValueError):
        raise TypeError(f"metric must return one number, the error, not {result!r:.80}.") from None
    return math.inf if math.isnan(error) else abs(error)
