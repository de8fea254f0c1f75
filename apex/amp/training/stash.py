"""What amp keeps for one optimizer, as `optimizer._amp_stash`."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apex import kernels
from apex._torch_private import local_shard
from apex._tracing import is_capturing_graph
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.model import O2StateDictHook, masters_in, own_tensors, state_dict_hook
from apex.amp.scaler import LossScaler
from apex.amp.state import listed, maybe_print, process, warn_once
from apex.amp.training import model_grads
from apex.amp.training.sharding import Spread, groups_of, share_overflow
from apex.amp.training.statistics import RunningStatistics
from apex.amp.training.unscale import ScaledPass, note_overflow
from apex.optimizers.base import FusedOptimizer
from apex.optimizers.masters import Master
from apex.optimizers.partition import partition_of
from apex.optimizers.watching import master_of, replace_by_master


class Stash:
    """Its methods expect torch's function modes and subclass overrides to be off."""

    def __init__(self, optimizer: Optimizer, properties: Properties) -> None:
        self.optimizer = optimizer
        self.properties = properties
        self.partition = partition_of(optimizer)
        self.open_pass: ScaledPass | None = None
        self.has_gradients = False  # from a `scale_loss` since the last step
        self.thread_id = 0  # of that `scale_loss`
        self.is_replayed = False  # they come from a CUDA graph, which writes them again in each replay
        self.captured_grads: list[Tensor] = []  # a graph may write to them for as long as it lives
        self.skip_message: str | None = None
        self.is_defused = False  # the gradients that overflowed have been cleared
        self.holds_unreduced = False  # gradients of passes under DDP's `no_sync`
        self.unreduced_by: LossScaler | None = None  # their scaler, while it is owed an overflow check
        self.synced_ddps: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.replaced_methods: dict[str, Any] = {}
        self.lazy_init_called = True
        self._weight_ids: list[int] = []
        self._split: tuple[list[Tensor], list[Master]] = [], []
        self.adopt(is_first=True)
        own = {id(param) for param in self.model_weights()}
        self.models = weakref.WeakSet(
            m for m in listed(process.models) if any(id(p) in own for p in m.parameters())
        )
        self.statistics = RunningStatistics(self.models if properties.loss_scale == "dynamic" else ())

    @functools.cached_property
    def spread(self) -> Spread:
        return Spread(self.model_weights(), self.models, self.partition)

    def weights(self) -> list[Tensor]:
        if self.partition is not None:
            return self.partition.weights()
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def split(self) -> tuple[list[Tensor], list[Master]]:
        """The weights that the model uses itself, and the masters."""
        weights = self.weights()
        if (ids := list(map(id, weights))) != self._weight_ids:
            masters = {id(weight): (weight, master_of(weight)) for weight in weights}.values()
            self._split = [w for w, master in masters if master is None], [m for _, m in masters if m]
            self._weight_ids = ids
            vars(self).pop("spread", None)
        return self._split

    @property
    def masters(self) -> list[Master]:
        return self.split()[1]

    def model_weights(self) -> dict[Tensor, Master | None]:
        plain, masters = self.split()
        return {**dict.fromkeys(plain), **{master.param: master for master in masters}}

    def adopt(self, is_first: bool = False) -> None:
        """Put a master in the place of each trainable 16-bit weight: at the start, and as more turn up."""
        if not self.properties.master_weights or not (is_first or any(map(_needs_master, self.split()[0]))):
            return
        in_models = [master for model in listed(process.models) for master in masters_in(model)]
        known = {id(t): m for m in (*in_models, *self.masters) for t in (m.param, m.weight)}
        made = []
        for group in self.optimizer.param_groups:
            for index, param in enumerate(group["params"]):
                master = known.get(id(param))
                if master is None and _needs_master(param):
                    made.append(master := known.setdefault(id(param), Master(param, param)))
                if master is not None and (param.requires_grad or master.is_bound):
                    replace_by_master(self.optimizer, group["params"], index, master)
        if self.partition is not None:
            made += self.partition.follow_masters(self.optimizer)
        self._weight_ids = []
        self.split()  # which keeps the new masters alive
        _tell_models(made)

    def begin(self, scaler: LossScaler, taken: set[int]) -> bool:
        """Get ready for a backward pass. `taken` has the ids of weights that other optimizers bring to it.

        Returns False if an earlier pass with `delay_unscale` simply goes on.
        """
        self._drop_cleared_pass()
        if self.open_pass is not None and self.open_pass.scale != scaler.loss_scale():
            self.finish_open_pass()
        if self.open_pass is not None:
            return False
        if self.is_defused:
            self._warn_of_unskipped_update()
            self.report_skip()
        self.adopt()
        plain, masters = self.split()
        if taken:
            plain = [param for param in plain if id(param) not in taken]
            masters = [master for master in masters if id(master.weight) not in taken]
        taken.update(self._weight_ids)
        if is_capturing_graph():
            self.captured_grads += [param.grad for param in self.model_weights() if param.grad is not None]
        model_grads.follow_edits(masters, self)
        model_grads.warn_of_lost(masters, self)
        if self.partition is not None:
            self.partition.follow_model()
        # FSDP1 adds to gradients of its own, of which these are views. One overflow must count just once.
        is_flat = bool(self.spread.fsdp1)
        for param in plain if is_flat and self.skip_message is not None else ():
            if param.grad is not None:
                param.grad.zero_()
        self.open_pass = ScaledPass(plain, masters, scaler, carry=self.holds_unreduced or is_flat)
        return True

    def _drop_cleared_pass(self) -> None:
        if self.open_pass is not None and self.open_pass.was_cleared():
            self.open_pass = None
            self.drop_master_grads()

    def unscale(self) -> None:
        if self.open_pass is not None:
            finished, self.open_pass = self.open_pass, None
            self.has_gradients, self.is_replayed = True, is_capturing_graph()
            self.thread_id = threading.get_ident()
            self.spread.lay_out_gradients()
            finished.finish(defer=isinstance(self.optimizer, FusedOptimizer) and not self.is_replayed)

    def make_master_grads(self) -> None:
        """Those that were left for a fused step, unless that is another thread's business."""
        if self.has_gradients and self.thread_id == threading.get_ident():
            for master in self.masters:
                master.weight.grad  # noqa: B018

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
        share_overflow(groups_of([self.spread]), scaler)
        self.follow_verdict(scaler, scaler.update_scale())

    def follow_verdict(self, scaler: LossScaler, overflowed: bool) -> None:
        if not overflowed:
            return self.statistics.save()
        self.statistics.repair()
        if self.skip_message is not None:  # no step has come since the last overflow
            self._warn_of_unskipped_update()
        self.arm_skip(scaler)

    def _warn_of_unskipped_update(self) -> None:
        if (
            not kernels.max_norms([local_shard(w) for w in self.weights() if w.is_floating_point()])
            .isfinite()
            .all()
        ):
            warn_once(
                self,
                "The weights were updated with gradients that had overflowed, and are now inf or NaN. amp "
                "can skip only optimizer.step(), so update the weights there.",
            )

    def arm_skip(self, scaler: LossScaler) -> None:
        scalers = getattr(process, "loss_scalers", [])
        loss_id = scalers.index(scaler) if scaler in scalers else 0
        self.skip_message = (
            f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to "
            f"{scaler.loss_scale()}"
        )

    def report_skip(self) -> None:
        if self.skip_message is not None:
            maybe_print(self.skip_message)
        self.skip_message, self.is_defused = None, False

    def drop_master_grads(self) -> None:
        self.has_gradients = self.holds_unreduced = False
        if masters := self.masters:
            others = (o._amp_stash for o in listed(process.optimizers) if o is not self.optimizer)
            if shared := {master for other in others if other.has_gradients for master in other.masters}:
                masters = [master for master in masters if master not in shared]
            model_grads.release(masters)
            for master in masters:
                master.drop_grad()

    # The names that programs written for NVIDIA's apex read.

    @property
    def already_patched(self) -> bool:
        return self.skip_message is not None

    @property
    def params_have_scaled_gradients(self) -> bool:
        return self.open_pass is not None

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return [[m.param for m in map(master_of, g["params"]) if m] for g in self.optimizer.param_groups]

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return [[w for w in group["params"] if master_of(w)] for group in self.optimizer.param_groups]

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        groups = self.optimizer.param_groups
        return [[w for w in g["params"] if w.dtype is torch.float32 and not master_of(w)] for g in groups]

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
    return weight.dtype in HALF_DTYPES and weight.requires_grad


def _tell_models(masters: list[Master]) -> None:
    by_param = {master.param: master for master in masters}
    for model in listed(process.models) if masters else ():
        for module in model.modules():
            if own := {t: by_param[t] for _, t in own_tensors(module) if t in by_param}:
                hook = state_dict_hook(module) or O2StateDictHook()  # the layer may be new too
                hook.masters = {t: m for t, m in (hook.masters | own).items() if not m.is_borrowed}
                hook.attach(module)
        vars(model)["_amp_forward"].masters = masters_in(model)
