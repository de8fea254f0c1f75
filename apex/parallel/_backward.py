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

from apex._nested import map_nested
from apex._torch import autograd as torch_autograd
from apex._torch.autograd import after_backward
from apex._torch.distributed import mark_gradient_ready
from apex.parallel.sync_batchnorm import SyncBatchNorm

# In the order in which they were made, which all ranks share.
_wrappers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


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


def _trains(model: nn.Module) -> bool:
    return any(param.requires_grad for param in model.parameters())


def _has_synchronised_norm(model: nn.Module) -> bool:
    return any(isinstance(module, (SyncBatchNorm, nn.SyncBatchNorm)) for module in model.modules())


def _reduce_finished_pass(pass_id: int) -> None:
    for ddp in list(_wrappers):
        if ddp._driver.pass_id == pass_id:
            ddp._driver.on_end()


class BackwardDriver:
    """Reduces a pass alongside it, or else `waits` and tells the reducer of the gradients when it is over.

    A bucket is sent once its gradients are there, which on a rank that left one of its weights unused is the
    end of the pass. So buckets may go early only if no other collective can come between them.
    """

    def __init__(self, ddp: DistributedDataParallel, delay: bool) -> None:
        self.ddp: Any = weakref.proxy(ddp)
        self.delay = delay
        self.known = dict.fromkeys(ddp.module.parameters())
        self.frozen = [param for param in self.known if not param.requires_grad]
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
        self.pass_id: int | None = None  # of the backward pass that is being reduced
        self.waits = self.is_whole_pass = False
        self.arrived: set[int] = set()
        self.handles: list[Any] = []
        weakref.finalize(self, _remove, self.handles)
        self._hook_weights()
        _wrappers.setdefault(ddp)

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

    def _is_outdated(self) -> bool:
        """Whether weights were replaced, added, unfrozen, cast or moved, so that the buckets do not fit."""
        first = self.params[0]
        return (
            (first.dtype, first.device) != self.kind
            or any(param.requires_grad for param in self.frozen)
            or list(map(id, self.ddp.module.parameters())) != list(map(id, self.known))
        )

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
        if torch_autograd.backward_pass_id() == -1:
            self.pass_id = None  # in case the last pass ended in an exception
        map_nested(output, functools.partial(_watch_tensor, ddp))

    def on_start(self) -> None:
        if self.pass_id is None and self.ddp.require_backward_grad_sync:
            self.pass_id, self.arrived = torch_autograd.backward_pass_id(), set()
            self.is_whole_pass = torch_autograd.backward_reaches_every_leaf()
            self.waits = self.delay or self._has_company() or self._is_outdated()
            after_backward(functools.partial(_reduce_finished_pass, self.pass_id))

    def _has_company(self) -> bool:
        """Whether this pass may hold other collectives: a batch norm's, or another wrapper's."""
        return any(
            _has_synchronised_norm(ddp.module) or (ddp._driver is not self and _trains(ddp.module))
            for ddp in list(_wrappers)
        )

    def _on_gradient(self, index: int, _: Any) -> None:
        self.on_start()
        if self.pass_id is not None:
            if not (self.arrived or self.waits):
                self.ddp._start_reducer()
            self.arrived.add(index)

    def on_end(self) -> None:
        self.pass_id = None
        # `autograd.grad` only goes through the model. A whole pass may have used weights on another rank.
        if not (self.arrived or (self.is_whole_pass and _trains(self.ddp.module))):
            return
        if self.waits and self._is_outdated():
            new = [param.data for param in self.ddp.module.parameters() if param not in self.known]
            self.ddp._renew_reducer(new)
        self.ddp._driver.reduce_the_rest(set() if self.waits else self.arrived)

    def reduce_the_rest(self, reported: set[int]) -> None:
        if not reported:
            self.ddp._start_reducer()
        without_grad = [index for index, param in enumerate(self.params) if param.grad is None]
        for index in without_grad:
            if (param := self.params[index]) in self.sparse:  # the reducer makes up only dense zeros
                param.grad = torch.zeros_like(param, layout=torch.sparse_coo).sparse_resize_and_clear_(
                    param.shape, 1, param.dim() - 1
                )
        for index in reversed(range(len(self.params))):
            if index not in reported:
                mark_gradient_ready(self.ddp, index)
        # This runs behind the reducer's own callback.
        after_backward(functools.partial(self._clear_unused, without_grad))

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
