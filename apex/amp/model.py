"""Casting a model's weights, and keeping its `state_dict` in float32."""

from __future__ import annotations

import fnmatch
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch_private
from apex._tracing import is_tracing
from apex.amp.averages import AverageWatch
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.state import listed, process, warn
from apex.amp.training import sharding
from apex.optimizers import masters as master_weights
from apex.optimizers.masters import Master


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A module's own parameters and buffers, under each of their names."""
    slots = _torch_private.own_parameters(module), _torch_private.own_buffers(module)
    return ((name, t) for name, t in itertools.chain(*(slot.items() for slot in slots)) if t is not None)


def convert(module: nn.Module, dtype: torch.dtype, tensors: Iterable[Tensor]) -> None:
    """Cast these tensors of the module, with their gradients. They keep their identity."""
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.dtype is not dtype:
            grad = tensor.grad if tensor.is_leaf else None
            _torch_private.set_data(tensor, tensor.detach().to(dtype))
            if grad is not None:
                tensor.grad = grad.detach().to(dtype)
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _torch_private.BatchNorm) and module.affine


def cast_model(model: nn.Module, properties: Properties, kept: Collection[nn.Module]) -> None:
    """With master weights, each parameter gets a master, and buffers stay as they are."""
    dtype = properties.cast_model_type
    assert dtype is not None
    has_masters = bool(properties.master_weights) and dtype in HALF_DTYPES
    exempt = {tensor for module in kept for _, tensor in own_tensors(module)}
    masters = {m.param: m for other in (*listed(process.models), model) for m in masters_in(other)}
    with_cast_buffers = (
        torch.jit.ScriptModule,
        () if properties.keep_batchnorm_fp32 else _torch_private.BatchNorm,
    )
    in_cast_groups = sharding.prepare_cast(model, properties, exempt)
    for module in model.modules():
        tensors = [tensor for _, tensor in own_tensors(module) if tensor not in exempt]
        if properties.keep_batchnorm_fp32 and is_affine_batch_norm(module):
            tensors = [tensor for tensor in tensors if tensor in in_cast_groups]
        elif has_masters and not isinstance(module, with_cast_buffers):
            buffers = set(module.buffers(recurse=False))
            convert(module, torch.float32, [t for t in buffers if t.dtype is torch.float64])
            tensors = [tensor for tensor in tensors if tensor not in buffers]
        for param in module.parameters(recurse=False) if has_masters else ():
            is_wide = param.is_floating_point() and param.dtype is not dtype and param.itemsize > 2
            if is_wide and any(param is tensor for tensor in tensors):
                masters[param] = Master(param, param)
        convert(module, dtype, tensors)
        convert(module, torch.float32, [tensor for _, tensor in own_tensors(module) if tensor in exempt])
        if dtype in HALF_DTYPES and (hook := state_dict_hook(module) or O2StateDictHook()):
            hook.masters.update({t: masters[t] for _, t in own_tensors(module) if t in masters})
            hook.attach(module)


def brings_float32(model: nn.Module) -> bool:
    """Whether a buffer or a kept weight of this 16-bit model can turn its activations into float32."""
    modules = (module for module in model.modules() if not _is_plain_batch_norm(module))
    return bool(kept_modules(model)) or any(
        t.dtype is torch.float32 for m in modules for _, t in own_tensors(m)
    )


def _is_plain_batch_norm(module: nn.Module) -> bool:
    """Under FSDP2 one can have 16-bit weights beside float32 statistics, which needs casts."""
    return isinstance(module, _torch_private.BatchNorm) and not (
        module.weight is not None and module.weight.dtype in HALF_DTYPES
    )


def select_modules(models: Iterable[nn.Module], selectors: Any) -> set[nn.Module]:
    """The modules that `keep_fp32` names, with all that they contain."""
    is_one = isinstance(selectors, (nn.Module, type, str)) or not isinstance(selectors, Iterable)
    named = [entry for model in models for entry in model.named_modules(remove_duplicate=False)]
    chosen: set[nn.Module] = set()
    for selector in [] if selectors is None else [selectors] if is_one else selectors:
        if isinstance(selector, str):
            found = [m for name, m in named if name == selector or fnmatch.fnmatchcase(name, selector)]
            if not found:
                examples = ", ".join(repr(name) for name, _ in named[1:6])
                raise ValueError(
                    f"keep_fp32: no module is named like {selector!r}. A pattern must match a whole name "
                    f"from model.named_modules(), such as {examples or repr('')}; '*' matches anything."
                )
        elif isinstance(selector, nn.Module):
            if not (found := [module for _, module in named if module is selector]):
                raise ValueError(f"keep_fp32: this {type(selector).__name__} is not part of the model.")
        elif isinstance(selector, type) and issubclass(selector, nn.Module):
            found = [module for _, module in named if _is_a(module, selector)]
        else:
            raise TypeError(f"keep_fp32 takes modules, module classes and name patterns, not {selector!r}.")
        chosen.update(inner for module in found for inner in module.modules())
    return chosen


