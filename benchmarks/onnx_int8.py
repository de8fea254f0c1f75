"""apex.onnx's int8 files beside onnxruntime's quantisers. Prints Markdown tables.

    make bench-int8

Each converter gets the same 16 samples, and its file is judged on 24 other inputs, with none of apex's code.
Speed is against the fp32 file on onnxruntime's CPU provider, on one thread, in turns. Each of onnxruntime's
quantisers is tried with several settings, and the one with the least error on those very inputs is shown.
Of settings within 5% of that error, it is the fastest.
"""

import argparse
import contextlib
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxscript.optimizer
import torch
import transformers
from matplotlib.figure import Figure
from onnx_inputs import Arrays, photographs, token_batches
from onnx_models import CACHE, FirstOutput, print_table, watching_memory
from onnx_sessions import on_cpu, size_of
from onnxruntime import quantization
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

SAMPLES, OTHERS = 16, 24


class Subject(NamedTuple):
    kind: Any
    name: str
    task: str  # "embeddings", which are a text's mean and a picture's first token, or what the choices are
    takes_text: bool = True


MODELS = {
    "all-MiniLM-L6-v2": Subject(
        transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", "embeddings"
    ),
    "flan-t5-small": Subject(transformers.T5EncoderModel, "google/flan-t5-small", "embeddings"),
    "distilbert-sst2": Subject(
        transformers.AutoModelForSequenceClassification,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "labels",
    ),
    "distilgpt2": Subject(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", "best tokens"),
    "dinov2-small": Subject(transformers.AutoModel, "facebook/dinov2-small", "embeddings", False),
    "resnet-50": Subject(
        transformers.AutoModelForImageClassification, "microsoft/resnet-50", "classes", False
    ),
}


class Result(NamedTuple):
    size: float
    speed: float
    error: float
    task: str
    notes: str = ""


def inputs_of(subject: Subject) -> list[Arrays]:
    if not subject.takes_text:
        return photographs(SAMPLES, OTHERS)
    return [
        {key: batch[key] for key in ("input_ids", "attention_mask")}
        for batch in token_batches(subject.name, SAMPLES + OTHERS)
    ]


def exported(label: str, subject: Subject, example: Arrays) -> Path:
    """A tied weight is stored twice, as most published files have it."""
    if not (path := CACHE / f"{label}-fp32.onnx").exists():
        model = subject.kind.from_pretrained(subject.name, dtype=torch.float32, attn_implementation="eager")
        model.config.use_cache = False
        shapes = (tuple({0: "batch", 1: "length"} for _ in example),) if subject.takes_text else None
        tensors = tuple(map(torch.from_numpy, example.values()))
        program = torch.onnx.export(
            FirstOutput(model, *example).eval(),
            tensors,
            input_names=list(example),
            dynamic_shapes=shapes,
            verbose=False,
        )
        onnxscript.optimizer.fold_constants(
            program.model, should_fold=lambda node: node.op_type == "Transpose", output_size_limit=1 << 30
        )
        program.save(path, external_data=True)
    return path


def in_turns(
    paths: Sequence[Path], inputs: Sequence[Arrays]
) -> Iterator[tuple[list[np.ndarray], list[float]]]:
    """For each input, each file's output and the CPU time of its second run."""
    sessions = list(map(on_cpu, paths))
    for feeds in inputs:
        outputs, seconds = [], []
        for session in sessions:
            outputs.append(session.run(None, feeds)[0].astype(np.float64))
            start = time.thread_time()
            session.run(None, feeds)
            seconds.append(time.thread_time() - start)
        yield outputs, seconds


def task_kept(subject: Subject, pairs: Sequence[Sequence[np.ndarray]]) -> str:
    if subject.task != "embeddings":
        return (
            f"{np.concatenate([a.argmax(-1) == b.argmax(-1) for a, b in pairs]).mean():.1%} of {subject.task}"
        )
    pooled = [[side.mean(0) if subject.takes_text else side[0] for side in pair] for pair in pairs]
    return f"cosine {min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pooled):.4f}"


def judged(subject: Subject, fp32: Path, path: Path, inputs: Sequence[Arrays]) -> Result:
    pairs, speeds = [], []  # a pair is the actual and the expected rows of one text or picture
    for feeds, (outputs, seconds) in zip(inputs, in_turns((path, fp32), inputs), strict=True):
        speeds.append(seconds[1] / seconds[0])
        for number, pair in enumerate(zip(*outputs, strict=True)):
            has_padding = subject.takes_text and pair[0].ndim == 2
            is_real = feeds["attention_mask"][number] == 1 if has_padding else ...
            pairs.append([np.atleast_2d(side[is_real]) for side in pair])
    wrong = sum((actual - expected).var(-1).sum() for actual, expected in pairs)
    error = (wrong / sum(expected.var(-1).sum() for _, expected in pairs)) ** 0.5
    return Result(size_of(path) / size_of(fp32), statistics.median(speeds), error, task_kept(subject, pairs))


def with_apex(fp32: Path, samples: Sequence[Arrays], path: Path) -> Iterator[str]:
    (folder := path.with_name("samples")).mkdir()
    for number, feeds in enumerate(samples):
        np.savez(folder / f"{number}.npz", **feeds)
    line = [sys.executable, "-m", "apex.onnx", fp32, path, "--samples", folder, "--precision", "int8"]
    before = os.times()
    with subprocess.Popen(line, stdout=sys.stderr) as command, watching_memory(command.pid) as readings:
        if command.wait():
            sys.exit(f"{fp32.name} was not converted.")
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    yield f"{seconds:.0f} s of CPU, {max(readings) / 1e6:.0f} MB for {size_of(fp32) / 1e6:.0f} MB"


class Reader(quantization.CalibrationDataReader):
    """It gives a range of the samples at a time, since a histogram takes only those of one shape together."""

    def __init__(self, samples: Sequence[Arrays]) -> None:
        self._samples, self._pending = samples, iter(samples)

    def __len__(self) -> int:
        return len(self._samples)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._pending = iter(self._samples[start_index:end_index])

    def get_next(self) -> Arrays | None:
        return next(self._pending, None)


def prepared(fp32: Path) -> onnx.ModelProto:
    """The quantisers stumble on the shapes that the exporter has noted."""
    model = onnx.load(fp32)
    del model.graph.value_info[:]
    return model


def with_dynamic(fp32: Path, samples: Sequence[Arrays], path: Path) -> Iterator[str]:
    """With all operators, it also takes the convolutions, for which its weights must be unsigned."""
    products, signed, unsigned = (
        ["Gather", "MatMul"],
        quantization.QuantType.QInt8,
        quantization.QuantType.QUInt8,
    )
    settings = [
        (products, True, False, signed),
        (products, False, False, signed),
        (products, True, True, signed),
        (None, True, False, unsigned),
    ]
    for operators, per_channel, reduce_range, kind in settings:
        quantization.quantize_dynamic(prepared(fp32), path, operators, per_channel, reduce_range, kind)
        if size_of(path) < size_of(fp32) / 2:  # otherwise it has left most weights as they were
            yield f"{'products only' if operators else 'all operators'}, {per_channel=}, {reduce_range=}"


def with_static(fp32: Path, samples: Sequence[Arrays], path: Path) -> Iterator[str]:
    methods = quantization.CalibrationMethod.MinMax, quantization.CalibrationMethod.Percentile
    for method, operators in itertools.product(methods, (["Conv", "Gather", "Gemm", "MatMul"], None)):
        notes = f"{method.name}, {'products only' if operators else 'all operators'}"
        try:
            quantization.quantize_static(
                prepared(fp32),
                path,
                Reader(samples),
                op_types_to_quantize=operators,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                calibrate_method=method,
                extra_options={"CalibStridedMinMax": 1},
            )
        except (IndexError, ValueError) as error:  # an attention mask's range overflows the histogram
            print(f"{notes} fails: {error}")
        else:
            yield notes


ROUTES: dict[str, Callable[[Path, Sequence[Arrays], Path], Iterator[str]]] = {
    "apex": with_apex,
    "quantize_dynamic": with_dynamic,
    "quantize_static": with_static,
}


def best_of(results: Sequence[Result]) -> Result:
    """The fastest of those whose errors are as good as the least."""
    least = np.nanmin([result.error for result in results])
    return max((result for result in results if result.error <= 1.05 * least), key=lambda r: r.speed)


def measure(label: str, routes: Sequence[str]) -> dict[str, Result]:
    subject, best = MODELS[label], {}
    inputs = inputs_of(subject)
    fp32 = exported(label, subject, inputs[0])
    for route in routes:
        with tempfile.TemporaryDirectory(dir=CACHE) as folder, contextlib.redirect_stdout(sys.stderr):
            results = []
            for notes in ROUTES[route](fp32, inputs[:SAMPLES], path := Path(folder, "int8.onnx")):
                try:
                    results.append(judged(subject, fp32, path, inputs[SAMPLES:])._replace(notes=notes))
                    print(label, route, results[-1])
                except (Fail, InvalidArgument) as error:
                    print(f"{label}, {route}, {notes}: the file does not run: {error}")
            best[route] = best_of(results)
    return best


def plot(results: dict[str, dict[str, Result]], path: str) -> None:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    colours = dict(zip(ROUTES, ("#2a78b5", "#e07b1a", "#777777"), strict=True))
    for (label, found), marker in zip(results.items(), "osD^vP", strict=False):
        axes.scatter([], [], marker=marker, facecolor="none", edgecolor="black", label=label)
        for route, result in found.items():
            axes.scatter(result.speed, result.error, 55, colours[route], marker=marker)
    for route, colour in colours.items():
        axes.bar(0, 0, color=colour, label=route)
    axes.axhline(0.05, color="#b3261e", linestyle="--", linewidth=1, label="apex's tolerance")
    axes.set(
        xlim=(0.5, None),
        yscale="log",
        xlabel="speed against fp32 (more is better)",
        ylabel="relative L2 error (less is better)",
    )
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--plot", metavar="FILE.png", help="also draw error against speed")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    CACHE.mkdir(parents=True, exist_ok=True)
    results = {label: measure(label, args.routes) for label in args.models}
    rows = [
        [label, route, f"{size:.2f}", f"{speed:.2f}", f"{error:.3f}", task, notes]
        for label, found in results.items()
        for route, (size, speed, error, task, notes) in found.items()
    ]
    print_table(["Model", "Converter", "Size", "Speed", "Error", "The task", "Notes"], *rows)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
