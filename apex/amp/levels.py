"""The optimization levels as a table, and the checks on their options."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from apex.amp.state import refuse

HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclasses.dataclass
class Properties:
    """What `initialize` was asked for, after overrides."""

    opt_level: str
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool | None
    master_weights: bool | None
    loss_scale: float | str
    enabled: bool = True

    @property
    def options(self) -> dict[str, Any]:
        return vars(self)

    @property
    def half_dtype(self) -> torch.dtype | None:
        """The 16-bit type that the model computes in, if any."""
        if self.cast_model_type in HALF_DTYPES:
            return self.cast_model_type
        if self.patch_torch_functions:
            return torch.bfloat16 if self.opt_level in ("O4", "O5") else torch.float16
        return None


LEVELS = {
    level.opt_level: level
    for level in (
        Properties("O0", torch.float32, False, None, False, 1.0),
        Properties("O1", None, True, None, None, "dynamic"),
        Properties("O2", torch.float16, False, True, True, "dynamic"),
        Properties("O3", torch.float16, False, False, False, 1.0),
        Properties("O4", None, True, None, None, 1.0),
        Properties("O5", torch.bfloat16, False, True, True, 1.0),
    )
}


def resolve(opt_level: str, **overrides: Any) -> Properties:
    """The level's properties, with each override that is not None checked and applied."""
    if not isinstance(opt_level, str) or opt_level not in LEVELS:
        raise RuntimeError(
            f"Unknown opt_level {opt_level!r}. The levels are {', '.join(map(repr, LEVELS))}: "
            "each starts with the capital letter O, not with a zero."
        )
    level = LEVELS[opt_level]
    given = {name: value for name, value in overrides.items() if value is not None}
    if "loss_scale" in given:
        given["loss_scale"] = parse_loss_scale(given["loss_scale"])
    for name in {"keep_batchnorm_fp32", "master_weights", "patch_torch_functions"} & given.keys():
        given[name] = _parse_flag(name, given[name])
    if given.get("cast_model_type") is False:
        given["cast_model_type"] = None
    check_dtype("cast_model_type", given.get("cast_model_type"))

    if level.patch_torch_functions:
        for name in ("cast_model_type", "keep_batchnorm_fp32", "master_weights"):
            if given.get(name) not in (None, torch.float32):
                refuse(
                    f"{name}={given[name]} does not go with {opt_level}, which keeps the weights in float32 "
                    "and casts around each op. Leave it out, or use O2 (O5 for bfloat16)."
                )
    elif given.get("patch_torch_functions"):
        refuse(f"patch_torch_functions=True does not go with {opt_level}. Use O1 (O4 for bfloat16).")
    return dataclasses.replace(level, **given)


def parse_loss_scale(value: Any) -> float | str:
    if value == "dynamic":
        return "dynamic"
    try:
        scale = float(value)
    except (TypeError, ValueError):
        scale = math.nan
    if not 0 < scale < math.inf:
        raise ValueError(f'loss_scale must be "dynamic" or a positive number such as 128.0, not {value!r}.')
    return scale


def check_dtype(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, torch.dtype) and value.is_floating_point):
        raise TypeError(
            f"{name} must be torch.float16, torch.bfloat16, torch.float32 or None, not {value!r}."
        )


class _FlagError(ValueError, AssertionError):
    """Also an AssertionError, which is what programs written for NVIDIA's apex catch."""


def _parse_flag(name: str, value: object) -> bool:
    if value not in (True, False, "True", "False"):
        raise _FlagError(f'{name} must be True, False, "True", "False" or None, not {value!r}.')
    return value in (True, "True")
