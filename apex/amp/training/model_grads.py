"""The model's own gradients once their masters have taken them in.

They stay 16-bit and scaled, and only clearing them counts. For a fused optimizer they are also the only form
in which the masters' gradients exist, so whatever touches one makes the float32 gradient first.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex import kernels
from apex._nested import tensors_in
from apex._torch_private import local_shard, shares_memory, version, without_subclass_overrides
from apex._tracing import is_capturing_graph, never_compiled
from apex.amp.state import warn_once
from apex.optimizers.masters import Master
from apex.optimizers.watching import Tied, tie, untie

_data: Any = Tensor.data


class _WatchedGrad(Tied):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_on_grads(func, args, kwargs or {})


@never_compiled
def _call_on_grads(func: Any, args: Any, kwargs: Any) -> Any:
    with without_subclass_overrides():
        if getattr(func, "__name__", "") == "__get__" and func != _data.__get__:
            return func(*args)
        grads = [grad for grad in tensors_in((*args, *kwargs.values())) if isinstance(grad, _WatchedGrad)]
        for grad in grads:
            if (master := grad._amp_master()) is not None:
                master.weight.grad  # noqa: B018
        # Every way of editing has to show in the version counter.
        if (
            func == _data.__set__
            or getattr(func, "__module__", "") == torch.distributed.all_reduce.__module__
        ):
            torch.autograd.graph.increment_version(grads)
        result = args[0].detach() if func == _data.__get__ else func(*args, **kwargs)
        is_alias = grads and type(result) is Tensor and shares_memory(result, grads[0])
        if is_alias and (master := grads[0]._amp_master()) is not None:
            tie(result, _WatchedGrad, master)
        return result


def note(master: Master, grad: Tensor) -> None:
    master.noted_grad = weakref.ref(grad), version(grad)
    tie(grad, _WatchedGrad, master)


def note_zeroed(masters: Sequence[Master]) -> None:
    for master in masters:
        grad = master.param.grad
        master.noted_grad = None if grad is None else (weakref.ref(grad), version(grad))


def release(masters: Sequence[Master]) -> None:
    """Give the model its plain gradients back."""
    for master in masters:
        if master.noted_grad is not None:
            untie(master.noted_grad[0]())


def _is_new(master: Master, grad: Tensor) -> bool:
    noted = master.noted_grad
    return noted is None or noted[0]() is not grad or noted[1] != version(grad)


def _non_zero(masters: list[Master]) -> list[Master]:
    """Those whose model gradient is not all zeros, for one host sync."""
    grads: list[Any] = [master.param.grad for master in masters]
    values = [grad.detach().coalesce().values() if grad.is_sparse else local_shard(grad) for grad in grads]
    largest = kernels.max_norms(values).tolist() if masters else []
    return [master for master, magnitude in zip(masters, largest, strict=True) if magnitude != 0]


def follow_edits(masters: Sequence[Master], stash: object) -> None:
    """Drop each master's gradient that `model.zero_grad()` has been at, and tell of any other edit."""
    changed = []
    for master in masters:
        if master.noted_grad is not None and master.has_grad:
            if (grad := master.param.grad) is None:
                master.weight.grad = master.noted_grad = None
            elif _is_new(master, grad):
                changed.append(master)
    edited = set(_non_zero(changed))
    release(changed)
    for master in changed:
        if master not in edited:
            master.weight.grad = None
        master.weight.grad  # noqa: B018
        note(master, master.param.grad)  # type: ignore[arg-type]
    if edited:
        warn_once(
            stash,
            "The model's gradients were changed after amp.scale_loss, which has no effect on the step: they "
            "are 16-bit and still scaled. Clip or mask the gradients of amp.master_params(optimizer), "
            "and give scale_loss every optimizer that is to use a backward pass.",
        )


def any_unseen(masters: Sequence[Master]) -> bool:
    """Whether the model has gradients that no master has taken in."""
    return bool(_non_zero([m for m in masters if m.param.grad is not None and _is_new(m, m.param.grad)]))


def warn_of_lost(masters: Sequence[Master], stash: object) -> None:
    """Before a pass, which replaces the model's gradients. Those that were zeroed in place are old ones."""
    holders = [(m, grad) for m in masters if (grad := m.param.grad) is not None]
    foreign = [m for m, grad in holders if m.noted_grad is None or m.noted_grad[0]() is not grad]
    if foreign and not is_capturing_graph() and _non_zero(foreign):
        warn_once(
            stash,
            "The model has gradients from a backward pass that scale_loss did not see for this optimizer. "
            "They never reach amp.master_params(optimizer), and are dropped. Run every backward pass inside "
            "scale_loss, or clear the gradients first.",
        )
