"""How each module of an initialised model computes, which follows from the tensors that it holds."""

from __future__ import annotations

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from apex._torch.modules import BatchNorm
from apex.amp.casting import scope, table
from apex.amp.casting.policies import Policy, device_types
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.model.averages import AverageWatch
from apex.amp.model.selection import KEPT
from apex.amp.model.state_dicts import masters_in, own_tensors, state_dict_hook
from apex.amp.state import listed, process

LINK = "_amp_link"
FLOATED = "_amp_is_float"  # an attribute of each module that the user has cast back to float32
_MODULES_IN_A_LARGE_PART = 5


class _Contents(NamedTuple):
    """Of a module and all its children."""

    has_half_weights: bool
    has_untrained_weights: bool  # in float32
    brings_float32: bool  # or the other 16-bit type
    size: int  # in modules


class Model:
    """What the modules of one initialised model share."""

    revision = -1  # the process's at the latest survey
    thread_id = 0  # of its latest call

    def __init__(self, root: nn.Module, properties: Properties, output_dtype: Any, is_copy: bool) -> None:
        self.root = weakref.ref(root)
        self.properties, self.output_dtype, self.is_copy = properties, output_dtype, is_copy
        self.is_cast = properties.cast_model_type in HALF_DTYPES
        self.averages, self.number = AverageWatch(), process.revision  # which all ranks give one order

    def survey(self, module: nn.Module) -> None:
        root, dtype = self.root(), self.properties.half_dtype
        root, self.revision = module if root is None else root, process.revision
        self.device_types = device_types(root.modules())
        if dtype is None:
            return
        if not process.rules:
            table.read_lists()
        flags = {"narrows_mixed": self.is_cast, "verbose": process.verbosity >= 2}
        self.by_lists = Policy.by_lists(dtype, self.device_types, **flags)
        if self.is_cast:
            self.idle = Policy.for_cast_model(dtype, is_idle=True)
            self.mixed = Policy.for_cast_model(dtype, may_idle=True)
            self.watchful = Policy.for_cast_model(dtype)  # once a float32 input has come in
            self._survey_cast(root)
            scope.add_policy(self.by_lists if self.properties.patch_torch_functions else self.mixed)
            return
        # A copy, such as one from a file, casts only in a program that uses amp.
        is_active = (
            (process.policy is not None and process.policy.widens)
            if self.is_copy
            else not process.is_suspended
        )
        for part in root.modules():
            if (link := self._link_of(part)) is not None:
                link.follow(self.by_lists if is_active else None, [self.by_lists], part)
        if is_active:
            scope.add_policy(self.by_lists)

    def _link_of(self, module: nn.Module) -> Any:
        """A module that models of two levels share follows the one that was initialised last."""
        link = vars(module).get(LINK)
        return link if link is not None and link.model.properties == self.properties else None

    def _survey_cast(self, module: nn.Module) -> _Contents:
        below = [self._survey_cast(child) for child in module.children()]
        hook, tensors = state_dict_hook(module), [t for _, t in own_tensors(module) if t.is_floating_point()]
        masters = {} if hook is None else hook.masters
        weights = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
        is_half = any(weight.dtype in HALF_DTYPES or weight in masters for weight in weights)
        # A batch norm gives its input's dtype, unless FSDP2 has 16-bit weights beside its statistics.
        is_neutral = isinstance(module, BatchNorm) and not is_half
        is_exempt = (
            is_neutral or isinstance(module, torch.jit.ScriptModule) or {KEPT, FLOATED} & vars(module).keys()
        )
        is_untrained = not is_exempt and any(w.dtype is torch.float32 and w not in masters for w in weights)
        is_wide = not is_neutral and any(tensor.dtype is not self.idle.dtype for tensor in tensors)
        contents = _Contents(
            is_half or any(part.has_half_weights for part in below),
            is_untrained or any(part.has_untrained_weights for part in below),
            is_wide or KEPT in vars(module) or any(part.brings_float32 for part in below),
            1 + sum(part.size for part in below),
        )
        if (link := self._link_of(module)) is not None:
            link.masters, link.is_untrained = masters_in(module), is_untrained
            link.dtypes = [master.param.dtype for master in link.masters]
            passed = [self.by_lists, self.watchful]
            if is_untrained or (contents.has_untrained_weights and not contents.has_half_weights):
                link.follow(self.by_lists, [self.by_lists], module)
            elif contents.brings_float32:
                link.follow(self.mixed, [*passed, self.mixed], module)
            else:  # turning the mode off and on costs as much as a few ops
                is_small = contents.size < _MODULES_IN_A_LARGE_PART
                link.follow(self.idle, [*passed, self.mixed] if is_small else passed, module)
        return contents


def called_in_this_thread() -> list[nn.Module]:
    """The initialised models whose latest call was."""
    here = threading.get_ident()
    return [root for root in listed(process.models) if vars(root)[LINK].model.thread_id == here]


def half_dtype_of(model: nn.Module) -> torch.dtype | None:
    """The 16-bit type that `initialize` gave this model or a part of it, if any."""
    links = (vars(module)[LINK] for module in model.modules() if LINK in vars(module))
    return next((link.model.properties.half_dtype for link in links), None)


def model_of(module: nn.Module) -> Model | None:
    """If this very module was given to `initialize`, or is a copy of one that was."""
    link = vars(module).get(LINK)
    return link.model if link is not None and link.model.root() is module else None
