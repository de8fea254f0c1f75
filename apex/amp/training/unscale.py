"""An optimizer's gradients on their way through a scaled backward pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from apex import _torch_private, kernels
from apex.amp.scaler import LossScaler
from apex.amp.training import model_grads
from apex.optimizers.masters import Master, follow_model


class ScaledPass:
    """From the first backward pass at one scale to the unscaling: several passes, with `delay_unscale`.

    Earlier gradients are set aside and added back at the end. With `carry` they are scaled and left in
    place instead, for DDP to reduce them along with the new ones.
    """

    def __init__(
        self, plain: Sequence[Tensor], masters: Sequence[Master], scaler: LossScaler, carry: bool = False
    ) -> None:
        self.scaler, self.scale = scaler, float(scaler.loss_scale())
        self.plain, self.masters = plain, masters
        self.earlier_of_masters: dict[Master, Tensor] = {}
        model_grads.release(masters)
        follow_model(holders := [master for master in masters if master.has_grad])
        earlier_grads = [(master, master.weight.grad) for master in holders]
        for master in masters:
            master.param.grad = master.noted_grad = None
        for master, earlier in earlier_grads:
            master.drop_grad()
            if earlier is not None and carry:
                master.param.grad = (earlier * self.scale).to(master.param.dtype)
            elif earlier is not None:
                self.earlier_of_masters[master] = earlier
        self.earlier = [_set_aside(param, self.scale if carry else None) for param in plain]

    def was_cleared(self) -> bool:
        """Whether `model.zero_grad()` has dropped the scaled gradients, and with them the earlier ones."""
        return all(param.grad is None for param in (*self.plain, *(master.param for master in self.masters)))

    def abandon(self) -> None:
        """Drop what a failed backward pass left, and put the earlier gradients back."""
        for param, earlier in zip(self.plain, self.earlier, strict=True):
            param.grad = earlier
        for master in self.masters:
            master.param.grad = master.noted_grad = None
            master.weight.grad = self.earlier_of_masters.get(master)

    def finish(self, defer: bool) -> None:
        """gradient = new / scale + earlier, with the scaler's flag set if a new one is not finite.

        With `defer` the masters' gradients are left for a fused step to unscale as it reads them.
        """
        work = _Unscaling(self.scaler, self.scale)
        for param, earlier in zip(self.plain, self.earlier, strict=True):
            new = param.grad
            if (total := earlier if new is None else work.add(new, earlier, param, in_place=True)) is not new:
                param.grad = total
        for master in self.masters:
            weight, earlier = master.weight, self.earlier_of_masters.get(master)
            if master.has_grad:  # the loss uses the master itself, as a penalty may
                earlier = work.with_plain_ops(weight.grad, earlier)  # type: ignore[arg-type]
            if (new := master.param.grad) is None:
                weight.grad = earlier
                continue
            if (defer or master.is_borrowed) and earlier is None and _suits_kernels(new):
                work.deferred.append(new)
                master.scaled_grad = new, 1 / self.scale
            else:
                follow_model([master])
                weight.grad = work.add(new, earlier, weight, in_place=False)
            model_grads.note(master, new)
        work.run()


def _set_aside(param: Tensor, carry_scale: float | None) -> Tensor | None:
    grad = param.grad
    if grad is None:
        return None
    if carry_scale is not None:
        grad.detach().mul_(carry_scale)
        return None
    param.grad = None
    # A view may be part of a DDP bucket, which the coming pass overwrites.
    return grad.clone() if _torch_private.is_view(grad) else grad


def _suits_kernels(grad: Tensor | None) -> bool:
    return grad is None or (
        grad.layout is torch.strided and grad.is_floating_point() and not grad.requires_grad
    )


class _Unscaling:
    """Collects the gradients of one pass, so that each kind takes one kernel call."""

    def __init__(self, scaler: LossScaler, scale: float) -> None:
        self.scaler, self.scale = scaler, scale
        self.check_only: list[Tensor] = []
        self.deferred: list[Tensor] = []
        self.first: tuple[list[Tensor], list[Tensor]] = [], []
        self.accumulated: tuple[list[Tensor], list[Tensor], list[Tensor]] = [], [], []

    def add(self, new: Tensor, earlier: Tensor | None, weight: Tensor, in_place: bool) -> Tensor:
        """Returns the tensor that holds the result after `run`."""
        if not (_suits_kernels(new) and _suits_kernels(earlier)):
            return self.with_plain_ops(new if in_place else new.float(), earlier)
        if earlier is None:
            out = new if in_place else torch.empty_like(weight, dtype=torch.float32)
            columns, row = self.first, (new, out)
        else:
            # Into the tensor that was there, as autograd does: a CUDA graph may know its address.
            out = new if in_place and _torch_private.is_view(new) else earlier
            columns, row = self.accumulated, (new, earlier, out)  # type: ignore[assignment]
        for column, tensor in zip(columns, row, strict=True):
            column.append(tensor)
        return out

    def with_plain_ops(self, new: Tensor, earlier: Tensor | None) -> Tensor:
        """Sparse and complex gradients, and those that carry a graph."""
        self.check_only.append(new)
        unscaled = new / self.scale
        if earlier is None:
            return unscaled
        return unscaled + earlier if earlier.is_sparse else earlier + unscaled

    def run(self) -> None:
        self.scaler.unscale(*self.first, None, scale_override=self.scale)
        self.scaler.unscale_with_stashed(*self.accumulated, scale_override=(self.scale, 1.0, 1.0))
        note_overflow(self.check_only, self.scaler)
        _check_finite(self.deferred, self.scaler)


def note_overflow(grads: Sequence[Tensor], scaler: LossScaler) -> None:
    if scaler.dynamic:
        _check_finite(
            [grad if _suits_kernels(grad) else _real_values(grad.detach()) for grad in grads], scaler
        )


def _check_finite(grads: Sequence[Tensor], scaler: LossScaler) -> None:
    if grads and (flag := scaler.overflow_flag(grads[0].device)) is not None:
        kernels.check_finite(grads, flag)


def _real_values(grad: Tensor) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    return values.abs() if values.is_complex() else values
