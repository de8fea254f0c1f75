"""Sends a norm to its kernel, or to standard ops wherever something has to see through it."""

import contextlib
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from apex._torch_private import tensors_are_virtual, without_function_modes
from apex._tracing import is_tracing
from apex.kernels import norms

if TYPE_CHECKING:
    from collections.abc import Sequence

    Shape = Sequence[int]
else:
    Shape = list[int]  # TorchScript knows no Sequence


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
    """LayerNorm if `centered`, else RMSNorm. The output has the weight's dtype if `mixed`, else the input's."""
    if not torch.jit.is_scripting():
        norm = norms.Norm((shape,) if isinstance(shape, int) else shape, weight, bias, centered)
        return _route(x, norm, eps, mixed, memory_efficient, follow_autocast)
    return _standard(x, shape, weight, bias, eps, centered, mixed)


def _route(
    x: Tensor, norm: norms.Norm, eps: float, mixed: bool, memory_efficient: bool, follow_autocast: bool
) -> Tensor:
    tracing = is_tracing()
    if tracing and any(isinstance(tensor, Proxy) for tensor in norm.operands(x)):
        wide = torch.promote_types(x.dtype, torch.float32)
        y = _in_dtype(wide, x, norm.shape, norm.weight, norm.bias, eps, norm.centered)
        return y.type_as(norm.weight if mixed and norm.weight is not None else x)
    if follow_autocast:
        x, norm = _autocast(x, norm)
    if not tracing and not tensors_are_virtual():
        # A mode such as amp's has nothing to do here, but would be asked at every look at a tensor.
        with without_function_modes() if type(x) is Tensor else contextlib.nullcontext():
            if (y := _fused(x, norm, eps, mixed, memory_efficient)) is not None:
                return y
    return _standard(x, norm.shape, norm.weight, norm.bias, eps, norm.centered, mixed)


def _fused(x: Tensor, norm: norms.Norm, eps: float, mixed: bool, memory_efficient: bool) -> Tensor | None:
    if x.is_nested:
        return None
    norms.check_operands(x, norm)
    if (ops := norms.kernel_for(norm, x)) is None:
        return None
    dtype = (norm.weight if mixed and norm.weight is not None else x).dtype
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in norm.operands(x))):
        return norms.forward(ops, x, norm, eps, dtype)[0]
    from_output = memory_efficient and _output_is_invertible(norm, dtype, x.dtype)
    return _FusedNorm.apply(
        x, norm.weight, norm.bias, (ops, norm.shape, norm.centered, eps, dtype, from_output)
    )


def _autocast(x: Tensor, norm: norms.Norm) -> tuple[Tensor, norms.Norm]:
    device_type = x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return x, norm
    dtype = torch.get_autocast_dtype(device_type)

    def cast(tensor: Any) -> Any:
        eligible = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    return cast(x), norms.Norm(norm.shape, cast(norm.weight), cast(norm.bias), norm.centered)


def _standard(
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    mixed: bool,
) -> Tensor:
    dtype = x.dtype
    uniform = True
    for parameter in [weight, bias]:
        if parameter is not None:
            uniform = uniform and parameter.dtype == x.dtype
            dtype = torch.promote_types(dtype, parameter.dtype)
    if centered and uniform:
        y = F.layer_norm(x, shape, weight, bias, eps)
    else:
        y = _in_dtype(torch.promote_types(dtype, torch.float32), x, shape, weight, bias, eps, centered)
    if mixed and weight is not None:
        return y.type_as(weight)
    return y.type_as(x)


def _in_dtype(
    dtype: torch.dtype,
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
) -> Tensor:
    x = x.to(dtype)
    if weight is not None:
        weight = weight.to(dtype)
    if centered:
        return F.layer_norm(x, shape, weight, None if bias is None else bias.to(dtype), eps)
    # Spelled out, because the TorchScript ONNX exporter has no rule for F.rms_norm.
    dims = [-1 - index for index in range(len(shape))]
    y = x * torch.rsqrt(x.pow(2).mean(dims, keepdim=True) + eps)
    return y if weight is None else y * weight


def _output_is_invertible(norm: norms.Norm, dtype: torch.dtype, input_dtype: torch.dtype) -> bool:
    """Whether (y - bias) / weight gives the normalized input back as exactly as the input's dtype holds it."""
    limits = torch.finfo(dtype)
    if limits.eps > torch.finfo(input_dtype).eps:
        return False
    if norm.weight is None:
        return norm.bias is None
    if norm.weight.is_cuda and torch.cuda.is_current_stream_capturing():
        return False  # the answer would have to come back from the device
    size = norm.weight.detach().abs()
    safe = (size >= 256 * limits.tiny) & (size <= limits.max / (size.numel() ** 0.5 + 1))
    return bool((safe if norm.bias is None else safe & (norm.bias.abs() <= size)).all())


def _has_memory(tensor: Tensor) -> bool:
    """False for the stand-ins that a batched backward pass uses as gradients."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: tuple) -> Tensor:
        ops, shape, centered, eps, dtype, from_output = settings
        y, statistics = norms.forward(ops, x, norms.Norm(shape, weight, bias, centered), eps, dtype)
        ctx.save_for_backward(y if from_output else x, statistics, weight, bias)
        ctx.settings = shape, centered, eps, x.dtype, from_output
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        shape, centered, eps, input_dtype, from_output = ctx.settings
        saved, statistics, weight, bias = ctx.saved_tensors
        needed = ctx.needs_input_grad
        if torch.is_grad_enabled():
            if from_output:
                raise RuntimeError("A second derivative needs the norm's input: set memory_efficient=False.")
            # Views, so that hooks on the tensors themselves do not fire for this inner pass.
            x, weight, bias = (None if t is None else t.view_as(t) for t in (saved, weight, bias))
            assert x is not None
            y = _in_dtype(torch.float32, x, shape, weight, bias, eps, centered)
            inputs = [t for t, need in zip((x, weight, bias), needed, strict=False) if need and t is not None]
            grads = iter(torch.autograd.grad(y, inputs, dy.float(), create_graph=True))
            return tuple(next(grads) if need else None for need in needed)
        norm = norms.Norm(shape, weight, bias, centered)
        ops = norms.kernel_for(norm, dy, saved) if not is_tracing() and _has_memory(dy) else None
        return *norms.backward(
            ops,
            dy,
            saved,
            statistics,
            norm,
            input_dtype,
            saved_is_output=from_output,
            parameter_grads=needed[1] or needed[2],
        ), None
