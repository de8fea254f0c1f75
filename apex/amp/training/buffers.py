"""Buffers that a forward pass updates, which an overflow in one would leave NaN for good."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from apex._torch import tensors as torch_tensors
from apex._torch.modules import own_buffers
from apex.amp.casting import writes
from apex.amp.model.survey import called_in_this_thread

_LARGE = 1 << 20  # elements. Most such buffers are tables, whose copies wait in host memory.


_of_model: weakref.WeakKeyDictionary[nn.Module, RunningBuffers] = weakref.WeakKeyDictionary()


def watch(model: nn.Module) -> RunningBuffers:
    return _of_model.get(model) or _of_model.setdefault(model, RunningBuffers(model))


def follow_verdict(trained: Iterable[nn.Module], overflowed: bool) -> None:
    """A teacher or a frozen discriminator has seen the same batch as the models that are trained."""
    for of_model in map(watch, {*trained, *called_in_this_thread()}):
        of_model.repair() if overflowed else of_model.save()


class RunningBuffers:
    def __init__(self, model: nn.Module) -> None:
        buffers = map(own_buffers, model.modules())
        self._slots = [(of_module, name) for of_module in buffers for name, _ in of_module.items()]
        self._saved: dict[int, Tensor] = {}  # by slot

    def _current(self) -> dict[int, Tensor]:
        # A scripted module's buffers have no `get`.
        tensors = [(slot, own[name]) for slot, (own, name) in enumerate(self._slots) if name in own]
        return {
            slot: t
            for slot, t in tensors
            if type(t) is Tensor and t.is_floating_point() and t.layout is torch.strided and not t.is_meta
            if 0 not in t.stride()  # an expanded one cannot be written
        }

    def save(self) -> None:
        """After a clean pass."""
        copies, sources = [], []
        for slot, tensor in self._current().items():
            saved, is_large = self._saved.get(slot), tensor.numel() > _LARGE
            fits = saved is not None and saved.shape == tensor.shape
            if fits and is_large and torch_tensors.can_mark() and torch_tensors.is_marked(tensor):
                continue
            if saved is not None and fits and saved.device == tensor.device:
                copies.append(saved)
                sources.append(tensor.detach() if tensor.requires_grad else tensor)
                continue
            with writes.lock, torch.inference_mode(False):
                is_table = saved is None and is_large and writes.watch(tensor)
                self._saved[slot] = tensor.detach().to("cpu" if is_table else tensor.device, copy=True)
        if copies:
            torch._foreach_copy_(copies, sources)

    def repair(self) -> None:
        """After an overflow: each element that is not finite gets back its last value."""
        for slot, tensor in self._current().items():
            if tensor.numel() > _LARGE and torch_tensors.can_mark() and torch_tensors.is_marked(tensor):
                continue
            earlier = self._saved.get(slot)
            if earlier is None or earlier.shape != tensor.shape:  # as in a lazy batch norm
                earlier = tensor.nan_to_num(float("var" in self._slots[slot][1]), 1.0, -torch.inf)
            # Through `.data`: another loss's backward pass may be waiting.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(tensor.where(tensor.isfinite(), earlier.to(tensor, non_blocking=True)))
