"""Loads the compiled modules at first use, and says so when one is missing."""

from __future__ import annotations

import contextlib
import importlib.util
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from apex._tracing import is_tracing

NATIVE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_ORDINARY = {torch.Tensor, torch.nn.Parameter}
_TOOLS = {"cpu": "a C++ compiler", "cuda": "a C++ compiler and nvcc"}


class KernelsMissingWarning(UserWarning):
    """apex runs on PyTorch ops, with the same results, because a compiled module is missing."""


class Backend(NamedTuple):
    ops: Any  # a `torch.ops` namespace, or None
    description: str


class _ThreadState(threading.local):
    reference_only = False


_thread = _ThreadState()
_loaded: dict[str, Backend] = {}
_announced: set[str] = set()


def _load(device_type: str) -> Backend:
    spec = importlib.util.find_spec(f"apex.kernels._{device_type}")
    if spec is None or spec.origin is None:
        return Backend(None, "not built")
    try:
        torch.ops.load_library(spec.origin)
    except OSError as error:
        return Backend(None, f"built, but not loadable ({error.__cause__ or error})")
    ops = getattr(torch.ops, f"apex_{device_type}")
    return Backend(ops, ops.describe())


def backend(device_type: str) -> Backend:
    """The compiled module for "cpu" or "cuda", loaded once."""
    if device_type not in _loaded:
        _loaded[device_type] = _load(device_type)
    return _loaded[device_type]


def how_to_build(device_type: str) -> str:
    return (
        f"To get the kernels, install torch and {_TOOLS[device_type]}, then run "
        "`pip install -v --no-build-isolation .` in apex's source directory."
    )


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    """False under a tracer, and for subclasses such as DTensor, which have no memory of their own."""
    if is_tracing():
        return False
    kinds: set[Any] = set(map(type, tensors))
    return kinds <= _ORDINARY or all(k.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ for k in kinds)


def native_ops(device: torch.device, tensors: Iterable[torch.Tensor]) -> Any:
    """The compiled ops that serve `device`, or None where the reference has to run."""
    device_type = device.type
    if not are_plain(tensors) or device_type not in _TOOLS or _thread.reference_only:
        return None
    ops, description = backend(device_type)
    if ops is None and device_type not in _announced:
        _announced.add(device_type)
        warnings.warn(
            f"apex's {device_type.upper()} kernels are {description}, so slower PyTorch ops run in their "
            f"place. {how_to_build(device_type)}",
            KernelsMissingWarning,
            stacklevel=2,
        )
    return ops


def translated(error: RuntimeError) -> RuntimeError:
    """A compiled op's error in the class that torch would raise, which the stable ABI cannot throw."""
    return torch.OutOfMemoryError(*error.args) if "apex: out of memory" in str(error) else error


@contextlib.contextmanager
def reference_only() -> Iterator[None]:
    """Run every op of this thread through its PyTorch reference."""
    previous, _thread.reference_only = _thread.reference_only, True
    try:
        yield
    finally:
        _thread.reference_only = previous
