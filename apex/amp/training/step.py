"""The methods that an initialised optimizer gets. They are bound to the instance, so its type stays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from apex import _torch_private
from apex.amp import wrap
from apex.amp.casting import cache
from apex.amp.levels import Properties
from apex.amp.masters import Master, mark_in_step, take_model_edits, write_to_model
from apex.amp.scaler import LossScaler
from apex.amp.state import maybe_print, process
from apex.amp.training.stash import Stash
from apex.optimizers.master_parameter import MasterParameter

_CLOSURE_RETRIES = 40  # enough halvings to reach the floor from any scale


def attach(optimizer: Optimizer, properties: Properties, unrounded: dict[Tensor, Tensor]) -> Stash:
    stash = Stash(optimizer, properties)
    attributes = vars(optimizer)
    for name, function in _METHODS.items():
        stash.replaced_methods[name] = attributes.get(name)
        attributes[name] = MethodType(function, optimizer)
    if hasattr(stash.replaced_methods["step"], _torch_private.SCHEDULER_MARK):
        attributes["step"] = MethodType(_step_known_to_schedulers, optimizer)
    attributes["_amp_stash"] = stash
    process.optimizers.add(optimizer)
    stash.adopt(unrounded)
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


def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    original = _original(optimizer, "step")
    _torch_private.mark_step_called(optimizer)
    if (stash := vars(optimizer).get("_amp_stash")) is None:
        return original(*args, **kwargs)
    closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
    with wrap.installed(False) as mode_was_on:
        stash.settle()
        _, masters = stash.split()
        if closure is None:
            for master in masters:
                master.follow_cleared_grad()
            _check_for_plain_backward(stash, masters)
        else:
            closure = _Closure(closure, stash, masters, mode_was_on)
            args, kwargs = ((closure, *args[1:]), kwargs) if args else (args, {**kwargs, "closure": closure})
        try:
            if stash.skip_message is None:
                return _update(original, args, kwargs, masters)
            return closure and closure.evaluate()
        except _ClosureOverflow as overflow:
            return overflow.loss
        finally:
            _report_skip(stash)
            stash.drop_master_grads(masters)
            cache.clear_cache()  # all of it: with the mode off, a step hook may write to any weight


@functools.wraps(step)
def _step_known_to_schedulers(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return step(optimizer, *args, **kwargs)


setattr(_step_known_to_schedulers, _torch_private.SCHEDULER_MARK, True)


def _update(step: Callable[..., Any], args: Any, kwargs: Any, masters: list[Master]) -> Any:
    if not masters:
        return step(*args, **kwargs)
    take_model_edits(masters)
    # A step that the user has wrapped may edit the masters after the kernel has written the model.
    is_plain = isinstance(step, MethodType) and step.__func__ is type(step.__self__).step  # type: ignore[attr-defined]
    fused = [(m.weight, m.param) for m in masters if is_plain and isinstance(m.weight, MasterParameter)]
    for weight, param in fused:
        weight.model_param = param
    try:
        return step(*args, **kwargs)
    finally:
        write_to_model([m for m in masters if not getattr(m.weight, "model_is_current", False)])
        mark_in_step(masters)
        for weight, _ in fused:
            weight.model_param, weight.model_is_current = None, False


def _check_for_plain_backward(stash: Stash, masters: list[Master]) -> None:
    if stash.has_gradients or any(master.weight.grad is not None for master in masters):
        return
    if any(master.has_unseen_grad() for master in masters):
        raise RuntimeError(
            "The model has gradients that never reached this optimizer's master weights, so the step would "
            "learn nothing. Replace loss.backward() with\n"
            "    with amp.scale_loss(loss, optimizer) as scaled_loss:\n"
            "        scaled_loss.backward()\n"
            "and pass scale_loss every optimizer that is to step."
        )


def _report_skip(stash: Stash) -> None:
    if stash.skip_message is not None:
        maybe_print(stash.skip_message)
        stash.skip_message = None


class _Closure:
    """Runs the user's closure with the casts back on, on the weights that the optimizer is trying."""

    def __init__(
        self, closure: Callable[[], Any], stash: Stash, masters: list[Master], mode_on: bool
    ) -> None:
        self.closure, self.stash, self.masters, self.mode_on = closure, stash, masters, mode_on
        self.calls = 0

    def evaluate(self) -> Any:
        cache.clear_cache()
        with wrap.installed(self.mode_on):
            loss = self.closure()
        self.stash.settle()
        _check_for_plain_backward(self.stash, self.masters)
        return loss

    def __call__(self) -> Any:
        self.calls += 1
        write_to_model(self.masters)
        mark_in_step(self.masters)
        loss = self.evaluate()
        # A first overflow skips the step. Midway through a line search it is too late, so scale down.
        for _ in range(_CLOSURE_RETRIES if self.calls > 1 else 0):
            if self.stash.skip_message is None:
                break
            self.stash.skip_message = None
            self.stash.optimizer.zero_grad()
            loss = self.evaluate()
        take_model_edits(self.masters)
        if self.stash.skip_message is not None:
            raise _ClosureOverflow(loss)
        return loss


def zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    stash: Stash = optimizer._amp_stash
    with wrap.installed(False):
        _, masters = stash.split()
        stash.open_pass = stash.unreduced_by = None
        stash.drop_master_grads(masters)
        set_to_none = args[0] if args else kwargs.get("set_to_none", True)
        for master in masters:
            master.weight.grad = master.seen_grad = None
            if set_to_none or master.param.grad is None:
                master.param.grad = None
            else:
                master.param.grad = master.param.grad.detach().zero_()
        return _original(optimizer, "zero_grad")(*args, **kwargs)


def add_param_group(optimizer: Any, param_group: dict[str, Any]) -> None:
    stash: Stash = optimizer._amp_stash
    _original(optimizer, "add_param_group")(param_group)
    known = {master.param for master in stash.masters.values()}
    if not known.isdisjoint(optimizer.param_groups[-1]["params"]):
        optimizer.param_groups.pop()
        raise ValueError("some parameters appear in more than one parameter group")
    stash.adopt()


def load_state_dict(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer._amp_stash.adopt()  # or torch rounds the state of a newly unfrozen weight to 16 bits
    return _original(optimizer, "load_state_dict")(*args, **kwargs)


def _lazy_init(optimizer: Any) -> None:
    optimizer._amp_stash.adopt()


def _prepare_amp_backward(optimizer: Any) -> None:
    with wrap.installed(False):
        optimizer._amp_stash.begin(process.loss_scalers[0], set())


def _post_amp_backward(optimizer: Any, scaler: LossScaler) -> None:
    stash: Stash = optimizer._amp_stash
    if stash.open_pass is None:
        raise RuntimeError("Call _prepare_amp_backward() before the backward pass, or use amp.scale_loss.")
    stash.open_pass.scaler, stash.open_pass.scale = scaler, scaler.loss_scale()
    with wrap.installed(False):
        stash.unscale()


def _master_params_to_model_params(optimizer: Any) -> None:
    _, masters = optimizer._amp_stash.split()
    write_to_model(masters)
    mark_in_step(masters)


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
