"""The rules that cast an op's arguments. Each takes (policy, args, kwargs) and gives new (args, kwargs)."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from apex import _torch_private
from apex.amp.casting import cache
from apex.amp.state import Policy

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Call = tuple[Args, Kwargs]
Rule = Callable[[Policy, Args, Kwargs], Call]

WRITING_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__setitem__")


def to_half(policy: Policy, args: Args, kwargs: Kwargs) -> Call:
    operands = _operands(policy, args, kwargs)
    if policy.to_half and all(operand.layout is torch.strided for operand in operands):
        return _convert(policy, operands, policy.dtype, args, kwargs)
    return promote(policy, args, kwargs)


def to_float(policy: Policy, args: Args, kwargs: Kwargs) -> Call:
    if policy.to_float:
        return _convert(policy, _operands(policy, args, kwargs), torch.float32, args, kwargs)
    return promote(policy, args, kwargs)


def promote(policy: Policy, args: Args, kwargs: Kwargs) -> Call:
    operands = _operands(policy, args, kwargs)
    for operand in operands:
        if operand.dtype is torch.float32:
            return _convert(policy, operands, torch.float32, args, kwargs)
    return args, kwargs


def to_receiver(policy: Policy, args: Args, kwargs: Kwargs) -> Call:
    """An in-place op keeps the dtype of the tensor that it writes."""
    if not args[0].is_floating_point():
        return args, kwargs
    return _convert(policy, _operands(policy, args, kwargs), args[0].dtype, args, kwargs)


def refuse_half(message: str) -> Rule:
    def rule(policy: Policy, args: Args, kwargs: Kwargs) -> Call:
        if policy.to_float and any(t.dtype is policy.dtype for t in _operands(policy, args[:1], {})):
            raise NotImplementedError(message)
        return args, kwargs

    return rule


def banned(message: str) -> Rule:
    def rule(policy: Policy, args: Args, kwargs: Kwargs) -> Call:
        strict = policy.to_float and not policy.allow_banned
        if strict and any(operand.dtype is policy.dtype for operand in _operands(policy, args, kwargs)):
            raise NotImplementedError(message)
        return to_float(policy, args, kwargs)

    return rule


def attention(*mask_positions: int) -> Rule:
    """`to_half`, but a mask's -1e9 must not become -inf: a fully masked row would turn into NaN."""

    def rule(policy: Policy, args: Args, kwargs: Kwargs) -> Call:
        if policy.to_half and _operands(policy, args, kwargs):
            args = tuple(_fit_mask(policy, a) if i in mask_positions else a for i, a in enumerate(args))
            kwargs = {k: _fit_mask(policy, v) if k.endswith("_mask") else v for k, v in kwargs.items()}
        return to_half(policy, args, kwargs)

    return rule


def _fit_mask(policy: Policy, mask: Any) -> Any:
    if not isinstance(mask, Tensor) or mask.dtype is not torch.float32:
        return mask
    lowest = torch.finfo(policy.dtype).min / 4  # room for a second mask and the scores
    return torch.where(mask == -math.inf, mask, mask.clamp(min=lowest))


def filling(*positions: int, then: Rule | None = None) -> Rule:
    """`scores.masked_fill(mask, -1e9)` was written for float32 scores: saturate the values that are given."""

    def rule(policy: Policy, args: Args, kwargs: Kwargs) -> Call:
        operands = [operand for operand in _operands(policy, args, kwargs) if operand.dim() > 0]
        if operands and kwargs.get("dtype") is None and all(t.dtype is policy.dtype for t in operands):
            limit = torch.finfo(policy.dtype).max
            args = tuple(_saturate(arg, limit) if i in positions else arg for i, arg in enumerate(args))
            kwargs = {name: _saturate(value, limit) for name, value in kwargs.items()}
        return (args, kwargs) if then is None else then(policy, args, kwargs)

    return rule


