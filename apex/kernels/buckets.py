"""Runs a list op's reference on flat buckets of rows, so that launches do not grow with the rows' number."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from apex.kernels import reference
from apex.kernels.backends import are_plain
from apex.kernels.calls import Call, Tensors, beside, is_per_row, raise_flag

# In elements. An update holds about ten temporaries of a bucket's size, so an eighth of the list costs
# about the one spare copy that a foreach optimizer takes. On the CPU a bucket should stay in the cache.
_SMALLEST_BUCKET, _LARGEST_BUCKET, _BUCKETS = 1 << 18, 1 << 23, 8


def run(call: Call) -> Tensor | None:
    """The rows have been checked, and are on one device."""
    first = call.lists[0]
    scalars = [beside(scalar, first[0]) for scalar in call.scalars]
    skip = None if call.skip is None else beside(call.skip, first[0]).flatten().bool()
    call = call._replace(scalars=scalars, skip=skip)
    if not are_plain(chain.from_iterable(call.lists)):
        # A traced tensor, or one of a subclass, cannot be joined with another.
        return call.in_parts(range(len(first)), lambda _, row: _run_opaque(row))
    dtypes = zip(*([tensor.dtype for tensor in tensors] for tensors in call.lists), strict=True)
    return call.in_parts(
        (key if tensor.numel() else None for key, tensor in zip(dtypes, first, strict=True)),
        lambda key, part: _run_alike(part) if key else _run_empty(part),
    )


def _run_empty(call: Call) -> Tensor | None:
    return call.no_norms() if call.op.norms else None


def _run_opaque(row: Call) -> Tensor | None:
    if not row.lists[0][0].numel():
        return _run_empty(row)
    _watch(row, one_by_one=True)
    return _run_bucket(row)


def _run_alike(call: Call) -> Tensor | None:
    """All rows have the same dtypes."""
    sizes, on_cpu = [tensor.numel() for tensor in call.lists[0]], call.lists[0][0].is_cpu
    _watch(call, one_by_one=on_cpu and sum(sizes) > _SMALLEST_BUCKET)  # the CPU's max norm is 20 times slower
    if not (call.op.writes or call.op.norms) or _scale_in_place(call):
        return None
    call = _in_memory_order(call)
    share = 0 if on_cpu else sum(sizes) // _BUCKETS
    limit = min(max(share, _SMALLEST_BUCKET), _LARGEST_BUCKET)
    return call.in_parts(_bucket_numbers(sizes, limit), lambda _, part: _run_in_pieces(part, limit))


def _watch(call: Call, one_by_one: bool) -> None:
    if call.flag is None:
        return
    for slot in call.op.watches:
        tensors = list(call.slots[slot] or ())
        probes = [t.mul(0).sum() for t in tensors] if one_by_one else torch._foreach_norm(tensors, math.inf)
        spoilt = torch.stack(probes) * 0  # NaN unless finite
        raise_flag(call.flag, (spoilt if call.skip is None else spoilt.masked_fill(call.skip, 0)).any())


def _scale_in_place(call: Call) -> bool:
    """Unscaling and copying, which run every step under any optimizer, mostly need no temporary."""
    if call.op.reference is not reference.scale or call.skip is not None or is_per_row(call.scalars[0]):
        return False
    (src, dst), factor = map(list, call.lists), call.scalars[0]
    only_copies = reference.is_exactly(factor, 1)
    converts = src[0].dtype != dst[0].dtype
    if converts:
        fits = only_copies or dst[0].itemsize >= max(src[0].itemsize, 4)  # or it would round twice
    else:
        fits = dst[0].itemsize >= 4 and all(a is b for a, b in zip(src, dst, strict=True))
    if fits and converts:
        torch._foreach_copy_(dst, src)
    if fits and not only_copies:
        torch._foreach_mul_(dst, _scalar_as(factor, dst[0].dtype))
    return fits


def _in_memory_order(call: Call) -> Call:
    """Channels-last tensors and the like become contiguous views, which flatten without a launch."""
    orders = [
        None if tensor.is_contiguous() else sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        for tensor in call.lists[0]
    ]
    return call.map(
        lambda tensors: [t.permute(order) if order else t for t, order in zip(tensors, orders, strict=True)]
    )


def _bucket_numbers(sizes: list[int], limit: int) -> Iterator[int]:
    number = filled = 0
    for size in sizes:
        if filled + size > limit:
            number, filled = number + 1, 0
        filled += size
        yield number


def _run_in_pieces(call: Call, limit: int) -> Tensor | None:
    row = [tensors[0] for tensors in call.lists]
    if row[0].numel() <= limit or not _can_be_cut(row):
        return _run_bucket(call)
    cut = call.map(lambda tensors: tensors[0].view(-1).split(limit))
    norms = cut.in_parts(range(len(cut.lists[0])), lambda _, piece: _run_bucket(piece))
    return None if norms is None else torch.linalg.vector_norm(norms, call.op.norm_order, 1, keepdim=True)


def _can_be_cut(row: list[Tensor]) -> bool:
    """Not if tensors overlap askew: one piece would overwrite what the next has yet to read."""
    spans = sorted({(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in row})
    apart = all(before[1] <= after[0] for before, after in zip(spans, spans[1:], strict=False))
    return apart and all(tensor.is_contiguous() for tensor in row)


def _run_bucket(call: Call) -> Tensor | None:
    op, first = call.op, call.lists[0]
    lists = {slot: tensors for slot, tensors in enumerate(call.slots) if tensors is not None}
    wide = any(tensors[0].dtype == torch.float64 for tensors in lists.values())
    dtype = torch.float64 if wide else torch.float32
    sizes = [tensor.numel() for tensor in first]

    def spread(scalar: Any, dtype: torch.dtype) -> Any:
        if not is_per_row(scalar):
            return _scalar_as(scalar, dtype)
        return torch.cat([value.expand(size) for value, size in zip(scalar.to(dtype), sizes, strict=True)])

    needed = {*range(op.reads), *[op.copy] * call.take_edits, *(() if call.skip is None else op.writes)}
    old = _gather({slot: tensors for slot, tensors in lists.items() if slot in needed}, dtype)
    operands = [old.get(slot) for slot in range(op.reads)]
    if call.take_edits:
        operands[op.weight] = reference.edited(old[op.weight], old[op.copy], lists[op.copy][0].dtype)
    results: Any = op.reference(*operands, *(spread(scalar, dtype) for scalar in call.scalars))

    norms = [_norms(values, sizes, op.norm_order) for values in results[len(op.writes) :]]
    new = {slot: values for slot, values in zip(op.writes, results, strict=False) if slot in lists}
    if call.skip is not None:
        skip = spread(call.skip, torch.bool)
        new = {slot: old[slot].where(skip, values) for slot, values in new.items()}
    _scatter([(lists[slot], values) for slot, values in new.items()])
    if not norms:
        return None
    table = torch.stack([*chain.from_iterable(norms)]).view(op.norms, -1).to(dtype)
    return table if call.skip is None else table.masked_fill(call.skip, 0)


def _scalar_as(scalar: Any, dtype: torch.dtype) -> Any:
    return scalar.reshape(()).to(dtype) if isinstance(scalar, Tensor) else scalar


def _gather(lists: dict[int, Tensors], dtype: torch.dtype) -> dict[int, Tensor]:
    """Each list as one tensor of `dtype`, with one concatenation for all the lists that share a dtype."""
    by_dtype: dict[torch.dtype, list[int]] = {}
    for slot, tensors in lists.items():
        by_dtype.setdefault(tensors[0].dtype, []).append(slot)
    if len(tensors) == 1:
        return {slot: tensors[0].to(dtype) for slot, tensors in lists.items()}
    flats: dict[int, Tensor] = {}
    for slots in by_dtype.values():
        joined = torch.ops.aten.flatten_dense_tensors([tensor for slot in slots for tensor in lists[slot]])
        flats.update(zip(slots, joined.to(dtype).chunk(len(slots)), strict=True))
    return flats


def _scatter(writes: Sequence[tuple[Tensors, Tensor]]) -> None:
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for tensors, values in writes:
        if len(tensors) == 1:
            tensors[0].copy_(values)
        else:
            targets, sources = by_dtype.setdefault(tensors[0].dtype, ([], []))
            targets += tensors
            sources += torch.ops.aten.unflatten_dense_tensors(values, tensors)
    for targets, sources in by_dtype.values():
        torch._foreach_copy_(targets, sources)


def _norms(values: Tensor, sizes: list[int], order: float) -> Sequence[Tensor]:
    # On the CPU, torch's norms add in sequence and lose digits in float32, whereas sum() adds pairwise.
    if len(sizes) == 1:
        return [values.square().sum().sqrt() if order == 2 else values.abs().max()]
    return torch._foreach_norm(values.split(sizes), order, torch.float64 if values.is_cpu else None)
