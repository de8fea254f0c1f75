"""amp.export_onnx beside other routes to a 16-bit ONNX file, on nine models. Prints Markdown tables.

    python benchmarks/onnx_export.py            # every route that is installed
    python benchmarks/onnx_export.py --ours     # only amp.export_onnx, with its time and memory

The peers are `pip install onnxconverter-common "nvidia-modelopt[onnx]"`. Every file is judged alike: ONNX's
full check, a default load in onnxruntime, and a run with real fp16 rounding on an input that no route saw.
"""

import argparse
import contextlib
import copy
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnx_models
import torch
from onnx_ir.passes.common import ShapeInferencePass
from onnx_models import Subject, half_product_share, print_table
from timing import median_seconds

from apex.amp.export.onnx import export_onnx
from apex.onnx.emulator import Emulator
from apex.onnx.verify import error_of

OURS = "amp.export_onnx"
LOAD = (
    "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])"
)


def options(subject: Subject) -> dict[str, Any]:
    shapes = tuple(subject.axes for _ in subject.example)
    is_variadic = isinstance(subject.model, onnx_models.FirstOutput)
    dynamic = {"dynamic_shapes": (shapes,) if is_variadic else shapes} if subject.axes else {}
    return {"verbose": False, "input_names": [f"x{index}" for index in range(len(shapes))], **dynamic}


def plain(subject: Subject, path: Path) -> None:
    torch.onnx.export(subject.model, subject.example, path, **options(subject))


def with_autocast(subject: Subject, fp32: Path, path: Path) -> None:
    with torch.autocast("cpu", torch.float16):
        plain(subject, path)


def with_half(subject: Subject, fp32: Path, path: Path) -> None:
    example = tuple(x.half() if x.is_floating_point() else x for x in subject.example)
    plain(subject._replace(model=copy.deepcopy(subject.model).half(), example=example), path)


def with_converter(subject: Subject, fp32: Path, path: Path) -> None:
    from onnxconverter_common.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(fp32), keep_io_types=True), path)


def with_modelopt(subject: Subject, fp32: Path, path: Path) -> None:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    data = fp32.parent.with_name("calibration.npz")
    arrays: dict[str, Any] = {f"x{index}": x.numpy() for index, x in enumerate(subject.example)}
    np.savez(data, **arrays)
    model = convert_to_mixed_precision(
        str(fp32), keep_io_types=True, calibration_data=str(data), providers=["cpu"]
    )
    onnx.save(model, path)


PEERS: dict[str, tuple[str, Callable[[Subject, Path, Path], None]]] = {
    "torch.autocast": ("torch", with_autocast),
    ".half()": ("torch", with_half),
    "onnxconverter-common": ("onnxconverter_common", with_converter),
    "ModelOpt AutoCast": ("modelopt", with_modelopt),
}


def folder_size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.iterdir())


def judge(subject: Subject, fp32: Path, path: Path) -> dict[str, Any]:
    size = folder_size(path) / folder_size(fp32)
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return {"size": size, "fault": "invalid"}
    if subprocess.run([sys.executable, "-c", LOAD, path], capture_output=True).returncode:
        return {"size": size, "fault": "does not load"}
    model = ir.load(path)
    ShapeInferencePass()(model)
    feeds = {f"x{index}": x.numpy() for index, x in enumerate(subject.unseen)}
    (actual,) = Emulator(model).open(model)(feeds).values()
    with torch.no_grad():
        error = error_of(actual, subject.model(*subject.unseen).numpy())
    return {"size": size, "error": error, "share": half_product_share(path)}


def resident_bytes() -> int:
    """Of this process and its children (Linux)."""
    total = 0
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = status.read_text().rpartition(")")[2].split()
            if os.getpid() in (int(status.parent.name), int(fields[1])):
                total += int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    return total


def idle_bytes(subject: Subject) -> int:
    """With the exporter imported, and the weights read in: they may be mapped from a file."""
    torch.onnx.export(torch.nn.Linear(2, 2).eval(), (torch.ones(2, 2),), verbose=False)
    for parameter in subject.model.parameters():
        parameter.detach().sum()
    return resident_bytes()


