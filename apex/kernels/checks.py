"""The errors of the list ops. All are raised before anything is written."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from apex.kernels.backends import NATIVE_DTYPES, native_ops
from apex.kernels.calls import is_per_row

Lists = Sequence[Sequence[Tensor]]

_FORMS = {(torch.strided, dtype) for dtype in (*NATIVE_DTYPES, torch.float64)}
_form, _place = attrgetter("layout", "dtype"), attrgetter("device", "shape")


def check_arguments(name: str, lists: Lists, scalars: Sequence[Any] = (), flag: Tensor | None = None) -> None:
    """Check all that needs no look at the listed tensors."""
    lengths = list(map(len, lists))
    if len(set(lengths)) != 1:
        raise RuntimeError(f"{name}: the tensor lists must be equally long, but have lengths {lengths}.")
    if flag is not None and (flag.dtype != torch.int32 or flag.numel() != 1):
        raise RuntimeError(f"{name}: the flag must be one int32, not {flag.numel()} of {flag.dtype}.")
    for scalar in scalars:
        if type(scalar) is not float and is_per_row(scalar) and scalar.shape != (lengths[0],):
            raise RuntimeError(
                f"{name}: expected one value, or one for each of {lengths[0]} tensors, "
                f"but got shape {list(scalar.shape)}."
            )


def check_rows(name: str, lists: Lists) -> None:
    """Check that the tensors of each row are floating, strided, of one shape and on one device."""
    places = [list(map(_place, tensors)) for tensors in lists]
    if places.count(places[0]) == len(places) and all(
        set(map(_form, tensors)) <= _FORMS for tensors in lists
    ):
        return
    for index, row in enumerate(zip(*lists, strict=True)):
        for tensor in row:
            if tensor.layout != torch.strided:
                problem = f"has layout {tensor.layout}; make it dense first"
            elif _form(tensor) not in _FORMS:
                problem = f"has dtype {tensor.dtype}; use float16, bfloat16, float32 or float64"
            elif tensor.device != row[0].device:
                problem = f"is on {row[0].device} in one list and {tensor.device} in another; use one device"
            elif tensor.shape != row[0].shape:
                problem = f"has shape {list(row[0].shape)} in one list and {list(tensor.shape)} in another"
            else:
                continue
            raise RuntimeError(f"{name}: tensor {index} {problem}.")


def check_writable(name: str, outputs: Sequence[Tensor]) -> None:
    for tensor in outputs:
        if tensor.is_contiguous():
            continue
        repeats = (
            size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if any(repeats):
            raise RuntimeError(
                f"{name}: an output is an expanded view, whose elements share memory; clone it."
            )


def check_lists(name: str, lists: Lists) -> None:
    """Check lists ahead of time, for work that takes several ops and must not stop half-way."""
    check_arguments(name, lists)
    tensors: list[Tensor] = []
    for column in lists:
        tensors += column
    if tensors:
        ops = native_ops(tensors[0].device, tensors)
        if ops is None or not ops.fits.default(tensors, len(lists)):
            check_rows(name, lists)
