"""Calls that a function mode makes in the name of the code that it intercepted.

A warning names the frame that called the op, and is filtered and shown once by that frame's module and line.
Called straight from a mode, every warning of torch would point at apex.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

Relay = Callable[[Any, Any, Any], Any]

_RELAY: CodeType = (lambda func, args, kwargs: func(*args, **kwargs)).__code__
_HANDLE_TORCH_FUNCTION = torch.overrides.handle_torch_function.__code__
_MOST_SITES = 50_000
# By id, since hashing a code object is slow. The entry keeps it alive, so the id is not reused.
_relays: dict[tuple[int, int], tuple[CodeType, CodeType]] = {}


def intercepted_frame() -> FrameType:
    """For a `__torch_function__` to call: the frame whose op it is handling."""
    frame: Any = sys._getframe(1)
    frame = frame.f_back or frame
    if frame.f_code is _HANDLE_TORCH_FUNCTION:
        return frame.f_back.f_back or frame
    return frame


def relay_from(frame: FrameType) -> Relay:
    """A function of (func, args, kwargs) that makes the call from this frame's file, line and module."""
    code = frame.f_code
    site = id(code), frame.f_lasti
    if (entry := _relays.get(site)) is None:
        if len(_relays) >= _MOST_SITES:
            _relays.clear()
        relay = _RELAY.replace(
            co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=frame.f_lineno or 1
        )
        entry = _relays[site] = relay, code
    return FunctionType(entry[0], frame.f_globals)


def is_relay(frame: FrameType) -> bool:
    return frame.f_code.co_code == _RELAY.co_code and frame.f_code.co_varnames == _RELAY.co_varnames
