"""Sends a norm to its kernel, or to standard ops wherever something has to see through it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from apex._autocast import users_dtype
from apex._torch import modes
from apex._torch.tracers import tensors_are_virtual
from apex._tracing import is_exporting, is_tracing
from apex.kernels import norms
from apex.kernels.backends import eager_ops
from apex.normalization.autograd import FusedNorm
from apex.normalization.standard import Shape, norm_in_dtype, standard_norm

# Up to here, an autograd node in Python costs more than the kernel saves over torch's float32 LayerNorm.
SMALL_ON_CPU = 32768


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
        return _route(x, shape, weight, bias, eps, centered, mixed, memory_efficient, follow_autocast)
    return standard_norm(x, shape, weight, bias, eps, centered, mixed)


def _route(
    x: Any, shape: Any, weight: Any, bias: Any, eps: float, centered: bool, mixed: bool,
    memory_efficient: bool, follow_autocast: bool,
) -> Tensor:  # fmt: skip
    # On small inputs this function is a good part of a call's cost, hence its flat style.
    if isinstance(shape, int):
        shape = (shape,)
    tracing = is_tracing()
    if tracing and any(isinstance(tensor, Proxy) for tensor in (x, weight, bias)):
        return _widened(x, shape, weight, bias, eps, centered, mixed)
    if follow_autocast:
        x, weight, bias = _autocast(x, weight, bias)
    if not tracing and not tensors_are_virtual():
        if type(x) is not Tensor:
            fused = _fused(x, shape, weight, bias, eps, centered, mixed, memory_efficient)
        else:
            # A mode such as amp's has nothing to do here, but would be asked at every look at a tensor.
            with modes.without_function_modes():
                fused = _fused(x, shape, weight, bias, eps, centered, mixed, memory_efficient)
        if fused is not None:
            return fused
    if not (torch.jit.is_tracing() or x.is_nested):
        norms.check_operands(x, weight, bias, shape)
        # On the CPU torch's own 16-bit LayerNorm rounds its statistics, and the sums of its gradients.
        if x.is_cpu and x.dtype in (torch.float16, torch.bfloat16) and not is_exporting():
            return _widened(x, shape, weight, bias, eps, centered, mixed)
    return standard_norm(x, shape, weight, bias, eps, centered, mixed)


def _widened(x: Any, shape: Shape, weight: Any, bias: Any, eps: float, centered: bool, mixed: bool) -> Tensor:
    y = norm_in_dtype(torch.promote_types(x.dtype, torch.float32), x, shape, weight, bias, eps, centered)
    return y.type_as(weight if mixed and weight is not None else x)


def _fused(
    x: Tensor, shape: Shape, weight: Any, bias: Any, eps: float, centered: bool, mixed: bool,
    memory_efficient: bool,
) -> Tensor | None:  # fmt: skip
    if x.is_nested:
        return None
    if centered and not memory_efficient and _is_small(x, weight, bias):
        try:
            return torch.layer_norm(x, shape, weight, bias, eps)
        except RuntimeError:
            norms.check_operands(x, weight, bias, shape)
            raise
    if (ops := eager_ops(x, weight, bias)) is None:
        return None
    norm = norms.Norm(shape, centered, eps, (weight if mixed and weight is not None else x).dtype)
    if torch.is_grad_enabled():
        return FusedNorm.apply(x, weight, bias, (ops, norm, memory_efficient))
    return norms.forward(ops, x, weight, bias, norm)[0]


def _is_small(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Not in 16 bits, where torch's kernel rounds its statistics."""
    return (
        x.is_cpu
        and x.dtype is torch.float32
        and x.numel() <= SMALL_ON_CPU
        and x.is_contiguous()
        and (weight is None or weight.dtype is torch.float32)
        and (bias is None or bias.dtype is torch.float32)
    )


def _autocast(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    tensors = [x, *parameters]
    if (dtype := users_dtype(x.device.type)) is None:
        return tensors
    return [
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    ]
