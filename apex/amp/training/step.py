"""The methods that an initialised optimizer gets. They are bound to the instance, so its type stays."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from apex._torch import modes
from apex._torch.modules import SCHEDULER_MARK, mark_step_called, register_first_post_hook, step_hooks
from apex._torch.tensors import local_shard
from apex._tracing import is_capturing_graph, never_compiled
from apex.amp.casting import cache, scope
from apex.amp.levels import Properties
from apex.amp.scaler import LossScaler
from apex.amp.state import process
from apex.amp.training import bystanders
from apex.amp.training.bystanders import closure_in, with_closure
from apex.amp.training.stash import Stash
from apex.amp.training.unscale import zero
from apex.optimizers import watching
from apex.optimizers.base import FusedOptimizer
from apex.optimizers.masters import follow_model, is_spent, show_edits, stored_grad, write_to_model
from apex.optimizers.partition import load_masters

_CLOSURE_RETRIES = 40  # enough halvings to reach the floor from any scale


def attach(optimizer: Optimizer, properties: Properties, scalers: list[LossScaler]) -> Stash:
    with modes.without_function_modes():
        stash = Stash(optimizer, properties, scalers)
        stash.meet_models()
    bystanders.watch_steps()
    attributes, kind = vars(optimizer), type(optimizer)
    others = [
        name for name in dir(kind) if "step" in name and name[0] != "_" and not hasattr(Optimizer, name)
    ]
    methods = {n: functools.partial(_other_step, n) for n in others if inspect.isfunction(getattr(kind, n))}
    for name, function in (methods | _METHODS).items():
        stash.replaced_methods[name] = attributes.get(name)
        attributes[name] = MethodType(function, optimizer)
    if hasattr(stash.replaced_methods["step"], SCHEDULER_MARK):
        attributes["step"] = MethodType(_step_known_to_schedulers, optimizer)
    attributes["_amp_stash"] = stash
    with process.lock:
        process.optimizers.add(optimizer)
    return stash


def detach(optimizer: Any) -> None:
    """For an optimizer without masters. A scheduler may have wrapped `step` since, which then stays."""
    attributes = vars(optimizer)
    for name, earlier in attributes.pop("_amp_stash").replaced_methods.items():
        if isinstance(attributes.get(name), MethodType):
            del attributes[name]
            if earlier is not None:
                attributes[name] = earlier
    process.optimizers.discard(optimizer)


def _original(optimizer: Any, name: str) -> Callable[..., Any]:
    stash = vars(optimizer).get("_amp_stash")
    earlier = stash and stash.replaced_methods[name]
    # A scheduler's wrapper adds nothing that `step` lacks, and after a `reset` it may lead back to `step`.
    if earlier is None or hasattr(earlier, SCHEDULER_MARK):
        return getattr(type(optimizer), name).__get__(optimizer)
    return earlier


class _ClosureOverflow(Exception):
    def __init__(self, loss: Any) -> None:
        self.loss = loss


@never_compiled
def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    original = _original(optimizer, "step")
    mark_step_called(optimizer)
    if (stash := vars(optimizer).get("_amp_stash")) is None:
        return original(*args, **kwargs)
    earlier = scope.outside()
    try:
        closure = closure_in(args, kwargs)
        _settle(stash, needs_gradients=closure is None)
        if closure is not None:
            closure = _Closure(closure, stash, earlier.mode)
            args, kwargs = with_closure(closure, args, kwargs)
        if stash.skip_message is not None:
            result = closure and closure.evaluate()
            if closure is not None:  # the step may be what clears the gradients
                optimizer.zero_grad()
        elif stash.masters:
            with _stepping(optimizer, stash):
                result = original(*args, **kwargs)
        else:
            result = original(*args, **kwargs)
    except _ClosureOverflow as overflow:
        result = overflow.loss
    finally:
        cache.end_step()
        scope.leave(earlier)
    _end_step(stash)
    return result


@never_compiled
def _end_step(stash: Stash) -> None:
    stash.report_skip()
    with modes.without_function_modes():
        if is_capturing_graph() or not stash.is_replayed:
            stash.spend_gradients()
        if not is_capturing_graph():
            stash.cast_newcomers()
    for model in stash.models:  # which a compiled model cannot do when it is called
        show_edits(getattr(vars(model).get("_amp_link"), "masters", ()))


@contextlib.contextmanager
def _stepping(optimizer: Optimizer, stash: Stash) -> Iterator[None]:
    """The masters are the optimizer's between its hooks, which see the weights as any other code does."""
    # Our own steps pass each edit on as they go.
    is_ours = isinstance(optimizer, FusedOptimizer) and type(optimizer).step.__module__.startswith("apex.opt")
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as body:

        def start(*from_hook: Any) -> None:
            if from_hook:
                _settle(stash, needs_gradients=False)
            if not is_ours:
                body.enter_context(watching.stepping(stash.masters, optimizer))

        if not bystanders.OWN_HOOKS.issuperset(step_hooks(optimizer)):
            hooks.enter_context(optimizer.register_step_pre_hook(start))
            hooks.enter_context(register_first_post_hook(optimizer, lambda *_: body.close()))
        else:
            start()
        yield


