"""The place of the casting mode on a thread's stack of function modes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from apex._torch import autograd as torch_autograd
from apex._torch import modes
from apex._torch.modes import default_device_mode, function_modes, set_function_modes
from apex.amp.state import thread


class CastingMode(TorchFunctionMode):
    """What these functions look for. `apex.amp.wrap` has the mode itself."""


casting_mode: Any = None  # that mode's usual instance


class BelowCasts:
    """Marks a mode that is to see each op as the casts have left it."""


class AboveCasts:
    """Marks the mode of an export that asks for a precision."""


def precision_mode() -> Any:
    """This thread's, or in autograd's workers that of the thread that called `backward`."""
    if thread.precision is not None or is_dynamo_compiling() or torch_autograd.backward_pass_id() == -1:
        return thread.precision
    return next((mode for mode in function_modes() if isinstance(mode, AboveCasts)), None)


def installed_mode() -> CastingMode | None:
    for mode in function_modes():
        if isinstance(mode, CastingMode):
            return mode
    return None


def install(mode: CastingMode) -> None:
    """Put the mode under the others of this thread, where the end of their `with` blocks cannot pop it."""
    if not modes.count_function_modes():
        modes.push_function_mode(mode)
    elif installed_mode() is None:
        _insert_at_bottom(mode)
    if thread.mode_guard is None:
        thread.mode_guard = threading.current_thread() is threading.main_thread() or _UninstallAtThreadEnd()


def uninstall() -> CastingMode | None:
    if (count := modes.count_function_modes()) == 1:  # the usual case, for speed
        if isinstance(only := modes.pop_function_mode(), CastingMode):
            return only
        modes.push_function_mode(only)
    elif count and (mode := installed_mode()) is not None:
        _remove(mode)
        return mode
    return None


@contextlib.contextmanager
def below_casts(mode: TorchFunctionMode) -> Iterator[None]:
    _insert_at_bottom(mode)
    try:
        yield
    finally:
        _remove(mode)


def _insert_at_bottom(mode: TorchFunctionMode) -> None:
    stack = function_modes()
    lowest = [other for other in stack if other is default_device_mode() or isinstance(other, BelowCasts)]
    stack.insert(stack.index(lowest[-1]) + 1 if lowest else 0, mode)
    set_function_modes(stack)


def _remove(mode: TorchFunctionMode) -> None:
    set_function_modes([other for other in function_modes() if other is not mode])


class _UninstallAtThreadEnd:
    """Left to torch, the mode is released after `join` returns, which aborts a process that is exiting."""

    def __init__(self) -> None:
        self.owner = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self.owner:
            uninstall()
