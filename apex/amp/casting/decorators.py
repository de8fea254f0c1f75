"""The user's additions to the policy: our decorators, `register_*`, and torch's `custom_fwd`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._nested import map_arguments, map_nested
from apex._torch.autograd import function_of, running_functions
from apex._torch.modes import declared_cast, native_function
from apex.amp.casting import rules, table
from apex.amp.casting.scope import disable_casts, policy_in_force
from apex.amp.levels import HALF_DTYPES
from apex.amp.state import process, warn

Function = TypeVar("Function", bound=Callable[..., Any])

_INHERITED = object()


def half_function(fn: Function) -> Function:
    """Decorator: while casts are on, `fn` gets its floating arguments in the level's 16-bit type."""
    return _decorate(fn, rules.to_half_anywhere)


def float_function(fn: Function) -> Function:
    """Decorator: while casts are on, `fn` gets its 16-bit arguments in float32."""
    return _decorate(fn, rules.to_float)


def promote_function(fn: Function) -> Function:
    """Decorator: while casts are on, `fn` gets all arguments in float32 if one of them is."""
    return _decorate(fn, rules.promote)


def register_half_function(module: Any, name: str) -> None:
    """Treat `module.name` as if it had `half_function`, until `reset`."""
    _register(module, name, rules.to_half_anywhere)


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
        if (policy := policy_in_force()) is not None:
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
    elif _is_seen_by_modes(function := _as_modes_see_it(function)):
        table.register(function, rule)
        for overload in function.overloads() if hasattr(function, "overloads") else ():
            table.register(getattr(function, overload), rule)
    else:
        warn(
            f"Registering {owner_name}.{name} has no effect: amp cannot intercept it, and replaces nothing "
            "in torch. Register the ops that it calls, or call it from a decorated function of your own."
        )


def _as_modes_see_it(function: Any) -> Any:
    """A mode never sees these Python functions, only the op that they hand their arguments to."""
    if function is torch.nn.utils.rnn.pad_sequence:
        return native_function("pad_sequence")
    return {F.sigmoid: Tensor.sigmoid, F.tanh: Tensor.tanh}.get(function, function)


def _is_seen_by_modes(function: Any) -> bool:
    if not inspect.isfunction(function):
        return not inspect.isclass(function)
    overridable = torch.overrides.get_overridable_functions().values()
    return "handle_torch_function" in function.__code__.co_names or any(function in fs for fs in overridable)


def follow_custom_fwd() -> None:
    """Wrap each new Function whose forward has `cast_inputs`, which torch applies only inside a model."""
    functions = torch.autograd.Function.__subclasses__()
    if len(functions) == process.functions_seen:
        return
    process.functions_seen = len(functions)
    for function in functions:
        functions += function.__subclasses__()
        own = vars(function).get("forward")
        declared = declared_cast(getattr(own, "__func__", own))
        if declared and function.__module__.partition(".")[0] != "torch":
            process.replaced.append((function, "forward", own))
            function.forward = staticmethod(_as_declared(function.forward, *declared))  # type: ignore[method-assign]


def _as_declared(forward: Callable[..., Any], device_type: str, dtype: torch.dtype) -> Callable[..., Any]:
    @functools.wraps(forward)
    def with_casts(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_owed(device_type, dtype):
            return forward(ctx, *args, **kwargs)
        args, kwargs = map_nested((args, kwargs), functools.partial(_cast_on, device_type, dtype))
        with disable_casts():
            return forward(ctx, *args, **kwargs)

    return with_casts


def cast_for_late_function(args: rules.Args, kwargs: rules.Kwargs) -> tuple[rules.Args, rules.Kwargs] | None:
    """For an op inside a Function that is too new to have been wrapped: its first call is cast op by op."""
    for context in running_functions():
        if (declared := declared_cast(function_of(context).forward)) and _is_owed(*declared):
            context.amp_declared, process.functions_seen = declared, 0
            follow_custom_fwd()
        if declared := getattr(context, "amp_declared", None):
            return map_arguments(functools.partial(_cast_on, *declared), args, kwargs)
    return None


def _is_owed(device_type: str, dtype: torch.dtype) -> bool:
    policy = policy_in_force()
    if policy is None or policy.has_switch or device_type not in policy.device_types:
        return False
    return policy.narrows or (policy.widens and dtype not in HALF_DTYPES)


def _cast_on(device_type: str, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(dtype) if eligible and tensor.device.type == device_type else tensor
