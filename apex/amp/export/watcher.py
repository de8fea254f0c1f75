"""The function mode and module hooks through which `export_mode` follows its thread."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from apex._nested import map_arguments, tensors_in
from apex._torch import modes
from apex._torch.dynamo import only_inlined_by_dynamo, strict_export_takes_global_hooks
from apex._torch.modules import remove_global_hook
from apex._torch.tracers import is_in_strict_export, is_tracers_own, unobserved
from apex._tracing import is_exporting
from apex.amp import wrap
from apex.amp.casting import placement, rules, scope
from apex.amp.casting.callsite import call_from, intercepted_frame
from apex.amp.export import precision, wrappers
from apex.amp.export.captured import CapturedTensor
from apex.amp.export.inlining import Awaited, at_return, inline_running_functions
from apex.amp.export.onnx_ops import OnnxMode
from apex.amp.export.overflow import Example
from apex.amp.export.snapshots import ModuleStates, TrainingFlags
from apex.amp.export.trace import Trace, is_given_a_model, running_tracer
from apex.amp.state import is_running, listed, process, thread
from apex.amp.training import sharding

_WRITES_IF_GIVEN = ("out", "inplace", "max_norm")
_VIEW_PROPERTIES = tuple(getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag"))


class Listener:
    """What one `export_mode` block learns."""

    def __init__(self) -> None:
        self.captured: list[CapturedTensor] = []
        self.tensors: set[Tensor] = set()
        self.examples: list[Example] = []  # of the traces that computed in float16
        self.traced = self.trained = False


class Watcher(TorchFunctionMode):
    """One for a thread's outermost `export_mode`. Tracers announce nothing, so it reads the call stack."""

    def __init__(self, block: contextlib.ExitStack) -> None:
        self.listeners: list[Listener] = []
        self.flags = TrainingFlags()
        self.shares_random_state = False  # another thread has run a model, and its draws are not ours to undo
        self.observer: Callable[[nn.Module, str, Any], None] | None = None  # of each result, outside a trace
        self.written: ModuleStates | None = None  # what wants to hear of writes, outside a trace
        self._block = block
        self._trace: Trace | None = None
        self._is_switching = False
        self._after_trace = contextlib.ExitStack()
        self._examples: dict[nn.Module, Example] = {}
        self._saw_float16 = self._is_strict = False
        self._calls_outside_trace = 0
        self._awaited: Awaited = {}
        self._calls: list[tuple[nn.Module, contextlib.ExitStack]] = []

    @only_inlined_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        frame, name = intercepted_frame(), rules.op_name(func)
        if (trace := self._current_trace()) is None:
            if func in wrap.BACKWARD_CALLS:
                for listener in self.listeners:
                    listener.trained = True
            if self.written is not None:
                _before_writes(self.written, name, args, kwargs)
            result = call_from(frame, func, args, kwargs)
            if self.observer is not None and self._calls and "empty" not in name:
                self.observer(self._calls[-1][0], name, result)
            return result

        if not is_exporting():
            if torch.jit.is_tracing():
                self._inline_functions(calls_module=False)
                tensors = tensors_in((*args, *kwargs.values()))
                trace.make_constants(tensors)
                trace.report_constants(tensors, only_if_used=name == "__get__")
                if func is torch.vdot and not tensors[0].is_complex():
                    func = torch.dot  # spectral_norm uses vdot, which the TorchScript exporter lacks
            _before_writes(trace.modules, name, args, kwargs)
        elif self._in_traced_module and (name != "__get__" or func in _VIEW_PROPERTIES):
            args, kwargs = map_arguments(trace.for_export, args, kwargs)
        # What autocast has cached is invisible to a tracer too.
        autocast_caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            result = call_from(frame, func, args, kwargs)
            if not self._saw_float16 and isinstance(result, Tensor):
                with modes.without_function_modes():
                    self._saw_float16 = result.dtype is torch.float16
            return result
        finally:
            torch.set_autocast_cache_enabled(autocast_caches)
            if name == "__get__" and torch.jit.is_tracing():
                trace.report_constants(args, only_if_used=True)
            if not self._in_traced_module:
                trace.note_changes(op_frame=frame)

    @property
    def _in_traced_module(self) -> bool:
        return len(self._calls) > self._calls_outside_trace

    def onnx_opset(self) -> int | None:
        """None unless an ONNX exporter is recording."""
        is_recording = self._in_traced_module or self._is_strict or torch.jit.is_tracing()
        return self._trace.onnx_opset if self._trace is not None and is_recording else None

    def is_in_tracer(self) -> bool:
        """For the stand-ins: whether it is a tracer that is reading a module."""
        if self._is_switching:
            return False
        trace = self._current_trace()
        if trace is not None and not self._is_strict and is_in_strict_export():
            self._prepare_for_dynamo()
        return trace is not None

    def listen_for_tracers(self, wanted: bool) -> None:
        """Tracers change a model before they run an op: only a profile function hears their call in time.

        It is off while they run, unless a call has to be followed to its end, and never takes the place of a
        real profiler.
        """
        if sys.getprofile() in (None, self._on_event):
            sys.setprofile(self._on_event if wanted or self._awaited or self._traces_a_function else None)

    @property
    def _traces_a_function(self) -> bool:
        """In 16 bits. No module hook tells where that call begins and ends."""
        return bool(self._trace and not self._trace.traced and getattr(thread.precision, "policy", None))

    @only_inlined_by_dynamo
    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if self._awaited:
            for key, wait in list(self._awaited.items()):
                if wait(frame, event, result):
                    del self._awaited[key]
                    self.listen_for_tracers(self._trace is None)
        elif event != "call":
            return
        elif torch.jit.is_tracing():
            if thread.policy is None and self._current_trace() and self._traces_a_function:
                earlier = scope.enter(thread.precision.policy, is_model=True)
                at_return(self._awaited, frame, lambda _: scope.leave(earlier))
        elif is_given_a_model(frame) and (trace := self._current_trace()) is not None:
            self.flags.note(trace.roots)

    def _inline_functions(self, calls_module: bool) -> None:
        if sys.getprofile() in (None, self._on_event):
            inline_running_functions(self._awaited, calls_module)
            self.listen_for_tracers(False)

    def _current_trace(self) -> Trace | None:
        if self._is_switching:
            return None
        self.end_trace()
        if self._trace is None and (frame := running_tracer()) is not None:
            self.listen_for_tracers(False)
            with self._switching():
                trace = self._trace = Trace(frame, self._report)
                for model in trace.roots:
                    sharding.refuse_export(model)
                wrappers.complete_frozen_modules(trace.roots, self._block)
                wrappers.widen_scripted_functions(self._after_trace)
                if (call := trace.call_on_real_tensors()) is not None:
                    self._examples[call[0]] = Example(*call)
            self._calls_outside_trace = len(self._calls)
            self.listen_for_tracers(False)
            if thread.precision is not None:
                thread.precision.find_kept(trace.roots)
            for listener in self.listeners:
                listener.traced = True
            if trace.is_strict_export:
                precision.refuse_kept_modules("torch.export.export(strict=True)", "Pass strict=False.")
                self._prepare_for_dynamo()
        return self._trace

    def _prepare_for_dynamo(self) -> None:
        self._is_strict = True
        self._after_trace.enter_context(strict_export_takes_global_hooks())
        if thread.precision is not None:
            self._after_trace.enter_context(thread.precision.stand_ins.for_all_threads())

    def end_trace(self) -> None:
        """Undo the latest trace, unless it is still running: a model may enter `export_mode` itself."""
        if (trace := self._trace) is None or is_running(trace.frame):
            return
        self._trace, interrupted = None, self._in_traced_module
        with self._switching():
            self._after_trace.close()
            self.close_calls(self._calls_outside_trace)
            trace.undo(interrupted, with_random_state=not self.shares_random_state)
            if trace.resets_training_flags:
                self.flags.restore(trace.roots)
            if thread.precision is not None:
                thread.precision.stand_ins.forget()
        if self._saw_float16 and not interrupted:
            self.listeners[-1].examples += self._examples.values()
        self._examples, self._saw_float16, self._is_strict = {}, False, False
        self.listen_for_tracers(True)

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        self._is_switching = True
        try:
            yield
        finally:
            self._is_switching = False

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
                self._inline_functions(calls_module=True)
        undo = contextlib.ExitStack()
        self._calls.append((module, undo))
        return wrappers.before_call(module, args, undo)

    def after_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._calls and self._calls[-1][0] is module:
            self._calls.pop()[1].close()
        if self.observer is not None and isinstance(module, torch.jit.ScriptModule):
            self.observer(module, "forward", output)
        if (trace := self._current_trace()) is None:
            return
        if torch.jit.is_tracing():
            returned = tensors_in(output.values() if isinstance(output, dict) else [output])
            trace.make_constants(returned)
            trace.report_constants(returned)
            trace.report_constants(_held_by(module), only_if_used=True)
            callers = (caller for caller, _ in self._calls[self._calls_outside_trace :])
            is_root = all(map(is_tracers_own, callers)) and not is_tracers_own(module)
            if is_root and output is not None and module not in self._examples:
                self._examples[module] = Example(module, args, kwargs)
        if not self._in_traced_module:
            trace.note_changes(module)

    def close_calls(self, down_to: int = 0) -> None:
        while len(self._calls) > down_to:  # a KeyboardInterrupt skips the hooks
            self._calls.pop()[1].close()


