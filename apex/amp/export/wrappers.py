"""Parallel wrappers and TorchScript children, which tracers cannot take as they are."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from apex._nested import map_arguments, map_nested
from apex._torch.modules import refresh_rnn_weights
from apex._torch.tracers import (
    UNKNOWN_SCRIPT_MODULE,
    attributes_lost_in_freezing,
    is_scripted_if_tracing,
    script_forward_as_function,
    unobserved,
)
from apex.amp.model.forward import upcast

# These script some of their functions under a trace, where no mode sees them. Those work on boxes.
_SCRIPT_IF_TRACING = ("torchvision.ops.boxes", "torchvision.models.detection.roi_heads")


def set_for_now(module: Any, name: str, value: Any, undo: contextlib.ExitStack) -> None:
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
                for name, value in attributes_lost_in_freezing(module).items():
                    set_for_now(module, name, value, undo)


def widen_scripted_functions(undo: contextlib.ExitStack) -> None:
    for module in filter(None, map(sys.modules.get, _SCRIPT_IF_TRACING)):
        for name, value in list(vars(module).items()):
            if is_scripted_if_tracing(value):
                set_for_now(module, name, _given_float32(value), undo)


def _given_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing():
            args, kwargs = map_arguments(upcast, args, kwargs)
        return function(*args, **kwargs)

    return call


def before_call(module: nn.Module, args: tuple[Any, ...], undo: contextlib.ExitStack) -> tuple[Any, ...]:
    """Make one call of a wrapper traceable. `undo` is closed when the call ends."""
    if isinstance(module, nn.DataParallel) and module.device_ids:
        # The replicas' weights are tensors that no tracer can see. With no devices it calls its module alone.
        set_for_now(module, "device_ids", _HiddenFromThread(module.device_ids), undo)
        if (weight := next(module.parameters(), None)) is not None:
            return map_nested(args, functools.partial(_moved, device=weight.device))
    elif torch.jit.is_tracing():
        if isinstance(module, nn.parallel.DistributedDataParallel):  # its collectives wait for other ranks
            _divert_forward(module, module.module, undo)
        elif isinstance(module, torch.jit.ScriptModule):
            _divert_forward(module, functools.partial(_call_scripted, module, module.forward), undo)
        else:
            with unobserved():  # it may have stand-ins now, and would pack them in the trace
                refresh_rnn_weights(module)
    elif isinstance(module, torch.jit.ScriptModule) and hasattr(module.forward, "__wrapped__"):
        # torch.export would call the Python source behind the method, with the wrong arguments.
        undo.callback(setattr, module.forward, "__wrapped__", vars(module.forward).pop("__wrapped__"))
    return args


class _HiddenFromThread(list[int]):
    def __init__(self, device_ids: list[int]) -> None:
        super().__init__(device_ids)
        self.thread_id = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() != self.thread_id


def _divert_forward(module: nn.Module, diverted: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    usual, thread_id = module.forward, threading.get_ident()

    def forward(*args: Any, **kwargs: Any) -> Any:
        return (diverted if threading.get_ident() == thread_id else usual)(*args, **kwargs)

    set_for_now(module, "forward", forward, undo)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device)


def _call_scripted(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except RuntimeError as error:
        if UNKNOWN_SCRIPT_MODULE not in str(error):
            raise
        if getattr(module, "training", False):
            raise RuntimeError(
                "The tracer cannot see this TorchScript module, and only one in eval mode can be inlined. "
                "Call .eval() on it, or register it as a submodule of the traced module."
            ) from error
    return script_forward_as_function(module)(*args, **kwargs)
