"""Casting a model's weights, and keeping its `state_dict` in float32."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch_private
from apex._tracing import is_tracing
from apex.amp import wrap
from apex.amp.levels import HALF_DTYPES
from apex.amp.masters import Master, hand_out


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A module's own parameters and buffers, under each of their names."""
    slots = _torch_private.own_parameters(module), _torch_private.own_buffers(module)
    return ((name, t) for name, t in itertools.chain(*(slot.items() for slot in slots)) if t is not None)


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast a module's own floating parameters, gradients and buffers. The tensors keep their identity."""
    for _, tensor in own_tensors(module):
        if tensor.is_floating_point() and tensor.dtype is not dtype:
            grad = tensor.grad if tensor.is_leaf else None
            tensor.data = tensor.detach().to(dtype)
            if grad is not None:
                tensor.grad = grad.detach().to(dtype)
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast every module but the affine batch norms, in place."""
    for module in network.modules():
        if not (isinstance(module, _torch_private.BatchNorm) and module.affine):
            convert_module(module, dtype)
    return network


def cast_model(model: nn.Module, dtype: torch.dtype, keep_batchnorm_fp32: bool | None) -> None:
    if keep_batchnorm_fp32:
        convert_network(model, dtype)
    for module in model.modules():
        if not keep_batchnorm_fp32:
            convert_module(module, dtype)
        if dtype in HALF_DTYPES and state_dict_hook(module) is None and any(own_tensors(module)):
            hook = O2StateDictHook()
            nn.Module.register_state_dict_post_hook(module, hook)
            _torch_private.register_load_hook(module, hook.load)


def state_dict_hook(module: nn.Module) -> O2StateDictHook | None:
    return next((h for h in _torch_private.state_dict_hooks(module) if isinstance(h, O2StateDictHook)), None)


def masters_in(model: nn.Module) -> Iterator[Master]:
    for module in model.modules():
        if (hook := state_dict_hook(module)) is not None:
            yield from hook.masters.values()


class O2StateDictHook:
    """Saves a module's 16-bit tensors as float32, from their masters if they have any, and loads into those.

    torch's TorchScript ONNX exporter knows this class by its name.
    """

    def __init__(self) -> None:
        self.masters: dict[Tensor, Master] = {}

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
        with wrap.installed(False):
            for name, tensor in own_tensors(module):
                entry = state_dict.get(prefix + name)
                # With keep_vars=True the entry is the tensor itself, and tracers find weights by that.
                if entry is not tensor and isinstance(entry, Tensor) and entry.dtype in HALF_DTYPES:
                    state_dict[prefix + name] = self._in_float32(tensor, entry)

    def _in_float32(self, tensor: Tensor, entry: Tensor) -> Tensor:
        master = self.masters.get(tensor)
        if master is None or is_tracing():
            return entry.float()
        return hand_out(master).to(entry.device)

    def load(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, tensor in own_tensors(module):
            master, entry = self.masters.get(tensor), state_dict.get(prefix + name)
            if master is not None and isinstance(entry, Tensor) and entry.shape == master.weight.shape:
                with torch.no_grad():
                    master.weight.copy_(entry)
