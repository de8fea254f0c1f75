"""Collectives over lists of tensors, for scripts that reduce their gradients themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex.amp import wrap
from apex.amp.casting import cache
from apex.amp.masters import Master, mark_in_step, take_model_edits
from apex.amp.model import masters_in
from apex.amp.state import process
from apex.amp.training import ranks as amp_distributed


def require_process_group(user: str) -> None:
    if not dist.is_initialized():
        raise RuntimeError(
            f"{user} needs torch.distributed.init_process_group() first. Start the script with torchrun."
        )


def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run `call(flat, *extra_args)` once for each dtype and device, and copy the results back.

    `torch.distributed.all_reduce` averages, unless `extra_args` names an op other than the sum.
    A broadcast of weights takes amp's masters of them along.
    """
    tensors, extra_args = list(tensors), extra_args or ()
    op, group = (*extra_args, None, None)[:2]
    averages = call is dist.all_reduce and (op is None or op == dist.ReduceOp.SUM)
    if averages and not all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        raise TypeError("flat_dist_call averages, which needs floating tensors. Call all_reduce on integers.")
    with wrap.installed(False), torch.no_grad():
        masters = _masters_of(tensors) if call is dist.broadcast else []
        take_model_edits(masters)
        kinds: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for tensor in (*tensors, *(master.weight for master in masters)):
            kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        for members in kinds.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in members])
            if isinstance(work := call(flat, *extra_args), dist.Work):
                work.wait()
            if averages:
                flat /= dist.get_world_size(group)
            for tensor, result in zip(members, flat.split([t.numel() for t in members]), strict=True):
                tensor.copy_(result.view_as(tensor))
        mark_in_step(masters)
        cache.forget(tensors)


def _masters_of(tensors: Sequence[Tensor]) -> list[Master]:
    """By address, since scripts pass `param.data`."""
    known = {(m.param.data_ptr(), m.param.shape): m for model in process.models for m in masters_in(model)}
    return [known[key] for tensor in tensors if (key := (tensor.data_ptr(), tensor.shape)) in known]


class Reducer:
    """Averages gradients over all ranks when `reduce` is called, and at no other time.

    Takes a module, whose parameters it broadcasts from rank 0, or tensors in nested lists.
    """

    def __init__(self, module_or_grads_list: Any) -> None:
        require_process_group("Reducer")
        self.module = module_or_grads_list if isinstance(module_or_grads_list, nn.Module) else None
        self.grads = list(_leaves(module_or_grads_list)) if self.module is None else []
        if self.module is not None:
            flat_dist_call(self.module.parameters(), dist.broadcast, (0,))

    def reduce(self) -> None:
        """Average in place. Under amp, call it inside the `scale_loss` block or after it."""
        if self.module is None:
            flat_dist_call(self.grads, dist.all_reduce)
            return
        params = list(self.module.parameters())
        stashes = amp_distributed.stashes_with(params)
        # After `scale_loss` the gradients that count are the masters', and each rank has judged overflow.
        unscaled = [stash for stash in stashes if stash.open_pass is None]
        weights = {master.param: master.weight for stash in unscaled for master in stash.masters.values()}
        grads = (weights.get(param, param).grad for param in params)
        flat_dist_call([grad for grad in grads if grad is not None], dist.all_reduce)
        if stashes:
            amp_distributed.agree_on_skips(stashes, params[0].device)


def _leaves(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Iterable) and not isinstance(value, str):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        raise TypeError(f"Reducer takes a module, or tensors in nested lists, not {type(value).__name__}.")
