"""16-bit copies of weights, and when they expire.

A copy is used only while nothing can have written to its weight. Writes through `.data`, numpy, collectives
and fused optimizers bump no version counter, so the counter is one of several witnesses.
"""

from __future__ import annotations

import ctypes
import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch_private
from apex._tracing import is_tracing

_PROBED_ELEMENTS = 16


@dataclasses.dataclass(slots=True)
class _Entry:
    private: bool  # memory from numpy or a file has owners that torch knows nothing of
    copy: Tensor | None = None
    stamp: tuple[Any, ...] = ()
    probe: memoryview | None = None
    probed: bytes = b""


# By storage: every alias leads to it, and a weak reference to the parameter itself breaks `swap_tensors`.
_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry] = weakref.WeakKeyDictionary()


def clear_cache() -> None:
    """Drop every cached 16-bit weight. Needed only after a write that torch cannot see (a raw pointer)."""
    for entry in list(_entries.values()):
        entry.copy = None


def forget(tensors: Iterable[object]) -> None:
    """Drop the copies of these tensors and of their aliases."""
    if not _entries:
        return
    for tensor in tensors:
        if type(tensor) in (Tensor, nn.Parameter) and (entry := _entry_of(tensor)) is not None:
            entry.copy = None


def exclude(tensor: Tensor) -> None:
    """Never cache this memory again: another library can now write to it."""
    if type(tensor) in (Tensor, nn.Parameter) and _may_cache(tensor):
        _entries[tensor.untyped_storage()] = _Entry(private=False)


def copies() -> list[Tensor]:
    return [entry.copy for entry in list(_entries.values()) if entry.copy is not None]


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 tensor in a 16-bit dtype; from the cache if it is a weight and no tracer is watching."""
    if is_tracing() or type(tensor) is not nn.Parameter or not _may_cache(tensor):
        return tensor.to(dtype)
    storage = tensor.untyped_storage()
    if (entry := _entries.get(storage)) is None:
        entry = _entries[storage] = _Entry(private=storage.resizable())
    if not entry.private or _torch_private.tensors_on(storage) > 1 or (tensor.is_cpu and storage.is_shared()):
        entry.copy = None
        return tensor.to(dtype)
    copy = entry.copy
    if (
        copy is None
        or entry.stamp != _stamp(tensor, copy, dtype)
        or (entry.probe is not None and entry.probe.tobytes() != entry.probed)
    ):
        copy = _refill(entry, tensor, dtype)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _UseCopy.apply(tensor, [copy])
    return copy


def _entry_of(tensor: Any) -> _Entry | None:
    try:
        return _entries.get(tensor.untyped_storage())
    except (RuntimeError, NotImplementedError):  # sparse and batched tensors have no storage
        return None


def _may_cache(weight: Tensor) -> bool:
    return not (
        weight.layout is not torch.strided
        or weight.is_inference()
        or weight.is_meta
        or _torch_private.tensors_are_virtual()
        or (weight.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _stamp(weight: Tensor, copy: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    return (
        _torch_private.version(weight),
        _torch_private.version(copy),
        weight.data_ptr(),
        weight.shape,
        weight.stride(),
        dtype,
        # Another stream could read the copy before the cast that fills it has run.
        None if weight.is_cpu else torch.accelerator.current_stream(weight.device),
    )


def _refill(entry: _Entry, weight: Tensor, dtype: torch.dtype) -> Tensor:
    entry.copy = entry.probe = None
    if weight.is_cpu and weight.numel():
        # A thread that never called the model has no mode to see its `.data`; a few samples see bulk writes.
        count = weight.untyped_storage().nbytes() // 4
        words = (ctypes.c_char * (4 * count)).from_address(weight.untyped_storage().data_ptr())
        entry.probe = memoryview(words).cast("B").cast("i")[:: count // _PROBED_ELEMENTS | 1]
        entry.probed = entry.probe.tobytes()
    with torch.inference_mode(False):
        copy = weight.detach().to(dtype)
    entry.stamp, entry.copy = _stamp(weight, copy, dtype), copy
    return copy


class _UseCopy(torch.autograd.Function):
    """One node for each use of a copy: a shared node would sum their gradients in 16 bits."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, boxed_copy: list[Tensor]) -> Tensor:
        return boxed_copy[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # the engine casts it to the weight's dtype
