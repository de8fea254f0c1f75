"""The methods that an initialised optimizer gets. They are bound to the instance, so its type stays."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from apex import _torch_private
from apex._torch_private import without_function_modes
from apex._tracing import is_capturing_graph, never_compiled
from apex.amp.casting import cache, placement
from apex.amp.casting.policy import is_in_foreign_step
from apex.amp.levels import Properties
from apex.amp.scaler import LossScaler
from apex.amp.state import listed, process, thread
from apex.amp.training import model_grads
from apex.amp.training.stash import Stash, find_stash
from apex.optimizers import watching
from apex.optimizers.base import FusedOptimizer
from apex.optimizers.masters import follow_model, show_edits, write_to_model
from apex.optimizers.partition import load_masters

_CLOSURE_RETRIES = 40  # enough halvings to reach the floor from any scale


def attach(optimizer: Optimizer, properties: Properties) -> Stash:
    with without_function_modes():
        stash = Stash(optimizer, properties)
    attributes, kind = vars(optimizer), type(optimizer)
    others = [
        name for name in dir(kind) if "step" in name and name[0] != "_" and not hasattr(Optimizer, name)
    ]
    methods = {n: functools.partial(_other_step, n) for n in others if inspect.isfunction(getattr(kind, n))}
    for name, function in (methods | _METHODS).items():
        stash.replaced_methods[name] = attributes.get(name)
        attributes[name] = MethodType(function, optimizer)
    if hasattr(stash.replaced_methods["step"], _torch_private.SCHEDULER_MARK):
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
    if earlier is None or hasattr(earlier, _torch_private.SCHEDULER_MARK):
        return getattr(type(optimizer), name).__get__(optimizer)
    return earlier


class _ClosureOverflow(Exception):
    def __init__(self, loss: Any) -> None:
        self.loss = loss


@never_compiled
def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    original = _original(optimizer, "step")
    _torch_private.mark_step_called(optimizer)
    if (stash := vars(optimizer).get("_amp_stash")) is None:
        return original(*args, **kwargs)
    with placement.lifted() as mode:
        closure = _closure_in(args, kwargs)
        _settle(stash, needs_gradients=closure is None)
        if closure is not None:
            closure = _Closure(closure, stash, mode)
            args, kwargs = _with_closure(closure, args, kwargs)
        try:
            if stash.skip_message is not None:
                result = closure and closure.evaluate()
                if closure is not None:  # the step may be what clears the gradients
                    optimizer.zero_grad()
            else:
                with _stepping(optimizer, stash):
                    result = original(*args, **kwargs)
        except _ClosureOverflow as overflow:
            result = overflow.loss
        finally:
            _expire_copies(optimizer)
            cache.end_step()
        stash.report_skip()
        if is_capturing_graph() or not stash.is_replayed:
            with without_function_modes():
                stash.drop_master_grads()
        for model in stash.models:  # which a compiled model cannot do when it is called
            show_edits(getattr(vars(model).get("_amp_forward"), "masters", ()))
    return result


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
                body.enter_context(watching.stepping(stash.masters))

        if _torch_private.runs_step_hooks(optimizer) and stash.masters:
            hooks.enter_context(optimizer.register_step_pre_hook(start))
            hooks.enter_context(_torch_private.register_first_post_hook(optimizer, lambda *_: body.close()))
        else:
            start()
        yield


def _closure_in(args: Any, kwargs: Any) -> Any:
    return args[0] if args and callable(args[0]) else kwargs.get("closure")


def _with_closure(closure: Callable[[], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    return (
        ((closure, *args[1:]), kwargs)
        if args and callable(args[0])
        else (args, {**kwargs, "closure": closure})
    )


@functools.wraps(step)
def _step_known_to_schedulers(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return step(optimizer, *args, **kwargs)


setattr(_step_known_to_schedulers, _torch_private.SCHEDULER_MARK, True)


def _other_step(name: str, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One part of a step, as in sharpness-aware training. It must run, so an overflow gives it zeros."""
    if (stash := vars(optimizer).get("_amp_stash")) is not None:
        _settle(stash, needs_gradients=False)
        if stash.skip_message is not None:
            stash.is_defused = True
            with without_function_modes():
                _zero([weight.grad for weight in stash.weights()])
    earlier, thread.step_frame = thread.step_frame, sys._getframe()
    try:
        if (closure := _closure_in(args, kwargs)) is not None:
            args, kwargs = _with_closure(functools.partial(_with_casts, closure), args, kwargs)
        return _original(optimizer, name)(*args, **kwargs)
    finally:
        thread.step_frame = earlier


def _zero(grads: list[Any]) -> None:
    if grads := [grad.detach() if grad.requires_grad else grad for grad in grads if grad is not None]:
        torch._foreach_zero_(grads)