def _saturate(value: Any, limit: float) -> Any:
    if isinstance(value, Tensor):
        is_wide = value.dtype is torch.float32 and value.dim() == 0
        return torch.where(value.isinf(), value, value.clamp(-limit, limit)) if is_wide else value
    if isinstance(value, numbers.Real) and limit < abs(float(value)) < math.inf:
        return math.copysign(limit, float(value))
    return value


def recurrent(policy: Policy, args: Args, kwargs: Kwargs) -> Call:
    """cuDNN wants a layer's weights in one buffer, so weights that come in one are cast as one."""
    if policy.to_half and not torch.compiler.is_compiling() and not torch.jit.is_tracing():
        args = tuple(_cast_packed(policy, arg) if isinstance(arg, list) else arg for arg in args)
    return to_half(policy, args, kwargs)


def _cast_packed(policy: Policy, weights: list[Tensor]) -> list[Tensor]:
    if any(type(w) is not torch.nn.Parameter or w.dtype is not torch.float32 for w in weights):
        return weights
    storage = weights[0].untyped_storage()
    if (
        weights[0].device.type not in policy.device_types
        or any(weight.untyped_storage() is not storage for weight in weights)
        or sum(weight.nbytes for weight in weights) != storage.nbytes()
    ):
        return weights
    in_order = sorted(weights, key=Tensor.storage_offset)
    packed = torch.cat([weight.reshape(-1) for weight in in_order]).to(policy.dtype)
    pieces = packed.split([weight.numel() for weight in in_order])
    by_offset = {w.storage_offset(): piece.view_as(w) for w, piece in zip(in_order, pieces, strict=True)}
    return [by_offset[weight.storage_offset()] for weight in weights]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an op's arguments, also those in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def map_tensors(function: Callable[[Tensor], Tensor], args: Args, kwargs: Kwargs) -> Call:
    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if type(value) in (list, tuple):
            return type(value)([visit(item) for item in value])
        return value

    return visit(tuple(args)), {name: visit(value) for name, value in kwargs.items()}


def _operands(policy: Policy, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The floating operands; none if the op runs on another device or in a type that is not the policy's."""
    operands = []
    on_device = False
    for tensor in tensors_in((*args, *kwargs.values())):
        if tensor.dtype is torch.float32 or tensor.dtype is policy.dtype:
            operands.append(tensor)
            on_device = on_device or ("cpu" if tensor.is_cpu else tensor.device.type) in policy.device_types
        elif tensor.is_floating_point() and tensor.dim() > 0:
            return []
    return operands if on_device else []


def _convert(policy: Policy, operands: list[Tensor], dtype: torch.dtype, args: Args, kwargs: Kwargs) -> Call:
    out = kwargs.get("out")
    if out is not None:
        if not isinstance(out, Tensor) or out.dtype not in (torch.float32, policy.dtype):
            return args, kwargs
        dtype = out.dtype
    if all(operand.dtype is dtype for operand in operands):
        return args, kwargs
    # Attention picks its one-matmul path by `query is key`, so one tensor gets one cast.
    done: list[tuple[Tensor, Tensor]] = []

    def convert(tensor: Tensor) -> Tensor:
        for source, result in done:
            if source is tensor:
                return result
        done.append((tensor, cast_tensor(policy, tensor, dtype)))
        return done[-1][1]

    return map_tensors(convert, args, kwargs)


def cast_tensor(policy: Policy, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Between float32 and the policy's type; any other tensor comes back as it is."""
    if tensor.dtype is dtype or (tensor.dtype is not torch.float32 and tensor.dtype is not policy.dtype):
        return tensor
    if policy.verbose and not torch.compiler.is_compiling():
        print(f"amp: {tensor.dtype} -> {dtype} for a tensor of shape {tuple(tensor.shape)}")
    if policy.caching and dtype is policy.dtype:
        return cache.cast(tensor, dtype)
    return tensor.to(dtype)


@_torch_private.constant_under_dynamo
def op_name(func: Any) -> str:
    return getattr(func, "__name__", "")


def writes_in_place(name: str) -> bool:
    return name in WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
