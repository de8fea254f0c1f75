from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex._torch.checkpoints import is_making_empty_state
from apex.kernels import updates
from apex.optimizers import whole_norms
from apex.optimizers.base import Batch, FusedOptimizer, Group, State, averaging_of, refuse_amsgrad
from apex.optimizers.partition import partition_of

_NO_NORM_YET = -1.0


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad: momentum on gradients, divided by a running average of each tensor's gradient norm.

    A group keeps those averages in "exp_avg_sq": a vector for its 16-bit parameters and one for the others.
    Under ZeRO, which gathers no group's state from other ranks, each parameter's state has its own.
    """

    _state_keys = ("exp_avg",)
    _options = (*FusedOptimizer._options, "moment_mode")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_amsgrad("FusedNovoGrad", amsgrad)
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        defaults |= {"grad_averaging": grad_averaging, "norm_type": norm_type, "init_zero": init_zero}
        super().__init__(params, defaults)
        self.moment_mode = 0 if reg_inside_moment else 1
        self.set_grad_none = set_grad_none
        whole_norms.prepare(self)

    def _update(self, batches: list[Batch]) -> None:
        running: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            updates.check_norm_type(group["norm_type"])
            running |= _unpack(group, [self.state.get(param, {}) for param in group["params"]])
        self._count_steps()
        is_dummy = not self.state and is_making_empty_state()
        for batch, current in self._with_gradient_norms(batches):
            group = batch.group
            norms: Tensor | None
            if not batch.is_new:
                norms = torch.stack([running[owner] for owner in batch.owners]).to(current.device)
                norms = torch.where(norms == _NO_NORM_YET, current, norms)
            else:
                norms = (
                    torch.zeros(len(batch.owners), device=batch.params[0].device)
                    if group["init_zero"]
                    else None
                )
            norms = updates.novograd(
                batch.weights,
                batch.buffers[0],
                norms,
                group["lr"],
                averaging_of(group),
                weight_decay=group["weight_decay"],
                reg_inside_moment=self.moment_mode == 0,
                norm_type=group["norm_type"],
                current=current,
            )
            if is_dummy:  # it must leave no trace: a norm of 0 would make the next steps far larger
                norms = norms if group["init_zero"] else torch.full_like(norms, _NO_NORM_YET)
                torch._foreach_zero_(batch.buffers[0])
            running.update(zip(batch.owners, norms.unbind(), strict=True))
        for group in self.param_groups if is_dummy else ():
            group["step"] -= 1
        if partition_of(self) is None:
            for group in self.param_groups:
                _pack(group, running)
        else:
            for owner, norm in running.items():
                self.state[owner]["exp_avg_sq"] = norm

    def _with_gradient_norms(self, batches: list[Batch]) -> list[tuple[Batch, Tensor]]:
        pairs: list[tuple[Batch, Tensor]] = []
        for norm_type in sorted({group["norm_type"] for group in self.param_groups}):
            alike = [batch for batch in batches if batch.group["norm_type"] == norm_type]
            norms = [updates.gradient_norms(batch.weights, norm_type) for batch in alike]
            norms = whole_norms.join(self.param_groups, alike, norms, norm_type or math.inf)
            pairs += zip(alike, norms, strict=False)
        return pairs

    def _adopt_group(self, group: Group, states: list[State]) -> None:
        super()._adopt_group(group, states)
        _pack(group, _unpack(group, states))
        for state in states:
            state.pop("exp_avg_sq", None)


def _by_width(params: list[Tensor]) -> list[list[Tensor]]:
    return [[p for p in params if p.element_size() == 2], [p for p in params if p.element_size() != 2]]


def _unpack(group: Group, states: list[State]) -> dict[Tensor, Tensor]:
    """The running norm of each parameter that has been stepped."""
    stepped = {
        param: state for param, state in zip(group["params"], states, strict=True) if "exp_avg" in state
    }
    if all("exp_avg_sq" in state for state in stepped.values()):
        return {param: state["exp_avg_sq"].to(param.device) for param, state in stepped.items()}
    params = list(stepped)
    narrow, wide = _by_width(params)
    vectors = group.get("exp_avg_sq", ())
    counts = [len(vector) for vector in vectors]
    if counts == [len(narrow), len(wide)]:
        params = narrow + wide
    elif sorted(counts) != [0, len(params)]:  # one full vector fits whatever the dtypes are now
        raise ValueError(
            f"The group holds gradient norms for {counts} 16-bit and other parameters, but has "
            f"{[len(narrow), len(wide)]}. Use the dtypes and the optimizer that its state was made with."
        )
    return dict(zip(params, [norm for vector in vectors for norm in vector.unbind()], strict=True))


def _pack(group: Group, running: dict[Tensor, Tensor]) -> None:
    if params := [param for param in group["params"] if param in running]:
        device = params[0].device
        group["exp_avg_sq"] = [
            torch.stack([running[p].to(device) for p in part]) if part else torch.zeros(0, device=device)
            for part in _by_width(params)
        ]
