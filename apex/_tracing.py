"""Is a tracer watching this thread? torch.compiler.is_compiling and is_exporting answer for the process."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from apex._torch import tracers
from apex._torch.tracers import is_fx_tracing, is_recording_ops

Function = TypeVar("Function", bound=Callable[..., Any])


def is_tracing() -> bool:
    """True under torch.jit.trace, dynamo, torch.export, make_fx and torch.fx."""
    return (
        torch.compiler.is_dynamo_compiling()
        or tracers.jit_tracing_state() is not None
        or is_recording_ops()
        or is_fx_tracing()
    )


def is_exporting() -> bool:
    """True under torch.export, which the default ONNX exporter calls."""
    return torch.compiler.is_exporting() and (torch.compiler.is_dynamo_compiling() or is_recording_ops())


def is_symbolic_tracing() -> bool:
    """True under torch.fx's own tracer, whose proxies have no dtype to decide a cast by."""
    return not torch.compiler.is_dynamo_compiling() and is_fx_tracing() and not is_recording_ops()


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def never_compiled(function: Function) -> Function:
    """torch.compiler.disable, without its import of dynamo, which takes seconds."""

    @functools.wraps(function)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(Function, eagerly)
