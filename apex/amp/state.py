"""All that amp remembers: one object for the process, and one for each thread.

Every other file imports this one, so the types of what it holds are named in comments.
"""

from __future__ import annotations

import sys
import threading
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from apex import _is_rank_zero


class ProcessState:
    # Absent until `initialize`: programs ask `hasattr` to learn whether amp is in use.
    opt_properties: Any  # Properties
    loss_scalers: list[Any]  # LossScaler
    handle: Any  # AmpHandle

    def __init__(self) -> None:
        self.verbosity = 1
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.lock = threading.RLock()  # for adding to the weak collections, and for going through them
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # initialised ones, and their copies
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.revision = 0  # counts what may have changed how a model's modules compute
        # The O2StateDictHook of each module of a 16-bit model.
        self.cast_modules: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self.hooks: dict[Any, torch.utils.hooks.RemovableHandle] = {}  # torch's global ones, until `reset`

        self.policy: Any = None  # the Policy outside every model
        self.is_suspended = False  # by the handle
        self.rules: dict[Any, Any] = {}  # the Rule of each torch function
        self.registered_rules: dict[Any, Any] = {}
        self.distinct_rules: list[Any] = []
        self.rules_revision = 0  # compiled code is guarded on this
        self.routes: dict[Any, Any] = {}  # what the mode does about each function that it has seen
        self.relays: dict[tuple[int, int], Any] = {}  # by call site
        self.replaced: list[tuple[Any, str, Any]] = []  # the user's functions that are wrapped until `reset`
        self.functions_seen = 0  # how many custom autograd Functions there were at the last look
        self.copies: dict[int, Any] = {}  # cached 16-bit weights, by the address of their storage
        self.uses: dict[int, int] = {}  # of each weight since the last step, by its id
        self.earlier_uses: dict[int, int] = {}

        self.ddps: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # that ran a model
        self.fsdp1_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # likewise
        self.exports: list[Any] = []  # the Watcher of each thread that is in `export_mode`
        self.export_hooks: list[torch.utils.hooks.RemovableHandle] = []
        self.stand_ins: list[Any] = []  # the StandIns of all threads

    def add_hook(self, register: Any, hook: Any) -> None:
        with self.lock:
            if hook not in self.hooks:
                self.hooks[hook] = register(hook)


class ThreadState(threading.local):
    def __init__(self) -> None:
        # These four are the thread's Scope.
        self.policy: Any = None  # of the module that is running
        self.disabled = False
        self.level = 0
        self.outer_autocasts = 0
        self.around_model = 0  # autocast blocks that were open around its latest call of a model
        self.real_scope: Any = None, False  # its policy and `disabled`, without what dynamo has traced
        self.traced_scopes: list[Any] = []  # to go back to, while dynamo traces
        self.replayed: Any = None  # the Record of a recomputation that has yet to run an op
        self.step_frame: Any = None  # the running step of an optimizer that amp was not given
        self.export: Any = None  # Watcher
        self.precision: Any = None  # PrecisionMode
        self.mode_guard: Any = None


process = ProcessState()
thread = ThreadState()


def listed(collection: Iterable[Any]) -> list[Any]:
    with process.lock:
        return list(collection)


def maybe_print(msg: str, rank0: bool = False) -> None:
    if process.verbosity > 0 and (not rank0 or _is_rank_zero()):
        print(msg)


def refuse(msg: str) -> None:
    """Raise, unless the user has set `_amp_state.hard_override`."""
    if not process.hard_override:
        raise RuntimeError(msg)
    print(f"Warning: {msg}")


def warn(msg: str) -> None:
    """Warn in the name of the nearest caller outside apex and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and package_of(frame) in ("apex", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(msg, stacklevel=level)


def package_of(frame: Any) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def is_running(frame: Any) -> bool:
    """Without a walk up the stack: only the frame of a finished call can be cleared."""
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False
