"""For optimizers whose step never waits for the device: counters in tensors, loss scaling, own masters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._torch.checkpoints import with_optional_entries
from apex._torch.modules import scaler_found_inf
from apex.kernels.updates import Weights
from apex.optimizers import masters as master_weights
from apex.optimizers.base import Batch, Closure, FusedOptimizer, Group, State
from apex.optimizers.masters import SAVED_MASTER, Master
from apex.optimizers.watching import alias_of, bind


class _Masters(dict[Tensor, Master]):
    """By parameter."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For a pickle of format 1."""
        self.update({param: Master(param, values) for param, values in state["of"].items()})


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
        for param, state in zip(group["params"], states, strict=True):
            if (saved := state.pop(SAVED_MASTER, None)) is not None and param.dtype in self._master_dtypes:
                state[SAVED_MASTER] = saved.clone()
        self._place_counters(group)

    def _place_counters(self, group: Group) -> None:
        if self._step_supports_amp_scaling:
            device = group["params"][0].device if group["params"] else None
            group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device=device)
            group["step"] = torch.tensor([int(group.get("step", 0))], dtype=torch.int32, device=device)

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(type(self)._complete_state_dict, prepend=True):  # type: ignore[arg-type]
            saved = super().state_dict()
        return with_optional_entries(saved, ("step", SAVED_MASTER))

    def _complete_state_dict(self, saved: dict[str, Any]) -> None:
        masters = self._own_masters()
        master_weights.hand_out(list(masters.values()))
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if param in masters and saved["state"].get(key):
                    saved["state"][key] = {**saved["state"][key], SAVED_MASTER: alias_of(masters[param])}

    def _own_masters(self) -> dict[Tensor, Master]:
        for group in self.param_groups if self._master_dtypes else ():
            for param in group["params"]:
                if param.dtype in self._master_dtypes:
                    if (master := self._masters.get(param)) is None:
                        master = self._masters[param] = Master(param, param)
                    if not master.is_bound:
                        with master_weights.unwatched():
                            bind(master).requires_grad_(False)
                    if (saved := self.state.get(param, {}).pop(SAVED_MASTER, None)) is not None:
                        master_weights.load(master, saved)
        return self._masters

    def _master_groups(self) -> list[Group]:
        weights = {param: master.weight for param, master in self._own_masters().items()}
        return [{"params": [weights.get(param) for param in group["params"]]} for group in self.param_groups]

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
        return weights if scale is None else weights._replace(grad_scale=1 / scale)

    def _step_with(self, closure: Closure, grad_scaler: Any = None) -> Any:
        """`step` takes `grad_scaler` in its **options: naming it selects GradScaler's deprecated protocol."""
        if grad_scaler is not None and grad_scaler.is_enabled():
            if closure is not None:
                raise RuntimeError("GradScaler does not support closures; compute the gradients first.")
            if self._overflows_once_unscaled(grad_scaler):
                return None
        return self._step(closure)

    def _overflows_once_unscaled(self, grad_scaler: Any) -> bool:
        try:
            grad_scaler.unscale_(self)
        except RuntimeError as error:
            if "already been called" not in str(error):  # the user may have unscaled, in order to clip
                raise
        return scaler_found_inf(grad_scaler, self)
