"""The usual case of the ops that a model calls most, at the least cost for the host.

Each function takes an op's arguments, and gives the positional ones to call it with: what its rule would have
made of them, and what autocast leaves alone. It gives None for whatever needs the rule itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, float32, strided
from torch.nn import Parameter

from apex import _autocast
from apex._torch import tracers
from apex.amp.casting import cache, rules
from apex.amp.casting.cache import NARROW
from apex.amp.casting.rules import Args, Rule
from apex.amp.casting.scope import plain_policy

Shortcut = Callable[[Args, Any], Args | None]

# None of these warns, so they need not be called from the user's line.
_ARITHMETIC = frozenset(
    spelling.format(name)
    for name in ("add", "sub", "mul", "div", "truediv", "eq", "ne", "lt", "le", "gt", "ge")
    for spelling in ("{}", "__{}__", "__r{}__")
)
_FREQUENT = _ARITHMETIC | {
    "__get__", "__getitem__", "__len__", "__matmul__", "__neg__", "__pow__", "addmm", "bmm", "cat", "chunk",
    "contiguous", "conv2d", "dim", "dropout", "embedding", "expand", "flatten", "float", "gelu", "layer_norm",
    "linear", "matmul", "mean", "neg", "numel", "permute", "pow", "relu", "reshape", "rsqrt", "sigmoid",
    "scaled_dot_product_attention", "silu", "size", "split", "squeeze", "tanh", "to", "transpose",
    "unsqueeze", "view", "_enter_autocast", "_exit_autocast",
}  # fmt: skip


def as_it_is(args: Args, kwargs: Any) -> Args:
    return args


def _arithmetic(args: Args, kwargs: Any) -> Args | None:
    """Torch promotes by itself, to the same result as a cast, unless one operand is a scalar."""
    if kwargs or len(args) != 2:
        return None
    first, second = args
    if type(first) is not Tensor and type(first) is not Parameter:
        return None
    if not isinstance(second, Tensor) or first.dtype is second.dtype:
        return args
    return args if first.dim() and second.dim() and not tracers.jit_tracing_state() else None


def _if_uniform(args: Args, kwargs: Any) -> Args | None:
    """For a function of a list of tensors."""
    if not args or type(args[0]) not in (list, tuple):
        return None
    dtypes = {getattr(tensor, "dtype", None) for tensor in args[0]}
    ours = _autocast.thread.amps_dtype  # autocast refuses to join tensors of the other 16-bit type
    return args if len(dtypes) == 1 and (ours is None or ours in dtypes or float32 in dtypes) else None


def _float32(args: Args, kwargs: Any) -> Args | None:
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor) and value.dtype is not float32:
            return None
    return args


def _activation(args: Args, kwargs: Any) -> Args | None:
    return args if plain_policy() else None


def product(args: Args, kwargs: Any) -> Args | None:
    for value in kwargs.values() if kwargs else ():
        if isinstance(value, Tensor):
            return None
    if (policy := plain_policy()) is None or policy.verbose:
        return None
    dtype, cast, latest = policy.dtype, [*args], None
    for index, arg in enumerate(args):
        kind = type(arg)
        if kind is Tensor or kind is Parameter:
            if arg.dtype is not dtype:
                if (
                    arg.dtype is not float32
                    or not policy.caching
                    or arg is latest
                    or arg.layout is not strided
                    or ("cpu" if arg.is_cpu else "cuda" if arg.is_cuda else "") not in policy.device_types
                ):
                    return None
                latest, cast[index] = arg, NARROW[dtype](arg) if kind is Tensor else cache.cast(arg, dtype)
        elif arg is not None and isinstance(arg, Tensor):
            return None
    return tuple(cast)


def _attention(args: Args, kwargs: Any) -> Args | None:
    return product(args, kwargs) if len(args) == 3 else None


_BY_RULE: dict[Any, Shortcut] = {
    None: as_it_is,
    rules.to_half: product,
    rules.to_float: _float32,
    rules.activation: _activation,
    rules.dot_product_attention: _attention,
}


def shortcut_for(name: str, rule: Rule | None) -> Shortcut | None:
    if name not in _FREQUENT:
        return None
    if rule is rules.promote:
        return _arithmetic if name in _ARITHMETIC else _if_uniform if name == "cat" else None
    return _BY_RULE.get(rule)
