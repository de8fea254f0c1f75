"""The warning for a moving average in 16-bit weights, where its small updates are rounded away."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from apex._torch_private import local_shard, version
from apex.amp.state import warn_once
from apex.optimizers.masters import Master, edited_in_model

_WRITES_OF_AN_AVERAGE = 16
_CALLS_THAT_LOOK = frozenset(4**power for power in range(9))
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 256


class AverageWatch:
    """Looks, ever more seldom, at the weights of one model that no optimizer of amp's updates."""

    def __init__(self) -> None:
        self.calls = 0
        self.samples: list[tuple[object, Tensor]] = []  # each with what tells one load from the next

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return AverageWatch, ()

    def before_call(self, masters: Sequence[Master]) -> None:
        self.calls += 1
        if self.calls in _CALLS_THAT_LOOK and (unbound := [m for m in masters if not m.is_bound]):
            copies = [master for master in unbound if master.is_copy and not master.is_parked]
            self.check(unbound, edited_in_model(copies) if self.calls == 1 else ())
            self._compare_sample(unbound[:: len(unbound) // _SAMPLED_TENSORS + 1])

    def check(self, masters: Sequence[Master], edited: Collection[Master]) -> None:
        if any(master.is_copy for master in edited) or any(
            not master.is_bound and version(master.param) - master.version_at_load > _WRITES_OF_AN_AVERAGE
            for master in masters
        ):
            self._warn()

    def _compare_sample(self, masters: Sequence[Master]) -> None:
        """Writes through `.data` show nowhere but in the values."""
        params = [local_shard(master.param).detach() for master in masters]
        values = torch.cat([p.flatten()[:_SAMPLED_ELEMENTS] for p in params if p.device == params[0].device])
        key = values.shape, values.device, [master.version_at_load for master in masters]
        self.samples = [sample for sample in self.samples if sample[0] == key]
        if not values.is_meta:
            self.samples.append((key, values.to("cpu", non_blocking=True)))
        arrived = [sample for _, sample in (self.samples if values.is_cpu else self.samples[:-1])]
        if (
            sum(
                not torch.allclose(*pair, rtol=0, atol=0, equal_nan=True)
                for pair in itertools.pairwise(arrived)
            )
            > 1
        ):
            self._warn()

    def _warn(self) -> None:
        warn_once(
            self,
            "16-bit weights that no optimizer of amp's updates are being edited. If they hold a moving "
            "average (EMA), it stalls: small updates are rounded away. Average the tensors of state_dict() "
            "instead, which are float32.",
        )
