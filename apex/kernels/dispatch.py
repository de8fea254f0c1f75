"""Runs an op over lists of tensors: each row natively if it can be, else by the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from apex._tracing import is_tracing
from apex.kernels import backends, buckets, checks, shards
from apex.kernels.calls import Call, ListOp, Scalar, Tensors, beside, raise_flag


def apply(
    op: ListOp,
    slots: Sequence[Tensors | None],
    scalars: Sequence[Scalar] = (),
    *,
    flag: Tensor | None = None,
    skip: Tensor | None = None,
    take_edits: bool = False,
) -> Any:
    """Run `op`, unless `skip` is non-zero. Returns its norms, if any, as [norms, rows]. None omits a slot."""
    call = Call(op, slots, scalars, flag, skip, take_edits and slots[op.copy] is not None)
    lists = call.lists
    checks.check_arguments(op.reference.__name__, lists, (*scalars, skip), flag)
    if not lists[0]:
        return torch.zeros(op.norms, 0, dtype=torch.float32, device="cpu" if flag is None else flag.device)
    if not torch.is_grad_enabled():
        return _run(call)
    with torch.no_grad():
        return _run(call)


def _run(call: Call) -> Tensor | None:
    tensors: list[Tensor] = []
    filled = []
    for slot, column in enumerate(call.slots):
        if column is not None:
            tensors += column
            filled.append(slot)
    device = tensors[0].device
    declined = None
    if (ops := backends.native_ops(device, tensors)) is not None:
        norms, declined = _run_native(ops, call, tensors, filled)
        if not declined:
            return norms if call.op.norms else None
    elif shards.are_in(tensors) and not is_tracing():
        return _run_on_shards(call)

    # The kernel takes all rows or none, so nothing has been written yet.
    checks.check_rows(call.op.reference.__name__, call.lists)
    checks.check_writable(call.op.reference.__name__, call.written)
    devices = [tensor.device for tensor in call.lists[0]]
    refused = set(declined or range(len(devices)))
    return call.in_parts(
        (None if row in refused and where == device else where for row, where in enumerate(devices)),
        lambda where, part: _run_reference(part) if where is None else _run(part),
    )


def _run_on_shards(call: Call) -> Tensor | None:
    checks.check_rows(call.op.reference.__name__, call.lists)
    written = call.written
    models = written[: len(call.lists[0])] or call.lists[0]
    if call.op.norms and not written:
        models = list(map(shards.summed, models))
        call = call._replace(slots=[models])
    norms = _run(call.map(lambda tensors: shards.local(tensors, models)))
    increment_version(written)
    if norms is None:
        return None
    return torch.stack(shards.whole_norms(norms.unbind(1), models, call.op.norm_order), dim=1)


def _run_native(ops: Any, call: Call, tensors: list[Tensor], filled: list[int]) -> tuple[Tensor, list[int]]:
    op, _, scalars, flag, skip, take_edits = call
    first = tensors[0]
    numbers: list[Any] = [0.0 if skip is None else skip, *scalars]
    in_memory, positions = [], []
    for position, scalar in enumerate(numbers):
        if type(scalar) is float:
            continue
        if isinstance(scalar, Tensor):
            in_memory.append(beside(scalar, first).float())
            positions.append(position)
            scalar = 0
        numbers[position] = float(scalar)
    near = (
        flag if flag is None or flag.device == first.device else torch.zeros_like(flag, device=first.device)
    )
    norms, declined = backends.call(
        ops.apply, op.reference.__name__, tensors, filled, numbers, in_memory, positions, near, take_edits
    )
    if not declined:
        increment_version(call.written)
        if flag is not None and near is flag:
            increment_version(flag)
        elif flag is not None and near is not None:
            raise_flag(flag, near.any())
    return norms, declined


_run_reference = buckets.run
