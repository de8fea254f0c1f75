"""Runs an element-wise op over lists of tensors: each row natively if it can be, else by the reference.

An op has slots (gradient, weight, ...), each filled by one list. Row i is the i-th tensor of every list.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex.kernels.backends import NATIVE_DTYPES, native_ops

Tensors = Sequence[Tensor]
# A tensor holds one value, or one for each row. The host never reads it, so it costs no synchronisation.
Scalar = float | Tensor


class Outcome(NamedTuple):
    """What a reference makes of one row."""

    written: Sequence[Tensor | None] = ()
    checked: Sequence[Tensor] = ()
    norms: Sequence[Tensor] = ()


class ListOp(NamedTuple):
    """The reference has the kernel's name, and takes the slots it reads, then the kernel's scalars."""

    reference: Callable[..., Outcome]
    reads: int  # the slots before this one
    writes: Sequence[int] = ()
    norms: int = 0


class _Call(NamedTuple):
    op: ListOp
    slots: Sequence[Tensors | None]
    scalars: Sequence[Scalar]
    flag: Tensor | None
    skip: Tensor | None

    @property
    def lists(self) -> list[Tensors]:
        return [tensors for tensors in self.slots if tensors is not None]

    @property
    def device(self) -> torch.device:
        return self.lists[0][0].device

    def select(self, rows: list[int]) -> _Call:
        slots = [None if tensors is None else [tensors[row] for row in rows] for tensors in self.slots]
        scalars = [torch.stack([s[row] for row in rows]) if _is_per_row(s) else s for s in self.scalars]  # type: ignore[index]
        return self._replace(slots=slots, scalars=scalars)


def apply(
    op: ListOp,
    slots: Sequence[Tensors | None],
    scalars: Sequence[Scalar] = (),
    *,
    flag: Tensor | None = None,
    skip: Tensor | None = None,
) -> Tensor:
    """Run `op`, unless `skip` is non-zero, and return its norms as [op.norms, rows]. None omits a slot."""
    call = _Call(op, slots, scalars, flag, skip)
    _check_call(call)
    if not call.lists[0]:
        return torch.zeros(op.norms, 0, dtype=torch.float32, device="cpu" if flag is None else flag.device)
    with torch.no_grad():
        return _run(call)


def check_rows(name: str, lists: Sequence[Tensors]) -> None:
    """Raise unless the tensors of each row are floating, strided, of one shape and on one device."""
    for index, row in enumerate(zip(*lists, strict=True)):
        for tensor in row:
            if tensor.layout != torch.strided:
                problem = f"has layout {tensor.layout}; make it dense first"
            elif tensor.dtype not in (*NATIVE_DTYPES, torch.float64):
                problem = f"has dtype {tensor.dtype}; use float16, bfloat16, float32 or float64"
            elif tensor.device != row[0].device:
                problem = f"is on {row[0].device} in one list and {tensor.device} in another; move one"
            elif tensor.shape != row[0].shape:
                problem = f"has shape {list(row[0].shape)} in one list and {list(tensor.shape)} in another"
            else:
                continue
            raise RuntimeError(f"{name}: tensor {index} {problem}.")


def _is_per_row(scalar: Scalar) -> bool:
    return isinstance(scalar, Tensor) and scalar.numel() != 1


def _check_call(call: _Call) -> None:
    name = call.op.reference.__name__
    lengths = [len(tensors) for tensors in call.lists]
    if len(set(lengths)) != 1:
        raise RuntimeError(f"{name}: the tensor lists must be equally long, but have lengths {lengths}.")
    if call.flag is not None and (call.flag.dtype != torch.int32 or call.flag.numel() != 1):
        raise RuntimeError(f"{name}: the flag must be a tensor of one int32, not {call.flag!r}.")
    for scalar in (*call.scalars, call.skip):
        if isinstance(scalar, Tensor) and scalar.numel() != 1 and scalar.shape != (lengths[0],):
            raise RuntimeError(
                f"{name}: expected one value, or one for each of {lengths[0]} tensors, "
                f"but got shape {list(scalar.shape)}."
            )


def _check_operands(call: _Call) -> None:
    name = call.op.reference.__name__
    check_rows(name, call.lists)
    for slot in call.op.writes:
        for index, tensor in enumerate(call.slots[slot] or ()):
            if tensor.numel() and any(
                n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise RuntimeError(f"{name}: output {index} is an expanded view; clone it first.")


def _run(call: _Call) -> Tensor:
    tensors = list(chain.from_iterable(call.lists))
    device, count = call.device, len(call.lists[0])
    ops = native_ops(device, tensors)
    if ops is not None:
        norms, declined = _run_native(ops, call, tensors)
        if not declined:
            return norms
    else:
        declined = range(count)

    # The kernel takes all rows or none, so nothing has been written yet.
    _check_operands(call)
    refused = set(declined)
    parts: dict[tuple[torch.device, bool], list[int]] = {}
    for row, tensor in enumerate(call.lists[0]):
        parts.setdefault((tensor.device, row in refused and tensor.device == device), []).append(row)
    columns: dict[int, Tensor] = {}
    for (_, by_reference), rows in parts.items():
        part = call.select(rows) if len(parts) > 1 else call
        norms = (_run_reference if by_reference else _run)(part)
        if len(parts) == 1:
            return norms
        columns.update(zip(rows, norms.to(device).unbind(1), strict=True))
    return torch.stack([columns[row] for row in range(count)], dim=1)


def _run_native(ops: Any, call: _Call, tensors: list[Tensor]) -> tuple[Tensor, Sequence[int]]:
    device, flag = call.device, call.flag
    scalars = [0.0 if call.skip is None else call.skip, *call.scalars]
    in_memory = {
        i: s.to(device, torch.float32).contiguous() for i, s in enumerate(scalars) if isinstance(s, Tensor)
    }
    if flag is not None and flag.device != device:
        flag = torch.zeros(1, dtype=torch.int32, device=device)
    norms, declined = ops.apply(
        call.op.reference.__name__,
        tensors,
        [slot for slot, filled in enumerate(call.slots) if filled is not None],
        [0.0 if i in in_memory else float(s) for i, s in enumerate(scalars)],
        list(in_memory.values()),
        list(in_memory),
        flag,
    )
    if not declined:
        written = [tensor for slot in call.op.writes for tensor in call.slots[slot] or ()]
        torch.autograd.graph.increment_version(written if flag is None else [*written, flag])
        if flag is not None and flag is not call.flag:
            _raise_flag(call.flag, flag[0] != 0)
    return norms, declined


def _raise_flag(flag: Tensor | None, condition: Tensor) -> None:
    if flag is not None:
        flag.masked_fill_(condition.to(flag.device), 1)


def _run_reference(call: _Call) -> Tensor:
    op, device = call.op, call.device
    skip = None if call.skip is None else call.skip.to(device).reshape(()) != 0
    scalars = [s.to(device).flatten() if isinstance(s, Tensor) else s for s in call.scalars]
    norms, finite = [], []
    for index in range(len(call.lists[0])):
        row = [None if tensors is None else tensors[index] for tensors in call.slots]
        dtype = (
            torch.float64 if any(t is not None and t.dtype == torch.float64 for t in row) else torch.float32
        )
        outcome = op.reference(
            *(None if tensor is None else tensor.to(dtype) for tensor in row[: op.reads]),
            *(s[index % len(s)].to(dtype) if isinstance(s, Tensor) else s for s in scalars),
        )
        if call.flag is not None:
            # Zero times inf or NaN is NaN, and this is several times faster than isfinite().all().
            finite += [(tensor * 0).sum() == 0 for tensor in outcome.checked]
        norms += outcome.norms
        for slot, value in zip(op.writes, outcome.written, strict=True):
            if (target := row[slot]) is not None and value is not None:
                target.copy_(value if skip is None else torch.where(skip, target, value))
    if finite:
        overflow = ~torch.stack(finite).all()
        _raise_flag(call.flag, overflow if skip is None else overflow & ~skip)
    if not norms:
        return torch.zeros(0, len(call.lists[0]), dtype=torch.float32, device=device)
    table = torch.stack(norms).view(-1, op.norms).T
    return table if skip is None else table.masked_fill(skip, 0)
