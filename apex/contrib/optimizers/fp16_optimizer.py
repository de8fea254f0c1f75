"""Master weights and loss scaling around an optimizer, as the first releases had them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from apex import kernels

_DYNAMIC_DEFAULTS = {"init_scale": 2.0**16, "scale_factor": 2, "scale_window": 1000}


# It must not gain `update_master_grads` or `clip_master_grads`: OpenNMT-py calls them if they exist.
class FP16_Optimizer:
    """Passes the scaled gradients to a `step` like that of contrib's FusedAdam, and unscales for any other.

    `dynamic_loss_args` may set `init_scale`, `scale_factor` and `scale_window`.
    """

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, float] | None = None,
        verbose: bool = True,
    ) -> None:
        if init_optimizer.state:
            raise ValueError(
                "Wrap the optimizer before its first step, and load a checkpoint into the wrapper."
            )
        dynamic = {**_DYNAMIC_DEFAULTS, **(dynamic_loss_args or {})}
        if len(dynamic) > len(_DYNAMIC_DEFAULTS):
            raise ValueError(f"dynamic_loss_args takes {list(_DYNAMIC_DEFAULTS)}, not {dynamic_loss_args}.")
        self.cur_scale = _checked_scale(dynamic["init_scale"] if dynamic_loss_scale else static_loss_scale)
        self.scale_factor, self.scale_window = dynamic["scale_factor"], dynamic["scale_window"]
        self.dynamic_loss_scale = dynamic_loss_scale
        self.cur_iter, self.last_overflow_iter = 0, -1
        self.verbose = verbose
        self.optimizer = init_optimizer
        self.fp16_groups = [list(group["params"]) for group in self.param_groups]
        self.fp32_groups = [
            [param.detach().to(torch.float32, copy=True) for param in params] for params in self.fp16_groups
        ]
        for group, masters in zip(self.param_groups, self.fp32_groups, strict=True):
            group["params"] = masters

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> Any:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: Any) -> None:
        self.optimizer.param_groups = value

    def zero_grad(self, set_grads_to_None: bool = True) -> None:
        for param in _flat(self.fp16_groups):
            if set_grads_to_None:
                param.grad = None
            elif param.grad is not None:
                param.grad.detach_().zero_()

    def backward(self, loss: Tensor) -> None:
        (loss.float() * self.cur_scale).backward()

    def step(self, closure: None = None) -> None:
        """Update the weights, unless a gradient is inf or NaN."""
        if closure is not None:
            raise ValueError("This FP16_Optimizer takes no closure. That of apex.fp16_utils does.")
        grads = [[param.grad for param in params] for params in self.fp16_groups]
        norms = _norms([[grad for grad in group if grad is not None] for group in grads])
        if all(map(math.isfinite, norms)):
            self._update(grads, norms)
            if self.dynamic_loss_scale and (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
                self.cur_scale *= self.scale_factor
        else:
            if self.dynamic_loss_scale:
                self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
                self.last_overflow_iter = self.cur_iter
            if self.verbose:
                print(f"Gradient overflow. Step {self.cur_iter} is skipped; loss scale: {self.cur_scale}")
        self.cur_iter += 1

    def _update(self, grads: list[list[Any]], norms: list[float]) -> None:
        self._take_edits()
        names = inspect.signature(type(self.optimizer).step).parameters
        # `apex.optimizers.FusedAdam` names the four keywords only to refuse them.
        if not type(self.optimizer).__module__.startswith("apex.optimizers") and "grads" in names:
            self.optimizer.step(
                grads=grads, output_params=self.fp16_groups, scale=self.cur_scale, grad_norms=norms
            )
            return
        masters = _flat(self.fp32_groups)
        for master, grad in zip(masters, _flat(grads), strict=True):
            master.grad = None if grad is None else grad.float() / self.cur_scale
        self.optimizer.step()
        self.optimizer.zero_grad()
        kernels.scale(masters, _flat(self.fp16_groups), 1.0)

    def _take_edits(self) -> None:
        """Of weights that have been loaded or pruned since the last step."""
        kernels.take_edits(_flat(self.fp16_groups), _flat(self.fp32_groups))

    def state_dict(self) -> dict[str, Any]:
        self._take_edits()
        state = {name: getattr(self, name) for name in _saved_names(self.dynamic_loss_scale)}
        return state | {"optimizer_state_dict": self.optimizer.state_dict(), "fp32_groups": self.fp32_groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The model gets the loaded weights too."""
        scaling = {name: state_dict[name] for name in _saved_names(state_dict["dynamic_loss_scale"])}
        _checked_scale(scaling["cur_scale"])
        saved = _flat(state_dict["fp32_groups"])
        if [tensor.shape for tensor in saved] != [master.shape for master in _flat(self.fp32_groups)]:
            raise ValueError("The checkpoint's weights differ from this optimizer's in number or shape.")
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        vars(self).update(scaling)
        for master, values in zip(_flat(self.fp32_groups), saved, strict=True):
            master.copy_(values.detach())
        kernels.scale(_flat(self.fp32_groups), _flat(self.fp16_groups), 1.0)


def _saved_names(dynamic: bool) -> list[str]:
    of_the_schedule = ["last_overflow_iter", "scale_factor", "scale_window"] if dynamic else []
    return ["dynamic_loss_scale", "cur_scale", "cur_iter", *of_the_schedule]


def _checked_scale(scale: float) -> float:
    if not 0 < scale < math.inf:
        raise ValueError(f"The loss scale must be positive and finite, not {scale}.")
    return scale


def _flat(groups: list[list[Tensor]]) -> list[Tensor]:
    return [tensor for group in groups for tensor in group]


def _norms(groups: list[list[Tensor]]) -> list[float]:
    """Each group's L2 norm, for one wait on the device."""
    each = kernels.l2_norms(_flat(groups)).cpu().split(list(map(len, groups)))
    return [kernels.total_norm(norms).item() for norms in each]
