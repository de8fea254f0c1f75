"""The rules that cast an op's arguments. Each takes a policy and a call, and gives the call to make."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, nn

from apex._nested import map_arguments, tensors_in
from apex._torch.dynamo import constant_under_dynamo
from apex._tracing import is_tracing
from apex.amp.casting import cache
from apex.amp.casting.policies import Policy
from apex.amp.levels import HALF_DTYPES

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Call = tuple[Any, Args, Kwargs]
Rule = Callable[[Policy, Any, Args, Kwargs], Call]

WRITING_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__setitem__")
# These take a float32 scalar beside 16-bit tensors, and give 16 bits.
_TAKE_SCALARS = frozenset(
    spelling.format(name)
    for name in ("add", "sub", "mul", "div", "truediv", "true_divide", "pow", "addcmul", "addcdiv", "where")
    for spelling in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
)


def to_half(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    operands = _operands(policy, args, kwargs)
    wanted = policy.narrows or (policy.narrows_mixed and _are_mixed(policy, operands))
    if wanted and all(operand.layout is torch.strided for operand in operands):
        return _convert(policy, operands, policy.dtype, func, args, kwargs)
    return promote(policy, func, args, kwargs)


def to_half_anywhere(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """For what the user has asked to have in 16 bits, which holds outside a model too."""
    return to_half(policy._replace(narrows=True) if policy.widens else policy, func, args, kwargs)


def to_float(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    if policy.widens and kwargs.get("dtype") not in HALF_DTYPES:  # a norm refuses to narrow its input
        return _convert(policy, _operands(policy, args, kwargs), float32, func, args, kwargs)
    return promote(policy, func, args, kwargs)


def promote(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    operands = _operands(policy, args, kwargs)
    if _are_mixed(policy, operands, takes_scalars=op_name(func) in _TAKE_SCALARS and "out" not in kwargs):
        return _convert(policy, operands, float32, func, args, kwargs)
    return func, args, kwargs


def to_receiver(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """An op that only stores its operand rounds it to the dtype of the tensor that it writes."""
    if not args[0].is_floating_point():
        return func, args, kwargs
    return _convert(policy, _operands(policy, args, kwargs), args[0].dtype, func, args, kwargs)


def in_place(policy: Policy, func: Any, args: Args, kwargs: Kwargs, widen: Rule = promote) -> Call:
    """An op that computes in place rounds its result to the tensor that it writes, and not its operands."""
    _, cast, kwargs = widen(policy, func, args, kwargs)
    if cast is args or all(
        receiver.dtype is float32 or not receiver.is_floating_point() for receiver in tensors_in(args[:1])
    ):
        return func, cast, kwargs
    return functools.partial(write_back, func, args[0]), cast, kwargs


def float_in_place(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    if not kwargs.get("inplace", True):
        return to_float(policy, func, args, kwargs)
    return in_place(policy, func, args, kwargs, to_float)


def power_in_place(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """After `x **= 2` the name has the float32 result, and whatever shared memory with it the rounded one."""
    call, cast, kwargs = float_in_place(policy, func, args, kwargs)
    return functools.partial(_giving_first, call) if policy.widens else call, cast, kwargs


def _giving_first(func: Any, /, *args: Any) -> Any:
    result = func(*args)
    return args[0] if isinstance(args[0], Tensor) else result


def write_back(func: Any, receivers: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The op writes a float32 copy of its `out`, which it may resize, or else of its first argument."""
    given, out = func(*args, **kwargs), kwargs.get("out")
    results = tensors_in(args[:1] if out is None else [out])
    for receiver, result in zip(tensors_in([receivers]), results, strict=True):
        (receiver if out is None or receiver.shape == result.shape else receiver.resize_(result.shape)).copy_(
            result
        )
    return type(given)(receivers) if isinstance(given, tuple) else receivers