@functools.wraps(step)
def _step_known_to_schedulers(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return step(optimizer, *args, **kwargs)


setattr(_step_known_to_schedulers, SCHEDULER_MARK, True)


def _other_step(name: str, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One part of a step, as in sharpness-aware training. It must run, so an overflow gives it zeros."""
    if (stash := vars(optimizer).get("_amp_stash")) is not None:
        _settle(stash, needs_gradients=False)
        stash.is_defused = stash.skip_message is not None
    with scope.unhindered() as mode:
        if (closure := closure_in(args, kwargs)) is not None:
            args, kwargs = with_closure(functools.partial(_with_casts, mode, closure), args, kwargs)
        return _original(optimizer, name)(*args, **kwargs)


def _with_casts(mode: Any, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with scope.unhindered(mode):
        return closure(*args, **kwargs)


def _settle(stash: Stash, needs_gradients: bool) -> None:
    with modes.without_function_modes():
        stash.settle()
        stash.follow_ties()
        if needs_gradients and not stash.has_gradients and stash.properties.loss_scale != 1.0:
            grads = [grad for m in stash.masters if (grad := m.param.grad) is not None and not is_spent(grad)]
            if stash.properties.master_weights and any(_is_from_plain_backward(grad) for grad in grads):
                raise RuntimeError(
                    "The model's gradients come from a backward pass without loss scaling, in which the "
                    "small ones were lost. Replace loss.backward() with\n"
                    "    with amp.scale_loss(loss, optimizer) as scaled_loss:\n"
                    "        scaled_loss.backward()"
                )


def _is_from_plain_backward(grad: torch.Tensor) -> bool:
    is_assigned = grad.dtype is torch.float32 and not hasattr(grad, "_amp_spent")
    return not is_assigned and bool(local_shard(grad).to_dense().any())


class _Closure:
    """Runs the user's closure with the casts back on, on the weights that the optimizer is trying."""

    def __init__(self, closure: Callable[[], Any], stash: Stash, mode: Any) -> None:
        self.closure, self.stash, self.mode = closure, stash, mode
        self.has_moved = stash.has_gradients  # with which the optimizer may move before the first call

    def evaluate(self) -> Any:
        with watching.paused(self.stash.masters):
            loss = _with_casts(self.mode, self.closure)
        _settle(self.stash, needs_gradients=True)
        return loss

    def __call__(self) -> Any:
        loss = self.evaluate()
        # A first overflow skips the step. Once the weights have moved it is too late, so scale down.
        for _ in range(_CLOSURE_RETRIES if self.has_moved else 0):
            if self.stash.skip_message is None:
                break
            self.stash.skip_message = None
            self.stash.optimizer.zero_grad()
            loss = self.evaluate()
        self.has_moved = True
        if self.stash.skip_message is not None:
            raise _ClosureOverflow(loss)
        return loss


@never_compiled
def zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    stash, original = optimizer._amp_stash, _original(optimizer, "zero_grad")
    set_to_none = args[0] if args else kwargs.get("set_to_none", True)
    with modes.without_function_modes():
        keeps_replayed = stash.is_replayed and not set_to_none
        stash.drop_pass()
        stash.is_defused = stash.skip_message is not None  # the script may be skipping this batch itself
        stash.has_gradients = stash.is_replayed = keeps_replayed
        plain, masters = stash.split()
        if not set_to_none:
            zero([grad for master in masters if (grad := master.param.grad) is not None])
        for master in masters if set_to_none else ():
            master.param.grad = None
            stored_grad.__set__(master.weight, None)
        if set_to_none and getattr(original, "__func__", None) is Optimizer.zero_grad:  # the same, sooner
            for param in plain:
                param.grad = None
            return None
    with scope.unhindered():
        return original(*args, **kwargs)


def add_param_group(optimizer: Any, param_group: dict[str, Any]) -> None:
    _original(optimizer, "add_param_group")(param_group)
    _take_in_newcomers(optimizer)


def _take_in_newcomers(optimizer: Any) -> None:
    # A DDP wrapper is known only once it has run the model, so with ranks this waits for the step.
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        with modes.without_function_modes():
            optimizer._amp_stash.cast_newcomers()
    _lazy_init(optimizer)


def load_state_dict(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    _take_in_newcomers(optimizer)  # or torch rounds the state of a newly unfrozen weight to 16 bits
    with optimizer.register_load_state_dict_pre_hook(load_masters):
        return _original(optimizer, "load_state_dict")(*args, **kwargs)


def _lazy_init(optimizer: Any) -> None:
    with modes.without_function_modes():
        optimizer._amp_stash.adopt()
        follow_model(optimizer._amp_stash.masters)


def _prepare_amp_backward(optimizer: Any) -> None:
    with modes.without_function_modes():
        optimizer._amp_stash.begin(optimizer._amp_stash.scalers[0], set())


def _post_amp_backward(optimizer: Any, scaler: LossScaler) -> None:
    stash: Stash = optimizer._amp_stash
    if stash.open_pass is None:
        raise RuntimeError("Call _prepare_amp_backward() before the backward pass, or use amp.scale_loss.")
    stash.open_pass.scaler, stash.open_pass.scale = scaler, scaler.loss_scale()
    with modes.without_function_modes():
        stash.unscale()


def _master_params_to_model_params(optimizer: Any) -> None:
    write_to_model(optimizer._amp_stash.masters)


_METHODS: dict[str, Callable[..., Any]] = {
    "step": step,
    "zero_grad": zero_grad,
    "add_param_group": add_param_group,
    "load_state_dict": load_state_dict,
    "_amp_lazy_init": _lazy_init,
    "_lazy_init_maybe_master_weights": _lazy_init,
    "_prepare_amp_backward": _prepare_amp_backward,
    "_post_amp_backward": _post_amp_backward,
    "_master_params_to_model_params": _master_params_to_model_params,
}