def _settle(stash: Stash, needs_gradients: bool) -> None:
    with without_function_modes():
        stash.settle()
        masters = stash.masters
        model_grads.follow_edits(masters, stash)
        has_gradients = stash.has_gradients or any(master.has_grad for master in masters)
        if needs_gradients and not has_gradients and model_grads.any_unseen(masters):
            raise RuntimeError(
                "The model has gradients that never reached this optimizer's master weights, so the step "
                "would learn nothing. Replace loss.backward() with\n"
                "    with amp.scale_loss(loss, optimizer) as scaled_loss:\n"
                "        scaled_loss.backward()\n"
                "and pass scale_loss every optimizer that is to step."
            )


class _Closure:
    """Runs the user's closure with the casts back on, on the weights that the optimizer is trying."""

    def __init__(self, closure: Callable[[], Any], stash: Stash, mode: placement.CastingMode | None) -> None:
        self.closure, self.stash, self.mode = closure, stash, mode
        self.has_moved = stash.has_gradients  # with which the optimizer may move before the first call

    def evaluate(self) -> Any:
        cache.clear_cache()
        with watching.paused(self.stash.masters), placement.lifted():
            if self.mode is not None:
                placement.install(self.mode)
            loss = self.closure()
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


def _expire_copies(optimizer: Optimizer) -> None:
    """An optimizer's native code may bump no version counter, and a CUDA graph's replays never do."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    if is_capturing_graph():  # a step hook may write to any weight
        cache.exclude(
            [*weights, *(param for model in listed(process.models) for param in model.parameters())]
        )
    elif find_stash(optimizer) is None:
        cache.forget(weights)


def before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """A global hook. An optimizer that amp was not given steps without casts too, but for its closure."""
    if torch.compiler.is_dynamo_compiling() or placement.installed_mode() is None or is_in_foreign_step():
        return None
    thread.step_frame = sys._getframe(1)
    if (closure := _closure_in(args[1:], kwargs)) is None:
        return None
    rest, kwargs = _with_closure(functools.partial(_with_casts, closure), args[1:], kwargs)
    return (args[0], *rest), kwargs


def _with_casts(closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    frame, thread.step_frame = thread.step_frame, None
    try:
        return closure(*args, **kwargs)
    finally:
        thread.step_frame = frame


def after_any_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        if thread.step_frame is sys._getframe(1):
            thread.step_frame = None
        with without_function_modes():
            _expire_copies(optimizer)


@never_compiled
def zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    stash, original = optimizer._amp_stash, _original(optimizer, "zero_grad")
    with placement.lifted(), _torch_private.without_subclass_overrides():
        stash.open_pass = stash.unreduced_by = None
        stash.is_defused = stash.skip_message is not None  # the script may be skipping this batch itself
        masters, set_to_none = stash.masters, args[0] if args else kwargs.get("set_to_none", True)
        if stash.has_gradients:
            model_grads.release(masters)
        if set_to_none or not stash.is_replayed:
            stash.has_gradients = stash.holds_unreduced = stash.is_replayed = False
            for master in masters:
                master.drop_grad()
        if set_to_none:
            for master in masters:
                master.param.grad = master.noted_grad = None
            if masters and getattr(original, "__func__", None) is Optimizer.zero_grad:  # spare it the masters
                for param in stash.split()[0]:
                    param.grad = None
                return None
        else:
            _zero([master.param.grad for master in masters])
            model_grads.note_zeroed(masters)
        return original(*args, **kwargs)


def add_param_group(optimizer: Any, param_group: dict[str, Any]) -> None:
    _original(optimizer, "add_param_group")(param_group)
    _lazy_init(optimizer)


def load_state_dict(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    _lazy_init(optimizer)  # or torch rounds the state of a newly unfrozen weight to 16 bits
    with optimizer.register_load_state_dict_pre_hook(load_masters):
        return _original(optimizer, "load_state_dict")(*args, **kwargs)


def _lazy_init(optimizer: Any) -> None:
    with without_function_modes():
        optimizer._amp_stash.adopt()
        follow_model(optimizer._amp_stash.masters)


def _prepare_amp_backward(optimizer: Any) -> None:
    with without_function_modes():
        optimizer._amp_stash.begin(process.loss_scalers[0], set())


def _post_amp_backward(optimizer: Any, scaler: LossScaler) -> None:
    stash: Stash = optimizer._amp_stash
    if stash.open_pass is None:
        raise RuntimeError("Call _prepare_amp_backward() before the backward pass, or use amp.scale_loss.")
    stash.open_pass.scaler, stash.open_pass.scale = scaler, scaler.loss_scale()
    with without_function_modes():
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
