"""What runs around an initialised model's `forward`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from apex import _torch_private
from apex._nested import cast_floats, map_nested
from apex._tracing import is_symbolic_tracing, is_tracing
from apex.amp import masters, wrap
from apex.amp.casting import policy as scope
from apex.amp.casting.rules import cast_tensor
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.state import thread
from apex.amp.training import ranks as distributed


class Forward:
    """Lives in `module._amp_forward`, and is called by a method that shadows the class's `forward`.

    Not a hook: `model.forward(x)` skips hooks, and torch.jit.script would compile them. Copies, pickles and
    DataParallel replicas each get a method that is bound to themselves.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own_forward = vars(module).get("forward")  # another library's wrapper, if any

    def attach(self) -> None:
        attributes = vars(self.module)
        attributes.pop("forward", None)
        # In this order: a method is unpickled by looking its name up, so `__setstate__` has to come first.
        attributes["_amp_forward"] = self
        attributes["forward"] = MethodType(_forward_like(type(self.module)), self.module)
        attributes[_torch_private.REPLICATE_METHOD] = self.replicate

    def detach(self) -> None:
        attributes = vars(self.module)
        del attributes["_amp_forward"], attributes["forward"], attributes[_torch_private.REPLICATE_METHOD]
        if self.own_forward is not None:
            attributes["forward"] = self.own_forward

    def is_outermost(self) -> bool:
        code = getattr(vars(self.module).get("forward"), "__code__", None)
        return code is not None and code.co_names == _forward.__code__.co_names

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.attach()

    def replicate(self) -> nn.Module:
        replica = getattr(type(self.module), _torch_private.REPLICATE_METHOD)(self.module)
        object.__new__(type(self)).__setstate__({**vars(self), "module": replica})
        return replica

    def call_wrapped(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs)


def _forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self._amp_forward.run(self, args, kwargs)


def _forward_like(module_type: type[nn.Module]) -> FunctionType:
    """`_forward` with the signature, source and names in scope of the class's own, for TorchScript's sake."""
    original = inspect.getattr_static(module_type, "forward")
    code = _forward.__code__.replace(co_name="forward")  # a copy: dynamo counts recompilations by code object
    if not inspect.isfunction(original):
        return FunctionType(code, {})
    names = original.__globals__
    if set(original.__code__.co_freevars) - {"__class__"}:
        names = {**names, **inspect.getclosurevars(original).nonlocals}
    function: Any = functools.wraps(original)(FunctionType(code, names))
    function.__name__, function.__signature__ = "forward", inspect.signature(original)
    return function


class ModelForward(Forward):
    """Brings the policy to the calling thread, and casts the inputs and outputs of a cast model."""

    def __init__(self, module: nn.Module, properties: Properties, output_dtype: torch.dtype | None) -> None:
        super().__init__(module)
        self.properties = properties
        self.output_dtype = output_dtype
        self.had_cast_weights = any(p.dtype is properties.cast_model_type for p in module.parameters())

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if is_symbolic_tracing():
            return self.call_wrapped(module, args, kwargs)
        scope.note_model_entry()
        distributed.note_running_ddp()
        if (input_dtype := self._input_dtype(module)) is not None:
            args, kwargs = cast_floats((args, kwargs), input_dtype)
        if torch.compiler.is_dynamo_compiling():
            output = self._call_compiled(module, args, kwargs)
        else:
            output = self._call_eager(module, args, kwargs)
        if self.output_dtype is not None:
            return cast_floats(output, self.output_dtype)
        return output if self.properties.cast_model_type is None else cast_floats(output, torch.float32)

    def _call_eager(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if scope.configured_policy() is not None:
            wrap.install()  # and it stays, for the loss that this thread computes next
        elif not is_tracing():
            wrap.uninstall()  # left by a policy that another thread has ended
        if not is_tracing():
            masters.show_handed_out_edits()
        thread.forwards += 1
        try:
            if is_tracing():  # a mode turns off the encoder's fast path, which tracers cannot record
                with wrap.installed(True):
                    return self.call_wrapped(module, args, kwargs)
            return self.call_wrapped(module, args, kwargs)
        finally:
            thread.forwards -= 1

    def _call_compiled(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if scope.configured_policy() is None:
            return self.call_wrapped(module, args, kwargs)
        with contextlib.nullcontext() if wrap.is_installed() else wrap.mode, scope.marked_as_cast():
            return self.call_wrapped(module, args, kwargs)

    def _input_dtype(self, module: nn.Module) -> torch.dtype | None:
        dtype = self.properties.cast_model_type
        if dtype in HALF_DTYPES and (thread.export_precision is not None or thread.export_policy is not None):
            return None
        if dtype is None or not self.had_cast_weights:
            return dtype
        # The weights may be float32 again: after `model.float()`, or while another thread exports.
        latest = None
        for parameter in module.parameters():
            if parameter.dtype is dtype:
                return dtype
            if parameter.is_floating_point():
                latest = parameter.dtype
        return dtype if latest is None else latest


class UpcastForward(Forward):
    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        args, kwargs = upcast_inputs(module, (args, kwargs))
        return self.call_wrapped(module, args, kwargs)


def rejects_half_input(module: nn.Module) -> bool:
    """Recurrent layers check the input's dtype before any op runs, and TorchScript code sees no mode."""
    return isinstance(module, (nn.RNNBase, torch.jit.ScriptModule))


def upcast_inputs(module: nn.Module, inputs: Any) -> Any:
    policy = scope.configured_policy()
    if policy is None or is_symbolic_tracing() or any(p.dtype is policy.dtype for p in module.parameters()):
        return inputs
    return map_nested(inputs, lambda tensor: cast_tensor(policy, tensor, torch.float32))


class RecurrentModelForward(ModelForward):
    def call_wrapped(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return super().call_wrapped(module, *upcast_inputs(module, (args, kwargs)))


def wrap_model(model: nn.Module, properties: Properties, output_dtype: torch.dtype | None) -> None:
    if properties.patch_torch_functions:
        for module in _rejecting_half_input(model):
            if isinstance(module, torch.jit.ScriptModule):
                # A hook: TorchScript keeps the compiled method in the `forward` attribute.
                nn.Module.register_forward_pre_hook(module, upcast_inputs)
            elif module is not model and "_amp_forward" not in vars(module):
                UpcastForward(module).attach()
    kind = RecurrentModelForward if isinstance(model, nn.RNNBase) else ModelForward
    forward = kind(model, properties, output_dtype)
    if (earlier := vars(model).get("_amp_forward")) is None:
        forward.attach()
    else:  # the method may be under another library's wrapper by now, and finds the new object anyway
        forward.own_forward = earlier.own_forward
        vars(model).update({"_amp_forward": forward, _torch_private.REPLICATE_METHOD: forward.replicate})


def unwrap_model(model: nn.Module) -> None:
    """Take our methods off, but not from a part that was initialised in its own right."""
    for module in model.modules():
        forward = vars(module).get("_amp_forward")
        if forward and (module is model or isinstance(forward, UpcastForward)) and forward.is_outermost():
            forward.detach()


def model_forward(module: nn.Module) -> ModelForward | None:
    forward = vars(module).get("_amp_forward")
    return forward if isinstance(forward, ModelForward) else None


def _rejecting_half_input(module: nn.Module) -> Iterator[nn.Module]:
    if rejects_half_input(module):
        yield module
    else:
        for child in module.children():
            yield from _rejecting_half_input(child)
