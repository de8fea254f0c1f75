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
from apex.kernels import fakes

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
_loading = threading.Lock()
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
    fakes.register(namespace := f"apex_{device_type}")
    ops = getattr(torch.ops, namespace)
    return Backend(ops, ops.describe())


def backend(device_type: str) -> Backend:
    """The compiled module for "cpu" or "cuda", loaded once."""
    with _loading:  # DataParallel's threads may all come here first
        if device_type not in _loaded:
            _loaded[device_type] = _load(device_type)
    return _loaded[device_type]


def how_to_build(device_type: str) -> str:
    return (
        f"To get the kernels, install torch and {_TOOLS[device_type]}, then run "
        "`pip install -v --no-build-isolation .` in apex's source directory."
    )


def _has_own_memory(kind: Any) -> bool:
    """False for subclasses such as DTensor and FakeTensor."""
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether these are real memory, with no tracer watching."""
    return not is_tracing() and all(map(_has_own_memory, set(map(type, tensors)) - _ORDINARY))


def native_ops(device: torch.device, tensors: Iterable[torch.Tensor]) -> Any:
    """The compiled ops that serve lists of tensors on `device`, or None where the reference has to run."""
    return _built_ops(device.type) if are_plain(tensors) else None


def layer_ops(*operands: Any) -> Any:
    """The compiled ops that can take these floating operands of a layer, some of which may be None."""
    return None if is_tracing() else eager_ops(*operands)


def eager_ops(*operands: Any) -> Any:
    """`layer_ops`, for a caller that knows that no tracer is watching."""
    for tensor in operands:
        if tensor is not None and not (
            tensor.dtype in NATIVE_DTYPES and (type(tensor) in _ORDINARY or _has_own_memory(type(tensor)))
        ):
            return None
    first = operands[0]
    return _built_ops("cpu" if first.is_cpu else first.device.type) if first.numel() else None


def _built_ops(device_type: str) -> Any:
    if device_type not in _TOOLS or _thread.reference_only:
        return None
    ops, description = _loaded.get(device_type) or backend(device_type)
    if ops is None and device_type not in _announced:
        _announced.add(device_type)
        warnings.warn(
            f"apex's {device_type.upper()} kernels are {description}, so slower PyTorch ops run in their "
            f"place. {how_to_build(device_type)}",
            KernelsMissingWarning,
            stacklevel=2,
        )
    return ops


def call(op: Any, *arguments: Any) -> Any:
    """Call a compiled op. The stable ABI cannot throw torch's own error for running out of memory."""
    try:
        return op.default(*arguments)
    except RuntimeError as error:
        if "apex: out of memory" in str(error):
            raise torch.OutOfMemoryError(*error.args) from None
        raise


@contextlib.contextmanager
def reference_only() -> Iterator[None]:
    """Run every op of this thread through its PyTorch reference."""
    previous, _thread.reference_only = _thread.reference_only, True
    try:
        yield
    finally:
        _thread.reference_only = previous
