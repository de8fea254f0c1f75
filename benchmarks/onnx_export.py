"""amp.export_onnx without a provider, on ten models: its result, time and memory. Prints a Markdown table.

The error is that of the emulator, on an input that the export never saw.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_models
import torch
from onnx_ir.passes.common import ShapeInferencePass
from onnx_models import Subject, half_product_share, print_table, resident_bytes, watching_memory
from timing import median_seconds

from apex.amp.export.onnx import export_onnx
from apex.onnx.measures import DIFFERENCE
from apex.onnx.runtimes.emulator import Emulator


def options(subject: Subject) -> dict[str, Any]:
    shapes = tuple(subject.axes for _ in subject.example)
    is_variadic = isinstance(subject.model, onnx_models.FirstOutput)
    dynamic = {"dynamic_shapes": (shapes,) if is_variadic else shapes} if subject.axes else {}
    return {"verbose": False, "input_names": [f"x{index}" for index in range(len(shapes))], **dynamic}


def plain(subject: Subject, path: Path) -> None:
    torch.onnx.export(subject.model, subject.example, path, **options(subject))


def folder_size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.iterdir())


def unseen_error(subject: Subject, path: Path) -> float:
    model = ir.load(path)
    ShapeInferencePass()(model)
    feeds = {f"x{index}": x.numpy() for index, x in enumerate(subject.unseen)}
    (actual,) = Emulator(model).runner(model)(feeds).values()
    with torch.no_grad():
        return DIFFERENCE.error(actual, subject.model(*subject.unseen).numpy())


def idle_bytes(subject: Subject) -> int:
    """With the exporter imported, and the weights read in: they may be mapped from a file."""
    torch.onnx.export(torch.nn.Linear(2, 2).eval(), (torch.ones(2, 2),), verbose=False)
    for parameter in subject.model.parameters():
        parameter.detach().sum()
    return resident_bytes(os.getpid())


def measure(name: str, rounds: int) -> list[str]:
    """One model, in a process of its own."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        fp32, half = Path(first, "model.onnx"), Path(second, "model.onnx")
        subject = onnx_models.load(name)
        weights = sum(parameter.nbytes for parameter in subject.model.parameters())
        idle = idle_bytes(subject) - weights

        def ours() -> None:
            export_onnx(subject.model, subject.example, half, **options(subject))

        with watching_memory(os.getpid()) as readings:
            ours()
        seconds = median_seconds(
            {"plain": lambda: plain(subject, fp32), "ours": ours}, rounds=rounds, warmup=0
        )
        row = [
            name,
            f"{weights / 1e6:.0f} MB",
            f"{folder_size(half) / folder_size(fp32):.2f}",
            f"{unseen_error(subject, half):.1e}",
            f"{half_product_share(half):.0%}",
            f"{seconds['plain']:.1f} s",
            f"{seconds['ours'] / seconds['plain']:.2f}x",
            f"{(max(readings) - idle) / weights:.2f}x" if weights > 200e6 else "",
        ]
    print(*row, file=sys.stderr)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=onnx_models.MODELS, default=list(onnx_models.MODELS))
    parser.add_argument("--rounds", type=int, default=1, help="timed exports of each model")
    args = parser.parse_args()
    rows = []
    for name in args.models:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(pool.submit(measure, name, args.rounds).result())
    heads = ["Model", "fp32 weights", "Size", "Error", "Products in fp16", "Plain export", "Time against it"]
    print_table([*heads, "Peak memory / weights"], *rows)


if __name__ == "__main__":
    main()
