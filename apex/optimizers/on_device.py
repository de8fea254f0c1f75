"""For optimizers whose step never waits for the device: counters in tensors, loss scaling, own masters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex import kernels
from apex.kernels.updates import Weights
from apex.optimizers.base import Batch, Closure, FusedOptimizer, Group, State


class _Masters:
    """Float32 masters of 16-bit parameters. Editing a parameter, by any means, resets its master."""

    def __init__(self) -> None:
        self.of: dict[Tensor, Tensor] = {}
        self._fingerprints = kernels.fingerprint([])

    def follow(self, params: list[Tensor]) -> dict[Tensor, Tensor]:
        if len(params) != len(self.of) or not all(self._covers(param) for param in params):
            known = dict(zip(self.of, self._fingerprints, strict=True))
            fresh = kernels.fingerprint(params)
            for index, param in enumerate(params):
                if self._covers(param):
                    fresh[index] = known[param]
            self.of = {p: self.of[p] if self._covers(p) else p.detach().float() for p in params}
            self._fingerprints = fresh
        if self.of:
            unchanged = kernels.fingerprint(list(self.of)) == self._fingerprints
            kernels.scale(list(self.of), list(self.of.values()), 1.0, skip=unchanged)
        return self.of

    def remember(self) -> None:
        # In place, so that a captured CUDA graph reads it on the next replay.
        self._fingerprints.copy_(kernels.fingerprint(list(self.of)))

    def _covers(self, param: Tensor) -> bool:
        master = self.of.get(param)
        return master is not None and master.device == param.device and master.shape == param.shape


class OnDeviceOptimizer(FusedOptimizer):
    """With `_step_supports_amp_scaling`, GradScaler leaves unscaling and skipping to the step."""

    _step_supports_amp_scaling = False
    _options = (*FusedOptimizer._options, "_step_supports_amp_scaling", "_master_dtypes", "_masters")

    def __init__(
        self, params: Any, defaults: Group, on_device: bool, master_dtypes: tuple[torch.dtype, ...]
    ) -> None:
        self._step_supports_amp_scaling = on_device
        self._master_dtypes = master_dtypes
        self._masters = _Masters()
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._place_counters(self.param_groups[-1])

    def _adopt_group(self, group: Group, states: list[State]) -> None:
        super()._adopt_group(group, states)
        self._place_counters(group)

    def _place_counters(self, group: Group) -> None:
        if self._step_supports_amp_scaling:
            device = group["params"][0].device if group["params"] else None
            group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device=device)
            group["step"] = torch.tensor([int(group.get("step", 0))], dtype=torch.int32, device=device)

    def _own_masters(self) -> dict[Tensor, Tensor]:
        if not self._master_dtypes:
            return {}
        return self._masters.follow(
            [p for g in self.param_groups for p in g["params"] if p.dtype in self._master_dtypes]
        )

    def _master_groups(self) -> list[Group]:
        masters = self._own_masters()
        self._masters.remember()
        return [{"params": [masters.get(param) for param in group["params"]]} for group in self.param_groups]

    def _advance(self, counted: dict[str, Any]) -> None:
        """Count a step in a group or a state, unless it overflowed."""
        step, found_inf = counted.get("step", 0), getattr(self, "found_inf", None)
        if isinstance(step, Tensor):
            step.add_(1 if found_inf is None else (found_inf == 0).to(step.device))
        elif found_inf is None or not found_inf:
            counted["step"] = step + 1

    def _scaled_weights(self, batch: Batch) -> Weights:
        weights = batch.weights._replace(skip=getattr(self, "found_inf", None))
        scale = getattr(self, "grad_scale", None)
        return weights if scale is None else weights._replace(grad_scale=batch.inv_scale / scale)

    def _step_with(self, closure: Closure, grad_scaler: Any = None) -> Any:
        """`step` takes `grad_scaler` in its **options: naming it selects GradScaler's deprecated protocol."""
        if grad_scaler is not None and grad_scaler.is_enabled():
            if closure is not None:
                raise RuntimeError("GradScaler does not support closures; compute the gradients first.")
            if self._overflows_once_unscaled(grad_scaler):
                return None
        loss = self._step(closure)
        if self._master_dtypes:
            self._masters.remember()
        return loss

    def _overflows_once_unscaled(self, grad_scaler: Any) -> bool:
        try:
            grad_scaler.unscale_(self)
        except RuntimeError as error:
            if "already been called" not in str(error):  # the user may have unscaled, in order to clip
                raise
        flag = torch.zeros(1, dtype=torch.int32, device="cpu")
        kernels.check_finite(
            [p.grad for g in self.param_groups for p in g["params"] if p.grad is not None], flag
        )
        return bool(flag)
