"""The table from torch's functions to casting rules, built from the lists and the user's registrations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex.amp import lists
from apex.amp.casting import rules as casts
from apex.amp.casting.rules import Rule

_LISTS = (lists.other_overrides, lists.tensor_overrides, lists.torch_overrides, lists.functional_overrides)
# For a name in two lists of a module, the later one here wins.
_RULE_OF_LIST: dict[str, Rule] = {
    "SEQUENCE_CASTS": casts.promote,
    "CASTS": casts.promote,
    "FP32_FUNCS": casts.to_float,
    "FP16_FUNCS": casts.to_half,
}
# Ops that need more than their list's plain rule.
_REFINED: dict[tuple[Callable[..., Any], Rule], Rule] = {
    (F.scaled_dot_product_attention, casts.to_half): casts.attention(3),
    (F.multi_head_attention_forward, casts.to_half): casts.attention(14, 16),
    (torch.where, casts.promote): casts.filling(1, 2, then=casts.promote),
    (Tensor.where, casts.promote): casts.filling(2, then=casts.promote),
    **{
        (op, casts.to_half): casts.recurrent for op in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
    },
    **{(getattr(Tensor, name), casts.promote): casts.to_receiver for name in casts.WRITING_OPERATORS},
    (Tensor.__setitem__, casts.promote): casts.filling(2, then=casts.to_receiver),
}
_FILLS = {
    **dict.fromkeys(
        (torch.masked_fill, Tensor.masked_fill, Tensor.masked_fill_, Tensor.new_full), casts.filling(2)
    ),
    **dict.fromkeys(
        (torch.full_like, Tensor.fill_, torch.clamp, Tensor.clamp, Tensor.clamp_), casts.filling(1, 2)
    ),
}


class RuleTable:
    def __init__(self) -> None:
        self.by_function: dict[Any, Rule] = {}
        self.rules: list[Rule] = []
        self.registered: dict[Any, Rule] = {}
        self.revision = 0  # compiled code is guarded on this
        self._listed: dict[Any, Rule] = {}

    def read_lists(self) -> None:
        self._listed = dict(_listed_rules())
        self._merge()

    def register(self, function: Callable[..., Any], rule: Rule) -> None:
        self.registered[function] = _REFINED.get((function, rule), rule)
        self._merge()

    def drop_registered(self) -> None:
        self.registered.clear()
        self._merge()

    def _merge(self) -> None:
        merged = self._listed | self.registered
        if merged != self.by_function:
            self.by_function = merged
            self.rules = list(dict.fromkeys(merged.values()))
            self.revision += 1


def _listed_rules() -> Iterator[tuple[Any, Rule]]:
    yield from _FILLS.items()
    for overrides in _LISTS:
        for list_name, rule in _RULE_OF_LIST.items():
            for name in getattr(overrides, list_name, ()):
                if (function := _look_up(overrides.MODULE, name)) is not None:
                    yield function, _REFINED.get((function, rule), rule)
                    if name.startswith("__") and hasattr(
                        operator, name
                    ):  # as a strict torch.export spells it
                        yield getattr(operator, name), _REFINED.get((function, rule), rule)
                if overrides.MODULE is not F and (in_place := _look_up(overrides.MODULE, f"{name}_")):
                    yield in_place, _refuse_in_place(name) if rule is casts.to_float else casts.to_receiver
        for name, message in getattr(overrides, "BANNED_FUNCS", ()):
            yield getattr(overrides.MODULE, name), _banned(message)


def _look_up(module: Any, dotted_name: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), dotted_name.split("."), module)


_banned = functools.cache(casts.banned)


@functools.cache
def _refuse_in_place(name: str) -> Rule:
    return casts.refuse_half(
        f"{name}_ cannot work in place on a 16-bit tensor under amp, because {name} needs float32. "
        f"Write x = x.{name}(...) instead."
    )


table = RuleTable()
