"""Collectives over lists of tensors, for scripts that reduce their gradients themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex.amp import interop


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
    with interop.overwriting(tensors, with_masters=call is dist.broadcast) as written, torch.no_grad():
        kinds: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for tensor in written:
            kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        for members in kinds.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in members])
            if isinstance(work := call(flat, *extra_args), dist.Work):
                work.wait()
            if averages:
                flat /= dist.get_world_size(group)
            for tensor, result in zip(members, flat.split([t.numel() for t in members]), strict=True):
                tensor.copy_(result.view_as(tensor))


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
        with interop.reducing(list(self.module.parameters())) as grads:
            flat_dist_call(grads, dist.all_reduce)


def _leaves(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Iterable) and not isinstance(value, str):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        raise TypeError(f"Reducer takes a module, or tensors in nested lists, not {type(value).__name__}.")
