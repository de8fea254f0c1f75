"""Adds a linear layer's weight gradient to a buffer, with no tensor in between. Any device, built or not."""

import torch
from torch import Tensor

from apex._tracing import is_tracing

__all__ = ["wgrad_gemm_accum_fp16", "wgrad_gemm_accum_fp32"]

_HALVES = (torch.float16, torch.bfloat16)


def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """float32 `d_weight` += d_outputᵀ · input. The product of 16-bit operands is never rounded to 16 bits."""
    if d_weight.dtype != torch.float32:
        raise RuntimeError(f"d_weight must be float32, not {d_weight.dtype}. Use wgrad_gemm_accum_fp16.")
    _accumulate(input, d_output, d_weight)


def wgrad_gemm_accum_fp16(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """`d_weight` += d_outputᵀ · input, where all are float16 or all bfloat16."""
    if d_weight.dtype not in _HALVES or not input.dtype == d_output.dtype == d_weight.dtype:
        raise RuntimeError(
            f"All must be float16 or all bfloat16, not {input.dtype}, {d_output.dtype} and {d_weight.dtype}. "
            "For a float32 d_weight, use wgrad_gemm_accum_fp32."
        )
    _accumulate(input, d_output, d_weight)


@torch.no_grad()
def _accumulate(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    x, dy = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (input, d_output))
    if x.shape[0] != dy.shape[0] or d_weight.shape != (dy.shape[1], x.shape[1]):
        raise RuntimeError(
            "Expected input [..., in], d_output [..., out] and d_weight [out, in], "
            f"not {list(input.shape)}, {list(d_output.shape)} and {list(d_weight.shape)}."
        )
    if d_weight.dtype != x.dtype == dy.dtype and _has_widening_product(x):
        torch.addmm(d_weight, dy.T, x, out_dtype=torch.float32, out=d_weight)
    else:
        d_weight.addmm_(dy.T.to(d_weight.dtype), x.to(d_weight.dtype))


def _has_widening_product(x: Tensor) -> bool:
    """Whether cuBLAS multiplies such operands into float32, at the speed of a 16-bit product."""
    if not x.is_cuda or x.dtype not in _HALVES or not x.numel() or torch.version.hip or is_tracing():
        return False
    return x.dtype == torch.float16 or torch.cuda.get_device_capability(x.device) >= (8, 0)
