"""apex's own CUDA binding and kernels on the simulated devices, through the host emulator."""

import ctypes
import importlib.util
from pathlib import Path

import torch

from cuda_sim import build

CSRC = Path(__file__).parents[2] / "csrc"
EMULATOR = Path(__file__).parents[1] / "L0/run_kernels/cuda_on_host"
FLAGS = [
    "-DUSE_CUDA",
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
    "-fno-strict-aliasing",
    "-fcf-protection=none",
]


def library() -> Path:
    sources = [*CSRC.glob("cuda/*.cpp"), *CSRC.glob("cuda/*.cu"), *EMULATOR.glob("*.cpp")]
    headers = [
        *CSRC.glob("common/*.h"),
        *CSRC.glob("binding/*.h"),
        *CSRC.glob("cuda/*h"),
        *EMULATOR.glob("*.h"),
    ]
    return build.library("apex-kernels", [*sources, build.SOURCES / "emulator_shims.cpp"], headers, FLAGS)


class Finder:
    """Answers when apex looks for its compiled CUDA module, so nothing is built before it is needed."""

    def __init__(self, native: ctypes.CDLL):
        self.native = native

    def find_spec(self, name, path=None, target=None):
        if name != "apex.kernels._cuda":
            return None
        torch.ops.load_library(emulated := library())
        self.native.adopt_extension(b"apex_cuda")
        return importlib.util.spec_from_file_location(name, emulated)
