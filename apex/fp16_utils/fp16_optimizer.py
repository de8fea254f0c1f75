"""Master weights and loss scaling around an optimizer, for a model that the user cast to 16 bits."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from apex._torch.modules import mark_step_called
from apex.amp import interop
from apex.amp.levels import HALF_DTYPES
from apex.amp.scaler import LossScaler
from apex.contrib.clip_grad.clip_grad import clip_grad_norm_, gradient_values
from apex.fp16_utils import _checkpoints
from apex.optimizers import masters as master_weights
from apex.optimizers import watching
from apex.optimizers.masters import Master

_CLOSURE_RETRIES = 64


def _inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.optimizer, name), lambda self, value: setattr(self.optimizer, name, value)
    )


class FP16_Optimizer:
    """Puts float32 masters in the place of `init_optimizer`'s 16-bit weights.

        optimizer.zero_grad()
        optimizer.backward(loss)  # in place of loss.backward()
        optimizer.clip_master_grads(1.0)
        optimizer.step()

    `dynamic_loss_args` are keywords of `apex.amp.scaler.LossScaler`. Give an LR scheduler `.optimizer`.
    """

    state = _inner("state")
    param_groups = _inner("param_groups")

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        _check_optimizer(init_optimizer)
        if dynamic_loss_scale:
            self.loss_scaler = LossScaler("dynamic", **(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        self.optimizer, self.verbose = init_optimizer, verbose
        self.dynamic_loss_scale = self.loss_scaler.dynamic
        self.overflow = False
        self.first_closure_call_this_step = True
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp32_groups: list[list[Tensor]] = []
        self._masters: list[Master] = []
        self._owes_update = False  # `backward` has run since `update_master_grads`
        self._unscaled_by: float | None = None  # the scale of the gradients that it last took
        self._taken: list[weakref.ref[Tensor] | None] = []  # those gradients, until the next pass or step
        for group in self.param_groups:
            self._adopt(group)

    def _adopt(self, group: dict[str, Any]) -> None:
        weights, masters = group["params"], []
        self.fp32_from_fp32_groups.append(
            [w for w in weights if w.requires_grad and w.dtype is torch.float32]
        )
        for index, param in enumerate(weights):
            if param.requires_grad and param.dtype in HALF_DTYPES:
                masters.append(Master(param, param))
                watching.replace_by_master(self.optimizer, weights, index, masters[-1])
        self.fp16_groups.append([master.param for master in masters])
        self.fp32_from_fp16_groups.append([master.weight for master in masters])
        self._masters += masters

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("An FP16_Optimizer cannot be pickled or copied. Save its state_dict().")

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        self._owes_update, self._unscaled_by, self._taken = False, None, []
        for tensor in (*self._weights(), *(master.param for master in self._masters)):
            if tensor.grad is not None:
                tensor.grad = None if set_grads_to_None else tensor.grad.detach().zero_()

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Scale the loss and run backward. Gradients accumulate until `zero_grad`."""
        if self._unscaled_by is not None:  # bring the earlier gradients to the scale of the coming ones
            masters = {master.weight for master in self._masters}
            _multiply_grads([weight for weight in self._weights() if weight not in masters], self.loss_scale)
            _multiply_grads([master.param for master in self._masters], self.loss_scale / self._unscaled_by)
        self._owes_update, self._unscaled_by, self._taken = True, None, []
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Unscale the model's gradients into the masters', set `overflow`, and adjust the scale."""
        in_model = {id(master.weight): master.param for master in self._masters}
        sources = [in_model.get(id(weight), weight).grad for weight in self._weights()]
        # Called again on the same gradients, it takes the 16-bit ones anew. The others are unscaled already.
        is_repeat = bool(self._taken) and all(
            (taken and taken()) is grad for taken, grad in zip(self._taken, sources, strict=False)
        )
        for master in self._masters:
            grad = master.param.grad
            master.weight.grad = None if grad is None else grad.detach().to(torch.float32, copy=True)
        if is_repeat:
            grads = gradient_values([master.weight for master in self._masters])
            self.loss_scaler.unscale(grads, grads, None, scale_override=self._unscaled_by)
            self.overflow = self.overflow or (
                self.loss_scaler.found_overflow() and self.loss_scaler.update_scale()
            )
            return
        grads = gradient_values(self._weights())
        self.loss_scaler.clear_overflow_state()
        self.loss_scaler.unscale(grads, grads, None)
        self._owes_update, self._unscaled_by = False, self.loss_scale
        self._taken = [None if grad is None else weakref.ref(grad) for grad in sources]
        self.overflow = self.loss_scaler.update_scale()

    def _settle(self) -> None:
        if self._owes_update:
            self.update_master_grads()

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Any:
        """Clip the unscaled gradients, and return their norm; -1 after an overflow."""
        self._settle()
        return -1 if self.overflow else clip_grad_norm_(self._weights(), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The unscaled gradients, by group; None after an overflow."""
        self._settle()
        return None if self.overflow else [[w.grad for w in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step and update the model, unless a gradient overflowed. A closure is repeated until none does."""
        if closure is None:
            self._settle()
            self._check_for_plain_backward()
            self._taken = []
            if self.overflow:
                self._report_overflow("Skipping step")
                mark_step_called(self.optimizer)
                return None
        with watching.stepping(self._masters, self.optimizer):
            if closure is None:
                return self.optimizer.step()
            return self.optimizer.step(lambda: self._try(closure))

    def _try(self, closure: Callable[[], Any]) -> Any:
        for _ in range(_CLOSURE_RETRIES):
            with watching.paused(self._masters):
                loss = closure()
            self._settle()
            self._check_for_plain_backward()
            if not self.overflow:
                return loss
            self._report_overflow("Repeating the closure")
            self.zero_grad()
        raise RuntimeError("The closure's gradients are inf or NaN at every loss scale. Check its loss.")

    def _master_params_to_model_params(self) -> None:
        master_weights.write_to_model(self._masters)

    def _check_for_plain_backward(self) -> None:
        model_grads = (master.param.grad for master in self._masters)
        if self._unscaled_by is None and any(g is not None and g.to_dense().any() for g in model_grads):
            grads = (master.weight.grad for master in self._masters)
            if not any(grad is not None and grad.to_dense().any() for grad in grads):
                raise RuntimeError(
                    "The model has gradients that never reached the master weights, so the step would learn "
                    "nothing. Replace loss.backward() with optimizer.backward(loss)."
                )

    def _report_overflow(self, action: str) -> None:
        if self.verbose:
            print(f"Gradient overflow.  {action}, reducing loss scale to {self.loss_scale}")

    def state_dict(self) -> dict[str, Any]:
        """The scaler, the inner optimizer's state and the masters. Save the model's state dict beside it."""
        master_weights.take_edits(self._masters)
        return {
            "loss_scaler": copy.deepcopy(self.loss_scaler),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": self.first_closure_call_this_step,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = _checkpoints.checked_masters(state_dict, self.fp32_from_fp16_groups)
        scaler = _checkpoints.scaler_from(state_dict)
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.loss_scaler, self.dynamic_loss_scale = scaler, scaler.dynamic
        self.overflow = state_dict["overflow"]
        for master, values in zip(self._masters, saved, strict=True):
            master_weights.load(master, values)
        master_weights.write_to_model(self._masters)


def _multiply_grads(params: list[Tensor], factor: float) -> None:
    for param in params if factor != 1 else ():
        if param.grad is not None:
            param.grad.detach().mul_(factor)


def _check_optimizer(optimizer: Any) -> None:
    if not hasattr(optimizer, "param_groups") or isinstance(optimizer, FP16_Optimizer):
        raise TypeError(f"FP16_Optimizer wraps a plain optimizer, not {type(optimizer).__name__}.")
    if interop.is_initialized(optimizer):
        raise RuntimeError(
            "This optimizer has been through amp.initialize. Use amp or FP16_Optimizer, not both."
        )
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.requires_grad and param.dtype not in (*HALF_DTYPES, torch.float32):
                raise TypeError(f"FP16_Optimizer takes 16-bit and float32 parameters, not {param.dtype}.")
