"""Megatron's scaled softmaxes against torch's: 32 x 1024 x 1024 in bfloat16, forward and backward."""

import functools
from typing import Any

import torch
from bandwidth import Contest, layer_contest, parse_options, report
from torch import Tensor

import scaled_masked_softmax_cuda
import scaled_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda

HEADS, LENGTH, SCALE = 32, 1024, 0.125
MODULES = {
    "Causal": scaled_upper_triang_masked_softmax_cuda,
    "Masked": scaled_masked_softmax_cuda,
    "Plain": scaled_softmax_cuda,
}


class Softmax(torch.autograd.Function):
    """As a client wraps the modules."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, module: Any, masks: list[Tensor]) -> Tensor:
        ctx.module = module
        ctx.save_for_backward(y := module.forward(x, *masks, SCALE))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.module.backward(dy, *ctx.saved_tensors, SCALE), None, None


def contest(kind: str, device: str, multiple: float) -> Contest:
    heads = max(int(HEADS * multiple), 1)
    shape = (heads, LENGTH, LENGTH) if kind == "Causal" else (1, heads, LENGTH, LENGTH)
    x = torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
    dy, future = torch.randn_like(x), torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    masks = [future[None, None]] if kind == "Masked" else []

    def peer(x: Tensor) -> Tensor:
        return (x * SCALE if kind == "Plain" else (x * SCALE).masked_fill(future, -torch.inf)).softmax(-1)

    def ours(x: Tensor) -> Tensor:
        return Softmax.apply(x, MODULES[kind], masks)

    reads = 1.5 if kind == "Causal" else 3  # of x, y and dy; it writes y and dx
    return layer_contest((ours, [x], dy), (peer, [x], dy), int((reads + 2) * x.nbytes))


if __name__ == "__main__":
    options = parse_options(__doc__)
    contests = {
        f"{kind} softmax, bfloat16": functools.partial(contest, kind, options.device) for kind in MODULES
    }
    report(contests, options)
