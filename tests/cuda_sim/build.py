"""Compiles a shared library once for each version of its sources and of torch, outside the repository."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "csrc"
TORCH = Path(torch.__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cuda-sim"


def library(name: str, sources: Sequence[Path], headers: Sequence[Path], flags: Sequence[str] = ()) -> Path:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version} {flags}".encode())
    for path in sorted([*sources, *headers]):
        digest.update(path.read_bytes())
    target = CACHE / f"{name}-{digest.hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all start at once
        if not target.exists():
            includes = [f"-I{folder}" for folder in {TORCH / "include", *(path.parent for path in headers)}]
            _build(sources, [*flags, *includes], target)
    return target


def simulator() -> Path:
    return library("simulator", [SOURCES / "simulator.cpp"], list(SOURCES.glob("*.h")))


def _build(sources: Sequence[Path], flags: Sequence[str], target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_one(source: Path) -> Path:
            options = ["-std=c++20", "-O1", "-w", "-fPIC", *flags, "-x", "c++", "-c"]
            return _run_compiler([*options, source], Path(folder, f"{source.name}.o"))

        objects = list(pool.map(compile_one, sources))
        libraries = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        _run_compiler(["-shared", *objects, *libraries], Path(folder, target.name)).rename(target)


def _run_compiler(arguments: Sequence[str | Path], output: Path) -> Path:
    subprocess.run([os.environ.get("CXX", "g++"), *arguments, "-o", output], check=True)
    return output