@contextlib.contextmanager
def watching_memory() -> Iterator[list[int]]:
    readings, done = [resident_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            readings.append(resident_bytes())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def measure(name: str, peers: list[str], rounds: int) -> dict[str, dict[str, Any]]:
    """One model, in a process of its own."""
    warnings.simplefilter("ignore")
    os.dup2(2, 1)  # the peers print
    with tempfile.TemporaryDirectory() as folder:
        paths = {route: Path(folder, str(i), "model.onnx") for i, route in enumerate(["fp32", OURS, *peers])}
        for path in paths.values():
            path.parent.mkdir()
        subject = onnx_models.load(name)
        weights = sum(parameter.nbytes for parameter in subject.model.parameters())
        idle = idle_bytes(subject) - weights

        def ours() -> None:
            export_onnx(subject.model, subject.example, paths[OURS], **options(subject))

        with watching_memory() as readings:
            ours()
        contenders = {"fp32": lambda: plain(subject, paths["fp32"]), OURS: ours}
        seconds = median_seconds(contenders, rounds=rounds, warmup=0) if rounds else {}
        if not rounds:
            contenders["fp32"]()
        results = {OURS: judge(subject, paths["fp32"], paths[OURS])}
        results[OURS] |= {"weights": weights, "memory": (max(readings) - idle) / weights, "seconds": seconds}
        for route in peers:
            try:
                PEERS[route][1](subject, paths["fp32"], paths[route])
                results[route] = judge(subject, paths["fp32"], paths[route])
            except Exception as error:
                print(f"{route} on {name}: {error!r:.500}", file=sys.stderr)
                results[route] = {"fault": f"raises {type(error).__name__}"}
    print(name, results, file=sys.stderr)
    return results


def is_sound(result: dict[str, Any]) -> bool:
    return result.get("error", np.inf) <= 2e-2


def meets_targets(result: dict[str, Any]) -> bool:
    return is_sound(result) and result["size"] <= 0.55 and result["share"] >= 0.75


def cell(result: dict[str, Any]) -> str:
    if "fault" in result:
        return result["fault"]
    error = f"{result['error']:.1e}" if np.isfinite(result["error"]) else "NaN"
    return f"{result['size']:.2f} / {error if is_sound(result) else f'**{error}**'} / {result['share']:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ours", action="store_true", help="leave out the peers")
    parser.add_argument("--models", nargs="+", choices=onnx_models.MODELS, default=list(onnx_models.MODELS))
    parser.add_argument("--rounds", type=int, default=1, help="timed exports of each model; 0 times nothing")
    args = parser.parse_args()
    peers = [
        route for route, (package, _) in PEERS.items() if not args.ours and importlib.util.find_spec(package)
    ]
    results = {}
    for name in args.models:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(measure, name, peers, args.rounds).result()
    routes = [OURS, *peers]
    tallies = {"Error at most 2e-2": is_sound, "And size at most 0.55, products at least 75%": meets_targets}
    print("Size against fp32 / error on unseen input / matrix products in fp16\n")
    print_table(
        ["Model", *routes],
        *([name, *(cell(row[route]) for route in routes)] for name, row in results.items()),
        *(
            [title, *(f"{sum(test(row[r]) for row in results.values())} of {len(results)}" for r in routes)]
            for title, test in tallies.items()
        ),
    )
    costs = [["Model", "fp32 weights", "Plain fp32 export", "Time against it", "Peak memory / weights"]]
    for name, row in results.items():
        ours, seconds = row[OURS], row[OURS]["seconds"]
        times = (
            [f"{seconds['fp32']:.1f} s", f"{seconds[OURS] / seconds['fp32']:.2f}x"] if seconds else ["", ""]
        )
        memory = f"{ours['memory']:.2f}x" if ours["weights"] > 200e6 else ""
        costs.append([name, f"{ours['weights'] / 1e6:.0f} MB", *times, memory])
    print_table(*costs)
    print("Memory, for models over 200 MB, counts the weights and the child process, but no imports.")


if __name__ == "__main__":
    main()
