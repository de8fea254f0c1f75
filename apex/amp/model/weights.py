"""Which of a model's tensors become 16-bit, and their masters."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from apex._torch.distributed import fsdp2_groups, fsdp2_weights
from apex._torch.modules import BatchNorm
from apex._torch.tensors import is_dtensor, set_data
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.model.selection import kept_modules
from apex.amp.model.state_dicts import O2StateDictHook, masters_in, own_tensors, state_dict_hook
from apex.amp.state import listed, process
from apex.optimizers.masters import Master, current_values, follow_ties, unwatched


def convert(module: nn.Module, dtype: torch.dtype, tensors: Iterable[Tensor]) -> None:
    """Cast these tensors of the module, with their gradients. They keep their identity."""
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.dtype is not dtype:
            grad = tensor.grad if tensor.is_leaf else None
            set_data(tensor, tensor.detach().to(dtype))
            if grad is not None and tensor.grad_dtype is not None:
                tensor.grad = grad.detach().to(dtype)
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and module.affine


def cast_model(model: nn.Module, properties: Properties, given: Collection[Tensor] | None = None) -> None:
    """With master weights, cast those that are trained: of the `given` ones, all that require grad.

    For None, that is every weight. Buffers then stay as they are.
    """
    dtype = properties.cast_model_type
    assert dtype is not None
    has_masters = bool(properties.master_weights) and dtype in HALF_DTYPES
    wide = _staying_float32(model, properties, has_masters)
    chosen = _cast_together(model, given) if has_masters and given is not None else None
    masters = {m.param: m for other in (*listed(process.models), model) for m in masters_in(other)}
    by_memory: dict[tuple[int, int], Tensor] = {}
    for module in model.modules():
        tensors = [tensor for _, tensor in own_tensors(module) if tensor.is_floating_point()]
        cast = [tensor for tensor in tensors if tensor not in wide]
        if has_masters:
            params = {t: None for t in cast if isinstance(t, nn.Parameter) and t.itemsize > 2}
            cast = [param for param in params if chosen is None or param in chosen]
            masters |= {param: Master(param, param) for param in cast if param not in masters}
            if isinstance(module, BatchNorm) and not properties.keep_batchnorm_fp32:
                cast += [t for t in module.buffers() if t not in wide and (cast or not params)]
        ties = [(t, by_memory.setdefault(key, t)) for t in cast if (key := _memory_of(t))]
        convert(module, dtype, cast)
        for tensor, first in ties:
            if first is not tensor:
                tensor.data = first.data.as_strided(tensor.shape, tensor.stride())
        convert(module, torch.float32, [t for t in tensors if t.dtype is torch.float64])
        convert(module, torch.float32, [t for t in tensors if wide.get(t)])
        if dtype in HALF_DTYPES:
            O2StateDictHook.of(module).masters.update({t: masters[t] for t in tensors if t in masters})
    with unwatched():
        follow_ties(masters_in(model))


def _memory_of(tensor: Tensor) -> tuple[int, int] | None:
    return None if is_dtensor(tensor) or not tensor.data_ptr() else (tensor.data_ptr(), tensor.numel())


def _staying_float32(model: nn.Module, properties: Properties, has_masters: bool) -> dict[Tensor, bool]:
    """Each with whether `keep_fp32` asks for it."""
    kept = {tensor for module in kept_modules(model) for _, tensor in own_tensors(module)}
    norms = [
        module
        for module in model.modules()
        if properties.keep_batchnorm_fp32 and is_affine_batch_norm(module)
    ]
    wide = {tensor for norm in norms for _, tensor in own_tensors(norm)}
    for weights in _fsdp2_groups_in(model):  # it wants one dtype for what it reduces together
        if weights - kept - wide and not any(weight.requires_grad for weight in weights & kept):
            wide -= weights
    for script in _scripts_in(model) if has_masters else ():
        if not all(map(_is_plain_layer, script.modules())):
            wide |= {*script.parameters(), *script.buffers()}
    return dict.fromkeys(wide, False) | dict.fromkeys(kept, True)


def _is_plain_layer(script: nn.Module) -> bool:
    """TorchScript gets no casts, so its inputs and buffers would be rounded ahead of its own arithmetic."""
    kind = getattr(nn, getattr(script, "original_name", ""), None)
    has_buffers = any(buffer.is_floating_point() for buffer in script.buffers(recurse=False))
    return isinstance(kind, type) and (issubclass(kind, BatchNorm) or not has_buffers)


def _cast_together(model: nn.Module, given: Collection[Tensor]) -> set[Tensor]:
    chosen: set[Tensor] = {param for param in model.parameters() if param in given and param.requires_grad}
    for weights in _fsdp2_groups_in(model):  # any that may be trained later has to be cast now
        if not weights.isdisjoint(given):
            chosen |= {weight for weight in weights if weight in given or weight.requires_grad}
    for script in _scripts_in(model):
        if not chosen.isdisjoint(script.parameters()):
            chosen.update(script.parameters())
    memories = set(filter(None, map(_memory_of, chosen)))
    return chosen | {param for param in model.parameters() if _memory_of(param) in memories}


def _fsdp2_groups_in(model: nn.Module) -> list[set[Tensor]]:
    groups = (group for module in model.modules() for group in fsdp2_groups(module))
    return [{weight for weight in fsdp2_weights(group) if weight.is_floating_point()} for group in groups]


def _scripts_in(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):
        return [module]
    return [script for child in module.children() for script in _scripts_in(child)]


def release_masters(model: nn.Module, unwanted: Collection[Master], widen: bool) -> None:
    """With `widen`, each weight takes its master's place."""
    for module in model.modules():
        if (hook := state_dict_hook(module)) is not None:
            hook.masters = {param: master for param, master in hook.masters.items() if master not in unwanted}
    for master in unwanted if widen else ():
        master.param.grad = None
        set_data(master.param, current_values(master))
