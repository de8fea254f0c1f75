"""Ops that torch runs in 16 bits or on mixed operands, and that ONNX or onnxruntime cannot.

Under an ONNX exporter they are traced in float32, with casts around them, or in another 16-bit form.
"""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from apex._nested import map_nested, tensors_in
from apex._torch.dynamo import only_inlined_by_dynamo
from apex._torch.modes import without_override_check
from apex.amp.casting import rules, table
from apex.amp.casting.callsite import call_from, intercepted_frame
from apex.amp.casting.placement import BelowCasts
from apex.amp.casting.policies import Policy
from apex.amp.casting.rules import Args, Call, Kwargs
from apex.amp.export.precision import widened
from apex.amp.levels import HALF_DTYPES
from apex.amp.lists import functional_overrides, torch_overrides
from apex.amp.lists import onnx_gaps as gaps
from apex.amp.state import thread


def _first_opsets(*gaps: dict[float, str]) -> dict[str, float]:
    return {op: opset for by_opset in gaps for opset, ops in by_opset.items() for op in ops.split()}


# By the dtype, and by whether it is the TorchScript exporter.
_FIRST_OPSETS = {
    (torch.float16, False): _first_opsets(gaps.FLOAT16),
    (torch.float16, True): _first_opsets(gaps.FLOAT16, gaps.FLOAT16_IN_TORCHSCRIPT),
    (torch.bfloat16, False): _first_opsets(gaps.FLOAT16, gaps.BFLOAT16),
    (torch.bfloat16, True): _first_opsets(
        gaps.FLOAT16, gaps.BFLOAT16, gaps.FLOAT16_IN_TORCHSCRIPT, gaps.BFLOAT16_IN_TORCHSCRIPT
    ),
}
_PROMOTING = frozenset(gaps.PROMOTING.split())
_PRODUCTS = frozenset((*functional_overrides.FP16_FUNCS, *torch_overrides.FP16_FUNCS))
# These follow their first operand, whatever the others are.
_NORMALIZATIONS = frozenset(("batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm"))
_COMBINE_NO_VALUES = frozenset(
    ("to", "type_as", "expand_as", "view_as", "reshape_as", "resize_as", "set", "new_tensor")
)
_TRANSPOSES = frozenset(("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis"))
_MAY_LEAVE_NO_NODE = frozenset(
    ("contiguous", "clone", "detach", "dropout", "to", "type", "type_as", "half", "float", "view", "reshape")
)


class OnnxMode(BelowCasts, TorchFunctionMode):
    @only_inlined_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, rules.op_name(func)
        if torch.compiler.is_dynamo_compiling() or name == "__get__":
            return func(*args, **kwargs)
        if thread.export is None or (opset := thread.export.onnx_opset()) is None:
            return call_from(intercepted_frame(), func, args, kwargs)
        op = name.partition(".")[0].strip("_").removeprefix("linalg_").removeprefix("special_")
        result = call_from(intercepted_frame(), *self._exportable(op, opset, func, args, kwargs))
        if op in _TRANSPOSES or op in _MAY_LEAVE_NO_NODE:
            _follow_first_axis(op, args, kwargs, result)
        return result

    def _exportable(self, op: str, opset: int, func: Any, args: Args, kwargs: Kwargs) -> Call:
        values = (*args, *kwargs.values())
        tensors = tensors_in(values)
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        asked = [value for value in values if isinstance(value, torch.dtype)]
        half = next((dtype for dtype in (*asked, *(t.dtype for t in floats)) if dtype in HALF_DTYPES), None)
        if half is torch.bfloat16 and opset < 13:
            raise ValueError(
                f"ONNX has no bfloat16 in opset {opset}. Pass an opset_version of 13 or more, or export in "
                "export_mode('fp16') or export_mode('fp32')."
            )
        if half is None or op in _COMBINE_NO_VALUES or any(map(callable, args)):  # as torch.cond's are
            return func, args, kwargs
        is_mixed = _are_mixed(floats)
        if func is Tensor.normal_ and torch.jit.is_tracing():
            return functools.partial(self._watch, _normal), args, kwargs
        if is_mixed and op == "copy":  # the TorchScript exporter would keep the source's type
            return func, (args[0], args[1].to(args[0].dtype), *args[2:]), kwargs
        if is_mixed and op in _PRODUCTS and (rule := table.rule_of(func)):  # in a part of a 16-bit model
            call, cast, cast_kwargs = rule(Policy.for_cast_model(half), func, args, kwargs)
            if call is func and not _are_mixed(tensors_in((*cast, *cast_kwargs.values()))):
                return self._exportable(op, opset, func, cast, cast_kwargs)
        if is_mixed or _is_gap(op, half, opset, has_integers=len(floats) < len(tensors)):
            deciding = floats[:1] if op in _NORMALIZATIONS else [t for t in floats if t.dim() > 0] or floats
            gives_half = all(dtype is half for dtype in asked or [tensor.dtype for tensor in deciding])
            call = _rounding_to(half if gives_half else torch.float32, func, args, kwargs)
            return functools.partial(self._watch, call), *widened(args, kwargs)
        if op == "multi_head_attention_forward" and inspect.isfunction(func):
            func = functools.partial(self._watch, without_override_check(func))
        elif func is F.scaled_dot_product_attention and torch.jit.is_tracing():
            func = functools.partial(self._watch, _attention)
        elif op in ("linear", "matmul") and half is torch.float16 and len(args) > 1:
            func = functools.partial(_apart_from_transposes, func)
        return func, args, kwargs

    def _watch(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return func(*args, **kwargs)


def _are_mixed(tensors: list[Tensor]) -> bool:
    return len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) > 1


