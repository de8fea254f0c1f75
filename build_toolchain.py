"""Finds out which of the compiled modules this machine can build, and why. Used by setup.py."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

OLDEST_TORCH = (2, 10)


class Unavailable(Exception):
    """A module cannot be built. The message says why, and what would help."""


def _run(*command: str) -> str:
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise Unavailable(f"`{command[0]}` cannot be run ({error.strerror})") from error
    if done.returncode:
        raise Unavailable(f"`{command[0]}` fails: {done.stdout.strip()[-500:] or done.returncode}")
    return done.stdout


def _compile_sample(command: list[str], suffix: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"sample{suffix}")
        source.write_text("#include <optional>\nstd::optional<int> sample;\n")
        return _run(*command, "-std=c++17", "-c", str(source), "-o", str(Path(folder, "sample.o")))


def find_torch() -> ModuleType:
    try:
        import torch
    except ImportError:
        raise Unavailable(
            "torch cannot be imported here; install it first, and pass --no-build-isolation to pip"
        ) from None
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        raise Unavailable(
            f"torch {torch.__version__} is too old; install {'.'.join(map(str, OLDEST_TORCH))} or later"
        )
    return torch


def find_compiler() -> str:
    """Check the C++ compiler that torch's extension builder will use, and describe it."""
    find_torch()
    if sys.platform == "win32":
        raise Unavailable("the kernels need GCC or Clang; use WSL to get them on Windows")
    command = shlex.split(os.environ.get("CXX") or "c++")
    try:
        _compile_sample(command, ".cpp")
    except Unavailable as error:
        raise Unavailable(f"{error}; install g++ or clang++, or name one in CXX") from None
    return _run(*command, "--version").partition("\n")[0]


def find_nvcc() -> str:
    """Check nvcc, point CUDA_HOME at its toolkit, and describe it."""
    torch = find_torch()
    if torch.version.cuda is None:
        raise Unavailable(f"torch {torch.__version__} was built without CUDA")
    find_compiler()
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (
        shutil.which("nvcc", path=f"{home}/bin")
        if home
        else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    if nvcc is None:
        raise Unavailable(f"there is no nvcc in {home or 'PATH'}; install the CUDA toolkit, or set CUDA_HOME")
    version = re.findall(r"release (\d+\.\d+)", _run(nvcc, "--version"))[0]
    if version.split(".")[0] != torch.version.cuda.split(".")[0]:
        raise Unavailable(
            f"nvcc is for CUDA {version} but torch for {torch.version.cuda}; "
            "set CUDA_HOME to a toolkit of torch's major version"
        )
    command = [nvcc, "-ccbin", os.environ["CC"]] if os.environ.get("CC") else [nvcc]
    _compile_sample(command, ".cu")
    # Where nvcc is a wrapper script, its path says nothing of the toolkit's. nvcc itself knows.
    tops = re.findall(r"^#\$ TOP=(.+)$", _compile_sample([*command, "--dryrun"], ".cu"), re.MULTILINE)
    homes = [Path(top).resolve() for top in tops if not home] + [Path(nvcc).parent.parent]
    os.environ["CUDA_HOME"] = str(next(path for path in homes if (path / "bin/nvcc").exists()))
    return f"nvcc {version} in {os.environ['CUDA_HOME']}, for {_choose_architectures(torch, nvcc)}"


def _choose_architectures(torch: ModuleType, nvcc: str) -> str:
    if (chosen := os.environ.get("TORCH_CUDA_ARCH_LIST", "")) not in ("", "native"):
        return f"{chosen} (from TORCH_CUDA_ARCH_LIST)"
    if torch.cuda.is_available():
        return "the visible GPUs"

    def numbers(names: list[str]) -> set[int]:
        return {int(name[3:]) for name in names if re.fullmatch(r"sm_\d+", name)}

    known = numbers(_run(nvcc, "--list-gpu-code").split())
    # Some releases of torch list their architectures only when a GPU is visible.
    wanted = numbers(torch.cuda.get_arch_list()) or {70, 75, 80, 86, 90, 100, 120}
    chosen = ";".join(f"{number // 10}.{number % 10}" for number in sorted(wanted & known)) + "+PTX"
    os.environ["TORCH_CUDA_ARCH_LIST"] = chosen
    return f"{chosen} (no GPU is visible; set TORCH_CUDA_ARCH_LIST to build fewer)"
