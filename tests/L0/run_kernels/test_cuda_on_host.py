"""The CUDA sources, compiled for the host under ASan and UBSan, against the references."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from apex.kernels import self_check

EMULATOR = Path(__file__).parent / "cuda_on_host"
CSRC = Path(__file__).parents[3] / "csrc"
TORCH = Path(torch.__file__).parent
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted((CSRC / "cuda").iterdir())
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line
]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout.strip()


def build(folder):
    def compile_one(source):
        flags = [
            "-std=c++20",
            "-fPIC",
            "-g1",
            "-fno-strict-aliasing",
            "-DTORCH_TARGET_VERSION=0x020a000000000000",
        ]
        flags += ["-O1", "-fcf-protection=none"] if source.parent == EMULATOR else SANITIZERS
        output = folder / f"{source.stem}.o"
        run("g++", *flags, f"-I{EMULATOR}", f"-I{TORCH}/include", "-x", "c++", "-c", source, "-o", output)
        return output

    # The CPU module's binding hands host tensors to the CUDA back end.
    sources = [CSRC / "cpu/module.cpp", *(CSRC / "cuda").glob("*.cu"), EMULATOR / "emulator.cpp"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    run(
        "g++", "-shared", *SANITIZERS, *objects, f"-L{TORCH}/lib", "-ltorch_cpu", "-o", folder / "emulated.so"
    )
    return folder / "emulated.so"


def test_kernels_match_their_references_and_need_every_barrier(tmp_path):
    runtimes = [run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    options = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16"
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, EMULATOR / "run_checks.py", build(tmp_path), *BARRIERS]
    report = json.loads(run(*command, env=os.environ | environment).splitlines()[-1])

    assert report["backend"] == "native, CUDA 0.0"
    names = [*dict(self_check.checks(torch.device("cpu"))), "labels_out_of_range", "rows_beyond_32_bits"]
    assert report["intact"] == dict.fromkeys(names)
    assert BARRIERS
    assert [barrier for barrier in BARRIERS if report[barrier] is None] == []
