"""The norms as functions. Under autocast, their operands go down to its dtype."""

import torch
from torch import Tensor

from apex.kernels.autograd import TraceableFunction
from apex.normalization.routing import normalize
from apex.normalization.standard import Shape


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return fused_layer_norm_affine(input, None, None, normalized_shape, eps, memory_efficient)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return fused_rms_norm_affine(input, None, normalized_shape, eps, memory_efficient)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(
        input,
        normalized_shape,
        weight,
        bias,
        eps,
        centered=True,
        memory_efficient=memory_efficient,
        follow_autocast=True,
    )


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(
        input,
        normalized_shape,
        weight,
        None,
        eps,
        centered=False,
        memory_efficient=memory_efficient,
        follow_autocast=True,
    )


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """The output has the weight's dtype."""
    return normalize(
        input, normalized_shape, weight, bias, eps, True, True, memory_efficient, follow_autocast=True
    )


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """The output has the weight's dtype."""
    return normalize(
        input, normalized_shape, weight, None, eps, False, True, memory_efficient, follow_autocast=True
    )


def manual_rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float) -> Tensor:
    """RMSNorm in standard ops, rounded to a 16-bit weight's dtype before the product with it."""
    dims = [-1 - index for index in range(len(normalized_shape))]
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    y = wide * torch.rsqrt(wide.pow(2).mean(dims, keepdim=True) + eps)
    if weight is None:
        return y
    return weight * (y.type_as(weight) if weight.element_size() == 2 else y)


class FusedLayerNormFunction(TraceableFunction):
    @staticmethod
    def apply(input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return normalize(input, normalized_shape, None, None, eps, True, memory_efficient=memory_efficient)


class FusedRMSNormFunction(TraceableFunction):
    @staticmethod
    def apply(input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return normalize(input, normalized_shape, None, None, eps, False, memory_efficient=memory_efficient)


class FusedLayerNormAffineFunction(TraceableFunction):
    _mixed = False

    @classmethod
    def apply(
        cls,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return normalize(input, normalized_shape, weight, bias, eps, True, cls._mixed, memory_efficient)


class FusedRMSNormAffineFunction(TraceableFunction):
    _mixed = False

    @classmethod
    def apply(
        cls,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return normalize(input, normalized_shape, weight, None, eps, False, cls._mixed, memory_efficient)


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    _mixed = True


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    _mixed = True
