"""Drives the reducer of torch's DDP from the backward pass, where torch itself does so from forward.

Scripts written for apex count on that. They switch the reduction off between forward and backward, run
forward on one rank alone, and leave weights unused without saying so.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from apex import _torch_private
from apex._nested import map_nested


def _call_if_alive(method: weakref.WeakMethod[Any], *args: Any) -> None:
    if (bound := method()) is not None:
        bound(*args)


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def _watch_tensor(ddp: Any, tensor: Tensor) -> Tensor:
    if tensor.grad_fn is not None:  # through `ddp`, so that the graph keeps the wrapper alive
        tensor.grad_fn.register_prehook(lambda _: ddp._driver.on_start())
    return tensor


class BackwardDriver:
    """With `delay`, the reducer hears of the gradients only when the pass is over."""

    def __init__(self, ddp: DistributedDataParallel, delay: bool) -> None:
        self.ddp: Any = weakref.proxy(ddp)
        self.delay = delay
        self.frozen = [param for param in ddp.module.parameters() if not param.requires_grad]
        # In the order of the reducer's indices.
        self.params = list(
            dict.fromkeys(
                param
                for prefix, module in ddp.module.named_modules()
                for name, param in module.named_parameters(recurse=False)
                if param.requires_grad and f"{prefix}.{name}" not in ddp.parameters_to_ignore
            )
        )
        self.sparse = {
            module.weight
            for module in ddp.module.modules()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
        }
        self.kind = self.params[0].dtype, self.params[0].device
        self.arrived: set[int] | None = None  # None outside a backward pass
        self.handles: list[Any] = []
        weakref.finalize(self, _remove, self.handles)
        self._hook_weights()

    def _hook_weights(self) -> None:
        _remove(self.handles)
        self.accumulators = {
            i: get_gradient_edge(p).node for i, p in enumerate(self.params) if p.requires_grad
        }
        on_gradient = weakref.WeakMethod(self._on_gradient)
        self.handles[:] = [
            node.register_prehook(functools.partial(_call_if_alive, on_gradient, index))
            for index, node in self.accumulators.items()
        ]

    def is_outdated(self) -> bool:
        """Whether a weight has been unfrozen, or the model cast or moved, so that the buckets do not fit."""
        first = self.params[0]
        return (first.dtype, first.device) != self.kind or any(param.requires_grad for param in self.frozen)

    def _lost_hooks(self) -> bool:
        """A trip to another dtype or device and back, as for an export, takes all hooks off the weights."""
        for index, param in enumerate(self.params):
            if param.requires_grad:
                return get_gradient_edge(param).node is not self.accumulators.get(index)
        return False

    def watch(self, ddp: DistributedDataParallel, output: Any) -> None:
        """The outputs see the start of the whole pass; a weight may be in a checkpoint's inner pass."""
        if self._lost_hooks():
            self.delay = True  # the reducer's own hooks are gone too
            self._hook_weights()
        if _torch_private.backward_pass_id() == -1:
            self.arrived = None  # in case the last pass ended in an exception
        map_nested(output, functools.partial(_watch_tensor, ddp))

    def on_start(self) -> None:
        if self.arrived is None and self.ddp.require_backward_grad_sync:
            self.arrived = set()
            _torch_private.after_backward(self._on_end)

    def _on_gradient(self, index: int, _: Any) -> None:
        self.on_start()
        if self.arrived is not None:
            if not (self.arrived or self.delay):
                self._start_reducer()
            self.arrived.add(index)

    def _start_reducer(self) -> None:
        self.ddp.allreduce_buffers = []
        _torch_private.start_reducer(self.ddp)

    def _on_end(self) -> None:
        arrived, self.arrived = self.arrived, None
        if not arrived:  # the pass only went through the model, as in `autograd.grad`
            return
        if self.delay:
            self._start_reducer()
        without_grad = [index for index, param in enumerate(self.params) if param.grad is None]
        for index in without_grad:
            if (param := self.params[index]) in self.sparse:  # the reducer makes up only dense zeros
                param.grad = torch.zeros_like(param, layout=torch.sparse_coo).sparse_resize_and_clear_(
                    param.shape, 1, param.dim() - 1
                )
        for index in reversed(range(len(self.params))):
            if self.delay or index not in arrived:
                _torch_private.mark_gradient_ready(self.ddp, index)
        # This runs behind the reducer's own callback.
        _torch_private.after_backward(functools.partial(self._clear_unused, without_grad))

    def _clear_unused(self, without_grad: list[int]) -> None:
        """The reducer gives zeros to a weight that no rank used, and an optimizer would then decay it."""
        used = torch.ones(len(self.params), dtype=torch.int32, device=self.ddp.device)
        if without_grad:
            used[without_grad] = 0
        dist.all_reduce(used, group=self.ddp.process_group)
        if without_grad:
            for param, ranks in zip(self.params, used.tolist(), strict=True):
                if not ranks:
                    param.grad = None
