"""One call of a tracer or exporter: what it may change, and the tensors that it cannot see."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

import apex
from apex._torch import modes
from apex._torch.tracers import jit_tracer_knows, trace_as, unobserved
from apex._tracing import is_exporting
from apex.amp.casting.callsite import is_relay
from apex.amp.export.captured import CapturedTensor, Namer
from apex.amp.export.snapshots import ModuleStates, RandomState
from apex.amp.model.state_dicts import masters_in
from apex.optimizers.masters import show_edits

_TORCH = os.path.dirname(torch.__file__) + os.sep
_APEX = os.path.dirname(apex.__file__) + os.sep
_TRACERS = tuple(
    os.path.join(_TORCH, *path.split("/"))
    for path in (
        "jit/_trace.py",
        "onnx/",
        "export/__init__.py",
        "fx/_symbolic_trace.py",
        "utils/tensorboard/_pytorch_graph.py",
    )
)
_DEFAULT_OPSET = 20
_EXPORTERS = "torch.", "onnxscript.", "onnx_ir."
_SWITCH_TO_EVAL = os.path.join(_TORCH, "onnx"), os.path.join(_TORCH, "utils", "tensorboard")


@functools.cache
def _is_tracer(filename: str) -> bool:
    return filename.startswith(_TRACERS)


def running_tracer() -> FrameType | None:
    """The frame of the outermost call of a tracer or exporter in this thread."""
    found, frame = None, sys._getframe(1)
    while frame is not None:
        # A generator is one of torch's context managers, and `is_running` would close it.
        if _is_tracer(frame.f_code.co_filename) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            found = frame
        frame = frame.f_back  # type: ignore[assignment]
    return found


def is_given_a_model(frame: FrameType) -> bool:
    return _is_tracer(frame.f_code.co_filename) and any(_modules_given_to(frame))


class Trace:
    def __init__(
        self, frame: FrameType, report: Callable[[Tensor, Callable[[], CapturedTensor]], None]
    ) -> None:
        self.frame, self._report = frame, report
        self._namer = Namer()
        self.resets_training_flags = frame.f_code.co_filename.startswith(_SWITCH_TO_EVAL)
        is_for_onnx = frame.f_code.co_filename.startswith(_SWITCH_TO_EVAL[0])
        self.onnx_opset = (frame.f_locals.get("opset_version") or _DEFAULT_OPSET) if is_for_onnx else None
        self._constants: dict[Tensor, Tensor] = {}
        self._unreported: dict[Tensor, Any] = {}  # constants made ahead of use, with their graph values
        self._model_has_run = False  # since the latest look at Python's and numpy's generators
        self.modules = ModuleStates()
        with unobserved():
            self._random, self._latest_random = RandomState(), RandomState()
            self.traced, owners = _modules_given_to(frame)
            show_edits([master for root in (*self.traced, *owners) for master in masters_in(root)])
        self.roots = [*self.traced, *owners]
        for module in self.roots:
            self.save(module)

    @property
    def is_strict_export(self) -> bool:
        return self.frame.f_code.co_filename == torch.export.__file__ and bool(
            self.frame.f_locals.get("strict")
        )

    def call_on_real_tensors(self) -> tuple[nn.Module, Any, Any] | None:
        """The model and its example, for a tracer that runs the model on fake tensors."""
        given = self.frame.f_locals
        if not (self.traced and "kwargs" in given and given.get("dynamo", True)):
            return None
        args = given.get("args", ())
        return self.traced[0], tuple(args) if isinstance(args, (tuple, list)) else (args,), given["kwargs"]

    def save(self, module: nn.Module) -> None:
        if not is_exporting():  # torch.export runs on fake tensors, and restores attributes
            with unobserved():
                self.modules.add(module)

    def note_changes(self, called: nn.Module | None = None, op_frame: FrameType | None = None) -> None:
        """The end of a trace shows only at the next op. What the user sets before that must not be undone."""
        self.modules.note_changes(self.roots if called is None else called.modules())
        # An exporter runs thousands of ops of its own, and numpy's state is slow to read.
        by_exporter = op_frame is not None and op_frame.f_globals.get("__name__", "").startswith(_EXPORTERS)
        if by_exporter and not self._model_has_run:
            self._latest_random.read_torch()
        else:
            self._latest_random, self._model_has_run = RandomState(), not by_exporter

    def undo(self, interrupted: bool, with_random_state: bool) -> None:
        with unobserved():
            if interrupted:
                self.modules.note_changes(None)
            self.modules.restore()
            if with_random_state and (interrupted or self._latest_random.is_current()):
                self._random.restore()

    def make_constants(self, tensors: Iterable[Any]) -> None:
        """Under torch.jit.trace: have the graph hold each tensor that it cannot see as a detached copy."""
        with modes.without_function_modes():
            for tensor in tensors:
                if isinstance(tensor, Tensor) and tensor.requires_grad and not jit_tracer_knows(tensor):
                    self._unreported[tensor] = trace_as(tensor, self._constant(tensor))

    def report_constants(self, tensors: Iterable[Any], only_if_used: bool = False) -> None:
        for tensor in tensors if self._unreported else ():
            value = self._unreported.get(tensor) if isinstance(tensor, Tensor) else None
            if value is not None and (not only_if_used or value.uses()):
                del self._unreported[tensor]
                self._report(tensor, functools.partial(self._describe, tensor))

    def for_export(self, tensor: Tensor) -> Tensor:
        """Under torch.export, whose own tensors are all fake: a real one that requires grad is unseen."""
        with modes.without_function_modes():
            if type(tensor) not in (Tensor, nn.Parameter) or not tensor.requires_grad:
                return tensor
        self._report(tensor, functools.partial(self._describe, tensor))
        return self._constant(tensor)

    def _constant(self, tensor: Tensor) -> Tensor:
        with unobserved():
            if tensor not in self._constants:
                self._constants[tensor] = tensor.detach().clone()
                self.modules.add_value(tensor)
            return self._constants[tensor]

    def _describe(self, tensor: Tensor) -> CapturedTensor:
        frames, frame = [], sys._getframe()
        while frame is not self.frame and frame.f_back is not None:
            generated = is_relay(frame) or "__name__" not in frame.f_globals
            if not (generated or frame.f_code.co_filename.startswith((_TORCH, _APEX))):
                frames.append(frame)
            frame = frame.f_back
        with unobserved():
            return self._namer.describe(tensor, frames[::-1], self.traced, self.frame.f_back or self.frame)


def _modules_given_to(tracer: FrameType) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules among a tracer's arguments, and those whose bound methods are."""
    code = tracer.f_code
    arguments: list[Any] = [tracer.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    arguments += tracer.f_locals.get("args", ()) if not code.co_argcount else ()  # a decorator's
    methods: list[Any] = [
        value for value in arguments if type(value) is MethodType and isinstance(value.__self__, nn.Module)
    ]
    traced = [value for value in arguments if isinstance(value, nn.Module)]
    traced += [method.__self__ for method in methods if method.__name__ == "forward"]
    return traced, [method.__self__ for method in methods]
