"""What only the pickles of formats 1 and 2 name. It stands in for the modules that they were in."""

from __future__ import annotations

import functools
import sys
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from apex.amp.model.linking import link_model
from apex.amp.model.state_dicts import when_restored
from apex.optimizers import masters

for _name in ("averages", "casting.policy", "forward", "masters", "stand_ins"):
    sys.modules[f"apex.amp.{_name}"] = sys.modules[__name__]


class Forward:
    """It was an attribute of a module, beside methods of its own."""

    replicate = scriptable = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        when_restored(state["module"], functools.partial(_renew, state))


def _renew(state: dict[str, Any], module: nn.Module) -> None:
    attributes = vars(module)
    for name in ("_amp_forward", "_replicate_for_data_parallel", "__prepare_scriptable__"):
        attributes.pop(name, None)
    if isinstance(attributes.get("forward"), MethodType):
        del attributes["forward"]
    if state.get("own_forward") is not None:
        attributes.setdefault("forward", state["own_forward"])
    if "properties" in state:
        link_model(module, state["properties"], state["output_dtype"], is_copy=True)


ModelForward = RecurrentModelForward = UpcastForward = Forward


class Policy:
    """Nothing of it is needed."""


AverageWatch = Policy


def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(model).save_pretrained(model, *args, **kwargs)


class Master(masters.Master):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 1 told by a hash whether the model had been edited. If not, the master is the newer one."""
        self.__class__ = masters.Master  # type: ignore[assignment]
        self.param, self.weight = state["param"], state["weight"]
        hashes, index = state["fingerprint"]
        if self.param.itemsize == 2 and len(hashes) and _hash(self.param.detach()) == hashes[index].item():
            masters.write_to_model([self])


def _hash(weight: Tensor) -> int:
    in_memory_order = weight.permute(sorted(range(weight.dim()), key=weight.stride, reverse=True))
    halves = in_memory_order.reshape(-1).cpu().view(torch.int16)
    words = torch.cat([halves, halves.new_zeros(len(halves) % 2)]).view(torch.int32)
    mixed = torch.arange(len(words), dtype=torch.int32) * (0x9E3779B1 - 2**32) + words
    mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * 0x2C1B3C6D
    return int((mixed.long() & 0xFFFFFFFF).square().sum())
