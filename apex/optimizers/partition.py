"""One rank's share of a ZeroRedundancyOptimizer, which hands some weights to an optimizer of its own.

That inner optimizer gets the masters. ZeRO keeps the model's weights, and broadcasts them after each step.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex import kernels
from apex._torch.distributed import repartition, zero_being_built
from apex.optimizers import masters as master_weights
from apex.optimizers.masters import SAVED_MASTER, Master
from apex.optimizers.watching import master_of


class Partition:
    def __init__(self, zero: Any) -> None:
        self.zero = zero
        self.masters: dict[Tensor, Master] = {}  # by model weight

    def weights(self, span: slice = slice(None)) -> list[Tensor]:
        """Of all ranks, in the order that all share. Their gradients are the unscaled ones."""
        params = (param for group in self.zero.param_groups[span] for param in group["params"])
        return [master.weight if (master := self.masters.get(param)) else param for param in params]

    def gradient_norms_of_others(self, inner: Optimizer, span: slice) -> list[Tensor]:
        """Every rank has every gradient, so a norm of them all needs no collective."""
        grads = [weight.grad for weight in self.others(inner, span) if weight.grad is not None]
        grads = [grad for grad in grads if not master_weights.is_spent(grad)]
        return [kernels.l2_norms(grads)] if grads else []

    def others(self, inner: Optimizer, span: slice = slice(None)) -> list[Tensor]:
        own = {id(weight) for group in inner.param_groups for weight in group["params"]}
        return [weight for weight in self.weights(span) if id(weight) not in own]

    def follow_masters(self, inner: Optimizer) -> None:
        """After the inner optimizer has got masters, or a saved state."""
        for group in inner.param_groups:
            for master in filter(None, map(master_of, group["params"])):
                self.masters[master.param], master.is_partitioned = master, True
                if (saved := inner.state.get(master.weight, {}).pop(SAVED_MASTER, None)) is not None:
                    master_weights.load(master, saved)
        repartition(self.zero)


def partition_of(optimizer: Optimizer) -> Partition | None:
    return vars(optimizer).get("_partition")


def set_partition(inner: Optimizer, zero: Any) -> None:
    vars(inner).setdefault("_partition", Partition(zero))


def note_zero(optimizer: Optimizer) -> None:
    """In the constructor of an optimizer that has to know of ZeRO even without amp."""
    if (zero := zero_being_built()) is not None:
        set_partition(optimizer, zero)


def save_masters(inner: Optimizer, saved: dict[str, Any]) -> None:
    """A hook for the state that ZeRO consolidates: no rank's model has all the masters."""
    for key, weight in _keyed_weights(inner, saved):
        if (master := master_of(weight)) is not None:
            values = master_weights.current_values(master)
            saved["state"][key] = {**saved["state"].get(key, {}), SAVED_MASTER: values}


def load_masters(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A hook for any optimizer of amp's that is given that state. A 16-bit weight's entry is not amp's."""
    saved["state"] = dict(saved["state"])
    for key, weight in _keyed_weights(optimizer, saved):
        if SAVED_MASTER in (saved["state"].get(key) or ()) and weight.dtype is torch.float32:
            state = saved["state"][key] = dict(saved["state"][key])
            values = state.pop(SAVED_MASTER)
            if (master := master_of(weight)) is not None:
                master_weights.load(master, values)


def _keyed_weights(optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[tuple[Any, Tensor]]:
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        yield from zip(saved_group["params"], group["params"], strict=False)  # torch words a mismatch
