"""Master weights: the tie between a 16-bit weight and the float32 tensor that the optimizer updates."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _torch_private, kernels


class Master:
    """`weight` is the truth, except where somebody has edited `param` since the two were last in step."""

    def __init__(self, param: Tensor, weight: Tensor) -> None:
        self.param = param
        self.weight = weight
        # A hash of `param`, as a vector and an index: edits through `.data` show nowhere else.
        self.fingerprint = torch.empty(0), 0
        self.seen_grad: tuple[weakref.ref[Tensor], int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "seen_grad": None}

    def note_grad(self) -> None:
        """Remember the model's gradient as one that the master has taken in."""
        grad = self.param.grad
        self.seen_grad = None if grad is None else (weakref.ref(grad), _torch_private.version(grad))

    def follow_cleared_grad(self) -> None:
        """Drop the master's gradient if `model.zero_grad()` has been at the one that was noted."""
        grad = self.param.grad
        if self.seen_grad is not None and (grad is None or (self._is_new(grad) and _is_zero(grad))):
            self.weight.grad = self.seen_grad = None

    def has_unseen_grad(self) -> bool:
        grad = self.param.grad
        return grad is not None and self._is_new(grad) and not _is_zero(grad)

    def _is_new(self, grad: Tensor) -> bool:
        seen = self.seen_grad
        grad = getattr(grad, "unwatched", grad)  # see deferred.py
        return seen is None or seen[0]() is not grad or seen[1] != _torch_private.version(grad)


def _is_zero(grad: Tensor) -> bool:
    return not (grad.float().coalesce().values() if grad.is_sparse else grad).any()


def mark_in_step(masters: Sequence[Master]) -> None:
    hashes = _fingerprints(masters)  # left on their device, so that nothing waits for the step
    for index, master in enumerate(masters):
        master.fingerprint = hashes, index


def recorded_fingerprints(masters: Sequence[Master]) -> list[int]:
    vectors = {id(master.fingerprint[0]): master.fingerprint[0] for master in masters}
    values = {key: vector.tolist() for key, vector in vectors.items()}
    return [values[id(master.fingerprint[0])][master.fingerprint[1]] for master in masters]


def edited_in_model(masters: Sequence[Master]) -> list[Master]:
    hashes = zip(masters, _fingerprints(masters).tolist(), recorded_fingerprints(masters), strict=True)
    return [master for master, current, recorded in hashes if current != recorded]


@torch.no_grad()
def with_model_edits(master: Master) -> Tensor:
    """A copy of the master with the model's edits in it. The other elements keep their low bits."""
    weight, values = master.weight, master.param.to(master.weight.device)
    if weight.shape != values.shape:
        return values.to(weight.dtype, copy=True)
    return torch.where(weight.to(values.dtype) == values, weight, values).to(weight.dtype)


@torch.no_grad()
def take_model_edits(masters: Sequence[Master]) -> None:
    edited = edited_in_model(masters)
    for master in edited:
        if (values := with_model_edits(master)).shape == master.weight.shape:
            master.weight.copy_(values)
        else:
            master.weight.data, master.weight.grad = values, None
    mark_in_step(edited)


# The masters that a `state_dict()` has handed out, with their versions. EMA code writes to those.
_handed_out: weakref.WeakKeyDictionary[Master, int] = weakref.WeakKeyDictionary()


def hand_out(master: Master) -> Tensor:
    """The weight's true values. An edit of the model stays out of the master, as it may yet be undone."""
    if edited_in_model([master]):
        return with_model_edits(master)
    _handed_out.setdefault(master, _torch_private.version(master.weight))
    return master.weight.detach()


def show_handed_out_edits() -> None:
    """Before a forward pass or an export: show the model any writes to a state dict's tensors."""
    if not _handed_out:
        return
    with _torch_private.without_function_modes():  # `export_mode` would overrule the dtypes
        written = [m for m, seen in list(_handed_out.items()) if seen != _torch_private.version(m.weight)]
        take_model_edits(written)
        write_to_model(written)
        mark_in_step(written)
        for master in list(_handed_out):
            _handed_out[master] = _torch_private.version(master.weight)
            if _torch_private.tensors_on(master.weight.untyped_storage()) == 1:
                del _handed_out[master]


@torch.no_grad()
def write_to_model(masters: Sequence[Master]) -> None:
    """Copy the masters into the model. Follow it with `mark_in_step`."""
    kernels.scale([master.weight for master in masters], [master.param for master in masters], 1.0)


def _fingerprints(masters: Sequence[Master]) -> Tensor:
    return kernels.fingerprint([_as_16_bit(master.param) for master in masters])


def _as_16_bit(param: Tensor) -> Tensor:
    return param if param.itemsize == 2 else param.detach().contiguous().view(-1).view(torch.float16)
