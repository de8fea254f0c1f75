"""What a scaled backward pass reaches besides the weights of the optimizers that `scale_loss` was given."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from apex._torch import autograd as torch_autograd
from apex._torch import modes
from apex._torch.autograd import leaves_of
from apex._torch.distributed import fsdp_weights_behind
from apex.amp import levels
from apex.amp.casting import cache
from apex.amp.levels import HALF_DTYPES
from apex.amp.state import is_running, listed, process, thread
from apex.amp.training.stash import Stash
from apex.amp.training.unscale import is_void

_foreign: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # optimizers, with their threads


def find_bystanders(loss: Tensor, stashes: list[Stash], is_scaled: bool) -> tuple[list[Stash], list[Tensor]]:
    """The stashes that unscale their gradients too, and the tensors whose gradients stay scaled."""
    others = [o._amp_stash for o in listed(process.optimizers) if o._amp_stash not in stashes]
    if not (stashes and (is_scaled or any(other.masters for other in others))):
        return [], []
    used = [other for other in others if "spread" in vars(other)]
    leaves, may_hide_some = leaves_of(loss)
    if may_hide_some:  # as a reentrant checkpoint does
        leaves |= {id(weight): weight for weight in _used_in_this_thread() if weight.requires_grad}
    for unit in (unit for stash in stashes + used for unit in (*stash.spread.fsdp1, *stash.spread.fsdp2)):
        for key, behind in fsdp_weights_behind(unit).items():
            leaves |= {id(weight): weight for weight in behind} if leaves.pop(key, None) is not None else {}
    found = []
    for stash in stashes + others:
        plain, masters = stash.split()
        count = len(leaves)
        for weight in (*plain, *[master.param for master in masters]) if leaves else ():
            leaves.pop(id(weight), None)
        for master in masters if leaves else ():
            leaves.pop(id(master.weight), None)
        found += [stash] if len(leaves) < count and stash not in stashes else []
    if not is_scaled:
        return found, []
    # Unscaled in 16 bits, a gradient would vanish.
    weights = {k: w for k, w in leaves.items() if isinstance(w, nn.Parameter) and w.dtype not in HALF_DTYPES}
    if weights or (stashes[0].strangers is not None and stashes[0].strangers.open_pass is not None):
        found.append(_strangers(stashes[0], list(weights.values())))
    return found, [leaf for key, leaf in leaves.items() if key not in weights]


def _used_in_this_thread() -> list[Tensor]:
    here = threading.get_ident()
    models = (model for model in listed(process.models) if vars(model)["_amp_link"].model.thread_id == here)
    groups = (
        g for optimizer, owner in listed(_foreign.items()) if owner == here for g in optimizer.param_groups
    )
    return [
        *(p for model in models for p in model.parameters()),
        *(p for group in groups for p in group["params"]),
    ]


def _strangers(stash: Stash, weights: list[Tensor]) -> Stash:
    """Their earlier gradients stay in place, since they may be views of what an optimizer steps."""
    if (strangers := stash.strangers) is None:
        group = SimpleNamespace(param_groups=[{"params": []}])
        strangers = stash.strangers = Stash(group, levels.resolve("O0"), stash.scalers)
        strangers.always_carries = True
    if not {*map(id, strangers.weights())}.issuperset(map(id, weights)):
        strangers.settle()
    if strangers.open_pass is None:
        strangers.optimizer.param_groups[0]["params"] = weights
    strangers.skip_message = None
    return strangers


def mark_as_scaled(inputs: list[Tensor]) -> None:
    for tensor in inputs:
        if tensor.grad is not None:
            vars(tensor.grad)["_amp_scaled"] = True


def watch_steps() -> None:
    process.add_hook(register_optimizer_step_pre_hook, _before_any_step)
    process.add_hook(register_optimizer_step_post_hook, _after_any_step)


def _before_any_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """An optimizer that amp was not given steps on true gradients, and without casts but for its closure."""
    if torch.compiler.is_dynamo_compiling() or "_amp_stash" in vars(optimizer):
        return None
    _foreign[optimizer] = threading.get_ident()
    _settle(optimizer)
    if thread.step_frame is not None and is_running(thread.step_frame):
        return None
    thread.step_frame = sys._getframe(1)
    if (closure := closure_in(args[1:], kwargs)) is None:
        return None
    rest, kwargs = with_closure(functools.partial(_with_casts, optimizer, closure), args[1:], kwargs)
    return (args[0], *rest), kwargs


def _settle(optimizer: Any) -> None:
    with modes.without_function_modes():
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for stash in (o._amp_stash for o in listed(process.optimizers)):
            for owner in filter(None, (stash, stash.strangers)):
                if owner.open_pass is not None and not {*map(id, owner.model_weights())}.isdisjoint(
                    map(id, weights)
                ):
                    if torch_autograd.backward_pass_id() != -1:
                        _refuse(optimizer)
                    owner.settle()
        for weight in weights:
            if (grad := weight.grad) is not None and "_amp_scaled" in vars(grad):
                _refuse(optimizer)
            elif grad is not None and is_void(grad):
                weight.grad = None


def _refuse(optimizer: Any) -> None:
    raise RuntimeError(
        f"This {type(optimizer).__name__} would step on gradients that amp.scale_loss has scaled. Give it to "
        "amp.initialize and to amp.scale_loss too, and step it after that block."
    )


def _with_casts(optimizer: Any, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    frame, thread.step_frame = thread.step_frame, None
    try:
        loss = closure(*args, **kwargs)
    finally:
        thread.step_frame = frame
    _settle(optimizer)
    return loss


def _after_any_step(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and "_amp_stash" not in vars(optimizer):
        if thread.step_frame is sys._getframe(1):
            thread.step_frame = None
        cache.end_step()


OWN_HOOKS = frozenset((_before_any_step, _after_any_step))


def closure_in(args: Any, kwargs: Any) -> Any:
    return args[0] if args and callable(args[0]) else kwargs.get("closure")


def with_closure(closure: Callable[[], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    if args and callable(args[0]):
        return (closure, *args[1:]), kwargs
    return args, {**kwargs, "closure": closure}
