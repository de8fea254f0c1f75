"""apex.onnx beside onnxruntime's converter and ModelOpt AutoCast, judged on WebGPU. Prints a Markdown table.

    make bench-webgpu

Each route gets the same 6 samples, and its file is judged on 20 other inputs, with none of apex's code.
Without a GPU this takes about an hour.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import onnx
import torch
import transformers
from onnx_inputs import Arrays, photographs, token_batches
from onnx_models import FirstOutput, half_product_share, print_table
from onnx_sessions import on_cpu, on_webgpu, size_of
from onnxruntime.transformers.float16 import convert_float_to_float16

from apex import amp

SAMPLES, OTHERS = 6, 20
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Subject(NamedTuple):
    model: torch.nn.Module | Path
    inputs: list[Arrays]  # the samples, and then the others
    counts_padding: bool = False


def pretrained(kind: Any, name: str, *, takes_text: bool) -> Subject:
    inputs = token_batches(name, SAMPLES + OTHERS) if takes_text else photographs(SAMPLES, OTHERS)
    return Subject(FirstOutput(kind.from_pretrained(name, dtype=torch.float32), *inputs[0]).eval(), inputs)


MODELS: dict[str, Callable[[], Subject]] = {
    "all-MiniLM-L6-v2": lambda: pretrained(transformers.AutoModel, MINILM, takes_text=True),
    "flan-t5-small": lambda: pretrained(transformers.T5EncoderModel, "google/flan-t5-small", takes_text=True),
    "t5-small": lambda: pretrained(transformers.T5EncoderModel, "google-t5/t5-small", takes_text=True),
    "resnet-50": lambda: pretrained(
        transformers.AutoModelForImageClassification, "microsoft/resnet-50", takes_text=False
    ),
    "dinov2-small": lambda: pretrained(transformers.AutoModel, "facebook/dinov2-small", takes_text=False),
    "MiniLM's published file": lambda: Subject(
        Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
        token_batches(MINILM, SAMPLES + OTHERS),
        True,
    ),
}


def tensors(inputs: Arrays) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, inputs.values()))


def export_options(subject: Subject) -> dict[str, Any]:
    names = list(subject.inputs[0])
    shapes = (tuple({0: "batch", 1: "length"} for _ in names),) if "input_ids" in names else None
    return {"input_names": names, "dynamic_shapes": shapes, "verbose": False}


def export_in_fp32(subject: Subject, path: Path) -> None:
    with torch.no_grad():
        torch.onnx.export(subject.model, tensors(subject.inputs[0]), path, **export_options(subject))


def unpadded_error(inputs: Arrays, expected: Arrays, actual: Arrays) -> float:
    real = inputs["attention_mask"] == 1
    return max(np.abs(actual[name] - y)[real].max() / np.abs(y[real]).max() for name, y in expected.items())


def with_apex(subject: Subject, fp32: Path, samples: list[Path], path: Path) -> None:
    if isinstance(subject.model, Path):
        command = [
            sys.executable,
            "-m",
            "apex.onnx",
            fp32,
            path,
            "--provider",
            "webgpu",
            "--samples",
            *samples,
        ]
        subprocess.run(command, check=True, stdout=sys.stderr)
    else:
        example, *others = map(tensors, subject.inputs[:SAMPLES])
        options = export_options(subject) | {"metric": unpadded_error if len(example) > 1 else None}
        report = amp.export_onnx(subject.model, example, path, samples=others, provider="webgpu", **options)
        print(report, file=sys.stderr)


def with_onnxruntime(subject: Subject, fp32: Path, samples: list[Path], path: Path) -> None:
    onnx.save(convert_float_to_float16(onnx.load(fp32), keep_io_types=True), path)


def with_modelopt(python: str) -> Callable[..., None]:
    def convert(subject: Subject, fp32: Path, samples: list[Path], path: Path) -> None:
        command = [python, "-m", "modelopt.onnx.autocast", "--onnx_path", fp32, "--output_path", path]
        command += ["--keep_io_types", "--providers", "cpu", "--calibration_data", samples[0].parent]
        subprocess.run(command, check=True, stdout=sys.stderr)

    return convert


def errors_on_webgpu(subject: Subject, fp32: Path, path: Path) -> list[float]:
    half, full = on_webgpu(path), on_cpu(fp32)
    errors = []
    for inputs in subject.inputs[SAMPLES:]:
        actual, expected = (session.run(None, inputs)[0] for session in (half, full))
        if "attention_mask" in inputs and not subject.counts_padding:
            actual, expected = (output[inputs["attention_mask"] == 1] for output in (actual, expected))
        errors.append(np.nan_to_num(np.abs(actual - expected).max() / np.abs(expected).max(), nan=np.inf))
    return errors


def measure(subject: Subject, routes: dict[str, Callable[..., None]], folder: Path) -> list[str]:
    fp32 = subject.model if isinstance(subject.model, Path) else folder / "fp32.onnx"
    if not isinstance(subject.model, Path):
        export_in_fp32(subject, fp32)
    samples = [folder / "samples" / f"{number}.npz" for number in range(SAMPLES)]
    samples[0].parent.mkdir()
    for sample, inputs in zip(samples, subject.inputs, strict=False):
        np.savez(sample, **inputs)
    cells = []
    for number, (name, route) in enumerate(routes.items()):
        path, start, failure = folder / f"{number}.onnx", time.perf_counter(), "does not convert"
        try:
            route(subject, fp32, samples, path)
            seconds, failure = time.perf_counter() - start, "does not run"
            errors = errors_on_webgpu(subject, fp32, path)
        except Exception as error:
            print(f"{name}: {error!r:.500}", file=sys.stderr)
            cells.append(failure)
            continue
        past = sum(error > 2e-2 for error in errors)
        worst = f"{max(errors):.1e}" if max(errors) < 1e9 else "NaN"
        cells.append(
            f"{past} / {worst} / {size_of(path) / size_of(fp32):.2f} / {half_product_share(path):.0%}"
        )
        print(f"{name}: {cells[-1]} in {seconds:.0f} s", np.round(errors, 4), file=sys.stderr)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--routes", nargs="+", choices=("apex", "onnxruntime", "ModelOpt"))
    parser.add_argument("--modelopt", metavar="PYTHON", help="an interpreter that has nvidia-modelopt[onnx]")
    args = parser.parse_args()
    routes = {"apex": with_apex, "onnxruntime": with_onnxruntime}
    routes |= {"ModelOpt": with_modelopt(args.modelopt)} if args.modelopt else {}
    routes = {name: route for name, route in routes.items() if name in (args.routes or routes)}
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = []
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            rows.append([name, *measure(MODELS[name](), routes, Path(folder))])
    print(f"Inputs of {OTHERS} past 2e-2 / worst error / size against fp32 / products in fp16\n")
    print_table(["Model", *routes], *rows)


if __name__ == "__main__":
    main()
