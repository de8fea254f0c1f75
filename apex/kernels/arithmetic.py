"""Scaling, overflow checks and norms over lists of tensors.

Lists may be empty and may mix dtypes, devices and layouts. An output may be one of the inputs.
A `flag` is one int32, on any device. It is set to 1 when an input is not finite, and never cleared.
`skip` holds one value, or one for each tensor: where it is non-zero, nothing is done.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from apex.kernels import reference
from apex.kernels.calls import ListOp, Scalar, Tensors
from apex.kernels.dispatch import apply

_SCALE = ListOp(reference.scale, reads=1, writes=[1], watches=[0])
_AXPBY = {
    check: ListOp(reference.axpby, reads=2, writes=[2], watches=slots)
    for check, slots in ((0, [0]), (1, [1]), (-1, [0, 1]))
}
_TAKE_EDITS = ListOp(reference.take_edits, reads=1, writes=[0], weight=0, copy=1)
_SHOW_EDITS = ListOp(reference.show_edits, reads=3, writes=[0, 2])
_CHECK_FINITE = ListOp(reference.check_finite, reads=1, watches=[0])
_L2_NORM = ListOp(reference.l2_norm, reads=1, watches=[0], norms=1)
_MAX_NORM = ListOp(reference.max_norm, reads=1, norms=1, norm_order=math.inf)


def scale(
    src: Tensors, dst: Tensors, factor: Scalar, flag: Tensor | None = None, *, skip: Tensor | None = None
) -> None:
    """dst = src * factor."""
    apply(_SCALE, [src, dst], [factor], flag=flag, skip=skip)


def axpby(
    a: Scalar,
    x: Tensors,
    b: Scalar,
    y: Tensors,
    out: Tensors,
    flag: Tensor | None = None,
    check: int = -1,
) -> None:
    """out = a * x + b * y. `check` says what the flag watches: 0 for x, 1 for y, -1 for both."""
    if check not in _AXPBY:
        raise RuntimeError(f"axpby: the argument to check must be 0 (x), 1 (y) or -1 (both), not {check!r}.")
    apply(_AXPBY[check], [x, y, out], [a, b, check != 1, check != 0], flag=flag)


def take_edits(copies: Tensors, masters: Tensors) -> None:
    """Where a master does not round to its copy, the copy has been edited, and the master takes its value."""
    apply(_TAKE_EDITS, [masters, copies], take_edits=True)


def show_edits(copies: Tensors, masters: Tensors, seen: Tensors) -> None:
    """Round the masters into `seen`, and into the copies wherever those still equal `seen`, NaN included."""
    apply(_SHOW_EDITS, [copies, masters, seen])


def check_finite(tensors: Tensors, flag: Tensor) -> None:
    """Set the flag if any element is inf or NaN."""
    apply(_CHECK_FINITE, [tensors], flag=flag)


def l2_norms(
    tensors: Tensors, factor: Scalar = 1.0, flag: Tensor | None = None, *, skip: Tensor | None = None
) -> Tensor:
    """The L2 norm of each tensor times `factor`, as a vector on the first tensor's device."""
    return apply(_L2_NORM, [tensors], [factor], flag=flag, skip=skip)[0]


def max_norms(tensors: Tensors, factor: Scalar = 1.0) -> Tensor:
    """The largest magnitude in each tensor times `factor`, as a vector on the first tensor's device."""
    return apply(_MAX_NORM, [tensors], [factor])[0]


def total_norm(norms: Tensor) -> Tensor:
    """The L2 norm of several tensors together, given each one's."""
    return torch.linalg.vector_norm(norms)
