"""The casting mode's work while dynamo traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from apex._nested import tensors_in
from apex._torch import pytree
from apex._torch.dynamo import allow_side_effects, constant_under_dynamo
from apex.amp.casting import placement, rules, scope, shortcuts, switch, table
from apex.amp.casting.rules import Args, Kwargs
from apex.amp.state import process

# Where higher-order ops have their functions. Dynamo traces those inside the handler, where the mode is off.
_TAKE_FUNCTIONS = {
    "tag_activation_checkpoint": (0,),
    "cond": (1, 2),
    "while_loop": (0, 1),
    "scan": (0,),
    "associative_scan": (0,),
    "map_impl": (0,),
    "invoke_subgraph": (0,),
}
_CARRY_OPERANDS = {"while_loop": 1, "scan": 0, "associative_scan": 0}  # by the position of the body


def call(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = rules.op_name(func)
    if name in _TAKE_FUNCTIONS:
        return func(*_with_bodies_cast(name, args), **kwargs)
    index = -1 if name in ("__get__", "__set__", "cpu") else _rule_index(func, process.rules_revision)
    if index < 0 and kwargs.get("out") is None and (name == "__set__" or _is_harmless(name)):
        return func(*args, **kwargs)
    policy = scope.policy_in_force()
    if policy is not None and (index >= 0 or kwargs.get("out") is not None):
        rule = rules.promote if index < 0 else process.distinct_rules[index]
        func, args, kwargs = rule(policy, func, args, kwargs)
    result = _without_autocast(func, args, kwargs) if _is_switch_ours() else func(*args, **kwargs)
    if (
        name == "multi_head_attention_forward"
        and policy is not None
        and policy.widens
        and result[1] is not None
    ):
        # Dynamo does not look inside, where eager runs the softmax in float32.
        return result[0], result[1].float() if result[1].dtype is policy.dtype else result[1]
    return result


def _without_autocast(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if scope.is_really_switched():
        with scope.marked_as_cast():
            return func(*args, **kwargs)
    scope.enter_traced(None, False, True, None)
    result = func(*args, **kwargs)
    scope.leave_traced()
    return result


@constant_under_dynamo
def _is_switch_ours() -> bool:
    return switch.ours() is not None


@constant_under_dynamo
def _is_harmless(name: str) -> bool:
    return shortcuts.shortcut_for(name, None) is not None


@constant_under_dynamo
def _rule_index(func: Any, revision: int) -> int:
    """A look-up that dynamo does not trace, or it would guard every key of the table."""
    rule = table.rule_of(func)
    return -1 if rule is None else process.distinct_rules.index(rule)


def _with_bodies_cast(name: str, args: Args) -> list[Any]:
    given = list(args)
    for position in _TAKE_FUNCTIONS[name]:
        is_loop = _CARRY_OPERANDS.get(name) == position
        carried = len(tensors_in([args[position + 1]])) if is_loop else 0
        # Dynamo looks for that keyword in a scan.
        given[position] = functools.partial(allow_side_effects, _body, carried, combine_fn=args[position])
    return given


def with_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with placement.casting_mode:
        return function(*args, **kwargs)


def _body(carried: int, /, *args: Any, combine_fn: Callable[..., Any], **kwargs: Any) -> Any:
    """That of a loop has to give what it carries in the dtypes in which it got that."""
    dtypes = [tensor.dtype for tensor in tensors_in(args)[:carried]]
    output = with_mode(combine_fn, *args, **kwargs)
    leaves, structure = pytree.tree_flatten(output)
    restored = [leaf.to(dtype) for leaf, dtype in zip(leaves, dtypes, strict=False)]
    return pytree.tree_unflatten(restored + leaves[len(restored) :], structure) if restored else output
