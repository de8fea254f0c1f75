"""Reentrant checkpoints under the TorchScript tracer.

It records a custom Function as one node, and fails if the body uses a weight that is not among its inputs. So
the tracer is kept from seeing the Function end, which leaves the body's ops in the graph as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from apex._nested import tensors_in
from apex._torch import modes
from apex._torch.autograd import function_of, running_functions
from apex._torch.tracers import drop_unfinished_function, jit_tracing_paused, trace_as

# Each gets the events of a profile function until it returns True.
Awaited = dict[Any, Callable[[Any, str, Any], bool]]


def at_return(awaited: Awaited, awaited_frame: Any, action: Callable[[Any], object]) -> None:
    def wait(frame: Any, event: str, result: Any) -> bool:
        if is_over := event == "return" and frame is awaited_frame:
            action(result)
        return is_over

    awaited.setdefault(awaited_frame, wait)


def inline_running_functions(awaited: Awaited, calls_module: bool) -> None:
    """Those of torch's checkpoint, and any that runs a module, as other libraries' checkpoints do."""
    for context, frame in running_functions().items():
        function = function_of(context)
        if function is CheckpointFunction or (calls_module and not hasattr(function, "symbolic")):
            at_return(awaited, frame, functools.partial(_pause, awaited, frame))


def _pause(awaited: Awaited, forward: Any, result: Any) -> None:
    caller, inner, paused = forward.f_back, tensors_in([result]), jit_tracing_paused()
    while caller.f_code.co_name == "decorate_fwd":
        caller = caller.f_back
    position = caller.f_lasti

    def resume(frame: Any, event: str, result: Any) -> bool:
        if has_moved_on := caller.f_lasti != position:
            paused.__exit__(None, None, None)
            drop_unfinished_function()
            if event == "return" and frame is caller:
                _follow_views(inner, result)
            else:
                at_return(awaited, caller, functools.partial(_follow_views, inner))
        return has_moved_on

    paused.__enter__()
    awaited[paused] = resume


def _follow_views(inner: list[Tensor], result: Any) -> None:
    """An input that the body hands back comes out as a view, which was made during the pause."""
    with modes.without_function_modes():
        for output, source in zip(tensors_in([result]), inner, strict=False):
            with jit_tracing_paused():
                is_view = output is not source and output.is_set_to(source)
            if is_view:
                trace_as(output, source)
