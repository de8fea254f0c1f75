"""The user's additions to the policy: our decorators, `register_*`, and torch's `custom_fwd`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from apex import _torch_private
from apex._nested import map_arguments, map_nested
from apex.amp.casting import placement, rules, table
from apex.amp.casting.policy import configured_policy, disable_casts, policy_in_force
from apex.amp.state import process, thread, warn

Function = TypeVar("Function", bound=Callable[..., Any])

# A mode never sees these Python functions, only the op that they hand their arguments to.
_SEEN_AS = {
    F.sigmoid: Tensor.sigmoid,
    F.tanh: Tensor.tanh,
    torch.nn.utils.rnn.pad_sequence: _torch_private.native_functional.pad_sequence,
}
_INHERITED = object()


def half_function(fn: Function) -> Function:
    """Decorator: while casts are on, `fn` gets its floating arguments in the level's 16-bit type."""
    return _decorate(fn, rules.to_half)


def float_function(fn: Function) -> Function:
    """Decorator: while casts are on, `fn` gets its 16-bit arguments in float32."""
    return _decorate(fn, rules.to_float)


def promote_function(fn: Function) -> Function:
    """Decorator: while casts are on, `fn` gets all arguments in float32 if one of them is."""
    return _decorate(fn, rules.promote)


def register_half_function(module: Any, name: str) -> None:
    """Treat `module.name` as if it had `half_function`, until `reset`."""
    _register(module, name, rules.to_half)


def register_float_function(module: Any, name: str) -> None:
    """Treat `module.name` as if it had `float_function`, until `reset`."""
    _register(module, name, rules.to_float)


def register_promote_function(module: Any, name: str) -> None:
    """Treat `module.name` as if it had `promote_function`, until `reset`."""
    _register(module, name, rules.promote)


def drop_registrations() -> None:
    process.registered_rules.clear()
    process.functions_seen = 0
    while process.replaced:
        owner, name, original = process.replaced.pop()
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _decorate(fn: Function, rule: rules.Rule) -> Function:
    @functools.wraps(fn)
    def with_casts(*args: Any, **kwargs: Any) -> Any:
        call = fn
        if configured_policy() is not None and (policy := policy_in_force()) is not None:
            if torch.compiler.is_dynamo_compiling():
                call, args, kwargs = rule(policy, fn, args, kwargs)
            else:
                with placement.lifted():  # or the cache's own look at a weight would count as a write
                    call, args, kwargs = rule(policy, fn, args, kwargs)
        return call(*args, **kwargs)

    with_casts.__prepare_scriptable__ = lambda: fn  # type: ignore[attr-defined]
    return cast(Function, with_casts)


def _register(owner: Any, name: str, rule: rules.Rule) -> None:
    function = getattr(owner, name, None)
    owner_name = getattr(owner, "__name__", repr(owner))
    if not callable(function):
        raise ValueError(f"{owner_name} has no function named {name!r} to register.")
    package = owner.__module__ if inspect.isclass(owner) else owner_name
    if package.partition(".")[0] != "torch":
        original = vars(owner).get(name, _INHERITED)
        decorated = _decorate(function, rule)
        unbound = isinstance(inspect.getattr_static(owner, name, None), (staticmethod, classmethod))
        setattr(owner, name, staticmethod(decorated) if unbound and inspect.isclass(owner) else decorated)
        process.replaced.append((owner, name, original))
    elif _is_seen_by_modes(function := _SEEN_AS.get(function, function)):
        table.register(function, rule)
        for overload in function.overloads() if hasattr(function, "overloads") else ():
            table.register(getattr(function, overload), rule)
    else:
        warn(
            f"Registering {owner_name}.{name} has no effect: amp cannot intercept it, and replaces nothing "
            "in torch. Register the ops that it calls, or call it from a decorated function of your own."
        )


def _is_seen_by_modes(function: Any) -> bool:
    if not inspect.isfunction(function):
        return not inspect.isclass(function)
    overridable = torch.overrides.get_overridable_functions().values()
    return "handle_torch_function" in function.__code__.co_names or any(function in fs for fs in overridable)


def follow_custom_fwd() -> list[Any]:
    """Wrap each new Function whose forward has `cast_inputs`, which torch applies only under autocast."""
    functions = torch.autograd.Function.__subclasses__()
    if len(functions) == process.functions_seen:
        return []
    process.functions_seen, wrapped = len(functions), []
    for function in functions:
        functions += function.__subclasses__()
        own = vars(function).get("forward")
        declared = _torch_private.declared_cast(getattr(own, "__func__", own))
        if declared and function.__module__.partition(".")[0] != "torch":
            process.replaced.append((function, "forward", own))
            function.forward = staticmethod(_as_declared(function.forward, *declared))  # type: ignore[method-assign]
            wrapped.append((function, *declared))
    return wrapped


def _as_declared(forward: Callable[..., Any], device_type: str, dtype: torch.dtype) -> Callable[..., Any]:
    @functools.wraps(forward)
    def with_casts(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if not _casts_on(device_type):
            return forward(ctx, *args, **kwargs)
        args, kwargs = map_nested((args, kwargs), functools.partial(_cast_on, device_type, dtype))
        with disable_casts():
            return forward(ctx, *args, **kwargs)

    return with_casts


def cast_for_late_function(args: rules.Args, kwargs: rules.Kwargs) -> tuple[rules.Args, rules.Kwargs] | None:
    """For an op inside a Function that is too new to have been wrapped: its first call is cast op by op."""
    wrapped = follow_custom_fwd()
    if not (wrapped or thread.declared):
        return None
    running = _torch_private.checkpoints_on_stack()[0]
    for function, *declared in wrapped:
        for context in running:
            if _torch_private.function_of(context) is function and _casts_on(declared[0]):
                thread.declared = context, declared
    if thread.declared and any(context is thread.declared[0] for context in running):
        return map_arguments(functools.partial(_cast_on, *thread.declared[1]), args, kwargs)
    thread.declared = None
    return None


def _casts_on(device_type: str) -> bool:
    policy = policy_in_force()
    return policy is not None and policy.by_lists and device_type in policy.device_types


def _cast_on(device_type: str, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(dtype) if eligible and tensor.device.type == device_type else tensor
