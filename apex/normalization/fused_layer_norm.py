"""The norms as modules. Programs import the functions from here too."""

import numbers
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from apex.normalization.functions import (
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
    fused_layer_norm,
    fused_layer_norm_affine,
    fused_rms_norm,
    fused_rms_norm_affine,
    manual_rms_norm,
    mixed_dtype_fused_layer_norm_affine,
    mixed_dtype_fused_rms_norm_affine,
)
from apex.normalization.routing import normalize

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]


class _Norm(nn.Module):
    __constants__ = ["normalized_shape", "eps", "elementwise_affine", "memory_efficient"]
    if TYPE_CHECKING:  # TorchScript would hold the annotations against a norm without parameters
        _parameter_names: tuple[str, ...]
        weight: Tensor
        bias: Tensor

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes: Any = (
            [normalized_shape] if isinstance(normalized_shape, numbers.Integral) else normalized_shape
        )
        self.normalized_shape = torch.Size(sizes)
        self.eps = float(eps)
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name in self._parameter_names:
            values = torch.empty(self.normalized_shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if elementwise_affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if (bias := getattr(self, "bias", None)) is not None:
            nn.init.zeros_(bias)

    def extra_repr(self) -> str:
        return f"{tuple(self.normalized_shape)}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"

    def _normalize(
        self, x: Tensor, bias: Tensor | None, centered: bool, mixed: bool, follow_autocast: bool
    ) -> Tensor:
        return normalize(
            x,
            self.normalized_shape,
            self.weight,
            bias,
            self.eps,
            centered,
            mixed,
            self.memory_efficient,
            follow_autocast,
        )


class FusedLayerNorm(_Norm):
    """nn.LayerNorm for any pairing of dtypes. The output has the input's dtype, or CUDA autocast's."""

    _parameter_names = ("weight", "bias")

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, self.bias, centered=True, mixed=False, follow_autocast=input.is_cuda)


class FusedRMSNorm(_Norm):
    """x / sqrt(mean(x²) + eps) * weight. The output has a 16-bit weight's dtype, or else the input's.

    transformers uses this class as T5's norm. There a float32 residual stream, too large for float16, feeds
    16-bit layers. Hence the rule for the dtype, and autocast leaves the input alone.
    """

    _parameter_names = ("weight",)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not torch.jit.is_scripting():
            # An fx Proxy does not know its dtype.
            weight = next(self.parameters()) if isinstance(weight, Proxy) else weight
        narrow = False
        if weight is not None:
            narrow = weight.dtype in (torch.float16, torch.bfloat16)
        return self._normalize(input, None, centered=False, mixed=narrow, follow_autocast=False)


class _MixedNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        if "elementwise_affine" in kwargs:
            name = type(self).__name__
            warnings.warn(f"{name} always has a weight; leave out elementwise_affine.", stacklevel=2)
            if not kwargs["elementwise_affine"]:
                raise RuntimeError(
                    f"{name} needs a weight to take its dtype from; use {name.removeprefix('Mixed')}."
                )
        super().__init__(
            normalized_shape,
            eps,
            True,
            memory_efficient,
            device=kwargs.get("device"),
            dtype=kwargs.get("dtype"),
        )


class MixedFusedLayerNorm(_MixedNorm, FusedLayerNorm):
    """FusedLayerNorm whose output has the weight's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, self.bias, centered=True, mixed=True, follow_autocast=input.is_cuda)


class MixedFusedRMSNorm(_MixedNorm, FusedRMSNorm):
    """FusedRMSNorm whose output has the weight's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, None, centered=False, mixed=True, follow_autocast=input.is_cuda)