def _held_by(module: nn.Module) -> list[Any]:
    return [*module.parameters(isinstance(module, torch.jit.ScriptModule)), *vars(module).values()]


def _before_writes(modules: ModuleStates, name: str, args: Any, kwargs: Any) -> None:
    if rules.writes_in_place(name) or any(
        kwargs.get(key) is not None and kwargs[key] is not False for key in _WRITES_IF_GIVEN
    ):
        with unobserved():
            for tensor in tensors_in((*args, *kwargs.values())):
                modules.before_write(tensor)


@only_inlined_by_dynamo
def _before_module(module: nn.Module, args: tuple[Any, ...]) -> Any:
    if not is_dynamo_compiling():
        for watcher in process.exports:
            watcher.shares_random_state |= watcher is not thread.export
        if thread.export is not None:
            args = thread.export.before_module(module, args)
    mode = placement.precision_mode()
    return args if mode is None else mode.before_module(module, args)


@only_inlined_by_dynamo
def _after_module(module: nn.Module, args: Any, *rest: Any) -> None:
    if (mode := placement.precision_mode()) is not None:
        mode.after_module(module)
    if not is_dynamo_compiling() and thread.export is not None:
        kwargs, output = rest if len(rest) == 2 else ({}, *rest)  # torch leaves kwargs out after an error
        thread.export.after_module(module, args, kwargs, output)


