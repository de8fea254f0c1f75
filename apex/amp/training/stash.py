"""What amp keeps for one optimizer, as `optimizer._amp_stash`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from apex._tracing import is_capturing_graph
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.model.state_dicts import O2StateDictHook, masters_in, own_tensors
from apex.amp.model.weights import cast_model, release_masters
from apex.amp.scaler import LossScaler
from apex.amp.state import listed, maybe_print, process
from apex.amp.training import buffers
from apex.amp.training.sharding import Spread, share_overflow
from apex.amp.training.unscale import ScaledPass, note_overflow, void
from apex.optimizers.masters import Master, follow_ties, spend
from apex.optimizers.partition import partition_of
from apex.optimizers.watching import master_of, replace_by_master


class Stash:
    """Its methods expect torch's function modes and subclass overrides to be off."""

    open_pass: ScaledPass | None = None
    has_gradients = False  # from a `scale_loss` since the last step
    is_replayed = False  # they come from a CUDA graph, which writes them again in each replay
    skip_message: str | None = None
    is_defused = False  # the step that overflowed has been left out in another way
    holds_unreduced = False  # gradients of passes under DDP's `no_sync`
    unreduced_by: LossScaler | None = None  # their scaler, while it is owed an overflow check
    always_carries = False
    strangers: Stash | None = None  # for the weights that its passes reach, and that amp was not given
    is_current = lazy_init_called = True  # the first until `reset`

    def __init__(self, optimizer: Any, properties: Properties, scalers: list[LossScaler]) -> None:
        self.optimizer, self.properties, self.scalers = optimizer, properties, scalers
        self.partition, self.number = partition_of(optimizer), process.revision
        self.captured_grads: list[Tensor] = []  # a graph may write to them for as long as it lives
        self.synced_ddps: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.replaced_methods: dict[str, Any] = {}
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._weight_ids: list[int] = []
        self._split: tuple[list[Tensor], list[Master]] = [], []
        self._addresses: list[int] = []
        self._came_in_16_bits = {id(weight) for weight in self.weights() if weight.dtype in HALF_DTYPES}
        self._considered: set[int] = set()  # trained weights that stay float32

    def meet_models(self) -> None:
        self.adopt(is_first=True)
        own = {id(param) for param in self.model_weights()}
        self.models.update(m for m in listed(process.models) if any(id(p) in own for p in m.parameters()))

    @functools.cached_property
    def spread(self) -> Spread:
        in_order = sorted(self.models, key=lambda model: vars(model)["_amp_link"].model.number)
        return Spread(self.model_weights(), in_order, self.partition)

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

    def _needs_master(self, weight: Tensor) -> bool:
        """At O1 too, if the script has cast one of its weights since."""
        has_masters = self.properties.master_weights
        is_cast = has_masters or (has_masters is None and id(weight) not in self._came_in_16_bits)
        return weight.dtype in HALF_DTYPES and weight.requires_grad and is_cast

    def adopt(self, is_first: bool = False) -> None:
        """Put a master in the place of each trainable 16-bit weight: at the start, and as more turn up."""
        plain, masters = self.split()
        halves = [weight for weight in plain if weight.dtype in HALF_DTYPES and weight.grad_dtype is not None]
        if not (any(map(self._needs_master, halves)) or (is_first and self.properties.master_weights)):
            return
        models = listed(process.models)
        known = {
            id(t): m
            for m in (*(m for model in models for m in masters_in(model)), *masters)
            for t in (m.param, m.weight)
        }
        made = {}
        for group in self.optimizer.param_groups:
            for index, param in enumerate(group["params"]):
                if id(param) not in known and self._needs_master(param):
                    made[param] = known[id(param)] = Master(param, param)
                if (master := known.get(id(param))) is not None and (param.requires_grad or master.is_bound):
                    replace_by_master(self.optimizer, group["params"], index, master)
                    if not master.shares_grad:
                        master.shares_grad, master.param.grad_dtype = True, None
        for module in (module for model in models for module in model.modules()) if made else ():
            if own := {t: made[t] for _, t in own_tensors(module) if t in made}:
                O2StateDictHook.of(module).masters.update(own)
        if self.partition is not None:
            self._share_out(models, known)
        self._weight_ids, process.revision = [], process.revision + 1
        self.split()  # which keeps the new masters alive

    def _share_out(self, models: list[nn.Module], known: dict[int, Master]) -> None:
        """Under ZeRO, another rank's weight has no master here, but a float32 gradient all the same."""
        assert self.partition is not None
        self.partition.follow_masters(self.optimizer)
        others = list(filter(self._needs_master, self.partition.others(self.optimizer)))
        for weight in others:
            weight.grad_dtype = None
        for model in models:
            release_masters(model, {known[id(w)] for w in others if id(w) in known}, widen=False)

    def cast_newcomers(self) -> None:
        """Make the weights 16-bit that have begun to be trained, where no graph is waiting for them."""
        if not (self.properties.master_weights and self.properties.cast_model_type in HALF_DTYPES):
            return
        new = {w for w in self.split()[0] if w.requires_grad and id(w) not in self._considered}
        self._considered.update(map(id, new))
        # DDP and FSDP keep the dtypes that they saw.
        new.difference_update(*(known.weights for known in process.ddps.values()), self.spread.dtensors)
        if new and self.partition is None:
            for model in listed(process.models):
                if vars(model)["_amp_link"].model.properties == self.properties and not new.isdisjoint(
                    model.parameters()
                ):
                    cast_model(model, self.properties, new)
                    self.models.add(model)
            self.adopt(is_first=True)

    def follow_ties(self) -> None:
        masters = self.masters
        if not self.spread.dtensors and (now := [m.param.data_ptr() for m in masters]) != self._addresses:
            self._addresses = now
            follow_ties(masters)

    def begin(self, scaler: LossScaler, taken: set[int]) -> bool:
        """Get ready for a backward pass. `taken` has the ids of weights that other optimizers bring to it.

        Returns False if an earlier pass with `delay_unscale` simply goes on.
        """
        self._drop_cleared_pass()
        if self.open_pass is not None and self.open_pass.scale != scaler.loss_scale():
            self.finish_open_pass()
        is_new = self.open_pass is None
        if is_new:
            self.adopt()
            plain, masters = self.split()
            if self.is_defused or (self.skip_message and all(p.grad is None for p in self.model_weights())):
                self.report_skip()
            if taken:
                plain = [param for param in plain if id(param) not in taken]
                masters = [master for master in masters if id(master.weight) not in taken]
            if is_capturing_graph():
                self.captured_grads += [p.grad for p in self.model_weights() if p.grad is not None]
            # FSDP1 adds to gradients of its own, of which these are views.
            carry = self.always_carries or self.holds_unreduced or bool(self.spread.fsdp1)
            self.open_pass = ScaledPass(plain, masters, scaler, carry)
        taken.update(self._weight_ids)
        return is_new

    def _drop_cleared_pass(self) -> None:
        if self.open_pass is not None and self.open_pass.was_cleared():
            self.drop_pass()

    def drop_pass(self) -> None:
        if self.open_pass is not None:
            self.open_pass.close()
        self.open_pass = self.unreduced_by = None
        self.has_gradients = self.holds_unreduced = False

    def unscale(self) -> bool:
        """Returns whether the pass has reached any of its weights."""
        finished, self.open_pass = self.open_pass, None
        if finished is None:
            return False
        self.spread.lay_out_gradients()
        is_reached = finished.finish()
        self.has_gradients, self.is_replayed = self.has_gradients or is_reached, is_capturing_graph()
        return is_reached

    def finish_open_pass(self) -> None:
        """End a pass whose unscaling was delayed and never asked for."""
        if self.open_pass is not None:
            scaler = self.open_pass.scaler
            scaler.clear_overflow_state()
            self.unscale()
            self.judge(scaler)

    def settle(self) -> None:
        """Before a step: do the unscaling and the overflow check that are still owed."""
        self._drop_cleared_pass()
        self.finish_open_pass()
        if (scaler := self.unreduced_by) is not None:
            self.unreduced_by = None
            scaler.clear_overflow_state()
            note_overflow([p.grad for p in self.model_weights() if p.grad is not None], scaler)
            self.judge(scaler)

    def judge(self, scaler: LossScaler) -> None:
        share_overflow(self.spread.groups, scaler)
        if scaler.update_scale():
            buffers.follow_verdict(self.models, overflowed=True)
            self.arm_skip(scaler)
        elif scaler.dynamic and self.models:
            buffers.follow_verdict(self.models, overflowed=False)

    def arm_skip(self, scaler: LossScaler) -> None:
        """The gradients become zeros, for any update that is not `step`."""
        void([param.grad for param in self.model_weights() if param.grad is not None])
        loss_id = self.scalers.index(scaler) if scaler in self.scalers else 0
        self.skip_message = (
            f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to "
            f"{scaler.loss_scale()}"
        )

    def report_skip(self) -> None:
        if self.skip_message is not None:
            maybe_print(self.skip_message)
        self.skip_message, self.is_defused = None, False

    def spend_gradients(self) -> None:
        """Scripts for O2 count on the step to clear the masters' gradients."""
        self.has_gradients = self.holds_unreduced = False
        plain, masters = self.split()
        if masters and len(process.optimizers) > 1:
            others = (o._amp_stash for o in listed(process.optimizers) if o is not self.optimizer)
            if shared := {master for other in others if other.has_gradients for master in other.masters}:
                masters = [master for master in masters if master not in shared]
        borrowed = [weight for weight in plain if weight.grad_dtype is None] if self.partition else []
        spend([master.param for master in masters] + borrowed)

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
