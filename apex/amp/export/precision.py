"""The precision that `export_mode` asks for, and the modules that it keeps in float32."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apex import _torch_private
from apex._nested import map_nested
from apex._tracing import is_symbolic_tracing
from apex.amp import forward, wrap
from apex.amp.casting import cache
from apex.amp.casting import policy as scope
from apex.amp.casting import rules as casts
from apex.amp.casting.callsite import intercepted_frame, relay_from
from apex.amp.casting.table import table
from apex.amp.export.weights import fp32_weights
from apex.amp.handle import default_device_type
from apex.amp.levels import HALF_DTYPES
from apex.amp.state import Policy, half_dtype_of, process, thread

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_HALF_TYPE_NAME = re.compile("HalfTensor|BFloat16Tensor")
_READS_NO_VALUES = frozenset(
    ("__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "data_ptr", "untyped_storage")
)


@dataclasses.dataclass(frozen=True)
class Kept:
    modules: frozenset[nn.Module] = frozenset()
    classes: tuple[type, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.modules or self.classes)

    def includes(self, module: nn.Module) -> bool:
        return isinstance(module, self.classes) or module in self.modules


class _Scope(threading.local):
    def __init__(self) -> None:
        self.kept = Kept()
        self.kept_weights: frozenset[Tensor] = frozenset()
        self.in_modules = 0
        self.in_kept_modules = 0


_scope = _Scope()


def check_precision(precision: object) -> None:
    if precision is not None and (not isinstance(precision, str) or precision not in PRECISIONS):
        raise ValueError(f"precision must be None, 'fp32', 'fp16' or 'bf16', not {precision!r}.")


def parse_kept(keep_fp32: Any) -> Kept:
    single = isinstance(keep_fp32, (nn.Module, type, str)) or not hasattr(keep_fp32, "__iter__")
    items = [] if keep_fp32 is None else [keep_fp32] if single else list(keep_fp32)
    for item in items:
        if not issubclass(item if isinstance(item, type) else type(item), nn.Module):
            raise TypeError(
                "keep_fp32 takes modules and module classes, such as (model.head, nn.LayerNorm), not "
                f"{item!r}. For a name, pass model.get_submodule(name)."
            )
    modules = (part for item in items if isinstance(item, nn.Module) for part in item.modules())
    return Kept(frozenset(modules), tuple(item for item in items if isinstance(item, type)))


@contextlib.contextmanager
def applied(precision: str | None, kept: Kept, candidates: list[nn.Module]) -> Iterator[None]:
    if precision is None and not kept:
        yield
        return
    earlier = thread.export_precision, thread.export_policy, thread.disabled, thread.outer_autocasts
    earlier_scope = dict(vars(_scope))
    models = [part for model in candidates for part in model.modules() if forward.model_forward(part)]
    with contextlib.ExitStack() as undo:
        if precision is None:
            undo.enter_context(fp32_weights(models, kept.includes))
        else:
            undo.enter_context(fp32_weights(models))
        undo.callback(vars(_scope).update, earlier_scope)
        undo.callback(_restore_thread, *earlier)
        _scope.kept = Kept(kept.modules | _scope.kept.modules, kept.classes + _scope.kept.classes)
        if precision is not None:
            thread.export_precision, thread.export_policy = precision, _o1_policy(precision)
            scope.note_model_entry()
        elif thread.export_precision is None and process.policy is None:
            thread.export_policy = _policy_for_cast_models(models)
        if thread.export_policy is not None:
            if process.policy is None:
                table.read_lists()
            wrap.install()
        if not any(isinstance(mode, _Float32Mode) for mode in _torch_private.function_modes()):
            undo.enter_context(_Float32Mode())
        yield


def _restore_thread(precision: str | None, policy: Policy | None, disabled: int, autocasts: int) -> None:
    thread.export_precision, thread.export_policy = precision, policy
    thread.disabled, thread.outer_autocasts = disabled, autocasts
    if process.policy is None and policy is None:
        wrap.uninstall()
        cache.clear_cache()


def _every_device_type() -> tuple[str, ...]:
    return tuple(sorted({"cpu", default_device_type(), *getattr(process.policy, "device_types", ())}))


def _o1_policy(precision: str) -> Policy | None:
    return None if precision == "fp32" else Policy(PRECISIONS[precision], _every_device_type())


def _policy_for_cast_models(models: list[nn.Module]) -> Policy:
    """At O2 nothing is cast, but a kept module hands float32 to 16-bit code."""
    dtype = next(filter(None, map(half_dtype_of, models)), torch.float16)
    return Policy(dtype, _every_device_type()).promoting_only


def refuse_kept_modules(tracer: str, way_out: str) -> None:
    if _scope.kept:
        raise NotImplementedError(
            f"keep_fp32 does not work with {tracer}, which casts after dissolving the modules. {way_out}"
        )


def before_module(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if (thread.export_precision is None and not _scope.kept) or is_symbolic_tracing():
        return None
    _scope.in_modules += 1
    if _scope.kept.includes(module):
        _scope.in_kept_modules += 1
        thread.disabled += 1
    if _scope.in_kept_modules > 0:
        return map_nested(args, _upcast)
    if not torch.compiler.is_dynamo_compiling():
        # A parent may use a child's weights without calling it, as attention does with `out_proj`.
        kept_children = filter(_scope.kept.includes, module.children())
        _scope.kept_weights |= {weight for child in kept_children for weight in child.parameters()}
    if isinstance(module, torch.jit.ScriptModule) and _scope.in_modules == 1:
        return None  # what has just been traced, which has its own casts
    policy = thread.export_policy
    if policy is not None and not policy.to_half and _has_own_weights_in(module, policy.dtype):
        return map_nested(args, lambda tensor: casts.cast_tensor(policy, tensor, policy.dtype))
    return forward.upcast_inputs(module, args) if forward.rejects_half_input(module) else None


def after_module(module: nn.Module) -> None:
    if _scope.in_modules > 0:
        _scope.in_modules -= 1
        if _scope.in_kept_modules > 0 and _scope.kept.includes(module):
            _scope.in_kept_modules -= 1
            thread.disabled -= 1


def _has_own_weights_in(module: nn.Module, dtype: torch.dtype) -> bool:
    recurse = isinstance(module, torch.jit.ScriptModule)
    return not isinstance(module, _torch_private.BatchNorm) and any(
        parameter.dtype is dtype for parameter in module.parameters(recurse)
    )


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def _wide(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value


class _Float32Mode(TorchFunctionMode):
    """Where float32 is asked for, also overrules the model's own `.half()` calls and autocast blocks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        under_dynamo = torch.compiler.is_dynamo_compiling()
        call = _call if under_dynamo else relay_from(intercepted_frame())
        in_model = under_dynamo or _scope.in_modules > 0 or torch.jit.is_tracing()
        name = casts.op_name(func)
        if name in _READS_NO_VALUES:
            return call(func, args, kwargs)
        if _scope.in_kept_modules > 0 or (in_model and thread.export_precision == "fp32"):
            return _in_float32(call, func, name, args, kwargs)
        if under_dynamo or _scope.kept_weights.isdisjoint(casts.tensors_in((*args, *kwargs.values()))):
            return call(func, args, kwargs)
        with scope.disable_casts():
            return _in_float32(call, func, name, args, kwargs)


def _in_float32(call: Any, func: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "view" and any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return call(func, args, kwargs)  # it reads the same bits anew, so another dtype gives other numbers
    if name in ("half", "bfloat16") or (name == "type" and _HALF_TYPE_NAME.search(str(args[1:]))):
        func, args = Tensor.float, args[:1]
    receiver = args[:1] if casts.writes_in_place(name) else ()
    rest, kwargs = casts.map_tensors(_upcast, args[len(receiver) :], kwargs)
    args, kwargs = (*receiver, *[_wide(arg) for arg in rest]), {k: _wide(v) for k, v in kwargs.items()}
    for device_type in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device_type):
            with torch.autocast(device_type, enabled=False):
                return call(func, args, kwargs)
    return call(func, args, kwargs)


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)
