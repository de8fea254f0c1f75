"""The warning for a moving average in a model without an optimizer, whose 16-bit weights round it away."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from apex._torch.tensors import local_shard, version
from apex.amp.state import warn
from apex.optimizers.masters import Master

_WRITES_OF_AN_AVERAGE = 16
_CALLS_THAT_LOOK = frozenset(4**power for power in range(9))
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 256
_MESSAGE = (
    "The 16-bit weights of a model that was initialised without an optimizer are being edited. If they hold "
    "a moving average (EMA), it stalls. Keep the average in copy.deepcopy(model), whose weights are float32."
)


class AverageWatch:
    """Looks at the weights of one model, ever more seldom. Writes through `.data` show only in the values."""

    def __init__(self) -> None:
        self.calls = 0
        self.samples: list[tuple[object, Tensor]] = []  # each with what tells one load from the next

    def before_call(self, masters: Sequence[Master]) -> None:
        self.calls += 1
        if self.calls in _CALLS_THAT_LOOK and (parked := [master for master in masters if master.is_parked]):
            check_versions(parked)
            self._compare_sample(parked[:: len(parked) // _SAMPLED_TENSORS + 1])

    def _compare_sample(self, masters: Sequence[Master]) -> None:
        params = [local_shard(master.param).detach() for master in masters]
        values = torch.cat([p.flatten()[:_SAMPLED_ELEMENTS] for p in params if p.device == params[0].device])
        key = values.shape, values.device, [(master.version_at_load, master.writes) for master in masters]
        self.samples = [sample for sample in self.samples if sample[0] == key]
        if not values.is_meta:
            self.samples.append((key, values.to("cpu", non_blocking=True)))
        arrived = [sample for _, sample in (self.samples if values.is_cpu else self.samples[:-1])]
        pairs = itertools.pairwise(arrived)
        if sum(not torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs) > 1:
            warn(_MESSAGE)


def check_versions(masters: Sequence[Master]) -> None:
    if any(m.is_parked and version(m.param) - m.version_at_load > _WRITES_OF_AN_AVERAGE for m in masters):
        warn(_MESSAGE)
