"""Versions, storages and shards of tensors."""

from __future__ import annotations

import functools
import operator
import sys
from typing import Any

import torch
from torch import Tensor

from apex._torch import _C, exists, renamed

__getattr__ = renamed(
    __name__,
    shares_memory="torch._C._is_alias_of",
    storage_address="torch._C._storage_address",
    is_marked="torch._C._is_cow_tensor",
    accelerator_stream="torch._C._accelerator_getStream",
    lazy_clone="torch._lazy_clone",
)
version = operator.attrgetter("_version")


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use this storage; the Python object itself holds the one other reference."""
    return _C._storage_Use_Count(storage._cdata) - 1


@functools.cache
def can_mark() -> bool:
    return exists("torch._lazy_clone") and exists("torch._C._is_cow_tensor")


def has_other_owner(tensor: Any) -> bool:
    """Whether native code, such as DLPack's, holds this very tensor."""
    return tensor._use_count() > 1


def allow_foreach(tensor_type: type) -> None:
    """Add a subclass to those for which torch.optim picks its batched code, as DTensor does."""
    getattr(sys.modules["torch.optim.optimizer"], "_foreach_supported_types", []).append(tensor_type)


def is_dtensor(tensor_or_type: Any) -> bool:
    return hasattr(tensor_or_type, "_local_tensor")


def local_shard(tensor: Tensor) -> Tensor:
    """The part of a DTensor that this rank holds; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def set_data(tensor: Any, values: Any) -> None:
    """`tensor.data = values`, which by itself leaves a DTensor its old shard."""
    tensor.data = values
    if is_dtensor(tensor):
        tensor._local_tensor, tensor._spec = values._local_tensor, values._spec
