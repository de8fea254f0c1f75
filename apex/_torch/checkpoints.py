"""torch.distributed.checkpoint loads only the entries that a new optimizer has, and demands them all.

It knows no entry that older checkpoints may lack, and shows an optimizer nothing of the checkpoint. The
one contact is its look at each tensor of the state dict, just before it plans what to read.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _frames_named(name: str) -> Iterator[Any]:
    return (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == name)


def is_for_distributed_checkpoint() -> bool:
    return any(_frames_named("_get_optim_state_dict"))


def is_making_empty_state() -> bool:
    """Whether this step is the one, on zero gradients, that a distributed checkpoint takes to get a state."""
    return any(_frames_named("_init_optim_state"))


def with_optional_entries(saved: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """An optimizer's state dict in which a parameter's "step" comes back as -1 if the checkpoint has none."""
    for key, state in saved["state"].items() if is_for_distributed_checkpoint() else ():
        if any(name in state for name in names):
            step = torch.tensor(state.get("step", -1), device="cpu").as_subclass(_Step)
            step.optional_names = names
            saved["state"][key] = {**state, "step": step}
    return saved


class _Step(Tensor):
    __torch_function__ = torch.nn.Parameter.__torch_function__
    optional_names: tuple[str, ...]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        for frame in _frames_named("set_up_planner"):
            planner = frame.f_locals.get("self")
            if hasattr(planner, "allow_partial_load") and "create_local_plan" not in vars(planner):
                planner.create_local_plan = functools.partial(_plan_without_absent_entries, planner)
        return torch.device("cpu")


def _plan_without_absent_entries(planner: Any) -> Any:
    del planner.create_local_plan
    wanted, stored = planner.state_dict, planner.metadata.state_dict_metadata
    for key, step in [(key, value) for key, value in wanted.items() if isinstance(value, _Step)]:
        if key not in stored:
            step.fill_(-1)
        for optional in (key.removesuffix("step") + name for name in step.optional_names):
            if optional not in stored:
                wanted.pop(optional, None)
    return planner.create_local_plan()
