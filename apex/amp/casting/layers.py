"""torch's commonest layers, run without the detour through the function mode, which costs more than they do.

Each function gives the output that the mode would have given, or None where the mode has to decide.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, float32, nn
from torch.nn import Parameter

from apex._torch import modes
from apex._torch.modules import own_parameters
from apex.amp.casting import cache, rules
from apex.amp.casting.scope import plain_policy
from apex.amp.state import process

Direct = Callable[[Any, Tensor], Tensor | None]


def _linear(module: nn.Linear, x: Tensor) -> Tensor | None:
    own, policy = own_parameters(module), plain_policy()
    weight, bias = own.get("weight"), own.get("bias", x)
    if policy is None or not policy.caching or type(weight) is not Parameter or weight.dtype is not float32:
        return None
    if (
        policy.verbose
        or ("cpu" if weight.is_cpu else "cuda" if weight.is_cuda else "") not in policy.device_types
    ):
        return None
    dtype = policy.dtype
    if bias is not None:
        if type(bias) is not Parameter or bias.dtype is not float32:
            return None
        bias = cache.cast(bias, dtype)
    if x.dtype is float32:
        x = cache.NARROW[dtype](x)
    return F.linear(x, cache.cast(weight, dtype), bias) if x.dtype is dtype and not weight.is_sparse else None


def _layer_norm(module: nn.LayerNorm, x: Tensor) -> Tensor | None:
    own: Any = own_parameters(module)
    weight, bias = own.get("weight"), own.get("bias")
    if type(weight) is type(bias) is Parameter and x.dtype is weight.dtype is bias.dtype is float32:
        return F.layer_norm(x, module.normalized_shape, weight, bias, module.eps)
    return None


def _dropout(module: nn.Dropout, x: Tensor) -> Tensor | None:
    return F.dropout(x, module.p, True, module.inplace) if module.training else x


# By the layer's `forward`: our function, and the one that it calls with that one's usual rule.
_DIRECT: dict[Any, tuple[Direct, Any, Any]] = {
    nn.Linear.forward: (_linear, F.linear, rules.to_half),
    nn.LayerNorm.forward: (_layer_norm, F.layer_norm, rules.to_float),
    nn.Dropout.forward: (_dropout, F.dropout, None),
}


def run(forward: Any, module: nn.Module, x: Any) -> Tensor | None:
    direct, function, rule = _DIRECT[forward]
    if type(x) is not Tensor or modes.count_function_modes() != 1 or process.rules.get(function) is not rule:
        return None
    with modes.without_function_modes():
        return direct(module, x)


FORWARDS = frozenset(_DIRECT)
