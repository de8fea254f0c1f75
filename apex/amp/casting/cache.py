"""16-bit copies of weights, and when they expire.

A copy is used only while nothing can have written to its weight. Writes through `.data`, numpy, collectives
and fused optimizers bump no version counter, so the mode reports those, and a live alias rules a copy out.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch_private
from apex._torch_private import address, stamp_of, version
from apex._tracing import is_capturing_graph
from apex.amp.state import process

NARROW = {torch.float16: Tensor.half, torch.bfloat16: Tensor.bfloat16}  # twice as fast as `to`


def clear_cache() -> None:
    """Drop every cached 16-bit weight. Needed only after a write that torch cannot see (a raw pointer)."""
    process.copies.clear()


def end_step() -> None:
    """Drops every copy: with the mode off, a step hook may have written to any weight."""
    process.copies.clear()
    if process.uses:
        process.earlier_uses, process.uses = process.uses, {}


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
    if torch.is_grad_enabled():
        uses = process.uses[id(weight)] = process.uses.get(id(weight), 0) + 1
        if uses == 1 == process.earlier_uses.get(id(weight)):  # the next step would drop its copy unused
            return NARROW[dtype](weight)
    storage = weight.untyped_storage()
    if not weight.is_cpu and (weight.is_meta or is_capturing_graph()):
        return NARROW[dtype](weight)
    key, stamp = stamp_of(weight, storage)
    entry = process.copies.get(key)
    if entry is not None and entry[1] == stamp and (copy := entry[0]).dtype is dtype and not version(copy):
        return with_values(weight, copy) if torch.is_grad_enabled() else copy
    # An alias may write unseen, and memory from numpy or a file has owners that torch knows nothing of.
    if stamp is None or not storage.resizable() or hasattr(storage, "amp_excluded"):
        process.copies.pop(key, None)
        return NARROW[dtype](weight)
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            result = weight.detach().to(dtype)
    else:
        result = NARROW[dtype](weight)
    # By storage: every alias leads to it, and a weak reference to the parameter itself breaks `swap_tensors`.
    process.copies[key] = result.detach(), stamp, weakref.ref(storage, partial(process.copies.pop, key))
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
