"""How ops are cast, as a value."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn


class Policy(NamedTuple):
    """With no flag set, only an op whose operands are mixed is cast, to float32."""

    dtype: torch.dtype  # of the products
    halves: tuple[torch.dtype, ...]  # the 16-bit types that it looks after
    device_types: tuple[str, ...]
    narrows: bool = False  # listed products run in 16 bits
    narrows_mixed: bool = False  # so does a product that has a 16-bit operand
    widens: bool = False  # ops that are listed as float32 widen their operands
    has_switch: bool = False  # it holds while autocast is enabled, which amp sees to
    is_idle: bool = False  # everything is 16-bit, so the mode is off
    may_idle: bool = False
    caching: bool = False
    allow_banned: bool = False
    verbose: bool = False

    @classmethod
    def by_lists(cls, dtype: torch.dtype, device_types: tuple[str, ...], **flags: bool) -> Policy:
        """O1, inside a model."""
        flags = {"narrows": True, "widens": True, "has_switch": True, "caching": True} | flags
        return interned(cls(dtype, (dtype,), device_types, **flags))

    @classmethod
    def for_cast_model(cls, dtype: torch.dtype, **flags: bool) -> Policy:
        """For 16-bit weights, which may meet float32 inputs and buffers."""
        return interned(cls(dtype, (dtype,), ("cpu", default_device_type()), narrows_mixed=True, **flags))

    @property
    def promoting_only(self) -> Policy:
        """For code that chose its own precision, but may be handed 16-bit tensors by ours."""
        return Policy(self.dtype, self.halves, self.device_types)

    def outside(self, earlier: Policy | None) -> Policy:
        """What holds outside every model, once one has this policy."""
        earlier = earlier or self.promoting_only
        halves = tuple(dict.fromkeys(earlier.halves + self.halves))
        device_types = tuple(sorted({*earlier.device_types, *self.device_types}))
        if earlier.narrows:  # that of `amp.init`
            return interned(earlier._replace(halves=halves, device_types=device_types))
        widens = earlier.widens or (self.widens and not self.narrows_mixed)
        return interned(Policy(halves[0], halves, device_types, widens=widens, verbose=self.verbose))


@functools.cache
def interned(policy: Policy) -> Policy:
    """So that `is` compares them."""
    return policy


by_name = types.ModuleType("policies")  # dynamo guards a module's attributes one by one


@functools.cache
def name_of(policy: Policy) -> str:
    """Dynamo mixes up the tuples that one constant function returns, but not its strings."""
    setattr(by_name, name := f"policy_{id(interned(policy))}", interned(policy))
    return name


@functools.cache
def default_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def device_types(modules: Iterable[nn.Module]) -> tuple[str, ...]:
    modules = list(modules)
    found = {param.device.type for module in modules for param in module.parameters(recurse=False)}
    found = found or {buffer.device.type for module in modules for buffer in module.buffers(recurse=False)}
    return tuple(sorted(found or {"cpu", default_device_type()}))
