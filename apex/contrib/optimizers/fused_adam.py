"""Adam as apex first had it: eps meets the uncorrected second moment, and the correction scales the decay."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex import kernels
from apex.kernels import checks, updates
from apex.kernels.dispatch import Scalar, Tensors
from apex.optimizers.partition import note_zero, partition_of


@torch.no_grad()
def legacy_adam(
    weights: updates.Weights,
    m: Tensors,
    v: Tensors,
    step: int,
    *,
    lr: Scalar,
    betas: tuple[float, float],
    eps: float,
    eps_inside_sqrt: bool,
    bias_correction: bool,
    weight_decay: float,
) -> None:
    if bias_correction:
        if step < 1:
            raise ValueError(f"Adam's step counts from 1, and this is {step}.")
        lr = lr * math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)
    averaging = updates.Averaging(betas, eps, step, bias_correction=False)
    decay = updates.Decay.of(weight_decay, decoupled=True)
    # The kernel has no eps inside the root. At a rate of 0 it only advances the moments.
    updates.adam(weights, m, v, 0.0 if eps_inside_sqrt else lr, averaging, decay)
    if eps_inside_sqrt:
        for param, first, second in zip(weights.params, m, v, strict=True):
            param -= lr * (first / (second + eps).sqrt() + weight_decay * param)
        if weights.copies is not None:
            kernels.scale(weights.params, weights.copies, 1.0)


class FusedAdam(torch.optim.Optimizer):
    """Steps float32 weights from gradients that may be scaled and 16-bit, and can write 16-bit copies.

    `max_grad_norm` clips each group's gradients. `use_mt` and `amp_scale_adjustment` have no effect.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam has no AMSGrad variant. Use torch.optim.Adam(amsgrad=True).")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "max_grad_norm": max_grad_norm})
        self.eps_mode = 0 if eps_inside_sqrt else 1
        note_zero(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"eps_mode": self.eps_mode}

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: Iterable[Any] | None = None,
        output_params: Iterable[Any] | None = None,
        scale: Scalar = 1.0,
        grad_norms: Iterable[Scalar | None] | None = None,
    ) -> Any:
        """`grads` stand in for `.grad`, and `output_params` receive the new weights.

        Each is a list for each group, or one flat list. The gradients, and their norms for each group in
        `grad_norms`, are `scale` times too large.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = self.param_groups
        all_rows = [
            _checked_rows(group["params"], *given)
            for group, *given in zip(
                groups, self._by_group(grads), self._by_group(output_params), strict=True
            )
        ]
        norms = [None] * len(groups) if grad_norms is None else grad_norms
        for index, (group, rows, norm) in enumerate(list(zip(groups, all_rows, norms, strict=True))):
            if rows:
                self._step_group(group, rows, self._unscaling(index, rows, scale, norm))
        return loss

    def _unscaling(self, index: int, rows: list[_Row], scale: Scalar, norm: Scalar | None) -> Scalar:
        """The factor that unscales and clips the gradients of that group."""
        if (max_norm := self.param_groups[index]["max_grad_norm"]) <= 0:
            return 1 / scale
        if norm is None:
            norms = [kernels.l2_norms([grad for _, grad, _ in rows])]
            if (partition := partition_of(self)) is not None:
                norms += partition.gradient_norms_of_others(self, slice(index, index + 1))
            norm = kernels.total_norm(torch.cat([part.to(norms[0].device) for part in norms]))
        excess = (norm / scale + 1e-6) / max_norm
        return 1 / (scale * (excess.clamp(min=1) if isinstance(excess, Tensor) else max(excess, 1)))

    def _by_group(self, given: Iterable[Any] | None) -> list[list[Any]]:
        sizes = [len(group["params"]) for group in self.param_groups]
        if given is None:
            return [[None] * size for size in sizes]
        items = list(given)
        is_flat = all(item is None or isinstance(item, Tensor) for item in items)
        lists = [items] if is_flat else [list(item) for item in items]
        if (found := list(map(len, lists))) != sizes:
            raise ValueError(
                f"grads and output_params need an entry for each parameter. The groups have {sizes}, "
                f"and the lists {found}."
            )
        return lists

    def _step_group(self, group: dict[str, Any], rows: list[_Row], grad_scale: Scalar) -> None:
        batches: dict[tuple[int, bool], list[tuple[Any, ...]]] = {}
        for param, grad, copy in rows:
            if not (state := self.state[param]):
                state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
            state["step"] += 1
            batch = batches.setdefault((int(state["step"]), copy is not None), [])
            batch.append((grad, param, copy, state["exp_avg"], state["exp_avg_sq"]))
        options = {name: group[name] for name in ("lr", "betas", "eps", "bias_correction", "weight_decay")}
        for (step, has_copies), batch in batches.items():
            grads, params, copies, m, v = zip(*batch, strict=True)
            weights = updates.Weights(grads, params, copies if has_copies else None, grad_scale)
            legacy_adam(weights, m, v, step, eps_inside_sqrt=self.eps_mode == 0, **options)


_Row = tuple[Tensor, Tensor, Tensor | None]  # a parameter, its gradient and its copy


def _checked_rows(params: Tensors, grads: list[Any], copies: list[Any]) -> list[_Row]:
    grads = [param.grad if grad is None else grad for param, grad in zip(params, grads, strict=True)]
    rows = [row for row in zip(params, grads, copies, strict=True) if row[1] is not None]
    if any(param.itemsize < 4 for param, _, _ in rows):
        raise TypeError("This FusedAdam needs float32 weights. Wrap it in FP16_Optimizer, which makes them.")
    filled = [(param, grad, param if copy is None else copy) for param, grad, copy in rows]
    if filled:
        checks.check_lists("FusedAdam", list(zip(*filled, strict=True)))
    return rows
