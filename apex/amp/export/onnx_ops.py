"""Ops that torch runs in 16 bits or on mixed operands, and that ONNX or onnxruntime cannot."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from apex import _torch_private
from apex._nested import map_nested, tensors_in
from apex.amp.casting import rules
from apex.amp.casting.callsite import call_from, intercepted_frame
from apex.amp.casting.placement import BelowCasts
from apex.amp.export.precision import widened
from apex.amp.levels import HALF_DTYPES
from apex.amp.state import thread

# By the function's name. An in-place form counts as its op.
NO_16_BIT_FORM = frozenset((
    "arange", "linspace", "logspace", "scatter_add", "scatter_reduce", "index_add",
))  # fmt: skip
# These follow their first operand, whatever the others are.
_NORMALIZATIONS = frozenset(("batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm"))
_COMBINE_NO_VALUES = frozenset(
    ("to", "type_as", "expand_as", "view_as", "reshape_as", "broadcast_tensors", "copy", "set", "new_tensor")
)


class OnnxMode(BelowCasts, TorchFunctionMode):
    """Under an ONNX exporter, such an op is traced in float32, with casts around it."""

    @_torch_private.only_inlined_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or rules.op_name(func) == "__get__":
            return func(*args, **kwargs)
        if thread.export is not None and thread.export.is_recording_for_onnx():
            func = _exportable(func, args, kwargs)
        return call_from(intercepted_frame(), func, args, kwargs)


def _exportable(func: Any, args: Any, kwargs: Any) -> Any:
    name = rules.op_name(func)
    op = name.partition(".")[0].strip("_")
    floats = [tensor for tensor in tensors_in((*args, *kwargs.values())) if tensor.is_floating_point()]
    asked = kwargs.get("dtype")
    half = asked if asked in HALF_DTYPES else next((t.dtype for t in floats if t.dtype in HALF_DTYPES), None)
    is_mixed = len({tensor.dtype for tensor in floats}) > 1 and op not in _COMBINE_NO_VALUES
    if half is None or not (is_mixed or op in NO_16_BIT_FORM) or name in ("__setitem__", "__set__"):
        return func
    if rules.writes_in_place(name):
        return functools.partial(_in_place, func) if args[0].dtype in HALF_DTYPES else _with(func, None, 1)
    deciding = (
        floats[:1] if op in _NORMALIZATIONS else [tensor for tensor in floats if tensor.dim() > 0] or floats
    )
    gives_half = asked is half or (asked is None and all(tensor.dtype is half for tensor in deciding))
    return _with(func, half if gives_half else None, 0)


def _with(func: Any, result_dtype: torch.dtype | None, written: int) -> Any:
    def in_float32(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = widened(args, kwargs, written)
        if result_dtype is None:
            return func(*args, **kwargs)
        return map_nested(
            func(*args, **kwargs), lambda t: t.to(result_dtype) if t.dtype is torch.float32 else t
        )

    return in_float32


def _in_place(func: Any, receiver: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return receiver.copy_(_with(func, receiver.dtype, 0)(receiver, *args, **kwargs))