def _is_gap(op: str, dtype: torch.dtype, opset: int, has_integers: bool) -> bool:
    is_torchscript = torch.jit.is_tracing()
    miscasts = is_torchscript and dtype is torch.bfloat16 and has_integers and op in _PROMOTING
    return miscasts or opset < _FIRST_OPSETS[dtype, is_torchscript].get(op, 0)


def _rounding_to(dtype: torch.dtype, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """What to call with the widened arguments."""
    is_in_place = rules.writes_in_place(rules.op_name(func)) or kwargs.get("inplace")
    if (written := kwargs.get("out", args[0] if is_in_place else None)) is None:
        return func if dtype is torch.float32 else functools.partial(_rounding, dtype, func)
    is_widened = any(tensor.dtype in HALF_DTYPES for tensor in tensors_in([written]))
    return functools.partial(rules.write_back, func, written) if is_widened else func


def _rounding(dtype: torch.dtype, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return map_nested(func(*args, **kwargs), lambda t: t.to(dtype) if t.dtype is torch.float32 else t)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The TorchScript exporter's own translation has float32 constants, whatever the operands are."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    root = (query.size(-1) ** -0.5 if scale is None else scale) ** 0.5  # on each factor, against overflow
    root = root.to(query.dtype) if isinstance(root, Tensor) else root
    scores = (query * root) @ (key.transpose(-2, -1) * root)
    if is_causal:
        rows, columns = (torch.arange(scores.size(axis), device=scores.device) for axis in (-2, -1))
        weights = scores.masked_fill(rows[:, None] < columns, -math.inf).softmax(-1)
    elif attn_mask is None or attn_mask.is_floating_point():
        weights = (scores if attn_mask is None else scores + attn_mask).softmax(-1)
    else:
        weights = scores.masked_fill(~attn_mask, -math.inf).softmax(-1).masked_fill(~attn_mask, 0)
    return F.dropout(weights, dropout_p, training=dropout_p > 0) @ value


def _normal(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    """That exporter cannot translate `normal_` on the result of a cast."""
    return tensor.copy_(torch.randn_like(tensor) * std + mean)


def _follow_first_axis(op: str, args: Args, kwargs: Kwargs, result: Any) -> None:
    """Mark what comes straight from a Transpose that moves the first of three or more axes."""
    if (
        args
        and isinstance(args[0], Tensor)
        and isinstance(result, Tensor)
        and result.dim() == args[0].dim() > 2
    ):
        axes = [
            a for v in (*args[1:], *kwargs.values()) for a in (v if isinstance(v, (list, tuple)) else [v])
        ]
        are_first = [axis in (0, -result.dim()) for axis in axes] if op in _TRANSPOSES else []
        if hasattr(args[0], "_amp_turned") or (not are_first[0] if op == "permute" else any(are_first)):
            vars(result)["_amp_turned"] = True


def _apart_from_transposes(func: Any, left: Tensor, right: Tensor, /, *rest: Any, **kwargs: Any) -> Tensor:
    """onnxruntime 1.32 crashes as it fuses such a Transpose with a float16 MatMul of unequal ranks."""
    rank = max(left.dim(), right.dim())
    if left.dim() == right.dim() or not any(hasattr(x, "_amp_turned") for x in (left, right)):
        return func(left, right, *rest, **kwargs)
    left, right = (x.unsqueeze(0) if hasattr(x, "_amp_turned") else x for x in (left, right))
    result = func(left, right, *rest, **kwargs)
    return result.squeeze(0) if max(left.dim(), right.dim()) > rank else result
