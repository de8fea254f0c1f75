"""The modules that `keep_fp32` names."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

KEPT = "_amp_keeps_fp32"  # an attribute of each such module, which copies and pickles keep


def listed_selectors(selectors: Any) -> list[Any]:
    is_one = isinstance(selectors, (nn.Module, type, str)) or not isinstance(selectors, Iterable)
    listed = [] if selectors is None else [selectors] if is_one else list(selectors)
    for selector in listed:
        if not issubclass(selector if isinstance(selector, type) else type(selector), (nn.Module, str)):
            raise TypeError(f"keep_fp32 takes modules, module classes and name patterns, not {selector!r}.")
    return listed


def select_modules(models: Iterable[nn.Module], selectors: Any) -> set[nn.Module]:
    """With all that they contain."""
    named = [entry for model in models for entry in model.named_modules(remove_duplicate=False)]
    chosen: set[nn.Module] = set()
    for selector in listed_selectors(selectors):
        if isinstance(selector, str):
            found = [m for name, m in named if name == selector or fnmatch.fnmatchcase(name, selector)]
            if not found:
                examples = ", ".join(repr(name) for name, _ in named[1:6])
                raise ValueError(
                    f"keep_fp32: no module is named like {selector!r}. A pattern must match a whole name "
                    f"from model.named_modules(), such as {examples or repr('')}; '*' matches anything."
                )
        elif isinstance(selector, nn.Module):
            if not (found := [module for _, module in named if module is selector]):
                raise ValueError(f"keep_fp32: this {type(selector).__name__} is not part of the model.")
        else:
            found = [module for _, module in named if _is_a(module, selector)]
        chosen.update(inner for module in found for inner in module.modules())
    return chosen


def _is_a(module: nn.Module, kind: type) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return isinstance(module, kind) or (is_scripted and getattr(module, "original_name", "") == kind.__name__)


def kept_modules(model: nn.Module) -> list[nn.Module]:
    """Those that `initialize` was told to keep in float32."""
    return [module for module in model.modules() if vars(module).get(KEPT)]