def _is_a(module: nn.Module, kind: type) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return isinstance(module, kind) or (is_scripted and getattr(module, "original_name", "") == kind.__name__)


def kept_modules(model: nn.Module) -> list[nn.Module]:
    """Those that `initialize` was told to keep in float32."""
    return [module for module in model.modules() if vars(module).get("_amp_keeps_fp32")]


def half_dtype_of(model: nn.Module) -> torch.dtype | None:
    """The 16-bit type that `initialize` gave this model or a part of it, if any."""
    for module in model.modules():
        if (properties := getattr(vars(module).get("_amp_forward"), "properties", None)) is not None:
            return properties.half_dtype
    return None


def state_dict_hook(module: nn.Module) -> O2StateDictHook | None:
    """The TorchScript exporter takes it off the module while it runs, so the process's record comes first."""
    hooks = (hook for hook in _torch_private.state_dict_hooks(module) if isinstance(hook, O2StateDictHook))
    return process.cast_modules.get(module) or next(hooks, None)


def masters_in(model: nn.Module) -> list[Master]:
    hooks = filter(None, map(state_dict_hook, model.modules()))
    return list(dict.fromkeys(master for hook in hooks for master in hook.masters.values()))


def when_restored(module: nn.Module, callback: Callable[[nn.Module], None]) -> None:
    """For a part of a module that is being copied or unpickled: run `callback` once the module is whole."""
    attributes = vars(module)
    if "_modules" in attributes:
        return callback(module)
    earlier = attributes.get("__setstate__") or module.__setstate__

    def restore(state: dict[str, Any]) -> None:
        attributes.pop("__setstate__", None)
        earlier(state)
        callback(module)

    attributes["__setstate__"] = restore


class O2StateDictHook:
    """Saves a module's 16-bit tensors as float32, from their masters if they have any, and loads into those.

    torch's TorchScript ONNX exporter knows this class by its name.
    """

    module: Callable[[], nn.Module | None] | None = None
    prepared = 0  # coming calls for which a parent's `prepare` has done the work

    def __init__(self) -> None:
        self.masters: dict[Tensor, Master] = {}

    def attach(self, module: nn.Module) -> None:
        if state_dict_hook(module) is None:
            nn.Module.register_state_dict_post_hook(module, self)
            _torch_private.register_load_hook(module, self.load)
        if self.module is None:
            nn.Module.register_state_dict_pre_hook(module, self.prepare)
        self._register(module)

    def _register(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        with process.lock:
            process.cast_modules[module] = self
            for stand_ins in process.stand_ins:
                stand_ins.cover(module)

    def __getstate__(self) -> dict[str, Any]:
        module = self.module and self.module()
        return {
            "masters": self.masters,
            "owner": None if isinstance(module, torch.jit.ScriptModule) else module,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.masters = state["masters"]
        if state.get("owner") is not None:
            when_restored(state["owner"], self._register)

    def prepare(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        """The outermost module gets all masters ready, so that `state_dict` has just one host sync."""
        if not (self.prepared or keep_vars or is_tracing()):
            parts = (part for _, part in module.named_modules(remove_duplicate=False))
            hooks = list(filter(None, map(state_dict_hook, parts)))
            masters = masters_in(module)
            watch = getattr(vars(module).get("_amp_forward"), "averages", None) or AverageWatch()
            watch.check(masters, master_weights.hand_out(masters))
            for hook in hooks:
                hook.prepared = 0
            for hook in hooks:
                hook.prepared += 1
        self.prepared = max(self.prepared - 1, 0)

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
        with _torch_private.without_function_modes():
            for name, tensor in own_tensors(module):
                entry = state_dict.get(prefix + name)
                # With keep_vars=True the entry is the tensor itself, and tracers find weights by that.
                if entry is not tensor and isinstance(entry, Tensor) and entry.dtype in HALF_DTYPES:
                    state_dict[prefix + name] = self._in_float32(tensor, entry)

    def _in_float32(self, tensor: Tensor, entry: Tensor) -> Tensor:
        master = self.masters.get(tensor)
        if master is None or is_tracing():
            return entry.float()
        if master.seen is None:  # `prepare` did not come by
            master_weights.hand_out([master])
        return master.weight.detach().to(entry.device)

    def load(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, tensor in own_tensors(module):
            master, entry = self.masters.get(tensor), state_dict.get(prefix + name)
            if master is not None and isinstance(entry, Tensor):
                if entry is tensor and _torch_private.is_dtensor(tensor):
                    warn(
                        "broadcast_from_rank0 writes into the sharded 16-bit weights, so their masters are "
                        "rounded too. Load the model before amp.initialize, or without that option."
                    )
                # Under ZeRO a model is saved without other ranks' masters, which the optimizer's state has.
                master_weights.load(master, entry, may_be_rounded=master.is_partitioned)
