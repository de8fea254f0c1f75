"""Casting a model to float16, and copying between it and float32 master weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex._nested import cast_floats
from apex._torch.modules import BatchNorm
from apex.amp.model import convert, is_affine_batch_norm, own_tensors

clip_grad_norm = torch.nn.utils.clip_grad_norm_


class tofp16(nn.Module):
    """Casts its floating input to float16."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return input.half() if input.is_floating_point() else input
        return cast_floats(input, torch.float16)


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast a module's own floating parameters, gradients and buffers. The tensors keep their identity."""
    convert(module, dtype, [tensor for _, tensor in own_tensors(module)])


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast every module but the affine batch norms, in place."""
    for module in network.modules():
        if not is_affine_batch_norm(module):
            convert_module(module, dtype)
    return network


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Cast the affine batch norms back to float32, in place."""
    for layer in module.modules():
        if isinstance(layer, BatchNorm) and layer.affine:
            layer.float()
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    """The network in float16, but for its affine batch norms, behind a cast of its input."""
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


class FP16Model(nn.Module):
    """The network in float16, but for its affine batch norms, with its floating inputs cast."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = cast_floats((inputs, kwargs), torch.float16)
        return self.network(*inputs, **kwargs)


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    """The trainable parameters, and float32 copies for the optimizer: one flat tensor with `flat_master`."""
    model_params: list[Tensor] = [param for param in model.parameters() if param.requires_grad]
    copies = [param.detach().to(torch.float32, copy=True) for param in model_params]
    if not flat_master:
        return model_params, [nn.Parameter(copy) for copy in copies]
    master = nn.Parameter(_flat(copies))
    master.grad = torch.zeros_like(master)
    return model_params, [master]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    """Copy the gradients as they are, scaled or not. In a flat master, a missing one counts as zeros."""
    params, masters = _paired(model_params, master_params, flat_master)
    if flat_master:
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in params]
        _set_grad(masters[0], _flat(grads))
    else:
        for param, master in zip(params, masters, strict=True):
            _set_grad(master, param.grad)


def _set_grad(master: Tensor, grad: Tensor | None) -> None:
    if grad is None:
        master.grad = None
    elif master.grad is None or grad.is_sparse:
        master.grad = grad.to(master.device, master.dtype, copy=True)
    else:
        master.grad.copy_(grad)


def master_params_to_model_params(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    """Copy the masters into the model."""
    params, masters = _paired(model_params, master_params, flat_master)
    if flat_master:
        masters = masters[0].detach().split([param.numel() for param in params])
    for param, master in zip(params, masters, strict=True):
        param.data.copy_(master.detach().view_as(param))


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.to_dense().reshape(-1) for tensor in tensors])


def _paired(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat: bool
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    params, masters = list(model_params), list(master_params)
    shapes = [(sum(param.numel() for param in params),)] if flat else [param.shape for param in params]
    if shapes != [master.shape for master in masters]:
        raise ValueError(
            "The masters' shapes do not fit the model's parameters. Pass both lists from prep_param_lists, "
            f"with the same flat_master (here {flat})."
        )
    return params, masters


def to_python_float(t: Any) -> Any:
    """The number in a one-element tensor or sequence."""
    return t.item() if hasattr(t, "item") else t[0]
