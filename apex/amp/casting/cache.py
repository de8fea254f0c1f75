"""16-bit copies of weights, and when they expire.

A copy is used only while nothing can have written to its weight. Writes through `.data`, numpy, collectives
and fused optimizers bump no version counter, so the mode reports those, and a live alias rules a copy out.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch_private
from apex._torch_private import address, stream_of, tensors_on, version
from apex._tracing import is_capturing_graph
from apex.amp.state import process


def clear_cache() -> None:
    """Drop every cached 16-bit weight. Needed only after a write that torch cannot see (a raw pointer)."""
    process.copies.clear()


def forget(tensors: Iterable[object]) -> None:
    """Drop the copies of these tensors and of their aliases."""
    if process.copies:
        for storage in _storages(tensors):
            process.copies.pop(address(storage), None)


def exclude(tensors: Iterable[object]) -> None:
    """Never cache this memory again: another library, or the replay of a CUDA graph, can now write to it."""
    for storage in _storages(tensors):
        storage.amp_excluded = True
        process.copies.pop(address(storage), None)


def copies() -> list[Tensor]:
    return [entry[0] for entry in list(process.copies.values())]


def is_usable() -> bool:
    """Not while a tracer watches this thread, or while ops give tensors that are not what they seem."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or _torch_private.jit_tracing_state()
        or _torch_private.tensors_are_virtual()
    )


def cast(weight: nn.Parameter, dtype: torch.dtype) -> Tensor:
    """A dense float32 weight in a 16-bit dtype."""
    storage = weight.untyped_storage()
    if (
        tensors_on(storage) > 1
        or weight.is_inference()
        or (storage.is_shared() if weight.is_cpu else weight.is_meta or is_capturing_graph())
    ):
        process.copies.pop(address(storage), None)
        return weight.to(dtype)
    # Another stream could read the copy before the cast that fills it has run.
    stamp = address(weight), version(weight), weight.shape, dtype, stream_of(weight)
    entry = process.copies.get(key := address(storage))
    if entry is not None and entry[1] == stamp and not version(copy := entry[0]):
        return with_values(weight, copy)
    # Memory from numpy or a file has owners that torch knows nothing of.
    if not storage.resizable() or hasattr(storage, "amp_excluded"):
        return weight.to(dtype)
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            result = weight.detach().to(dtype)
    else:
        result = weight.to(dtype)
    # By storage: every alias leads to it, and a weak reference to the parameter itself breaks `swap_tensors`.
    process.copies[key] = (
        result.detach(),
        stamp,
        weakref.ref(storage, functools.partial(process.copies.pop, key)),
    )
    return result


def _storages(tensors: Iterable[Any]) -> Iterable[Any]:
    for tensor in tensors:
        if type(tensor) in (Tensor, nn.Parameter):
            try:
                yield tensor.untyped_storage()
            except (RuntimeError, NotImplementedError):  # sparse and batched tensors have none
                continue


def with_values(weight: Tensor, values: Tensor) -> Tensor:
    """A weight's values in another dtype, with a gradient that goes to the weight.

    Each use gets a node of its own: a shared one would sum their gradients in 16 bits.
    """
    return _WithValues.apply(weight, [values]) if weight.requires_grad and torch.is_grad_enabled() else values


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, boxed_values: list[Tensor]) -> Tensor:
        return boxed_values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # the engine casts it to the weight's dtype
