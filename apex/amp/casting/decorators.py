"""The user's additions to the policy: decorators for their own functions, and `register_*` for any."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from apex import _torch_private
from apex.amp import wrap
from apex.amp.casting import policy as scope
from apex.amp.casting import rules as casts
from apex.amp.casting.table import table
from apex.amp.state import warn

Function = TypeVar("Function", bound=Callable[..., Any])

# A mode never sees these Python functions, only the op that they hand their arguments to.
_SEEN_AS = {
    F.sigmoid: Tensor.sigmoid,
    F.tanh: Tensor.tanh,
    torch.nn.utils.rnn.pad_sequence: _torch_private.native_functional.pad_sequence,
}
_INHERITED = object()
_replaced: list[tuple[Any, str, Any]] = []


def half_function(fn: Function) -> Function:
    """Decorator: while casts are on, `fn` gets its floating arguments in the level's 16-bit type."""
    return _decorate(fn, casts.to_half)


def float_function(fn: Function) -> Function:
    """Decorator: while casts are on, `fn` gets its 16-bit arguments in float32."""
    return _decorate(fn, casts.to_float)


def promote_function(fn: Function) -> Function:
    """Decorator: while casts are on, `fn` gets all arguments in float32 if one of them is."""
    return _decorate(fn, casts.promote)


def register_half_function(module: Any, name: str) -> None:
    """Treat `module.name` as if it had `half_function`, until `reset`."""
    _register(module, name, casts.to_half)


def register_float_function(module: Any, name: str) -> None:
    """Treat `module.name` as if it had `float_function`, until `reset`."""
    _register(module, name, casts.to_float)


def register_promote_function(module: Any, name: str) -> None:
    """Treat `module.name` as if it had `promote_function`, until `reset`."""
    _register(module, name, casts.promote)


def drop_registrations() -> None:
    table.drop_registered()
    while _replaced:
        owner, name, original = _replaced.pop()
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _decorate(fn: Function, rule: casts.Rule) -> Function:
    @functools.wraps(fn)
    def with_casts(*args: Any, **kwargs: Any) -> Any:
        if scope.configured_policy() is not None and (policy := scope.policy_in_force()) is not None:
            if torch.compiler.is_dynamo_compiling():
                args, kwargs = rule(policy, args, kwargs)
            else:
                with wrap.installed(False):  # or the cache's own look at a weight would count as a write
                    args, kwargs = rule(policy, args, kwargs)
        return fn(*args, **kwargs)

    with_casts.__prepare_scriptable__ = lambda: fn  # type: ignore[attr-defined]
    return cast(Function, with_casts)


def _register(owner: Any, name: str, rule: casts.Rule) -> None:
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
        _replaced.append((owner, name, original))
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
