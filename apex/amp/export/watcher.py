"""The function mode and module hooks through which `export_mode` follows its thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from apex import _torch_private
from apex.amp.casting import rules as casts
from apex.amp.casting.callsite import intercepted_frame, relay_from
from apex.amp.export import precision, wrappers
from apex.amp.export.captured import CapturedTensor
from apex.amp.export.snapshots import TrainingFlags
from apex.amp.export.trace import Trace, running_tracer, unobserved
from apex.amp.state import thread

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_WRITES_IF_GIVEN = ("out", "inplace", "max_norm")
_VIEW_PROPERTIES = tuple(getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag"))


class Listener:
    """What one `export_mode` block learns."""

    def __init__(self, flags: TrainingFlags) -> None:
        self.flags = flags
        self.captured: list[CapturedTensor] = []
        self.tensors: set[Tensor] = set()
        self.traced = self.trained = False


class Watcher(TorchFunctionMode):
    """One for a thread's outermost `export_mode`. Tracers announce nothing, so it reads the call stack."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._trace: Trace | None = None
        self._after_trace = contextlib.ExitStack()
        self._calls_outside_trace = 0
        self._calls: list[tuple[nn.Module, contextlib.ExitStack]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        frame = intercepted_frame()
        call = relay_from(frame)
        if (trace := self._current_trace()) is None:
            if func in _BACKWARD:
                for listener in self.listeners:
                    listener.trained = True
            return call(func, args, kwargs)

        name = casts.op_name(func)
        if torch.compiler.is_exporting():
            if self._in_traced_module and (name != "__get__" or func in _VIEW_PROPERTIES):
                args, kwargs = casts.map_tensors(trace.for_export, args, kwargs)
        else:
            tensors = casts.tensors_in((*args, *kwargs.values()))
            if torch.jit.is_tracing():
                trace.make_constants(tensors)
                trace.report_constants(tensors, only_if_used=name == "__get__")
                if func is torch.vdot and not tensors[0].is_complex():
                    func = torch.dot  # spectral_norm uses vdot, which the TorchScript exporter lacks
            if casts.writes_in_place(name) or any(
                kwargs.get(key) is not None and kwargs[key] is not False for key in _WRITES_IF_GIVEN
            ):
                with unobserved():
                    for tensor in tensors:
                        trace.modules.before_write(tensor)
        # What autocast has cached is invisible to a tracer too.
        autocast_caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return call(func, args, kwargs)
        finally:
            torch.set_autocast_cache_enabled(autocast_caches)
            if name == "__get__" and torch.jit.is_tracing():
                trace.report_constants(args, only_if_used=True)
            if not self._in_traced_module:
                trace.note_changes(op_frame=frame)

    @property
    def _in_traced_module(self) -> bool:
        return len(self._calls) > self._calls_outside_trace

    def _current_trace(self) -> Trace | None:
        self.end_trace()
        if self._trace is None and (frame := running_tracer()) is not None:
            self._trace, self._calls_outside_trace = Trace(frame, self._report), len(self._calls)
            if self._trace.is_strict_export:
                precision.refuse_kept_modules("torch.export.export(strict=True)", "Pass strict=False.")
                self._after_trace.enter_context(_torch_private.strict_export_takes_global_hooks())
            for listener in self.listeners:
                listener.traced = True
        return self._trace

    def end_trace(self) -> None:
        """Undo the latest trace, unless it is still running: a model may enter `export_mode` itself."""
        if (trace := self._trace) is not None and not trace.is_running():
            self._trace = None
            self._after_trace.close()
            interrupted = self._in_traced_module
            self.close_calls(self._calls_outside_trace)
            trace.undo(interrupted)
            for listener in self.listeners if trace.resets_training_flags else ():
                listener.flags.restore()

    def _report(self, tensor: Tensor, describe: Callable[[], CapturedTensor]) -> None:
        if unaware := [listener for listener in self.listeners if tensor not in listener.tensors]:
            entry = describe()
            for listener in unaware:
                listener.tensors.add(tensor)
                listener.captured.append(entry)

    def before_module(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if (trace := self._current_trace()) is not None:
            trace.save(module)
            if torch.jit.is_tracing():  # ahead of use: TorchScript and custom autograd Functions show no op
                trace.make_constants(_held_by(module))
        undo = contextlib.ExitStack()
        self._calls.append((module, undo))
        return wrappers.before_call(module, args, undo)

    def after_module(self, module: nn.Module, output: Any) -> None:
        if self._calls and self._calls[-1][0] is module:
            self._calls.pop()[1].close()
        if (trace := self._current_trace()) is None:
            return
        if torch.jit.is_tracing():
            returned = casts.tensors_in(output.values() if isinstance(output, dict) else [output])
            trace.make_constants(returned)
            trace.report_constants(returned)
            trace.report_constants(_held_by(module), only_if_used=True)
        if not self._in_traced_module:
            trace.note_changes(module)

    def close_calls(self, down_to: int = 0) -> None:
        while len(self._calls) > down_to:  # a KeyboardInterrupt skips the hooks
            self._calls.pop()[1].close()


def _held_by(module: nn.Module) -> list[Any]:
    return [*module.parameters(isinstance(module, torch.jit.ScriptModule)), *vars(module).values()]


_watching = threading.local()


def _before_module(module: nn.Module, args: tuple[Any, ...]) -> Any:
    if not thread.exporting:
        return None
    if not torch.compiler.is_dynamo_compiling():
        args = _watching.watcher.before_module(module, args)
    cast = precision.before_module(module, args)
    return args if cast is None else cast


def _after_module(module: nn.Module, args: Any, output: Any) -> None:
    if thread.exporting:
        precision.after_module(module)
        if not torch.compiler.is_dynamo_compiling():
            _watching.watcher.after_module(module, output)


class _Hooks:
    """torch's module hooks are global, and threads that export at the same time share one pair."""

    lock = threading.Lock()
    users = 0
    handles: list[torch.utils.hooks.RemovableHandle] = []

    @classmethod
    def count(cls, change: int) -> None:
        with cls.lock:
            cls.users += change
            if cls.users and not cls.handles:
                cls.handles = [
                    register_module_forward_pre_hook(_before_module),
                    register_module_forward_hook(_after_module, always_call=True),
                ]
            while not cls.users and cls.handles:
                cls.handles.pop().remove()


@contextlib.contextmanager
def watching(listener: Listener) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if not thread.exporting:
            _watching.watcher = undo.enter_context(Watcher())
            undo.callback(delattr, _watching, "watcher")
            undo.callback(_watching.watcher.close_calls)
            _Hooks.count(1)
            undo.callback(_Hooks.count, -1)
            thread.exporting = True
            undo.callback(setattr, thread, "exporting", False)
        watcher: Watcher = _watching.watcher
        watcher.end_trace()
        watcher.listeners.append(listener)
        undo.callback(watcher.listeners.remove, listener)
        yield


def end_trace() -> None:
    _watching.watcher.end_trace()
