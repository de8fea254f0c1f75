"""The model under export: unwrapped, in eval mode, and afterwards as it was."""

import copy
import fnmatch
from collections.abc import Iterable
from typing import Any

import torch

from apex import _torch_private

Selector = torch.nn.Module | type[torch.nn.Module] | str


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    while True:
        if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := _torch_private.uncompiled(model)) is not model:
            model = inner
        else:
            return model


def select_modules(given: torch.nn.Module, keep_fp32: Iterable[Selector] | Selector) -> set[str]:
    """Every name, in the unwrapped model, of the selected modules and of what they contain."""
    model = unwrap(given)
    is_one = isinstance(keep_fp32, torch.nn.Module | type | str) or not isinstance(keep_fp32, Iterable)
    named = [*model.named_modules(remove_duplicate=False), *given.named_modules(remove_duplicate=False)]
    chosen: set[torch.nn.Module] = set()
    selectors: Any = [] if keep_fp32 is None else [keep_fp32] if is_one else keep_fp32
    for selector in selectors:
        if isinstance(selector, str):
            found = [
                module for name, module in named if name == selector or fnmatch.fnmatchcase(name, selector)
            ]
            if not found:
                examples = ", ".join(repr(name) for name, _ in list(model.named_modules())[1:6])
                raise ValueError(
                    f"keep_fp32: no module is named like {selector!r}. A pattern must match a whole name "
                    f"from model.named_modules(), such as {examples or repr('')}; '*' matches anything."
                )
        elif isinstance(selector, torch.nn.Module):
            found = [module for _, module in named if module is selector]
            if not found:
                raise ValueError(f"keep_fp32: this {type(selector).__name__} is not part of the model.")
        elif isinstance(selector, type) and issubclass(selector, torch.nn.Module):
            found = [module for _, module in named if _is_a(module, selector)]
        else:
            raise TypeError(f"keep_fp32 takes modules, module classes and name patterns, not {selector!r}.")
        chosen.update(inner for module in found for inner in module.modules())
    return {name for name, module in model.named_modules(remove_duplicate=False) if module in chosen}


def _is_a(module: torch.nn.Module, kind: type) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "original_name", None) == kind.__name__ or isinstance(module, kind)
    return isinstance(module, kind)


def with_fp32_script(model: torch.nn.Module) -> torch.nn.Module:
    """TorchScript's weights cannot be swapped for a while, so a 16-bit scripted model is copied."""
    if isinstance(model, torch.jit.ScriptModule):
        dtypes = {tensor.dtype for tensor in (*model.parameters(), *model.buffers())}
        if dtypes & {torch.float16, torch.bfloat16}:
            with torch.no_grad():
                return copy.deepcopy(model).float()
    return model


def input_device(model: torch.nn.Module) -> torch.device | None:
    """Where the parallel wrapper around the model, if any, would have moved its inputs."""
    model = _torch_private.uncompiled(model)
    return next(model.parameters(), torch.empty(0)).device if getattr(model, "device_ids", None) else None
