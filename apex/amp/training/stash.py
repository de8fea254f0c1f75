"""What amp keeps for one optimizer, as `optimizer._amp_stash`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apex.amp import masters as master_weights
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.masters import Master
from apex.amp.model import masters_in, own_tensors, state_dict_hook
from apex.amp.scaler import LossScaler
from apex.amp.state import process
from apex.amp.training.model_grads import DeferredGrads
from apex.amp.training.unscale import ScaledPass, note_overflow
from apex.optimizers.base import FusedOptimizer
from apex.optimizers.master_parameter import MasterParameter

# While `export_mode` has float32 stand-ins in a model, a 16-bit weight without a master is its stand-in's.
temporary_masters: dict[Tensor, Master] = {}


class Stash:
    def __init__(self, optimizer: Optimizer, properties: Properties) -> None:
        self.optimizer = optimizer
        self.properties = properties
        self.masters: dict[Tensor, Master] = {}  # by the tensor in `param_groups`
        self.open_pass: ScaledPass | None = None
        self.deferred = DeferredGrads()
        self.has_gradients = False  # from a `scale_loss` since the last step
        self.skip_message: str | None = None
        self.holds_unreduced = False  # gradients of passes under DDP's `no_sync`
        self.unreduced_by: LossScaler | None = None  # their scaler, while it is owed an overflow check
        self.synced_ddps: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.replaced_methods: dict[str, Any] = {}
        self.lazy_init_called = True

    def weights(self) -> Iterator[Tensor]:
        return (weight for group in self.optimizer.param_groups for weight in group["params"])

    def split(self) -> tuple[list[Tensor], list[Master]]:
        """The weights that the model uses itself, and the masters."""
        plain, masters = [], []
        for weight in dict.fromkeys(self.weights()):
            if (master := self.masters.get(weight) or temporary_masters.get(weight)) is None:
                plain.append(weight)
            else:
                masters.append(master)
        return plain, masters

    def adopt(self, unrounded: dict[Tensor, Tensor] | None = None) -> None:
        """Put a master in the place of each trainable 16-bit weight: at the start, and as more turn up."""
        if not self.properties.master_weights:
            return
        if unrounded is None and not any(map(_needs_master, self.weights())):
            return
        known = {t: m for model in process.models for m in masters_in(model) for t in (m.param, m.weight)}
        known |= {master.param: master for master in self.masters.values()}
        made = []
        for group in self.optimizer.param_groups:
            for index, param in enumerate(group["params"]):
                if (master := known.get(param)) is None:
                    if not _needs_master(param):
                        continue
                    # `.data`: with the weight's version counter, an edit would fail a waiting backward pass.
                    values = (unrounded or {}).get(param, param).data.float()
                    master = known[param] = Master(param, nn.Parameter(values))
                    made.append(master)
                if isinstance(self.optimizer, FusedOptimizer):
                    master.weight.__class__ = MasterParameter
                self.masters[master.weight] = master
                group["params"][index] = master.weight
                self._move_state(param, master.weight)
        master_weights.mark_in_step(made)
        _tell_models(made)

    def _move_state(self, param: Tensor, weight: Tensor) -> None:
        if param is not weight and param in self.optimizer.state:
            self.optimizer.state[weight] = {
                key: value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value
                for key, value in self.optimizer.state.pop(param).items()
            }

    def begin(self, scaler: LossScaler, taken: set[Tensor]) -> bool:
        """Get ready for a backward pass. `taken` has the weights of other optimizers in the same pass.

        Returns False if an earlier pass with `delay_unscale` simply goes on.
        """
        self._drop_cleared_pass()
        if self.open_pass is not None and self.open_pass.scale != scaler.loss_scale():
            self.finish_open_pass()
        if self.open_pass is not None:
            return False
        self.adopt()
        self.deferred.close(keep=True)
        plain, masters = self.split()
        plain = [param for param in plain if param not in taken]
        masters = [master for master in masters if master.weight not in taken]
        taken.update(self.weights())
        self.open_pass = ScaledPass(plain, masters, scaler, carry=self.holds_unreduced)
        return True

    def _drop_cleared_pass(self) -> None:
        if self.open_pass is not None and self.open_pass.was_cleared():
            self.open_pass = None
            self.drop_master_grads(self.split()[1])

    def unscale(self) -> None:
        if self.open_pass is not None:
            finished, self.open_pass = self.open_pass, None
            finished.finish(self.deferred if isinstance(self.optimizer, FusedOptimizer) else None)
            self.has_gradients = True

    def finish_open_pass(self) -> None:
        """End a pass whose unscaling was delayed and never asked for."""
        if self.open_pass is not None:
            scaler = self.open_pass.scaler
            scaler.clear_overflow_state()
            self.unscale()
            self._skip_on_overflow(scaler)

    def settle(self) -> None:
        """Before a step: do the unscaling and the overflow check that are still owed."""
        self._drop_cleared_pass()
        self.finish_open_pass()
        if (scaler := self.unreduced_by) is not None:
            self.unreduced_by = None
            scaler.clear_overflow_state()
            note_overflow([weight.grad for weight in self.weights() if weight.grad is not None], scaler)
            self._skip_on_overflow(scaler)

    def _skip_on_overflow(self, scaler: LossScaler) -> None:
        if scaler.update_scale():
            self.arm_skip(scaler)

    def arm_skip(self, scaler: LossScaler) -> None:
        scalers = getattr(process, "loss_scalers", [])
        loss_id = scalers.index(scaler) if scaler in scalers else 0
        self.skip_message = (
            f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to "
            f"{scaler.loss_scale()}"
        )

    def drop_master_grads(self, masters: list[Master]) -> None:
        self.has_gradients = self.holds_unreduced = False
        others = [o._amp_stash for o in process.optimizers if o is not self.optimizer]  # type: ignore[attr-defined]
        waiting = [other for other in others if other.has_gradients]
        shared = {weight for other in waiting for weight in other.masters.keys() & self.masters.keys()}
        self.deferred.close(keep=bool(shared))
        for master in masters:
            if master.weight not in shared:
                master.weight.grad = None

    # The names that programs written for NVIDIA's apex read.

    @property
    def already_patched(self) -> bool:
        return self.skip_message is not None

    @property
    def params_have_scaled_gradients(self) -> bool:
        return self.open_pass is not None

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return [[self.masters[weight].param for weight in group] for group in self.fp32_from_fp16_groups]

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return [[w for w in group["params"] if w in self.masters] for group in self.optimizer.param_groups]

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        groups = self.optimizer.param_groups
        return [
            [w for w in g["params"] if w.dtype is torch.float32 and w not in self.masters] for g in groups
        ]

    @property
    def all_fp16_params(self) -> list[Tensor]:
        if self.properties.master_weights:
            return sum(self.fp16_groups, [])
        return [weight for weight in self.weights() if weight.dtype in HALF_DTYPES]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return sum(self.fp32_from_fp16_groups, [])

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return sum(self.fp32_from_fp32_groups, [])

    all_fp32_params = all_fp32_from_fp32_params


def find_stash(optimizer: Any) -> Stash | None:
    """The stash of this optimizer, or of the one that it wraps (LARC, accelerate)."""
    for candidate in wrapped_optimizers(optimizer):
        if (stash := getattr(candidate, "__dict__", {}).get("_amp_stash")) is not None:
            return stash
    return None


def wrapped_optimizers(optimizer: Any) -> Iterator[Any]:
    while optimizer is not None:
        yield optimizer
        inner = getattr(optimizer, "optim", None) or getattr(optimizer, "optimizer", None)
        optimizer = None if inner is optimizer else inner


def _needs_master(weight: Tensor) -> bool:
    return weight.dtype in HALF_DTYPES and weight.requires_grad and weight not in temporary_masters


def _tell_models(masters: list[Master]) -> None:
    by_param = {master.param: master for master in masters}
    for model in process.models if masters else ():
        for module in model.modules():
            if (hook := state_dict_hook(module)) is not None:
                hook.masters.update({t: by_param[t] for _, t in own_tensors(module) if t in by_param})
