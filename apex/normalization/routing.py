"""Sends a norm to its kernel, or to standard ops wherever something has to see through it."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from apex._torch_private import tensors_are_virtual, without_function_modes
from apex._tracing import is_tracing
from apex.kernels import norms
from apex.normalization.autograd import FusedNorm, Settings
from apex.normalization.standard import Shape, norm_in_dtype, standard_norm


def normalize(
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    mixed: bool = False,
    memory_efficient: bool = False,
    follow_autocast: bool = False,
) -> Tensor:
    """LayerNorm if `centered`, else RMSNorm. With `mixed`, the output has the weight's dtype."""
    if not torch.jit.is_scripting():
        norm = norms.Norm((shape,) if isinstance(shape, int) else shape, weight, bias, centered)
        return _route(x, norm, eps, mixed, memory_efficient, follow_autocast)
    return standard_norm(x, shape, weight, bias, eps, centered, mixed)


def _route(
    x: Tensor, norm: norms.Norm, eps: float, mixed: bool, memory_efficient: bool, follow_autocast: bool
) -> Tensor:
    tracing = is_tracing()
    if tracing and any(isinstance(tensor, Proxy) for tensor in norm.operands(x)):
        wide = torch.promote_types(x.dtype, torch.float32)
        y: Any = norm_in_dtype(wide, x, norm.shape, norm.weight, norm.bias, eps, norm.centered)
        return y.type_as(norm.weight if mixed and norm.weight is not None else x)
    if follow_autocast:
        x, norm = _autocast(x, norm)
    if not tracing and not tensors_are_virtual():
        # A mode such as amp's has nothing to do here, but would be asked at every look at a tensor.
        with without_function_modes() if type(x) is Tensor else contextlib.nullcontext():
            if (y := _fused(x, norm, eps, mixed, memory_efficient)) is not None:
                return y
    return standard_norm(x, norm.shape, norm.weight, norm.bias, eps, norm.centered, mixed)


def _fused(x: Tensor, norm: norms.Norm, eps: float, mixed: bool, memory_efficient: bool) -> Tensor | None:
    if x.is_nested:
        return None
    norms.check_operands(x, norm)
    if (ops := norms.kernel_for(norm, x)) is None:
        return None
    dtype = (norm.weight if mixed and norm.weight is not None else x).dtype
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in norm.operands(x))):
        return norms.forward(ops, x, norm, eps, dtype)[0]
    settings = Settings(norm.shape, norm.centered, eps, dtype, memory_efficient)
    return FusedNorm.apply(x, norm.weight, norm.bias, ops, settings)


def _autocast(x: Tensor, norm: norms.Norm) -> tuple[Tensor, norms.Norm]:
    device_type = x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return x, norm
    dtype = torch.get_autocast_dtype(device_type)

    def cast(tensor: Any) -> Any:
        eligible = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    return cast(x), norms.Norm(norm.shape, cast(norm.weight), cast(norm.bias), norm.centered)
