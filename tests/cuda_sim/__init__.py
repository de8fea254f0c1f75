"""Two simulated CUDA devices for the CPU-only build of torch. See docs/gpu-testing.md."""

import ctypes
import sys

native: ctypes.CDLL | None = None  # csrc/simulator.cpp, once it has started


def start() -> None:
    """Called at the end of `import torch`, which is why this module must not import torch sooner."""
    import torch

    from cuda_sim import apex_kernels, build, torch_cuda

    global native
    if torch.version.cuda or torch.version.hip:
        raise RuntimeError(f"cuda_sim needs the CPU-only build of torch, and this is {torch.__version__}.")
    native = ctypes.CDLL(str(build.simulator()))
    for name in ("launches", "live_bytes", "peak_bytes"):
        getattr(native, name).restype = ctypes.c_int64
    native.install()
    torch_cuda.install(native)
    sys.meta_path.insert(0, apex_kernels.Finder(native))