@contextlib.contextmanager
def _registered(watcher: Watcher) -> Iterator[None]:
    """torch's module hooks are global, and threads that export at the same time share one pair."""
    with process.lock:
        process.exports = [*process.exports, watcher]
        process.export_hooks = process.export_hooks or [
            register_module_forward_pre_hook(_before_module),
            register_module_forward_hook(_after_module, with_kwargs=True, always_call=True),
        ]
    thread.export = watcher
    try:
        yield
    finally:
        thread.export = None
        with process.lock:
            process.exports = [other for other in process.exports if other is not watcher]
            while not process.exports and process.export_hooks:
                remove_global_hook(process.export_hooks.pop())


@contextlib.contextmanager
def watching(listener: Listener) -> Iterator[Watcher]:
    with contextlib.ExitStack() as undo:
        if (watcher := thread.export) is None:
            undo.callback(_drop_idle_mode)
            undo.enter_context(placement.below_casts(OnnxMode()))
            watcher = undo.enter_context(Watcher(undo))
            undo.enter_context(_registered(watcher))
            undo.callback(watcher.close_calls)
            undo.callback(watcher.listen_for_tracers, False)
            watcher.flags.note(listed(process.models))
            watcher.listen_for_tracers(True)
        watcher.end_trace()
        watcher.listeners.append(listener)
        undo.callback(watcher.listeners.remove, listener)
        yield watcher


def _drop_idle_mode() -> None:
    if process.policy is None and thread.policy is None:
        wrap.uninstall()
