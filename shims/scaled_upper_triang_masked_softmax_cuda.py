"""Megatron's causal softmax(scale * x) of [batch, length, length], outside autograd."""

from torch import Tensor

from apex.kernels import softmax


def forward(x: Tensor, scale: float | Tensor) -> Tensor:
    """Row i sees keys 0 to i, and the others get exactly 0."""
    return softmax.forward(x, scale, causal=True)


def backward(dy: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    return softmax.backward(dy, y, scale, causal=True)
