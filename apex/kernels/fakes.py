"""The shapes and dtypes that the layers' compiled ops return, for torch's fake tensors."""

import functools
import math
from typing import Any

import torch
from torch import Tensor


def _statistics(like: Tensor, rows: int) -> Tensor:
    return like.new_empty(2, rows, dtype=torch.float32)


def _norm_forward(
    x: Tensor, shape: Any, weight: Any, bias: Any, eps: float, centered: bool, dtype: Any
) -> Any:
    return x.new_empty(x.shape, dtype=dtype), _statistics(x, math.prod(x.shape[: -len(shape)]))


def _norm_backward(
    dy: Tensor, saved: Tensor, statistics: Tensor, dims: int, weight: Any, bias: Any, centered: bool,
    dtype: Any, saved_is_output: bool, parameter_grads: bool,
) -> Any:  # fmt: skip
    grads = (p.new_empty(p.shape) if p is not None and parameter_grads else None for p in (weight, bias))
    return dy.new_empty(dy.shape, dtype=dtype), *grads


_FAKES = {
    "norm_forward": _norm_forward,
    "norm_backward": _norm_backward,
    "softmax_forward": lambda x, *_: x.new_empty(x.shape),
    "softmax_backward": lambda dy, *_: dy.new_empty(dy.shape),
    "cross_entropy_forward": lambda x, *_: (
        x.new_empty(x.shape[0], dtype=torch.float32),
        _statistics(x, x.shape[0]),
    ),
    "cross_entropy_backward": lambda _dlosses, x, *_: x.new_empty(x.shape),
}


@functools.cache
def register(namespace: str) -> torch.library.Library:
    """The registrations last as long as the returned library, which the cache keeps."""
    library = torch.library.Library(namespace, "IMPL")
    for name, fake in _FAKES.items():
        library.impl(name, fake, "Meta")
    for name in (*_FAKES, "apply", "fits"):
        # They run outside autograd, whose default handler would look at every tensor.
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return library
