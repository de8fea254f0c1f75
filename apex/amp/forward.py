"""What runs around an initialised model's `forward`."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Collection, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from apex import _torch_private
from apex._nested import cast_floats, map_nested, tensors_in
from apex._tracing import is_capturing_graph, is_exporting, is_symbolic_tracing, is_tracing
from apex.amp import wrap
from apex.amp.averages import AverageWatch
from apex.amp.casting import decorators, placement, replicas, table
from apex.amp.casting import policy as policies
from apex.amp.casting.policy import Policy
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.model import brings_float32, masters_in, state_dict_hook, when_restored
from apex.amp.state import process, thread
from apex.amp.training import ranks, sharding
from apex.optimizers import masters as master_weights
from apex.optimizers.masters import Master

_MODULES_IN_A_LARGE_PART = 5


class Forward:
    """Lives in `module._amp_forward`, and is called by a method that shadows the class's `forward`.

    Not a hook: `model.forward(x)` skips hooks, and torch.jit.script would compile them. Copies, pickles and
    DataParallel replicas each get a method that is bound to themselves.
    """

    is_all_half = False  # a large part of a 16-bit model, with no float32 tensor of its own

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own_forward = vars(module).get("forward")  # another library's wrapper, if any

    def attach(self) -> None:
        attributes = vars(self.module)
        attributes.pop("forward", None)
        # In this order: a method is unpickled by looking its name up, so `__setstate__` has to come first.
        attributes["_amp_forward"] = self
        attributes["forward"] = MethodType(self._method(), self.module)
        attributes[_torch_private.REPLICATE_METHOD] = self.replicate

    def _method(self) -> FunctionType:
        return _shared_forward_like(type(self.module))  # type: ignore[arg-type]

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
        return replicas.replicate(self.module, wrap.mode)

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if is_symbolic_tracing():
            return self._call(module, args, kwargs)
        if self.is_all_half and _needs_no_mode(args, kwargs):
            with placement.lifted():
                return self._call(module, args, kwargs)
        if "_amp_keeps_fp32" in module.__dict__:
            args, kwargs = map_nested((args, kwargs), upcast)
            with policies.disable_casts():
                return self._call(module, args, kwargs)
        if isinstance(module, nn.RNNBase):
            args, kwargs = upcast_inputs(module, (args, kwargs))
        return self._call(module, args, kwargs)

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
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


_shared_forward_like = functools.lru_cache(_forward_like)  # so that like layers share their compiled code


def _needs_no_mode(args: Any, kwargs: Any) -> bool:
    """With no float32 coming in either, the mode has nothing to do there, and costs a sixth of a step."""
    if is_tracing() or thread.export or (policy := policies.configured_policy()) is None or policy.by_lists:
        return False
    with _torch_private.without_function_modes():
        values = [
            v for arg in (*args, *kwargs.values()) for v in (arg.values() if type(arg) is dict else [arg])
        ]
        return all(tensor.dtype is not torch.float32 for tensor in tensors_in(values))


class ModelForward(Forward):
    """Brings the policy to the calling thread, and casts the inputs and outputs of a cast model."""

    masters: Sequence[Master] = ()
    own_policy: Policy | None = None  # for a 16-bit model into whose activations float32 can come
    keeps_modules = False
    has_run = broadcast_early = False

    def __init__(self, module: nn.Module, properties: Properties, output_dtype: torch.dtype | None) -> None:
        super().__init__(module)
        self.properties = properties
        self.output_dtype = output_dtype
        self.averages = AverageWatch()
        self.had_cast_weights = any(p.dtype is properties.cast_model_type for p in module.parameters())
        if (dtype := properties.cast_model_type) in HALF_DTYPES:
            self.masters = masters_in(module)
            self.keeps_modules = any("_amp_keeps_fp32" in vars(part) for part in module.modules())
            if brings_float32(module):
                self.own_policy = Policy.for_cast_model(dtype)
                vars(module)["__prepare_scriptable__"] = self.scriptable

    def _method(self) -> FunctionType:
        return _forward_like(type(self.module))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        when_restored(self.module, self._find_masters)

    def _find_masters(self, module: nn.Module) -> None:
        self.masters, self.averages, self.has_run = masters_in(module), AverageWatch(), False
        if not process.rules:
            table.read_lists()
        if self.own_policy is not None:  # this machine may have other devices
            self.own_policy = Policy.for_cast_model(self.own_policy.dtype)
        for part in module.modules():  # in format 1 the hooks did not know their modules
            if (hook := state_dict_hook(part)) is not None:
                hook.attach(part)

    def replicate(self) -> nn.Module:
        """The weights have been broadcast by now, without what has been written to a state dict."""
        self.broadcast_early |= any(master.seen is not None for master in self.masters)
        master_weights.show_edits(self.masters)
        replica = super().replicate()
        vars(replica)["_amp_is_behind"] = self.broadcast_early
        return replica

    def _catch_up_replica(self, replica: nn.Module) -> None:
        self.broadcast_early = False
        if vars(replica).pop("_amp_is_behind", False):
            for original, copied in zip(self.module.modules(), replica.modules(), strict=False):
                for name, weight in original.named_parameters(recurse=False):
                    getattr(copied, name).data.copy_(weight.data)

    def scriptable(self) -> nn.Module:
        """TorchScript's compiler records no casts, so it gets a twin whose buffers are 16-bit too."""
        return _with_cast_buffers(self.module, self.properties.cast_model_type)

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if is_symbolic_tracing():
            return self._call(module, args, kwargs)
        policies.note_model_entry()
        ranks.note_running_ddp()
        if _torch_private.is_in_fsdp1(module):
            sharding.note_running_fsdp1(self.properties.cast_model_type)
        policies.follow_devices(None if is_dynamo_compiling() else module)
        if (input_dtype := self._input_dtype(module)) is not None:
            args, kwargs = cast_floats((args, kwargs), input_dtype)
        output = (self._run_compiled if is_dynamo_compiling() else self._run_eager)(module, args, kwargs)
        if self.output_dtype is not None:
            return cast_floats(output, self.output_dtype)
        return output if self.properties.cast_model_type is None else cast_floats(output, torch.float32)

    def _run_eager(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        tracing, own_policy = is_tracing(), self.own_policy
        if not (self.has_run or tracing):
            self.has_run = True
            for part in module.modules():  # any of them may have been moved
                policies.follow_devices(part)
        if tracing:
            with _torch_private.unobserved():
                master_weights.show_edits(self.masters)
        elif module is not self.module:
            self._catch_up_replica(module)
        elif self.masters:
            own_policy = self._catch_up_with_masters() or own_policy
        if own_policy is not None or policies.configured_policy() is not None:
            wrap.install()  # and it stays, for the loss that this thread computes next
            decorators.follow_custom_fwd()
        elif tracing:  # a mode turns off the encoder's fast path, which tracers cannot record
            with wrap.installed(True):
                return self._run_in_scope(None, module, args, kwargs)
        elif not (thread.forwards or thread.export or _torch_private.backward_pass_id() != -1):
            wrap.uninstall()  # left by a policy that has ended
        return self._run_in_scope(own_policy, module, args, kwargs)

    def _run_in_scope(self, own_policy: Policy | None, module: nn.Module, args: Any, kwargs: Any) -> Any:
        earlier = thread.own_policy
        if own_policy is not None and not earlier and process.policy is None:
            thread.own_policy = (own_policy,)
        thread.forwards += 1
        try:
            return Forward.run(self, module, args, kwargs)
        finally:
            thread.own_policy, thread.forwards = earlier, thread.forwards - 1

    def _catch_up_with_masters(self) -> Policy | None:
        """Returns the policy that the model needs if `p.data` has been pointed at a float32 tensor."""
        masters, dtype = self.masters, self.properties.cast_model_type
        master_weights.show_edits(masters)
        with _torch_private.without_function_modes():
            if not is_capturing_graph():
                self.averages.before_call(masters)
            if torch.is_grad_enabled():  # the coming backward pass would add to the scaled gradients
                for master in masters:
                    if master.scaled_grad is not None:
                        master.weight.grad  # noqa: B018
            widened = sum([master.param.dtype is not dtype for master in masters])
        if not (dtype and 0 < widened < len(masters)):
            return None
        for part in self.module.modules():
            if "_amp_forward" in vars(part):
                part._amp_forward.is_all_half = False  # type: ignore[union-attr]
        return Policy.for_cast_model(dtype)

    def _run_compiled(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if policies.configured_policy() is None and self.own_policy is None:
            return Forward.run(self, module, args, kwargs)
        marked = policies.marked_as_cast() if is_exporting() else contextlib.nullcontext()
        with contextlib.nullcontext() if wrap.is_installed() else wrap.mode, marked:
            return self._run_in_scope(self.own_policy, module, args, kwargs)

    def _input_dtype(self, module: nn.Module) -> torch.dtype | None:
        dtype = self.properties.cast_model_type
        if dtype in HALF_DTYPES and (self.keeps_modules or placement.precision_mode() is not None):
            return None  # the first layer may want float32
        if dtype is None or not self.had_cast_weights:
            return dtype
        latest = None
        for parameter in module.parameters():  # they may be float32 again, after `model.float()`
            if parameter.dtype is dtype:
                return dtype
            if parameter.is_floating_point():
                latest = parameter.dtype
        return dtype if latest is None else latest


UpcastForward, RecurrentModelForward = Forward, ModelForward  # as pickles of format 1 name them


def _with_cast_buffers(module: nn.Module, dtype: Any) -> nn.Module:
    if isinstance(module, (torch.jit.ScriptModule, _torch_private.BatchNorm)):
        return module
    twin = copy.copy(module)
    vars(twin).pop("__prepare_scriptable__", None)
    vars(twin).update({name: vars(module)[name].copy() for name in _torch_private.SLOTS})
    buffers, children = _torch_private.own_buffers(twin), _torch_private.own_children(twin)
    buffers.update(cast_floats(buffers, dtype))
    children.update({name: _with_cast_buffers(c, dtype) for name, c in children.items() if c is not None})
    return twin


def upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def rejects_other_dtypes(module: nn.Module) -> bool:
    """Recurrent layers check the input's dtype before any op runs, and TorchScript code sees no mode."""
    return isinstance(module, (nn.RNNBase, torch.jit.ScriptModule))


def upcast_inputs(module: nn.Module, inputs: Any) -> Any:
    """Give such a module its inputs in the dtype of its weights."""
    policy = policies.configured_policy()
    if policy is None or is_symbolic_tracing():
        return inputs
    if any(p.dtype is policy.dtype for p in module.parameters()):
        return map_nested(inputs, lambda t: t.to(policy.dtype) if t.dtype is torch.float32 else t)
    return map_nested(inputs, upcast)


def wrap_model(
    model: nn.Module, properties: Properties, output_dtype: torch.dtype | None, kept: Collection[nn.Module]
) -> None:
    parts = [module for module in model.modules() if module in kept]
    for module in parts:
        vars(module)["_amp_keeps_fp32"] = True
    forward = ModelForward(model, properties, output_dtype)
    if properties.patch_torch_functions or parts or forward.own_policy is not None:
        scripted = [m for m in _rejecting_other_dtypes(model) if isinstance(m, torch.jit.ScriptModule)]
        for module in scripted:  # a hook: TorchScript keeps the compiled method in the `forward` attribute
            nn.Module.register_forward_pre_hook(module, upcast_inputs)
        all_half = list(_all_half_parts(model)) if forward.own_policy else []
        for module in (*parts, *_rejecting_other_dtypes(model), *all_half):
            if module is not model and "_amp_forward" not in vars(module) and _has_python_forward(module):
                Forward(module).attach()
                vars(module)["_amp_forward"].is_all_half = module in all_half
    if (earlier := vars(model).get("_amp_forward")) is None:
        forward.attach()
    else:  # the method may be under another library's wrapper by now, and finds the new object anyway
        forward.own_forward = earlier.own_forward
        vars(model).update({"_amp_forward": forward, _torch_private.REPLICATE_METHOD: forward.replicate})


def unwrap_model(model: nn.Module) -> None:
    """Take our methods off, but not from a part that was initialised in its own right."""
    for module in model.modules():
        forward = vars(module).get("_amp_forward")
        vars(module).pop("_amp_keeps_fp32", None)
        if forward and (module is model or type(forward) is Forward) and forward.is_outermost():
            forward.detach()


def model_forward(module: nn.Module) -> ModelForward | None:
    forward = vars(module).get("_amp_forward")
    return forward if isinstance(forward, ModelForward) else None


def _rejecting_other_dtypes(module: nn.Module) -> Iterator[nn.Module]:
    if rejects_other_dtypes(module):
        yield module
    else:
        for child in module.children():
            yield from _rejecting_other_dtypes(child)


def _has_python_forward(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule) and type(module).forward is not nn.Module.forward


def _all_half_parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if brings_float32(child) or not _has_python_forward(child):
            yield from _all_half_parts(child)
        elif len(list(child.modules())) >= _MODULES_IN_A_LARGE_PART:
            yield child
