"""Loads upstream's and torch.optim's checkpoints, without rounding float32 state to a 16-bit parameter."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FusedOptimizer = Any  # base.py imports this file

# Options of torch.optim that change its formulas in ways that the kernels do not follow.
_UNSUPPORTED = ("amsgrad", "maximize", "lr_decay")


@dataclass
class _Sealed:
    """Hides a parameter's state from torch's loader, which would cast it to the parameter's dtype."""

    state: dict[str, Any]


@contextlib.contextmanager
def adapting(optimizer: FusedOptimizer) -> Iterator[None]:
    """Work inside torch's `load_state_dict`: after the user's pre-hooks, and before the user's post-hooks."""
    with (
        optimizer.register_load_state_dict_pre_hook(_adapt),
        optimizer.register_load_state_dict_post_hook(_unseal, prepend=True),
    ):
        yield


def _adapt(optimizer: FusedOptimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    sizes = [
        [len(group["params"]) for group in groups]
        for groups in (optimizer.param_groups, saved["param_groups"])
    ]
    if sizes[0] != sizes[1]:
        return None  # torch words this error
    groups, sealed = [], dict(saved["state"])
    for current, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for option in _UNSUPPORTED:
            if saved_group.get(option):
                raise ValueError(
                    f"The checkpoint uses {option}, which {type(optimizer).__name__} lacks; "
                    "resume it with the torch.optim class that wrote it."
                )
        group = {
            key: current[key] for key in optimizer.defaults if key in current and key != "step"
        } | saved_group
        keys, params = saved_group["params"], current["params"]
        states = [
            _copy_state(optimizer, key, saved["state"].get(key, {}), p)
            for key, p in zip(keys, params, strict=True)
        ]
        group["params"] = params
        optimizer._adopt_group(group, states)
        groups.append(group | {"params": keys})
        for key, state in zip(keys, states, strict=True):
            if key in sealed:
                sealed[key] = {"sealed": _Sealed(state)}
    return {**saved, "state": sealed, "param_groups": groups}


def _copy_state(
    optimizer: FusedOptimizer, key: object, saved: dict[str, Any], param: Tensor
) -> dict[str, Any]:
    state = {name: value for name, value in saved.items() if value is not None}
    if "step" in state and state["step"] < 0:  # a distributed checkpoint had none
        del state["step"]
    for name in optimizer._state_keys if state else ():
        value = state.get(name)
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is missing"
            raise ValueError(
                f"The checkpoint's {name!r} for parameter {key} {found}, but {type(optimizer).__name__} "
                f"needs one of shape {list(param.shape)}. It was saved for another model or optimizer."
            )
        # Laid out like the parameter, as the kernels want it.
        state[name] = torch.empty_like(param, dtype=optimizer._state_dtype(param)).copy_(value.detach())
    return state


def _unseal(optimizer: torch.optim.Optimizer) -> None:
    for param, state in optimizer.state.items():
        if isinstance(state, dict) and isinstance(state.get("sealed"), _Sealed):
            optimizer.state[param] = state["sealed"].state
