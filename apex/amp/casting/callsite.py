"""Calls that a function mode makes in the name of the code that it intercepted.

A warning names the frame that called the op, and is filtered and shown once by that frame's module and line.
Called straight from a mode, every warning of torch would point at apex.
"""

from __future__ import annotations

import sys
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from apex.amp.state import package_of, process


def _relay(func: Any, args: Any, kwargs: Any) -> Any: return func(*args, **kwargs)  # fmt: skip


_RELAY: CodeType = _relay.__code__
_HANDLE_TORCH_FUNCTION = torch.overrides.handle_torch_function.__code__
_MOST_SITES = 50_000


def intercepted_frame(depth: int = 1) -> FrameType:
    """The frame whose op is being handled by the `__torch_function__` that is `depth` calls up."""
    frame: Any = sys._getframe(depth)
    frame = frame.f_back or frame
    if frame.f_code is _HANDLE_TORCH_FUNCTION:
        return frame.f_back.f_back or frame
    return frame


def call_from(frame: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
    """Make the call from this frame's file, line and module."""
    if type(sys.gettrace()).__name__ == "method":  # a debugger would stop at that line a second time
        return func(*args, **kwargs)
    code = frame.f_code
    # By id, since hashing a code object is slow. The entry keeps it alive, so the id is not reused.
    site = id(code), frame.f_lasti
    if (entry := process.relays.get(site)) is None:
        if len(process.relays) >= _MOST_SITES:
            process.relays.clear()
        relay = _RELAY.replace(
            co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=frame.f_lineno or 1
        )
        entry = process.relays[site] = relay, code
    return FunctionType(entry[0], frame.f_globals)(func, args, kwargs)


def is_relay(frame: FrameType) -> bool:
    return frame.f_code.co_code == _RELAY.co_code and frame.f_code.co_varnames == _RELAY.co_varnames


def hide_our_frames(error: BaseException) -> None:
    """Before a bare `raise` in a mode: a debugger then opens in the frame that called the op."""
    traceback = error.__traceback__
    while traceback and (is_relay(traceback.tb_frame) or package_of(traceback.tb_frame) == "apex"):
        traceback = traceback.tb_next
    error.__traceback__ = traceback
