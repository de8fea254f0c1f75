"""Starting and ending a policy, and the handle of the 2018 interface."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from apex._torch import tensors as torch_tensors
from apex.amp import levels, wrap
from apex.amp.casting import cache, decorators, table
from apex.amp.casting.policies import Policy, default_device_type
from apex.amp.casting.scope import disable_casts
from apex.amp.scaler import LossScaler
from apex.amp.state import process, thread
from apex.amp.training import bystanders, step
from apex.amp.training.scale_loss import scaled
from apex.amp.training.stash import find_stash


def set_policy(policy: Policy | None) -> None:
    """That outside every model."""
    process.policy = policy
    process.revision += 1
    cache.clear_cache()
    process.uses, process.earlier_uses = {}, {}
    table.read_lists()
    if policy is not None:
        wrap.install()
        decorators.follow_custom_fwd()
        bystanders.watch_steps()
    elif thread.export is None:
        wrap.uninstall()


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> AmpHandle:
    """Switch on O1's casts without a model: on the accelerator if there is one, else on the CPU."""
    flags = {"has_switch": False, "caching": enable_caching, "allow_banned": allow_banned, "verbose": verbose}
    policy = Policy.by_lists(torch.float16, (default_device_type(),), **flags)
    process.handle = AmpHandle(policy if enabled else None, levels.parse_loss_scale(loss_scale))
    set_policy(policy if enabled else None)
    return process.handle


class AmpHandle:
    def __init__(self, policy: Policy | None, loss_scale: float | str = "dynamic") -> None:
        self._policy = policy
        self._loss_scale = loss_scale

    def is_active(self) -> bool:
        return self._is_active and not thread.disabled

    @property
    def _is_active(self) -> bool:
        return (
            self._policy is not None
            and process.policy is not None
            and getattr(process, "handle", None) is self
        )

    @_is_active.setter
    def _is_active(self, active: bool) -> None:
        if active != self._is_active:
            process.handle, process.is_suspended = self, not active
            set_policy(self._policy if active else None)

    def _deactivate(self) -> None:
        self._is_active = False

    @property
    def has_cache(self) -> bool:
        return self._policy is not None and self._policy.caching

    @property
    def verbose(self) -> bool:
        return self._policy is not None and self._policy.verbose

    @property
    def cache(self) -> dict[int, Tensor]:
        """A snapshot of the cached 16-bit copies."""
        return dict(enumerate(cache.copies()))

    def remove_cache(self, param: Tensor) -> None:
        process.copies.pop(torch_tensors.storage_address(param), None)

    def _clear_cache(self) -> None:
        cache.clear_cache()

    def _disable_casts(self) -> contextlib.AbstractContextManager[None]:
        return disable_casts()

    def scale_loss(self, loss: Tensor, optimizer: Any) -> contextlib.AbstractContextManager[Tensor]:
        if self._policy is not None:
            raise RuntimeError(
                "handle.scale_loss is not supported. Use amp.initialize with amp.scale_loss, or "
                "optimizer = handle.wrap_optimizer(optimizer) with optimizer.scale_loss(loss)."
            )
        return contextlib.nullcontext(loss)

    def wrap_optimizer(self, optimizer: torch.optim.Optimizer, num_loss: int = 1) -> OptimWrapper:
        return OptimWrapper(optimizer, self, num_loss)


class OptimWrapper:
    """An optimizer with a `scale_loss` of its own. The n-th loss since the last step has the n-th scale."""

    def __init__(self, optimizer: torch.optim.Optimizer, handle: AmpHandle, num_loss: int) -> None:
        self.optimizer = optimizer
        self._handle = handle
        self._loss_scaler = [LossScaler(handle._loss_scale) for _ in range(num_loss)]
        self._losses_seen = 0

    @contextlib.contextmanager
    def scale_loss(self, loss: Tensor) -> Iterator[Tensor]:
        if not self._handle.is_active():
            yield loss
            return
        stash = find_stash(self.optimizer) or step.attach(
            self.optimizer, levels.resolve("O1"), self._loss_scaler
        )
        scaler = self._loss_scaler[self._losses_seen % len(self._loss_scaler)]
        self._losses_seen += 1
        with scaled(loss, [stash], scaler) as scaled_loss:
            yield scaled_loss

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._losses_seen = 0
        return self.optimizer.step(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":  # not set yet, while unpickling
            raise AttributeError(name)
        return getattr(self.optimizer, name)
