"""What a scaled backward pass reaches besides the weights of the optimizers that `scale_loss` was given."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from apex._nested import tensors_in
from apex._torch import autograd as torch_autograd
from apex._torch import modes
from apex._torch.autograd import leaves_of
from apex._torch.distributed import fsdp_weights_behind
from apex.amp import levels
from apex.amp.casting import cache
from apex.amp.levels import HALF_DTYPES
from apex.amp.model.survey import called_in_this_thread
from apex.amp.state import is_running, listed, process, thread
from apex.amp.training.stash import Stash
from apex.amp.training.unscale import is_void


def find_bystanders(
    loss: Tensor, stashes: list[Stash], is_scaled: bool, taken: set[int]
) -> tuple[list[Stash], list[Tensor]]:
    """The stashes that unscale their gradients too, and the tensors whose gradients stay scaled.

    By the time of the backward pass, `taken` has the ids of all the weights that it unscales.
    """
    others = [o._amp_stash for o in listed(process.optimizers) if o._amp_stash not in stashes]
    if not (stashes and (is_scaled or any(other.masters for other in others))):
        return [], []
    spreads = [stash.spread for stash in stashes + [other for other in others if "spread" in vars(other)]]
    units = [unit for spread in spreads for unit in (*spread.fsdp1, *spread.fsdp2)]
    leaves, functions = _reached([loss], units)
    for model in called_in_this_thread() if functions else ():
        leaves |= {id(weight): weight for weight in model.parameters() if weight.requires_grad}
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
    weights, strangers = list(filter(_can_be_unscaled, leaves.values())), stashes[0].strangers
    if weights or functions or (strangers is not None and strangers.open_pass is not None):
        found.append(_strangers(stashes[0], weights))
        _listen(functions, found[-1], units, taken)
    return found, [leaf for leaf in leaves.values() if not _can_be_unscaled(leaf)]


def _can_be_unscaled(leaf: Tensor) -> bool:
    return isinstance(leaf, nn.Parameter) and leaf.dtype not in HALF_DTYPES  # where it would vanish


def _reached(outputs: list[Tensor], fsdp_units: list[Any]) -> tuple[dict[int, Tensor], list[Any]]:
    leaves, functions = leaves_of(outputs)
    for key, behind in (item for unit in fsdp_units for item in fsdp_weights_behind(unit).items()):
        leaves |= {id(weight): weight for weight in behind} if leaves.pop(key, None) is not None else {}
    return leaves, functions


def _listen(functions: list[Any], *pass_state: Any) -> None:
    """A reentrant checkpoint shows its weights only when it starts a backward pass of its own."""
    for node in functions:
        node.amp_on_inner_pass = functools.partial(_meet_hidden_weights, *pass_state)


def _meet_hidden_weights(strangers: Stash, fsdp_units: list[Any], taken: set[int], outputs: Any) -> None:
    with process.lock, modes.without_function_modes():
        if strangers.open_pass is not None:
            leaves, functions = _reached(tensors_in([outputs]), fsdp_units)
            new = [leaf for key, leaf in leaves.items() if key not in taken and _can_be_unscaled(leaf)]
            taken.update(map(id, new))
            strangers.optimizer.param_groups[0]["params"] += new
            strangers.split()  # so that a pass which goes on with this one knows them
            strangers.open_pass.carry(new)
            _listen(functions, strangers, fsdp_units, taken)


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
