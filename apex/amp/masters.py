"""The name under which pickles of format 1 know a master."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex.optimizers import masters


class Master(masters.Master):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 1 told by a hash whether the model had been edited. If not, the master is the newer one."""
        self.__class__ = masters.Master  # type: ignore[assignment]
        self.param, self.weight, self.is_copy = state["param"], state["weight"], True
        hashes, index = state["fingerprint"]
        if self.param.itemsize == 2 and len(hashes) and _hash(self.param.detach()) == hashes[index].item():
            masters.write_to_model([self])


def _hash(weight: Tensor) -> int:
    in_memory_order = weight.permute(sorted(range(weight.dim()), key=weight.stride, reverse=True))
    halves = in_memory_order.reshape(-1).cpu().view(torch.int16)
    words = torch.cat([halves, halves.new_zeros(len(halves) % 2)]).view(torch.int32)
    mixed = torch.arange(len(words), dtype=torch.int32) * (0x9E3779B1 - 2**32) + words
    mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * 0x2C1B3C6D
    return int((mixed.long() & 0xFFFFFFFF).square().sum())
