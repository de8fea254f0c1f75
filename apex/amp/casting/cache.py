"""16-bit copies of weights. One is used only while nothing can have written to its weight."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from apex._torch import modes
from apex._torch import tensors as torch_tensors
from apex._torch.tensors import version
from apex._torch.tracers import tensors_are_virtual
from apex._tracing import is_capturing_graph
from apex.amp.casting import writes
from apex.amp.state import process

NARROW = {torch.float16: Tensor.half, torch.bfloat16: Tensor.bfloat16}  # twice as fast as `to`


def clear_cache() -> None:
    """Drop every cached 16-bit weight. Needed only after a write that torch cannot see (a raw pointer)."""
    for key in list(process.copies):
        if (entry := process.copies.pop(key, None)) is not None and (storage := entry[-1]()) is not None:
            writes.unwatch(storage)


def end_step() -> None:
    """Frees the copies of the weights that the step has written."""
    for key, entry in list(process.copies.items()):
        if entry[2]:
            process.copies.pop(key, None)
    if process.uses:
        process.earlier_uses, process.uses = process.uses, {}


def copies() -> list[Tensor]:
    return [entry[0] for entry in list(process.copies.values())]


def is_usable() -> bool:
    """Not while a tracer watches this thread, or while ops give tensors that are not what they seem."""
    return not (torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing() or tensors_are_virtual())


def cast(weight: nn.Parameter, dtype: torch.dtype) -> Tensor:
    """A dense weight in a 16-bit dtype."""
    if is_trained := weight.requires_grad and torch.is_grad_enabled():
        uses = process.uses[id(weight)] = process.uses.get(id(weight), 0) + 1
        if uses == 1 == process.earlier_uses.get(id(weight)):  # the next step would drop its copy unused
            return NARROW[dtype](weight)
    stream = None  # another one could read a copy before the cast that fills it has run
    if not weight.is_cpu:
        if weight.is_meta or is_capturing_graph():
            return NARROW[dtype](weight)
        stream = torch_tensors.accelerator_stream(weight.get_device())
    try:
        # The mark comes first: another thread renews it only after it has dropped the entry.
        is_unwritten, key = torch_tensors.is_marked(weight), torch_tensors.storage_address(weight)
        stamp = dtype, version(weight), weight.shape, weight.stride(), stream
    except RuntimeError:  # an inference tensor has no version, or torch has no mark
        return NARROW[dtype](weight)
    if is_unwritten and (entry := process.copies.get(key)) and entry[1] == stamp and not version(entry[0]):
        return with_values(weight, entry[0]) if is_trained else entry[0]
    return _renew(weight, key, stamp)


def _renew(weight: Tensor, key: int, stamp: Any) -> Tensor:
    with writes.lock:
        process.copies.pop(key, None)
        with modes.without_function_modes():
            is_watched = writes.watch(weight)
        if is_watched and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                result = weight.detach().to(stamp[0])
        else:
            result = NARROW[stamp[0]](weight)
        if is_watched:
            with modes.without_function_modes():
                # To the storage, since a weak reference to the parameter itself breaks `swap_tensors`.
                storage = weakref.ref(weight.untyped_storage(), partial(process.copies.pop, key))
                process.copies[key] = result.detach(), stamp, weight.requires_grad, storage
    return result


def with_values(weight: Tensor, values: Tensor) -> Tensor:
    """A weight's values in another dtype, with a gradient that goes to the weight.

    Each use gets a node of its own: a shared one would sum their gradients in 16 bits.
    """
    return _WithValues.apply(weight, [values]) if weight.requires_grad and torch.is_grad_enabled() else values


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, boxed_values: list[Tensor]) -> Tensor:
        with modes.without_function_modes():
            return boxed_values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # the engine casts it to the weight's dtype
