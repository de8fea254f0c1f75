"""Runs an element-wise op over lists of tensors: each row natively if it can be, else by the reference.

An op has slots (gradient, weight, ...), each filled by one list. Row i is the i-th tensor of every list.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex.kernels import checks
from apex.kernels.backends import native_ops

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
    def written(self) -> list[Tensor]:
        return [tensor for slot in self.op.writes for tensor in self.slots[slot] or ()]

    @property
    def device(self) -> torch.device:
        return self.lists[0][0].device

    def select(self, rows: list[int]) -> _Call:
        def pick(scalar: Any) -> Any:
            per_row = isinstance(scalar, Tensor) and scalar.numel() != 1
            return torch.stack([scalar[row] for row in rows]) if per_row else scalar

        slots = [None if tensors is None else [tensors[row] for row in rows] for tensors in self.slots]
        return _Call(self.op, slots, [pick(scalar) for scalar in self.scalars], self.flag, pick(self.skip))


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
    checks.check_arguments(op.reference.__name__, call.lists, [*scalars, skip], flag)
    if not call.lists[0]:
        return torch.zeros(op.norms, 0, dtype=torch.float32, device="cpu" if flag is None else flag.device)
    with torch.no_grad():
        return _run(call)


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
    checks.check_rows(call.op.reference.__name__, call.lists)
    checks.check_writable(call.op.reference.__name__, call.written)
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
        if call.op.norms:
            columns.update(zip(rows, norms.to(device).unbind(1), strict=True))
    if not call.op.norms:
        return torch.zeros(0, count, dtype=torch.float32, device=device)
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
        torch.autograd.graph.increment_version(call.written if flag is None else [*call.written, flag])
        if flag is not None and flag is not call.flag:
            _raise_flag(call.flag, flag[0] != 0)
    return norms, declined


def _raise_flag(flag: Tensor | None, condition: Tensor) -> None:
    if flag is not None:
        flag.masked_fill_(condition.to(flag.device), 1)


def _run_reference(call: _Call) -> Tensor:
    op, device, count = call.op, call.device, len(call.lists[0])
    skip = None if call.skip is None else (call.skip.to(device).flatten() != 0).expand(count)
    scalars = [s.to(device).flatten().expand(count) if isinstance(s, Tensor) else s for s in call.scalars]
    norms: list[Tensor] = []
    probes: list[Tensor] = []
    for index in range(count):
        row = [None if tensors is None else tensors[index] for tensors in call.slots]
        dtype = (
            torch.float64 if any(t is not None and t.dtype == torch.float64 for t in row) else torch.float32
        )
        outcome = op.reference(
            *(None if tensor is None else tensor.to(dtype) for tensor in row[: op.reads]),
            *(s[index].to(dtype) if isinstance(s, Tensor) else s for s in scalars),
        )
        if call.flag is not None:
            # Zero times inf or NaN is NaN, and this is several times faster than isfinite().all().
            probes += [(tensor * 0).sum() for tensor in outcome.checked]
        norms += outcome.norms
        for slot, value in zip(op.writes, outcome.written, strict=True):
            if (target := row[slot]) is not None and value is not None:
                target.copy_(value if skip is None else torch.where(skip[index], target, value))

    def by_row(values: list[Tensor]) -> Tensor:
        table = torch.stack(values).view(count, -1).T
        return table if skip is None else table.masked_fill(skip, 0)

    if probes:
        _raise_flag(call.flag, by_row(probes).sum() != 0)
    return by_row(norms) if norms else torch.zeros(0, count, dtype=torch.float32, device=device)
