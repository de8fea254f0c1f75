"""The precision that `export_mode` asks for, and the modules that it keeps in float32."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from apex import _torch_private
from apex._nested import map_arguments, map_nested, tensors_in
from apex._tracing import is_symbolic_tracing, is_tracing
from apex.amp import forward, wrap
from apex.amp.casting import policy as policies
from apex.amp.casting import rules, table
from apex.amp.casting.cache import with_values
from apex.amp.casting.callsite import call_from, intercepted_frame
from apex.amp.casting.placement import AboveCasts
from apex.amp.casting.policy import Policy
from apex.amp.levels import HALF_DTYPES
from apex.amp.stand_ins import StandIns, standing_in
from apex.amp.state import listed, process, thread
from apex.optimizers.masters import Master, current_values

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_HALF_TYPE_NAME = re.compile("HalfTensor|BFloat16Tensor")
_GET_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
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


class PrecisionMode(AboveCasts, TorchFunctionMode):
    """Gives a model's ops its master weights. Where float32 is asked for, it also overrules the model's own
    `.half()` calls and autocast blocks. It holds the state, which thus reaches autograd's workers.
    """

    stand_ins: StandIns

    def __init__(self) -> None:
        self.precision: str | None = None
        self.kept = Kept()
        self.kept_weights: frozenset[int] = frozenset()
        self.in_modules = self.in_kept_modules = 0
        self._masters: dict[Tensor, Master | None] = {}

    @_torch_private.only_inlined_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, rules.op_name(func)
        if is_dynamo_compiling():
            wants_float32 = self.in_kept_modules > 0 or self.precision == "fp32"
            if wants_float32 and name not in _READS_NO_VALUES:
                return _in_float32(_call, func, name, args, kwargs)
            return func(*args, **kwargs)
        call = functools.partial(call_from, intercepted_frame())
        if func in wrap.BACKWARD_CALLS:
            with self:  # checkpoints recompute in there
                return call(wrap.run_backward, (func, *args), kwargs)
        recomputing = _torch_private.backward_pass_id() != -1 and torch.is_grad_enabled()
        if not (self.in_modules or thread.forwards or recomputing or torch.jit.is_tracing()):
            return call(func, args, kwargs)
        is_kept = self.in_kept_modules > 0 or (
            bool(self.kept_weights) and any(id(t) in self.kept_weights for t in tensors_in(args))
        )
        if name in _READS_NO_VALUES:
            is_widened = func == _GET_DTYPE and (self.precision or is_kept) and self._is_cast(args[0])
            return torch.float32 if is_widened else call(func, args, kwargs)
        if (self.precision or is_kept) and not rules.writes_in_place(name):
            args, kwargs = map_arguments(self._from_master, args, kwargs)
        if not (is_kept or self.precision == "fp32"):
            return call(func, args, kwargs)
        with policies.disable_casts():
            return _in_float32(call, func, name, args, kwargs)

    def _is_cast(self, tensor: Tensor) -> bool:
        """Whether it is a weight that `initialize` made 16-bit. Tracers get stand-ins for those."""
        with _torch_private.without_function_modes():
            if type(tensor) is not nn.Parameter or tensor.dtype not in HALF_DTYPES or is_tracing():
                return False
            if tensor not in self._masters:
                for module, hook in listed(process.cast_modules.items()):
                    self._masters |= dict.fromkeys(module.parameters(recurse=False)) | hook.masters
            return tensor in self._masters

    def _from_master(self, tensor: Tensor) -> Tensor:
        if not self._is_cast(tensor):
            return tensor
        with _torch_private.without_function_modes():
            if (master := self._masters[tensor]) is None:
                return tensor.float()
            if master.is_bound and not process.ddps:  # whose buckets are 16-bit
                tensor.grad_dtype = None  # so that autograd does not round the gradient
            return with_values(tensor, current_values(master))

    def before_module(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if is_symbolic_tracing():
            return args
        if self.precision is None and self.in_modules == 0:
            _follow_weights(module)
        if not is_dynamo_compiling():  # it refuses side effects in the branches of torch.cond
            self.in_modules += 1
        if self.kept.includes(module):
            self.in_kept_modules += 1
            thread.disabled += 1
        if self.in_kept_modules > 0:
            return map_nested(args, forward.upcast)
        if not is_dynamo_compiling():
            # A parent may use a child's weights without calling it, as attention does with `out_proj`.
            kept_children = filter(self.kept.includes, module.children())
            self.kept_weights |= {id(weight) for child in kept_children for weight in child.parameters()}
        if isinstance(module, torch.jit.ScriptModule) and self.in_modules == 1:
            return args  # what has just been traced, which has its own casts
        return forward.upcast_inputs(module, args) if forward.rejects_other_dtypes(module) else args

    def after_module(self, module: nn.Module) -> None:
        if not is_dynamo_compiling() and self.in_modules > 0:
            self.in_modules -= 1
            if self.in_modules == 0 and self.stand_ins.are_eager:
                self.stand_ins.forget()
        if self.in_kept_modules > 0 and self.kept.includes(module):
            self.in_kept_modules -= 1
            thread.disabled -= 1

    def wants_stand_ins(self, is_traced: Callable[[], bool], module: nn.Module) -> bool:
        """For tracers, and for TorchScript code, which sees no mode."""
        self.stand_ins.are_eager = not is_traced()
        if self.stand_ins.are_eager and not (self.in_modules and isinstance(module, torch.jit.ScriptModule)):
            return False
        if self.precision is not None or self.kept.includes(module):
            return True
        holders = filter(self.kept.includes, listed(process.cast_modules))
        return any(module is part for holder in holders for part in holder.modules())


@contextlib.contextmanager
def applied(precision: str | None, kept: Kept, is_traced: Callable[[], bool]) -> Iterator[None]:
    if precision is None and not kept:
        yield
        return
    with contextlib.ExitStack() as undo:
        if (mode := thread.precision) is None:
            mode = thread.precision = undo.enter_context(PrecisionMode())
            undo.callback(setattr, thread, "precision", None)
            wanted = functools.partial(mode.wants_stand_ins, is_traced)
            mode.stand_ins = undo.enter_context(standing_in(process.cast_modules, wanted))
        undo.callback(vars(mode).update, dict(vars(mode)))
        undo.callback(_restore_thread, thread.disabled, thread.outer_autocasts)
        mode.kept = Kept(kept.modules | mode.kept.modules, kept.classes + mode.kept.classes)
        if precision is not None:
            mode.precision = precision
            undo.enter_context(policies.overruled_by(_o1_policy(precision)))
            policies.note_model_entry()
        elif mode.precision is None and policies.configured_policy() is None:
            # At O2 nothing is cast, but a kept module hands float32 to 16-bit code.
            undo.enter_context(policies.overruled_by(Policy.for_cast_model(torch.float16)))
        if process.policy is None:
            table.read_lists()
        wrap.install()
        yield


@_torch_private.constant_under_dynamo
def _follow_weights(model: nn.Module) -> None:
    """Which 16-bit type a cast model has is known only once it runs."""
    if thread.own_policy and (policy := thread.own_policy[0]) and not policy.by_lists:
        with _torch_private.without_function_modes():
            dtype = next((p.dtype for p in model.parameters() if p.dtype in HALF_DTYPES), policy.dtype)
        thread.own_policy = (dataclasses.replace(policy, dtype=dtype),)


def _restore_thread(disabled: int, outer_autocasts: int) -> None:
    thread.disabled, thread.outer_autocasts = disabled, outer_autocasts


def _o1_policy(precision: str) -> Policy | None:
    if precision == "fp32":
        return None
    devices = {"cpu", policies.default_device_type(), *getattr(process.policy, "device_types", ())}
    return Policy(PRECISIONS[precision], tuple(sorted(devices)), caching=False)


def refuse_kept_modules(tracer: str, way_out: str) -> None:
    if thread.precision is not None and thread.precision.kept:
        raise NotImplementedError(
            f"keep_fp32 does not work with {tracer}, which casts after dissolving the modules. {way_out}"
        )


def widened(args: Any, kwargs: Any, written: int = 0) -> tuple[Any, Any]:
    """An op's 16-bit tensors and dtypes in float32, but for the first `written` arguments."""

    def wide(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value

    rest, kwargs = map_arguments(forward.upcast, args[written:], kwargs)
    return (*args[:written], *[wide(arg) for arg in rest]), {k: wide(v) for k, v in kwargs.items()}


def _in_float32(call: Any, func: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "view" and any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return call(func, args, kwargs)  # it reads the same bits anew, so another dtype gives other numbers
    if name in ("half", "bfloat16") or (name == "type" and _HALF_TYPE_NAME.search(str(args[1:]))):
        func, args = Tensor.float, args[:1]
    args, kwargs = widened(args, kwargs, written=int(rules.writes_in_place(name)))
    for device_type in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device_type):
            with torch.autocast(device_type, enabled=False):
                return call(func, args, kwargs)
    return call(func, args, kwargs)


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)
