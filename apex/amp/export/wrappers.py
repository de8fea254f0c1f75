"""Parallel wrappers and TorchScript children, which tracers cannot take as they are."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch_private
from apex._nested import map_nested


def set_for_now(module: nn.Module, name: str, value: Any, undo: contextlib.ExitStack) -> None:
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


def complete_frozen_modules(models: Iterable[nn.Module], undo: contextlib.ExitStack) -> None:
    for model in models:
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                for name, value in _torch_private.attributes_lost_in_freezing(module).items():
                    set_for_now(module, name, value, undo)


def before_call(module: nn.Module, args: tuple[Any, ...], undo: contextlib.ExitStack) -> tuple[Any, ...]:
    """Make one call of a wrapper traceable. `undo` is closed when the call ends."""
    if isinstance(module, nn.DataParallel) and module.device_ids:
        # The replicas' weights are tensors that no tracer can see. With no devices it calls its module alone.
        set_for_now(module, "device_ids", [], undo)
        if (weight := next(module.parameters(), None)) is not None:
            return map_nested(args, functools.partial(_moved, device=weight.device))
    elif torch.jit.is_tracing():
        if isinstance(
            module, nn.parallel.DistributedDataParallel
        ):  # its collectives wait for the other ranks
            set_for_now(module, "forward", module.module, undo)
        elif isinstance(module, torch.jit.ScriptModule):
            set_for_now(module, "forward", functools.partial(_call_scripted, module, module.forward), undo)
    elif isinstance(module, torch.jit.ScriptModule) and hasattr(module.forward, "__wrapped__"):
        # torch.export would call the Python source behind the method, with the wrong arguments.
        undo.callback(setattr, module.forward, "__wrapped__", vars(module.forward).pop("__wrapped__"))
    return args


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device)


def _call_scripted(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except RuntimeError as error:
        if _torch_private.UNKNOWN_SCRIPT_MODULE not in str(error):
            raise
        if getattr(module, "training", False):
            raise RuntimeError(
                "The tracer cannot see this TorchScript module, and only one in eval mode can be inlined. "
                "Call .eval() on it, or register it as a submodule of the traced module."
            ) from error
    return _torch_private.script_forward_as_function(module)(*args, **kwargs)
