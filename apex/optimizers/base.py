"""What the fused optimizers share: sorting parameters into batches, checking them, and loading state."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from apex._torch import modes
from apex._tracing import is_capturing_graph, never_compiled
from apex.kernels import shards
from apex.kernels.checks import check_lists
from apex.kernels.updates import Averaging, Weights
from apex.optimizers import checkpoints
from apex.optimizers import masters as master_weights
from apex.optimizers.masters import Master, gradient
from apex.optimizers.watching import masters_of

Group = dict[str, Any]
State = dict[str, Any]
Closure = Callable[[], Any] | None


@dataclass
class Batch:
    """Parameters of one group that a single kernel call can update."""

    group: Group
    is_new: bool  # this is their first step
    owners: list[Tensor] = field(default_factory=list)  # as they stand in the group
    grads: list[Tensor] = field(default_factory=list)
    params: list[Tensor] = field(default_factory=list)  # the owners, or their float32 masters
    states: list[State] = field(default_factory=list)
    copies: list[Tensor] = field(default_factory=list)
    buffers: list[list[Tensor]] = field(default_factory=list)  # a list for each of the optimizer's state keys

    @property
    def weights(self) -> Weights:
        return Weights(self.grads, self.params, self.copies or None, take_edits=bool(self.copies))


def averaging_of(group: Group, step: Any = None) -> Averaging:
    step = group["step"] if step is None else step
    return Averaging(
        group["betas"], group["eps"], step, group["bias_correction"], group.get("grad_averaging", True)
    )


def refuse_amsgrad(name: str, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{name} has no AMSGrad variant; use torch.optim.Adam(amsgrad=True).")


class FusedOptimizer(torch.optim.Optimizer):
    """Updates a master and its 16-bit weight in one pass. Subclasses implement `_update`."""

    _state_keys: tuple[str, ...] = ()
    _options: tuple[str, ...] = ("set_grad_none",)  # the attributes that a copy or a pickle keeps
    _counts_steps = True
    _batch_key = ""  # an entry of the state in which the parameters of a batch agree

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            _check_hyperparameters({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def step(self, closure: Closure = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's value."""
        return self._step(closure)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this class's state, or that of its counterpart in torch.optim."""
        with checkpoints.adapting(self):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self._options}}

    def _update(self, batches: list[Batch]) -> None:
        raise NotImplementedError

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        # Squared gradients underflow in float16, and bfloat16 loses the small steps of a running average.
        return torch.promote_types(param.dtype, torch.float32)

    def _adopt_group(self, group: Group, states: list[State]) -> None:
        """Bring a saved group and its parameters' states, both copies, into this optimizer's form."""
        if "step" in group:
            group["step"] = int(group["step"])

    def _own_masters(self) -> dict[Tensor, Master]:
        """The float32 masters that the optimizer keeps by itself, without amp."""
        return {}

    def _count_steps(self) -> None:
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1

    @never_compiled  # it is fused already, and its changing counters would force a compilation each time
    def _step(self, closure: Closure) -> Any:
        if self._counts_steps and is_capturing_graph():
            self._check_capturable()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad(), modes.without_function_modes():
            rows = [masters_of(group["params"]) for group in self.param_groups]
            if own := self._own_masters():
                rows = [
                    [master or own.get(param) for master, param in zip(row, group["params"], strict=True)]
                    for row, group in zip(rows, self.param_groups, strict=True)
                ]
            masters = [master for row in rows for master in row if master and not master.stepping_thread]
            with master_weights.lock if masters else contextlib.nullcontext():
                master_weights.before_fused_update(masters)
                try:
                    batches = self._batches(rows)
                except RuntimeError:  # the model may have been moved or resized
                    master_weights.follow_model(masters)
                    batches = self._batches(rows)
                self._update(batches)
                master_weights.after_fused_update(masters)
        for batch in batches:
            if batch.is_new:
                for owner, state in zip(batch.owners, batch.states, strict=True):
                    self.state[owner].update(state)
        return loss

    def _check_capturable(self) -> None:
        if not all(isinstance(group.get("step"), Tensor) for group in self.param_groups):
            raise RuntimeError(
                f"This {type(self).__name__} counts its steps on the host, so each replay of a CUDA graph "
                "would repeat one bias correction. Use FusedAdam(capturable=True) or FusedMixedPrecisionLamb."
            )

    def _batches(self, rows: list[list[Master | None]]) -> list[Batch]:
        batches = [
            b for group, row in zip(self.param_groups, rows, strict=True) for b in self._sort(group, row)
        ]
        for batch in batches:
            self._fill_buffers(batch)
        return batches

    def _sort(self, group: Group, masters: list[Master | None]) -> list[Batch]:
        rows: dict[Any, list[Any]] = collections.defaultdict(list)
        states = dict(zip(map(id, self.state), self.state.values(), strict=True))  # a master hashes slowly
        first_key, own_key = self._state_keys[0], self._batch_key
        for owner, master in zip(group["params"], masters, strict=True):
            if master is None:
                param, copy, grad = owner, None, owner.grad
            else:
                param, copy = master.weight, None if master.stepping_thread else master.param
                grad = gradient(master) if owner is param else owner.grad
            if grad is not None:
                state = states.get(id(owner)) or self.state.get(owner) or {}
                key = state.get(first_key) is None, copy is None, grad.is_sparse, state.get(own_key)
                rows[key].append((owner, grad, param, state, copy))
        batches = []
        for (is_new, has_no_copies, is_sparse, _), alike in rows.items():
            if is_sparse:
                raise RuntimeError(
                    f"{type(self).__name__} does not support sparse gradients; "
                    "use dense ones, or torch.optim.SparseAdam for those parameters."
                )
            columns = list(map(list, zip(*alike, strict=True)))
            batches.append(Batch(group, is_new, *columns[: 4 if has_no_copies else 5]))
        return batches

    def _fill_buffers(self, batch: Batch) -> None:
        """New state joins `self.state` only after the step, so an error leaves the optimizer as it was."""
        if batch.is_new:
            if is_capturing_graph():
                raise RuntimeError(
                    f"{type(self).__name__} would reset its state in each replay of a CUDA graph. Take one "
                    "step before the capture."
                )
            batch.states = [
                {key: torch.zeros_like(param, dtype=self._state_dtype(param)) for key in self._state_keys}
                for param in batch.params
            ]
        batch.buffers = [[state[key] for state in batch.states] for key in self._state_keys]
        lists = [batch.params, batch.grads, *batch.buffers, *([batch.copies] if batch.copies else [])]
        check_lists(f"{type(self).__name__} (parameters, gradients and state)", lists)
        if shards.are_in(batch.params):
            torch.autograd.graph.increment_version(batch.params + batch.copies)
            for tensors, local in [(tensors, shards.local(tensors, batch.params)) for tensors in lists]:
                tensors[:] = local


def _check_hyperparameters(group: Group) -> None:
    for name in ("lr", "eps", "weight_decay", "momentum"):
        if group.get(name, required) is not required and not group[name] >= 0:
            raise ValueError(f"{name} must be 0 or more, not {group[name]}.")
    if "betas" in group and (len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"])):
        raise ValueError(f"betas must be two numbers from 0 to below 1, not {group['betas']}.")
    if group.get("nesterov") and (group["momentum"] <= 0 or group["dampening"] != 0):
        raise ValueError("Nesterov momentum needs momentum above 0 and dampening of 0.")
