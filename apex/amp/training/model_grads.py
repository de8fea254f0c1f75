"""Unscaling left to a fused optimizer's step, which then needs no float32 gradient at all.

Until the step, the master's gradient exists only as the model's scaled one. Whatever touches that first
makes the float32 gradient, so the result is the same as if it had been made at once.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex import _torch_private
from apex.amp.casting.rules import tensors_in
from apex.amp.masters import Master
from apex.optimizers.master_parameter import MasterParameter, ScaledGrad


class _BeforeAccumulation:
    """A hook on the model's weight: autograd adds to the gradient from C++, unseen by `_WatchedGrad`."""

    __torch_unserializable__ = True  # a pickle of the model drops it without a warning

    def __init__(self, weight: MasterParameter) -> None:
        self.weight = weight

    def __call__(self, _: Tensor) -> None:
        if self.weight.scaled_grad is not None:
            self.weight.grad  # noqa: B018


class _WatchedGrad(Tensor):
    weight: MasterParameter | None = None
    unwatched: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in((*args, *kwargs.values())):
            if isinstance(tensor, cls) and tensor.weight is not None:
                tensor.weight.grad  # noqa: B018
        with _torch_private.without_subclass_overrides():
            return func(*args, **kwargs)


class DeferredGrads:
    def __init__(self) -> None:
        self._open: list[tuple[Tensor, _WatchedGrad]] = []

    def defer(self, master: Master, grad: Tensor, inv_scale: float) -> None:
        param, weight = master.param, master.weight
        assert isinstance(weight, MasterParameter)
        weight.scaled_grad = ScaledGrad(grad, inv_scale)
        watched = param.grad = grad.as_subclass(_WatchedGrad)
        watched.weight, watched.unwatched = weight, grad
        if not _torch_private.has_tensor_hook(param, _BeforeAccumulation):
            param.register_hook(_BeforeAccumulation(weight))
        self._open.append((param, watched))

    def close(self, keep: bool) -> None:
        """Give the model its plain gradients back. `keep` makes the masters' gradients first."""
        for param, watched in self._open:
            assert watched.weight is not None
            if keep:
                watched.weight.grad  # noqa: B018
            watched.weight.scaled_grad = None
            if param.grad is watched:
                param.grad = watched.unwatched
        self._open.clear()
