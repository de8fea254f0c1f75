"""The table from torch's functions to casting rules, built from the lists and the user's registrations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._torch.modes import has_autocast_rule, is_higher_order, registered_name
from apex.amp import lists
from apex.amp.casting import rules
from apex.amp.casting.rules import Rule
from apex.amp.state import process

_LISTS = (lists.other_overrides, lists.tensor_overrides, lists.torch_overrides, lists.functional_overrides)
# For a name in two lists of a module, the later one here wins.
_RULE_OF_LIST: dict[str, Rule] = {
    "SEQUENCE_CASTS": rules.promote,
    "CASTS": rules.promote,
    "FP32_FUNCS": rules.to_float,
    "FP16_FUNCS": rules.to_half,
}
_REDUCTIONS = [getattr(owner, name) for owner in (F, torch, Tensor) for name in ("softmax", "log_softmax")]
_REDUCTIONS += [torch.sum, Tensor.sum]
# Ops that need more than their list's plain rule.
_REFINED: dict[tuple[Any, Rule], Rule] = {
    (F.scaled_dot_product_attention, rules.to_half): rules.dot_product_attention,
    (F.multi_head_attention_forward, rules.to_half): rules.attention(14, 16),
    (torch.einsum, rules.to_half): rules.contraction,
    **{
        (op, rules.to_half): rules.recurrent for op in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
    },
    **{(op, rules.to_float): rules.reduction for op in _REDUCTIONS},
    (F.rrelu, rules.to_float): rules.float_in_place,
    (Tensor.__ipow__, rules.to_float): rules.power_in_place,
    (F.cross_entropy, rules.to_float): rules.cross_entropy,
    (torch.where, rules.promote): rules.filling(1, 2, then=rules.promote),
    (Tensor.where, rules.promote): rules.filling(2, then=rules.promote),
    **{(getattr(Tensor, name), rules.promote): rules.in_place for name in rules.WRITING_OPERATORS},
    (Tensor.__setitem__, rules.promote): rules.filling(2, then=rules.to_receiver),
}
_ONLY_STORE = ("index_copy", "masked_scatter", "scatter")
NORMALIZATIONS = (F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm)
_UNLISTED = {
    **dict.fromkeys((*NORMALIZATIONS, torch.native_batch_norm), rules.normalization),
    **dict.fromkeys(
        (torch.masked_fill, Tensor.masked_fill, Tensor.masked_fill_, Tensor.new_full), rules.filling(2)
    ),
    **dict.fromkeys(
        (torch.full_like, Tensor.fill_, torch.clamp, Tensor.clamp, Tensor.clamp_), rules.filling(1, 2)
    ),
    **{
        getattr(torch, f"_foreach_{name}{suffix}"): rules.each_row(rule)
        for name in ("lerp", "addcmul", "addcdiv")
        for suffix, rule in (("", rules.promote), ("_", rules.in_place))
    },
}
_IN_A_MODEL = {rule: rules.only_in_a_model(rule) for rule in (*_RULE_OF_LIST.values(), rules.without_dtype)}
_ATEN_NAMES = {"_softmax": "softmax", "_log_softmax": "log_softmax", "cross_entropy_loss": "cross_entropy"}
_FOUND_BY_NAME = (rules.as_autocast_would, rules.flex_attention, *_IN_A_MODEL.values())


def read_lists() -> None:
    merged = dict(_listed_rules()) | process.registered_rules
    if merged != process.rules:
        process.rules = merged
        process.distinct_rules = list(dict.fromkeys([*merged.values(), *_FOUND_BY_NAME]))
        process.rules_revision += 1
        process.routes.clear()


def register(function: Callable[..., Any], rule: Rule) -> None:
    is_refined = rule is rules.to_half_anywhere and (function, rules.to_half) in _REFINED
    process.registered_rules[function] = _REFINED.get((function, rules.to_half if is_refined else rule), rule)
    read_lists()


def rule_of(function: Any) -> Rule | None:
    if function in process.rules:
        return process.rules[function]
    if is_higher_order(function):
        return rules.flex_attention if rules.op_name(function) == "flex_attention" else None
    namespace, _, name = registered_name(function).partition("::")
    if namespace == "aten":
        return _IN_A_MODEL.get(_rule_by_name(_ATEN_NAMES.get(name, name)))
    declares = namespace and any(has_autocast_rule(function, device) for device in ("cpu", "cuda"))
    return rules.as_autocast_would if declares else None


def _rule_by_name(name: str) -> Any:
    if name == "_assert_tensor_metadata":
        return rules.without_dtype
    found = (
        rule
        for overrides in _LISTS
        for list_name, rule in _RULE_OF_LIST.items()
        for listed in getattr(overrides, list_name, ())
        if listed.replace(".", "_") == name
    )
    return next(found, None)


def _listed_rules() -> Iterator[tuple[Any, Rule]]:
    yield from _UNLISTED.items()
    for overrides in _LISTS:
        for list_name, rule in _RULE_OF_LIST.items():
            for name in getattr(overrides, list_name, ()):
                yield from _spellings(overrides.MODULE, name, rule)
        for name, message in getattr(overrides, "BANNED_FUNCS", ()):
            yield getattr(overrides.MODULE, name), _banned(message)


def _spellings(module: Any, name: str, rule: Rule) -> Iterator[tuple[Any, Rule]]:
    if (function := _look_up(module, name)) is not None:
        refined = _REFINED.get((function, rule), rule)
        yield function, rules.activation if (function, rule) == (F.gelu, rules.to_float) else refined
        if name.startswith("__") and hasattr(operator, name):  # as a strict torch.export spells it
            yield getattr(operator, name), refined
    if module is not F and (in_place := _look_up(module, f"{name}_")):
        if rule is rules.to_float:
            is_allowed = name in lists.torch_overrides.ALLOWED_IN_PLACE
            yield in_place, rules.float_in_place if is_allowed else _refuse_in_place(name)
        else:
            yield in_place, rules.to_receiver if name in _ONLY_STORE else rules.in_place


def _look_up(module: Any, dotted_name: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), dotted_name.split("."), module)


_banned = functools.cache(rules.banned)


@functools.cache
def _refuse_in_place(name: str) -> Rule:
    return rules.refuse_half(
        f"{name}_ cannot work in place on a 16-bit tensor under amp, because {name} needs float32. "
        f"Write x = x.{name}(...) instead."
    )
