"""Builds the kernels that this machine has the tools for. See docs/kernels.md."""

import os
import re
import shutil
import sys
from glob import glob
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup

sys.path.insert(0, str(Path(__file__).parent))

from build_toolchain import OLDEST_TORCH, Unavailable, cxx_standard, find_compiler, find_nvcc

# module: (upstream's environment variable, upstream's flag, the check of its tools)
MODULES = {
    "cpu": ("APEX_CPP_EXT", "--cpp_ext", find_compiler),
    "cuda": ("APEX_CUDA_EXT", "--cuda_ext", find_nvcc),
}
# Upstream's flags for its other extensions. No option of setuptools has an underscore.
UPSTREAM_FLAG = re.compile(r"--([a-z0-9]+(_[a-z0-9]+)+|xentropy|bnp|fmha|transducer|pyprof)")


def report(message: str) -> None:
    print(f"apex: {message}", flush=True)


def choose_modules() -> list[str]:
    flags = {argument for argument in sys.argv[1:] if UPSTREAM_FLAG.fullmatch(argument)}
    sys.argv[:] = [argument for argument in sys.argv if argument not in flags]
    for flag in sorted(flags - {flag for _, flag, _ in MODULES.values()}):
        report(f"ignoring {flag}: there is no such extension")
    chosen = []
    for module, (variable, flag, find_tools) in MODULES.items():
        kernels = f"the {module.upper()} kernels"
        setting = "1" if flag in flags else os.environ.get(variable, "")
        if setting not in ("", "0", "1"):
            sys.exit(f"apex: {variable} must be 0 (skip), 1 (require) or unset, not {setting!r}.")
        if setting == "0":
            report(f"skipping {kernels}: {variable}=0")
            continue
        try:
            report(f"building {kernels} with {find_tools()}")
            chosen.append(module)
        except Unavailable as reason:
            if setting == "1":
                sys.exit(
                    f"apex: {flag if flag in flags else variable + '=1'} requires {kernels}, but {reason}."
                )
            report(f"skipping {kernels}: {reason}. PyTorch ops will run in their place.")
    return chosen


def extension(module: str) -> Extension:
    from torch.utils.cpp_extension import CppExtension, CUDAExtension

    # Only LibTorch's stable C interface is used, so the binary outlives the torch it was built with.
    target = f"-DTORCH_TARGET_VERSION=0x{OLDEST_TORCH[0]:02x}{OLDEST_TORCH[1]:02x}000000000000"
    common = ["-O3", f"-std=c++{cxx_standard()}", target]
    cxx = [*common, "-g0", "-fvisibility=hidden", "-fno-math-errno", "-ffp-contract=fast"]
    return (CUDAExtension if module == "cuda" else CppExtension)(
        f"apex.kernels._{module}",
        sorted(glob(f"csrc/{module}/*.cpp") + glob(f"csrc/{module}/*.cu")),
        depends=sorted(glob("csrc/*/*.h") + glob("csrc/*/*.cuh")),
        define_macros=[("USE_CUDA", None)] if module == "cuda" else [],
        extra_compile_args={
            "cxx": cxx,
            "nvcc": [*common, "-Xcompiler=-fvisibility=hidden", "-Xptxas=--warn-on-spills"],
        },
        py_limited_api=True,
    )


def build_options(modules: list[str]) -> dict[str, Any]:
    if not modules:
        return {}
    # ninja may sit in an environment that was never activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    report(
        "compiling with ninja"
        if shutil.which("ninja")
        else "compiling serially; `pip install ninja` is faster"
    )
    # No C++ type crosses into torch, so its compiler need not match ours.
    os.environ.setdefault("TORCH_DONT_CHECK_COMPILER_ABI", "1")
    from torch.utils.cpp_extension import BuildExtension

    class BuildKernels(BuildExtension):
        def build_extensions(self) -> None:
            # What an earlier build left behind may be for other GPUs, or no longer wanted.
            for stale in Path(self.build_lib).glob("apex/kernels/_*.so"):
                stale.unlink()
            super().build_extensions()

    return {
        "ext_modules": [extension(module) for module in modules],
        "cmdclass": {"build_ext": BuildKernels},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }


setup(
    license="BSD-3-Clause",
    packages=find_packages(include=["apex", "apex.*"]),
    # Each file in shims/ installs as a top-level module, under the name of one of upstream's extensions.
    py_modules=sorted(shim.stem for shim in Path("shims").glob("*.py")),
    package_dir={"": "shims", "apex": "apex"},
    package_data={"apex": ["py.typed"]},
    **build_options(choose_modules()),
)
