"""What apex's other packages need of amp: LARC, DistributedDataParallel, Reducer and FP16_Optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from apex._torch import modes
from apex.amp.casting.scope import unhindered as without_casts
from apex.amp.model.state_dicts import masters_in
from apex.amp.state import listed, process
from apex.amp.training import ranks
from apex.amp.training.ranks import follow as follow_ddp
from apex.amp.training.scale_loss import master_params
from apex.amp.training.stash import find_stash
from apex.optimizers.masters import take_edits, unwatched

__all__ = [
    "follow_ddp",
    "is_initialized",
    "master_params",
    "overwriting",
    "reducing",
    "settle",
    "without_casts",
]


def is_initialized(optimizer: Any) -> bool:
    return find_stash(optimizer) is not None


def settle(optimizer: Any) -> None:
    """Make the optimizer's weights and gradients those that its next step will see."""
    if (stash := find_stash(optimizer)) is not None:
        with modes.without_function_modes():
            stash.settle()
            take_edits(stash.masters)


@contextlib.contextmanager
def overwriting(tensors: Sequence[Tensor], with_masters: bool) -> Iterator[list[Tensor]]:
    """Around a collective. Yields the tensors to write: these, and if asked the masters of any weights."""
    with unwatched():
        # By address, since scripts pass `param.data`.
        masters = (
            [master for model in listed(process.models) for master in masters_in(model)]
            if with_masters
            else []
        )
        given = {(tensor.data_ptr(), tensor.shape): index for index, tensor in enumerate(tensors) if masters}
        places = {
            m: given[key]
            for m in masters
            if m.is_bound and not m.is_partitioned and (key := (m.param.data_ptr(), m.param.shape)) in given
        }
        masters = sorted(places, key=places.__getitem__)
        take_edits(masters)
    with without_casts():
        yield [*tensors, *(master.weight for master in masters)]


@contextlib.contextmanager
def reducing(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Around a reduction by hand, inside `scale_loss` or after it. Yields the gradients."""
    stashes = ranks.stashes_with(params)
    yield [param.grad for param in params if param.grad is not None]
    # After `scale_loss`, each rank has judged overflow by itself.
    if stashes:
        ranks.agree_on_skips(stashes, params[0].device)
