"""An element-wise op over lists of tensors, and one call of it.

An op has slots (gradient, weight, ...), each filled by one list. Row i is the i-th tensor of every list.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
# A tensor holds one value, or one for each row. The host never waits for it.
Scalar = float | Tensor


class ListOp(NamedTuple):
    """The reference has the kernel's name, and takes the slots it reads, then the kernel's scalars.

    It returns the values of the slots that it writes, and then those whose norms are wanted.
    """

    reference: Callable[..., Sequence[Tensor | None]]
    reads: int  # the slots before this one
    writes: Sequence[int] = ()
    watches: Sequence[int] = ()  # the slots in which inf or NaN sets the flag
    norms: int = 0
    norm_order: float = 2
    weight: int = -1  # the slot that can take edits,
    copy: int = -1  # and the one that they come from


class Call(NamedTuple):
    op: ListOp
    slots: Sequence[Tensors | None]
    scalars: Sequence[Scalar]
    flag: Tensor | None
    skip: Tensor | None
    take_edits: bool

    @property
    def lists(self) -> list[Tensors]:
        return [tensors for tensors in self.slots if tensors is not None]

    @property
    def written(self) -> list[Tensor]:
        written: list[Tensor] = []
        for slot in self.op.writes:
            written += self.slots[slot] or ()
        return written

    def no_norms(self) -> Tensor:
        first = self.lists[0]
        return torch.zeros(self.op.norms, len(first), dtype=torch.float32, device=first[0].device)

    def map(self, function: Callable[[Tensors], Tensors]) -> Call:
        return self._replace(slots=[None if tensors is None else function(tensors) for tensors in self.slots])

    def select(self, rows: list[int]) -> Call:
        def pick(scalar: Any) -> Any:
            return torch.stack([scalar[row] for row in rows]) if is_per_row(scalar) else scalar

        part = self.map(lambda tensors: [tensors[row] for row in rows])
        return part._replace(scalars=[pick(scalar) for scalar in self.scalars], skip=pick(self.skip))

    def in_parts(self, keys: Iterable[Hashable], run: Callable[[Any, Call], Tensor | None]) -> Tensor | None:
        """Call `run(key, part)` on the rows that share each key, and put their norms back in order."""
        parts: dict[Hashable, list[int]] = {}
        for row, key in enumerate(keys):
            parts.setdefault(key, []).append(row)
        if len(parts) == 1:
            return run(key, self)
        device = self.lists[0][0].device
        columns: dict[int, Tensor] = {}
        for key, rows in parts.items():
            if (norms := run(key, self.select(rows))) is not None:
                columns.update(zip(rows, norms.to(device).unbind(1), strict=True))
        return torch.stack([columns[row] for row in range(len(columns))], dim=1) if columns else None


def is_per_row(scalar: object) -> bool:
    return isinstance(scalar, Tensor) and scalar.numel() != 1


def beside(scalar: Any, tensor: Tensor) -> Any:
    """`scalar`, ready for arithmetic with `tensor`."""
    if not isinstance(scalar, Tensor) or scalar.device == tensor.device:
        return scalar
    if scalar.is_cpu and scalar.numel() == 1:  # a copy would make the host wait
        return torch.full(scalar.shape, scalar.item(), dtype=scalar.dtype, device=tensor.device)
    return scalar.to(tensor.device)


def raise_flag(flag: Tensor, condition: Tensor) -> None:
    flag.masked_fill_(condition.to(flag.device), 1)