def reduction(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """`to_float` for an op that can widen as it reads, which saves a float32 copy of its input."""
    takes_dtype = len(args) in (1, 2) and kwargs.get("dtype") is None and kwargs.get("out") is None
    if policy.widens and takes_dtype and not is_tracing():
        operands = _operands(policy, args, kwargs)
        if operands and operands[0].dtype in policy.halves:
            return func, args, {**kwargs, "dtype": float32}
    return to_float(policy, func, args, kwargs)


def cross_entropy(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """The logits are often a model's largest tensor, and on CUDA `log_softmax` can widen as it reads."""
    is_plain = len(args) == 2 and args[0].is_cuda and not args[1].is_floating_point()
    is_plain = is_plain and not (kwargs.get("label_smoothing") or is_tracing())
    if is_plain and policy.widens and _operands(policy, args, kwargs):
        kwargs = {name: value for name, value in kwargs.items() if name != "label_smoothing"}
        log_probabilities = args[0].log_softmax(min(args[0].dim() - 1, 1), dtype=float32)
        func, args = nn.functional.nll_loss, (log_probabilities, args[1])
    return to_float(policy, func, args, kwargs)


def activation(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """`to_float`, except between a model's layers.

    There the next product rounds the result anyway, to the very bits that the 16-bit kernel gives, and the
    float32 copies would be the model's largest tensors.
    """
    return (promote if policy.has_switch else to_float)(policy, func, args, kwargs)


def contraction(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """An einsum is a product only if it sums over an index that two operands share."""
    if args and isinstance(args[0], str):
        inputs, arrow, output = args[0].partition("->")
        terms = inputs.split(",")
        shared = [index for index in inputs if index not in ", " and sum(index in t for t in terms) > 1]
        if all(index in output or (index == "." and not arrow) for index in shared):
            return promote(policy, func, args, kwargs)
    return to_half(policy, func, args, kwargs)


def normalization(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """Running statistics are written in place, so the other operands follow them."""
    if not (args and _are_mixed(policy, _operands(policy, args, kwargs))):
        return func, args, kwargs
    statistics = tensors_in(args[1:3] if func.__module__ == "torch.nn.functional" else args[3:5])
    if statistics and statistics[0].dtype is not float32:
        return _convert(policy, _operands(policy, args, kwargs), statistics[0].dtype, func, args, kwargs)
    if "out" in kwargs or args[0].dtype is torch.float64:
        return promote(policy, func, args, kwargs)
    rest, kwargs = map_arguments(functools.partial(cast_tensor, policy, float32), args[1:], kwargs)
    return func, (args[0], *rest), kwargs


def refuse_half(message: str) -> Rule:
    def rule(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
        if policy.widens and any(t.dtype in policy.halves for t in _operands(policy, args[:1], {})):
            raise NotImplementedError(message)
        return func, args, kwargs

    return rule


def banned(message: str) -> Rule:
    def rule(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
        strict = policy.widens and not policy.allow_banned
        if strict and any(operand.dtype in policy.halves for operand in _operands(policy, args, kwargs)):
            raise NotImplementedError(message)
        return to_float(policy, func, args, kwargs)

    return rule


def attention(*mask_positions: int) -> Rule:
    """`to_half`, but a mask's -1e9 must not become -inf: a fully masked row would turn into NaN."""

    def rule(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
        masks: dict[Any, Any] = {i: args[i] for i in mask_positions if i < len(args)}
        masks |= {name: value for name, value in kwargs.items() if name.endswith("_mask")}
        masks = {place: m for place, m in masks.items() if isinstance(m, Tensor) and m.is_floating_point()}
        if not masks:
            return to_half(policy, func, args, kwargs)
        func, args, kwargs = to_half(policy, func, *_replaced(args, kwargs, dict.fromkeys(masks)))
        query = args[0] if args else kwargs["query"]
        fitted = {place: _fit_mask(mask, query.dtype) for place, mask in masks.items()}
        return func, *_replaced(args, kwargs, fitted)

    return rule


dot_product_attention = attention(3)


def flex_attention(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """The tensors that its score and mask functions hold stay as they are."""
    return func, (*to_half(policy, func, args[:3], {})[1], *args[3:]), kwargs


def only_in_a_model(rule: Rule) -> Rule:
    """For aten's own spelling of an op. Compiled code has that too, and has been cast already."""

    def applied(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
        if (policy.has_switch and policy.caching) or rule is to_half:
            return rule(policy if policy.caching else policy.promoting_only, func, args, kwargs)
        return func, args, kwargs

    return applied


def without_dtype(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """For the assertion that an exported program makes before each of its casts."""
    return func, args[:3], {name: value for name, value in kwargs.items() if name != "dtype"}


def each_row(rule: Rule) -> Rule:
    """For a `_foreach_` op, which is that rule's op on one tensor of each list at a time."""

    def applied(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
        lists = [arg for arg in args if isinstance(arg, (list, tuple)) and arg and isinstance(arg[0], Tensor)]
        is_mixed = any(len({tensor.dtype for tensor in row}) > 1 for row in zip(*lists, strict=False))
        return rule(policy, func, args, kwargs) if is_mixed else (func, args, kwargs)

    return applied


def _replaced(args: Args, kwargs: Kwargs, values: dict[Any, Any]) -> tuple[Args, Kwargs]:
    return (
        tuple(values.get(index, arg) for index, arg in enumerate(args)),
        {name: values.get(name, value) for name, value in kwargs.items()},
    )


def _fit_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype is dtype or type(mask).__module__ == "torch.nn.attention.bias":  # those hold no values
        return mask
    lowest = torch.finfo(dtype).min / 4  # room for a second mask and the scores
    if torch.finfo(mask.dtype).min < lowest:
        mask = torch.where(mask == -math.inf, mask, mask.clamp(min=lowest))
    return mask.to(dtype)


def filling(*positions: int, then: Rule | None = None) -> Rule:
    """`scores.masked_fill(mask, -1e9)` was written for float32 scores: saturate the values that are given."""

    def rule(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
        operands = [operand for operand in _operands(policy, args, kwargs) if operand.dim() > 0]
        if operands and kwargs.get("dtype") is None and all(t.dtype in policy.halves for t in operands):
            limit = torch.finfo(operands[0].dtype).max
            args = tuple(_saturate(arg, limit) if i in positions else arg for i, arg in enumerate(args))
            kwargs = {name: _saturate(value, limit) for name, value in kwargs.items()}
        return (func, args, kwargs) if then is None else then(policy, func, args, kwargs)

    return rule


def _saturate(value: Any, limit: float) -> Any:
    if isinstance(value, Tensor):
        is_wide = value.dtype is float32 and value.dim() == 0
        return torch.where(value.isinf(), value, value.clamp(-limit, limit)) if is_wide else value
    if isinstance(value, numbers.Real) and limit < abs(float(value)) < math.inf:
        return math.copysign(limit, float(value))
    return value


def recurrent(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """cuDNN wants a layer's weights in one buffer, so weights that come in one are cast as one."""
    if policy.narrows and not is_tracing():
        args = tuple(_cast_packed(policy, arg) if isinstance(arg, list) else arg for arg in args)
    return to_half(policy, func, args, kwargs)


def _cast_packed(policy: Policy, weights: list[Tensor]) -> list[Tensor]:
    if any(type(w) is not nn.Parameter or w.dtype is not float32 for w in weights):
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


def as_autocast_would(policy: Policy, func: Any, args: Args, kwargs: Kwargs) -> Call:
    """For an op outside aten that has told torch.autocast its precision."""
    operands = _operands(policy, args, kwargs)
    dtypes = {operand.dtype for operand in operands}
    if not (operands and (policy.narrows or (policy.widens and len(dtypes) == 1 and float32 not in dtypes))):
        return promote(policy, func, args, kwargs)
    dtype = policy.dtype if policy.narrows else operands[0].dtype
    return functools.partial(_in_autocast, func, operands[0].device.type, dtype), args, kwargs


def _in_autocast(func: Any, device_type: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, dtype, cache_enabled=False):
        return func(*args, **kwargs)


def _operands(policy: Policy, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The floating operands; none if the op is on another device, or in a type that is not the policy's."""
    operands, doubles = [], []
    is_ours = False
    for tensor in tensors_in((*args, *kwargs.values()) if kwargs else args):
        dtype = tensor.dtype
        if dtype is float32 or dtype in policy.halves:
            operands.append(tensor)
            is_ours = is_ours or ("cpu" if tensor.is_cpu else tensor.device.type) in policy.device_types
        elif dtype in HALF_DTYPES:
            operands.append(tensor)
        elif dtype is torch.float64 and tensor.dim() > 0 and policy.narrows_mixed:
            doubles.append(tensor)
        elif dtype.is_floating_point and tensor.dim() > 0:
            return []
    # A float64 input of a 16-bit model keeps its digits until it meets a layer.
    if doubles and not any(isinstance(t, nn.Parameter) or t.dtype in HALF_DTYPES for t in operands):
        return []
    return operands + doubles if is_ours else []


def _are_mixed(policy: Policy, operands: list[Tensor], takes_scalars: bool = False) -> bool:
    """Where the lists do not hold, a float32 scalar counts for nothing in arithmetic, as in torch's own."""
    scalars_count = policy.widens or not takes_scalars
    dtypes = [operand.dtype for operand in operands if scalars_count or operand.dim() > 0]
    return any(dtype is not dtypes[0] for dtype in dtypes)


def _convert(
    policy: Policy, operands: list[Tensor], dtype: torch.dtype, func: Any, args: Args, kwargs: Kwargs
) -> Call:
    outs = [out.dtype for out in tensors_in([kwargs.get("out")])]
    dtype = float32 if float32 in outs else dtype
    for operand in operands:
        if operand.dtype is not dtype:
            if any(out in HALF_DTYPES and out is not dtype for out in outs):
                func = functools.partial(write_back, func, kwargs["out"])
            return func, *map_arguments(functools.partial(cast_tensor, policy, dtype), args, kwargs)
    return func, args, kwargs


def cast_tensor(policy: Policy, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Between float32 and 16 bits; any other tensor comes back as it is."""
    is_double = tensor.dtype is torch.float64 and policy.narrows_mixed
    if tensor.dtype is dtype or not (tensor.dtype is float32 or tensor.dtype in HALF_DTYPES or is_double):
        return tensor
    if policy.verbose and not torch.compiler.is_dynamo_compiling():
        print(f"amp: {tensor.dtype} -> {dtype} for a tensor of shape {tuple(tensor.shape)}")
    if policy.caching and dtype is policy.dtype and cache.is_usable():  # noqa: SIM102
        if type(tensor) is nn.Parameter and tensor.layout is torch.strided:
            return cache.cast(tensor, dtype)
    return tensor.to(dtype)


@constant_under_dynamo
def op_name(func: Any) -> str:
    return getattr(func, "__name__", "")


def writes_in_place(name: str) -> bool:
    return name in WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
