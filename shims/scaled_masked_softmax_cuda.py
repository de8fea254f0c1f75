"""Megatron's masked softmax(scale * x), outside autograd."""

from torch import Tensor

from apex.kernels import softmax


def forward(x: Tensor, mask: Tensor, scale: float | Tensor) -> Tensor:
    """x is [batch, heads, queries, keys], and the mask [batch or 1, 1, queries, keys], where 1 hides a key.

    Hidden keys score -10000 after scaling, and a wholly hidden row gives zeros.
    """
    return softmax.forward(x, scale, mask)


def backward(dy: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    return softmax.backward(dy, y, scale)


def get_batch_per_block(queries: int, keys: int, batch: int, heads: int) -> int:
    """Megatron uses the kernels only for sizes that this divides, and they take any size."""
    return 1
