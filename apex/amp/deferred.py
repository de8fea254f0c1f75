"""Unscaling left to a fused optimizer's step, which then needs no float32 gradient at all.

Until the step, the master's gradient exists only as the model's scaled one. Whatever touches that first
makes the float32 gradient, so the result is the same as if it had been made at once.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from apex import _torch_private
from apex.amp.casts import tensors_in
from apex.amp.masters import Master
from apex.optimizers.master_parameter import MasterParameter, ScaledGrad


class _Materialise:
    __torch_unserializable__ = True  # a pickle of the model drops this hook without a warning

    def __init__(self, weight: MasterParameter) -> None:
        self.weight = weight

    def __call__(self, *_: Any) -> None:
        self.weight.grad  # noqa: B018


class _WatchedGrad(Tensor):
    materialise: _Materialise

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in((*args, *kwargs.values())):
            if isinstance(tensor, cls) and hasattr(tensor, "materialise"):
                tensor.materialise()
        with _torch_private.without_subclass_overrides():
            return func(*args, **kwargs)


class DeferredGrads:
    def __init__(self) -> None:
        self._open: list[tuple[Master, Tensor, Tensor, RemovableHandle]] = []

    def defer(self, master: Master, grad: Tensor, inv_scale: float) -> None:
        weight = master.weight
        assert isinstance(weight, MasterParameter)
        weight.scaled_grad = ScaledGrad(grad, inv_scale)
        watched = grad.as_subclass(_WatchedGrad)
        watched.materialise = _Materialise(weight)
        master.param.grad = watched
        # Autograd adds to the gradient from C++, unseen by the subclass.
        hook = master.param.register_hook(watched.materialise)
        self._open.append((master, grad, watched, hook))

    def close(self, keep: bool) -> None:
        """Give the model its plain gradients back. `keep` makes the masters' gradients first."""
        for master, grad, watched, hook in self._open:
            hook.remove()
            master.weight.grad = master.weight.grad if keep else None
            if master.param.grad is watched:
                master.param.grad = grad
        self._open.clear()
