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
FIRST_TORCH_ON_CXX20 = (2, 12)
# The oldest architecture behind each name that TORCH_CUDA_ARCH_LIST may hold.
FAMILIES = {"Kepler": 35, "Maxwell": 50, "Pascal": 60, "Volta": 70, "Ada": 89, "Hopper": 90, "Blackwell": 100}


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
        # nvcc only warns of a standard that its host compiler lacks, so the sample needs a header from it.
        source.write_text(f"#include <{'concepts' if cxx_standard() == 20 else 'optional'}>\n")
        flags = [f"-std=c++{cxx_standard()}", "-c"]
        return _run(*command, *flags, str(source), "-o", str(Path(folder, "sample.o")))


def _release(torch: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def cxx_standard() -> int:
    """The standard that torch's headers are written in. The probes and the build both use it."""
    return 20 if _release(find_torch()) >= FIRST_TORCH_ON_CXX20 else 17


def find_torch() -> ModuleType:
    try:
        import torch
    except ImportError:
        raise Unavailable(
            "torch cannot be imported here; install it first, and pass --no-build-isolation to pip"
        ) from None
    if _release(torch) < OLDEST_TORCH:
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
        raise Unavailable(
            f"{error}; install a g++ or clang++ that knows C++{cxx_standard()}, or name one in CXX"
        ) from None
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
    """Set TORCH_CUDA_ARCH_LIST to what is wanted and nvcc has a target for, and describe it."""
    targets = _numbers(_run(nvcc, "--list-gpu-code").split())
    # Some releases of torch list their architectures only when a GPU is visible.
    of_torch = _numbers(torch.cuda.get_arch_list()) or {70, 75, 80, 86, 90, 100, 120}
    if (setting := os.environ.get("TORCH_CUDA_ARCH_LIST", "")) not in ("", "native"):
        wanted, origin = setting.replace(";", " ").split(), "from TORCH_CUDA_ARCH_LIST"
    elif torch.cuda.is_available():
        cards = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        usable = {target for target in targets if target <= max(of_torch)}
        # A card that is newer than the tools runs the code of the last architecture before it.
        numbers = {10 * major + minor for major, minor in cards}
        wanted = _names({max((target for target in usable if target <= n), default=n) for n in numbers})
        origin = "the visible GPUs"
    else:
        wanted, origin = (
            _names(of_torch & targets),
            "no GPU is visible; set TORCH_CUDA_ARCH_LIST to build fewer",
        )

    def is_skipped(name: str) -> bool:
        stem = name.partition("+")[0]
        number = int(digits) if (digits := re.sub(r"\D", "", stem)) else FAMILIES.get(stem)
        return number is not None and number not in targets

    chosen = ";".join(name for name in wanted if not is_skipped(name))
    skipped = ", ".join(name.removesuffix("+PTX") for name in wanted if is_skipped(name))
    if not chosen:
        raise Unavailable(
            f"nvcc has no target for {skipped} ({origin}); use a CUDA toolkit and a torch that do"
        )
    os.environ["TORCH_CUDA_ARCH_LIST"] = chosen
    return f"{chosen} ({origin})" + (f", skipping {skipped}, which nvcc has no target for" if skipped else "")


def _numbers(codes: list[str]) -> set[int]:
    return {int(code[3:]) for code in codes if re.fullmatch(r"sm_\d+", code)}


def _names(numbers: set[int]) -> list[str]:
    """The newest also as PTX, which later cards can compile."""
    return [f"{n // 10}.{n % 10}" + "+PTX" * (n == max(numbers)) for n in sorted(numbers)]
