from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex._torch.checkpoints import is_for_distributed_checkpoint
from apex.kernels import updates
from apex.multi_tensor_apply import optimizer_ops
from apex.optimizers import whole_norms
from apex.optimizers.base import Batch, Closure, Group, State, averaging_of, refuse_amsgrad
from apex.optimizers.on_device import OnDeviceOptimizer
from apex.optimizers.partition import note_zero, partition_of

_DECOUPLED = "decoupled_weight_decay"


class FusedAdam(OnDeviceOptimizer):
    """torch.optim.AdamW, or torch.optim.Adam with `adam_w_mode=False`, in one pass over memory.

    `capturable` keeps lr and the step in tensors, for CUDA graphs, and takes over GradScaler's unscaling.
    `master_weights` adds float32 masters for 16-bit parameters. `max_grad_norm` clips each group's gradients.
    """

    _state_keys = ("exp_avg", "exp_avg_sq")
    _options = (
        *OnDeviceOptimizer._options,
        "adam_w_mode",
        "capturable",
        "master_weights",
        "_dummy_overflow_buf",
    )

    # For subclasses that bring their own step.
    multi_tensor_adam = staticmethod(optimizer_ops.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(optimizer_ops.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(optimizer_ops.multi_tensor_adam_capturable_master)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        max_grad_norm: float = 0.0,
    ) -> None:
        refuse_amsgrad("FusedAdam", amsgrad)
        if master_weights and not capturable:
            raise RuntimeError(
                "FusedAdam keeps master weights only when capturable; pass capturable=True too."
            )
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        if max_grad_norm > 0:
            defaults["max_grad_norm"] = max_grad_norm
        super().__init__(
            params, defaults, capturable, (torch.float16, torch.bfloat16) if master_weights else ()
        )
        self.adam_w_mode = int(adam_w_mode)
        self.set_grad_none = set_grad_none
        self.capturable = capturable
        self.master_weights = master_weights
        device = next((param.device for group in self.param_groups for param in group["params"]), None)
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device=device)
        note_zero(self)
        if any(group.get("max_grad_norm") for group in self.param_groups):
            whole_norms.prepare(self)

    @property
    def param_groups_master(self) -> list[Group]:
        """For each group, each parameter's master, or None."""
        return self._master_groups()

    def step(
        self,
        closure: Closure = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        **options: Any,
    ) -> Any:
        """Update every parameter that has a gradient, and return the closure's value."""
        if any(argument is not None for argument in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "FusedAdam.step() no longer takes grads, output_params, scale or grad_norms. "
                "Call it without them, and leave loss scaling to amp or GradScaler."
            )
        return self._step_with(closure, **options)

    # The group counts the steps. A parameter that has missed some has a "step" of its own, as in torch.optim,
    # so that its bias correction fits the number of gradients it has seen.
    _batch_key = "step"

    def _update(self, batches: list[Batch]) -> None:
        unscale_grads = getattr(self, "grad_scale", None) is not None
        for index, group in enumerate(self.param_groups):
            of_group = [batch for batch in batches if batch.group is group]
            self._count_group_step(group, of_group)
            all_weights = list(map(self._scaled_weights, of_group))
            if limit := group.get("max_grad_norm"):
                all_weights = whole_norms.clip(self, slice(index, index + 1), of_group, all_weights, limit)
            decay = updates.Decay.of(group["weight_decay"], bool(group.get(_DECOUPLED, self.adam_w_mode)))
            for batch, weights in zip(of_group, all_weights, strict=True):
                (m, v), averaging = batch.buffers, averaging_of(group, batch.states[0].get("step"))
                updates.adam(weights, m, v, group["lr"], averaging, decay, unscale_grads)

    def _count_group_step(self, group: Group, batches: list[Batch]) -> None:
        step = group.get("step", 0)
        if sum(len(batch.owners) for batch in batches) < len(group["params"]):
            active = {owner for batch in batches for owner in batch.owners}
            for param in group["params"]:
                if param not in active and (state := self.state.get(param)) and "step" not in state:
                    state["step"] = step.clone() if isinstance(step, Tensor) else step
        for batch in batches:
            if batch.is_new and step:
                for state in batch.states:
                    state["step"] = step * 0
            for state in batch.states if "step" in batch.states[0] else ():
                self._advance(state)
        self._advance(group)

    def _complete_state_dict(self, saved: dict[str, Any]) -> None:
        """Where any parameter has a count of its own, all get theirs, as in torch.optim."""
        super()._complete_state_dict(saved)
        states = saved["state"]
        has_own = partition_of(self) is None and any("step" in state for state in states.values())
        if has_own or is_for_distributed_checkpoint():  # under ZeRO, one rank cannot tell that for all
            for group in saved["param_groups"]:
                for key in filter(states.get, group["params"]):
                    states[key] = {**states[key], "step": int(states[key].get("step", group["step"]))}

    def _adopt_group(self, group: Group, states: list[State]) -> None:
        if isinstance(text := group["bias_correction"], str):  # format 2 had the counts there
            group["bias_correction"] = True
            for state, count in zip(states, text.removeprefix("by steps ").split(), strict=True):
                state.update({"step": int(count)} if state else {})
        if group.get(_DECOUPLED) == bool(self.adam_w_mode):  # torch.optim's, which counts where it differs
            del group[_DECOUPLED]
        own_steps = [int(state["step"]) for state in states if "step" in state]
        step = int(group.setdefault("step", max(own_steps, default=0)))
        super()._adopt_group(group, states)
        for state in states:
            if (own := int(state.pop("step", step))) != step:
                state["step"] = group["step"] * 0 + own
