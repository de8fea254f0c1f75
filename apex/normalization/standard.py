"""The norms in standard ops, written so that TorchScript compiles them."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from collections.abc import Sequence

    Shape = Sequence[int]
else:
    Shape = list[int]  # TorchScript knows no Sequence


def standard_norm(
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
        y = norm_in_dtype(torch.promote_types(dtype, torch.float32), x, shape, weight, bias, eps, centered)
    if mixed and weight is not None:
        return y.type_as(weight)
    return y.type_as(x)


def norm_in_dtype(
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
