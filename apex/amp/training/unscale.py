"""An optimizer's gradients on their way through a scaled backward pass."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, float32

from apex import kernels
from apex._torch.tensors import is_view, version
from apex.amp.scaler import LossScaler
from apex.amp.state import process, thread
from apex.optimizers.masters import Master, gradient, is_spent, own_grad, stored_grad

_SMALLEST_CHUNK = 2048  # elements

_form = operator.attrgetter("dtype", "is_sparse", "requires_grad")
_NARROW_AND_DENSE = {(torch.float16, False, False), (torch.bfloat16, False, False)}


class ScaledPass:
    """From the first backward pass at one scale to the unscaling: several passes, with `delay_unscale`.

    Earlier gradients are set aside and added back at the end. With `carry` they are scaled and left in
    place instead, for DDP to reduce them along with the new ones. A 16-bit weight whose gradient is float32
    between passes (it has no `grad_dtype`) gets a 16-bit one during them, as DDP and FSDP expect.
    """

    def __init__(self, plain: Sequence[Tensor], masters: Sequence[Master], scaler: LossScaler, carry: bool):
        self.scaler, self.scale, self.masters = scaler, float(scaler.loss_scale()), masters
        self.plain = [param for param in plain if param.grad_dtype is not None]
        self.widened = [master.param for master in masters] + [p for p in plain if p.grad_dtype is None]
        self.earlier: dict[int, Tensor] = {}
        self.views: dict[int, Tensor] = {}  # of a DDP bucket or a flat buffer, which get the result
        for master in masters:
            if own_grad(master.weight) is not None:
                gradient(master)
        # `export_mode` computes with the masters, and DDP's buckets are 16-bit.
        is_exact = not carry and not process.ddps and getattr(thread.precision, "precision", None) == "fp32"
        for param in self.widened:
            if (grad := param.grad) is not None:
                param.grad = None
                if carry and not is_spent(grad):
                    param.grad = (grad * self.scale).to(param.dtype)
                elif not is_spent(grad):
                    self.earlier[id(param)] = grad.float()
            param.grad_dtype = float32 if is_exact else param.dtype
        if carry:
            self._scale_in_place(self.plain)
        for param in () if carry else self.plain:
            if (grad := param.grad) is not None:
                param.grad, self.earlier[id(param)] = None, grad.clone() if is_view(grad) else grad
                self.views |= {id(param): grad} if is_view(grad) else {}

    def carry(self, late: Sequence[Tensor]) -> None:
        """Take in weights that the backward pass is about to reach."""
        self.plain += late
        self._scale_in_place(late)

    def _scale_in_place(self, params: Sequence[Tensor]) -> None:
        for param in params:
            if (grad := param.grad) is not None:
                grad.detach().mul_(self.scale)

    def was_cleared(self) -> bool:
        """Whether `model.zero_grad()` has dropped the scaled gradients, and with them the earlier ones."""
        return all(param.grad is None for param in (*self.plain, *self.widened))

    def close(self) -> None:
        for param in self.widened:
            param.grad_dtype = None

    def abandon(self) -> None:
        """Drop what a failed backward pass left, and put the earlier gradients back."""
        self.close()
        for master in self.masters:
            stored_grad.__set__(master.weight, None)
        for param in (*self.plain, *self.widened):
            param.grad = self._put_back(param)

    def _put_back(self, param: Tensor) -> Tensor | None:
        earlier, view = self.earlier.get(id(param)), self.views.get(id(param))
        return earlier if view is None or earlier is None else view.copy_(earlier)

    def finish(self) -> bool:
        """gradient = new / scale + earlier, with the scaler's flag set if a new one is not finite.

        Returns whether there were any new ones.
        """
        self.close()
        for master in self.masters:
            if own_grad(master.weight) is not None:  # the loss has used the master itself
                gradient(master)
        work, fresh, is_reached = _Unscaling(self.scaler, self.scale), [], False
        for is_widened, params in ((False, self.plain), (True, self.widened)):
            for param in params:
                if (new := param.grad) is None:
                    param.grad = self._put_back(param)
                    continue
                is_reached, earlier = True, self.earlier.get(id(param)) if self.earlier else None
                if is_widened and earlier is None and _form(new) in _NARROW_AND_DENSE:
                    fresh.append(param)
                elif not (_suits_kernels(new) and (earlier is None or _suits_kernels(earlier))):
                    param.grad = work.with_plain_ops(new.float() if is_widened else new, earlier)
                elif earlier is not None:
                    # Into the tensor that was there, as autograd does: a CUDA graph may know its address.
                    out = new if is_view(new) and not is_widened else self.views.get(id(param), earlier)
                    param.grad = work.add(new, earlier, out)
                else:
                    work.in_place.append(new)
        work.run()
        new = None
        self._widen(fresh)
        return is_reached

    def _widen(self, params: list[Tensor]) -> None:
        """Half of what is left at a time, so that the 16-bit gradients make room for the float32 ones."""
        sizes = [param.numel() for param in params]
        left, largest, start = sum(sizes), max(sizes, default=0), 0
        while start < len(params):
            room, end = max((left + largest) // 2, _SMALLEST_CHUNK), start
            while end < len(params) and (room := room - sizes[end]) >= 0:
                end += 1
            chunk, left, start = params[start:end], left - sum(sizes[start:end]), end
            narrow: list = [param.grad for param in chunk]
            wide = [torch.empty_like(grad, dtype=float32) for grad in narrow]
            self.scaler.unscale(narrow, wide, None, scale_override=self.scale)
            for param, grad in zip(chunk, wide, strict=True):
                param.grad = grad


def _suits_kernels(grad: Tensor) -> bool:
    return grad.layout is torch.strided and grad.is_floating_point() and not grad.requires_grad


class _Unscaling:
    """Collects the gradients of one pass, so that each kind takes one kernel call."""

    def __init__(self, scaler: LossScaler, scale: float) -> None:
        self.scaler, self.scale = scaler, scale
        self.check_only: list[Tensor] = []
        self.in_place: list[Tensor] = []
        self.accumulated: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, new: Tensor, earlier: Tensor, out: Tensor) -> Tensor:
        self.accumulated.append((new, earlier, out))
        return out

    def with_plain_ops(self, new: Tensor, earlier: Tensor | None) -> Tensor:
        """Sparse and complex gradients, and those that carry a graph."""
        self.check_only.append(new)
        unscaled = new / self.scale
        if earlier is None:
            return unscaled
        return unscaled + earlier if earlier.is_sparse else earlier + unscaled

    def run(self) -> None:
        self.scaler.unscale(self.in_place, self.in_place, None, scale_override=self.scale)
        if self.accumulated:
            new, earlier, out = zip(*self.accumulated, strict=True)
            self.scaler.unscale_with_stashed(new, earlier, out, scale_override=(self.scale, 1.0, 1.0))
        note_overflow(self.check_only, self.scaler)
        self.accumulated.clear()


def note_overflow(grads: Sequence[Tensor], scaler: LossScaler) -> None:
    if grads and (flag := scaler.overflow_flag(grads[0].device)) is not None:
        kernels.check_finite([g if _suits_kernels(g) else _real_values(g.detach()) for g in grads], flag)


def _real_values(grad: Tensor) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    return values.abs() if values.is_complex() else values


def void(grads: Sequence[Tensor]) -> None:
    """Zero the gradients of a pass that overflowed, and mark them as no gradients at all."""
    zero(grads)
    for grad in grads:
        vars(grad)["_amp_void"] = version(grad)


def is_void(grad: Tensor) -> bool:
    return vars(grad).get("_amp_void") == version(grad) and not is_view(grad)


def zero(grads: Sequence[Tensor]) -> None:
    if grads:
        torch._foreach_zero_([grad.detach() if grad.requires_grad else grad for grad in grads])
