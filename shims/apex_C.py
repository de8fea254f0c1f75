"""Packing tensors into one flat tensor and back, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["flatten", "unflatten"]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The elements of all the tensors, in order, as one 1-D tensor."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views of `flat` with the shapes of `tensors`."""
    needed = sum(tensor.numel() for tensor in tensors)
    if flat.dim() != 1 or flat.numel() < needed:
        raise RuntimeError(f"unflatten needs a 1-D tensor of {needed} elements, not {tuple(flat.shape)}.")
    views, start = [], 0
    for tensor in tensors:
        views.append(flat.narrow(0, start, tensor.numel()).view(tensor.shape))
        start += tensor.numel()
    return views
