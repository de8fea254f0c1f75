"""Megatron's softmax(scale * x) of [batch, heads, queries, keys], outside autograd."""

from torch import Tensor

from apex.kernels import softmax


def forward(x: Tensor, scale: float | Tensor) -> Tensor:
    return softmax.forward(x, scale)


def backward(dy: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    return softmax.backward(dy, y, scale)
