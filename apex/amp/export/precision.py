"""The precision that `export_mode` asks for, and the modules that it keeps in float32."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from apex._nested import map_arguments, map_nested, tensors_in
from apex._torch import autograd as torch_autograd
from apex._torch import modes
from apex._torch.dynamo import constant_under_dynamo, only_inlined_by_dynamo
from apex._torch.modules import uncompiled
from apex._torch.tracers import is_in_strict_export, is_tracers_own
from apex._tracing import is_symbolic_tracing, is_tracing
from apex.amp import wrap
from apex.amp.casting import rules, scope, table
from apex.amp.casting.cache import with_values
from apex.amp.casting.callsite import call_from, intercepted_frame
from apex.amp.casting.placement import AboveCasts
from apex.amp.casting.policies import Policy, default_device_type
from apex.amp.levels import HALF_DTYPES
from apex.amp.model import forward
from apex.amp.model.selection import listed_selectors, select_modules
from apex.amp.model.stand_ins import StandIns, standing_in
from apex.amp.model.survey import LINK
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
    patterns: tuple[str, ...] = ()  # for the names in each model that the block traces or calls

    def __bool__(self) -> bool:
        return bool(self.modules or self.classes or self.patterns)

    def __or__(self, other: Kept) -> Kept:
        return Kept(
            self.modules | other.modules, self.classes + other.classes, self.patterns + other.patterns
        )

    def includes(self, module: nn.Module) -> bool:
        return isinstance(module, self.classes) or module in self.modules


def check_precision(precision: object) -> None:
    if precision is not None and (not isinstance(precision, str) or precision not in PRECISIONS):
        raise ValueError(f"precision must be None, 'fp32', 'fp16' or 'bf16', not {precision!r}.")


def parse_kept(keep_fp32: Any) -> Kept:
    items = listed_selectors(keep_fp32)
    modules = (part for item in items if isinstance(item, nn.Module) for part in item.modules())
    classes = tuple(item for item in items if isinstance(item, type))
    return Kept(frozenset(modules), classes, tuple(item for item in items if isinstance(item, str)))


class PrecisionMode(AboveCasts, TorchFunctionMode):
    """Gives a model's ops its master weights. Where float32 is asked for, it also overrules the model's own
    `.half()` calls and autocast blocks. It holds the state, which thus reaches autograd's workers.
    """

    stand_ins: StandIns

    def __init__(self) -> None:
        self.precision: str | None = None
        self.policy: Policy | None = None  # for that precision
        self.unmatched: dict[str, ValueError | None] = {}  # the patterns that have named no module yet
        self.calls = threading.local()  # since autograd's workers recompute at the same time
        self.kept = Kept()
        self.kept_weights: frozenset[int] = frozenset()
        self.in_modules = self.in_users_modules = self.in_kept_modules = 0
        self._masters: dict[Tensor, Master | None] = {}

    @only_inlined_by_dynamo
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
        recomputing = torch_autograd.backward_pass_id() != -1 and torch.is_grad_enabled()
        if thread.policy is None and self.policy is not None and self._is_traced_function(func, name):
            call = functools.partial(self._in_scope, call)
        if not (self.in_modules or thread.policy or recomputing or torch.jit.is_tracing()):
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
        with scope.disable_casts():
            return _in_float32(call, func, name, args, kwargs)

    def _is_traced_function(self, func: Any, name: str) -> bool:
        """A strict export traces its first graph again, which has its casts."""
        has_rule = name not in _READS_NO_VALUES and table.rule_of(func) is not None
        return has_rule and is_tracing() and not is_in_strict_export()

    def _in_scope(self, call: Any, func: Any, args: Any, kwargs: Any) -> Any:
        earlier = scope.enter(self.policy)
        try:
            return call(func, args, kwargs)
        finally:
            scope.leave(earlier)

    def _is_cast(self, tensor: Tensor) -> bool:
        """Whether it is a weight that `initialize` made 16-bit. Tracers get stand-ins for those."""
        with modes.without_function_modes():
            if type(tensor) is not nn.Parameter or tensor.dtype not in HALF_DTYPES or is_tracing():
                return False
            if tensor not in self._masters:
                for module, hook in listed(process.cast_modules.items()):
                    self._masters |= dict.fromkeys(module.parameters(recurse=False)) | hook.masters
            return tensor in self._masters

    def _from_master(self, tensor: Tensor) -> Tensor:
        if not self._is_cast(tensor):
            return tensor
        with modes.without_function_modes():
            if (master := self._masters[tensor]) is None:
                return tensor.float()
            return with_values(tensor, current_values(master))

    def find_kept(self, models: list[nn.Module]) -> None:
        for pattern in self.kept.patterns if models else ():
            try:
                self.kept |= Kept(frozenset(select_modules(map(uncompiled, models), pattern)))
                self.unmatched.pop(pattern, None)
            except ValueError as error:
                self.unmatched.update({pattern: error} if pattern in self.unmatched else {})

    def leave_calls(self) -> None:
        """A KeyboardInterrupt skips the hooks."""
        for earlier in filter(None, reversed(getattr(self.calls, "scopes", []))):
            scope.leave(earlier)

    def before_module(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if is_symbolic_tracing() or not (self.precision or self.kept):
            return args
        if is_dynamo_compiling():
            if _enter_traced(module, thread.real_scope):  # a strict export starts without modes
                modes.push_function_mode(wrap.mode)
        else:
            if self.in_users_modules == 0 and not is_tracers_own(module):
                self.find_kept([module])
            self.in_modules += 1
            self.in_users_modules += not is_tracers_own(module)
            vars(self.calls).setdefault("scopes", []).append(self._enter(module))
        if self.kept.includes(module):
            self.in_kept_modules += 1
        if self.in_kept_modules > 0:
            return map_nested(args, forward.upcast)
        if not is_dynamo_compiling():
            # A parent may use a child's weights without calling it, as attention does with `out_proj`.
            kept_children = filter(self.kept.includes, module.children())
            self.kept_weights |= {id(weight) for child in kept_children for weight in child.parameters()}
        if isinstance(module, torch.jit.ScriptModule) and self.in_modules == 1:
            return args  # what has just been traced, which has its own casts
        return forward.as_its_weights(module, args) if forward.checks_dtypes(module) else args

    def scope_of(self, module: nn.Module) -> tuple[Policy | None, bool, bool] | None:
        """The arguments of `scope.enter` for its call, if it needs any."""
        if (
            self.kept.includes(module)
            or self.precision == "fp32"
            or isinstance(module, torch.jit.ScriptModule)
        ):
            return None, False, True
        if thread.policy is not None or is_tracers_own(module):
            return None
        if self.policy is not None:
            return self.policy, True, False
        # A kept module hands float32 to the rest of a 16-bit model.
        half = next((p.dtype for p in module.parameters() if p.dtype in HALF_DTYPES), None)
        return half and LINK not in vars(module) and (Policy.for_cast_model(half), True, False) or None

    def _enter(self, module: nn.Module) -> Any:
        with modes.without_function_modes():
            wanted = self.scope_of(module)
        return wanted and scope.enter(*wanted)

    def after_module(self, module: nn.Module) -> None:
        if is_symbolic_tracing() or not (self.precision or self.kept):
            return
        if is_dynamo_compiling():
            if _leave_traced():
                modes.pop_function_mode()
        elif scopes := getattr(self.calls, "scopes", None):
            if (earlier := scopes.pop()) is not None:
                scope.leave(earlier)
            self.in_modules -= 1
            self.in_users_modules -= not is_tracers_own(module)
            if self.in_modules == 0 and self.stand_ins.are_eager:
                self.stand_ins.forget()
        if self.in_kept_modules > 0 and self.kept.includes(module):
            self.in_kept_modules -= 1

    def stand_in_dtype(self, is_traced: Callable[[], bool], module: nn.Module) -> torch.dtype | None:
        """For tracers, and for TorchScript code, which sees no mode."""
        self.stand_ins.are_eager = not is_traced()
        if self.stand_ins.are_eager and not (self.in_modules and isinstance(module, torch.jit.ScriptModule)):
            return None
        holders = filter(self.kept.includes, listed(process.cast_modules)) if self.kept else ()
        if self.precision is not None or any(
            module is part for holder in holders for part in holder.modules()
        ):
            return torch.float32
        return _stored_dtype(module)


def _stored_dtype(module: nn.Module) -> torch.dtype | None:
    """The weights that a 16-bit model keeps in float32 for training's sake are 16-bit in its graph."""
    link = vars(module).get(LINK)
    return link.model.properties.cast_model_type if link is not None and link.is_untrained else None


@constant_under_dynamo
def _enter_traced(module: nn.Module, guard: Any) -> bool:
    """Returns whether that is the outermost call, as `_leave_traced` does."""
    mode, is_outermost = thread.precision, not thread.traced_scopes
    if thread.policy is None and not is_tracers_own(module):
        mode.find_kept([module])
    policy, is_model, disable = mode.scope_of(module) or (None, False, False)
    scope.enter_traced(policy, is_model, disable, guard)
    return is_outermost


@constant_under_dynamo
def _leave_traced() -> bool:
    scope.leave_traced()
    return not thread.traced_scopes


@contextlib.contextmanager
def applied(precision: str | None, kept: Kept, is_traced: Callable[[], bool]) -> Iterator[None]:
    forward.survey_all()
    is_asked = precision is not None or bool(kept)
    covered = [module for module in listed(process.cast_modules) if is_asked or _stored_dtype(module)]
    with contextlib.ExitStack() as undo:
        if (mode := thread.precision) is None:
            mode = thread.precision = PrecisionMode()
            undo.callback(setattr, thread, "precision", None)
            mode.stand_ins = undo.enter_context(
                standing_in((), functools.partial(mode.stand_in_dtype, is_traced))
            )
        with process.lock:
            for module in covered:
                mode.stand_ins.cover(module)
        if process.cast_modules:
            wrap.install()
        if not is_asked:
            yield
            return
        if not (mode.precision or mode.kept):
            undo.enter_context(mode)
        undo.callback(vars(mode).update, dict(vars(mode)))
        undo.callback(mode.leave_calls)
        mode.calls, mode.kept, mode.unmatched = (
            threading.local(),
            mode.kept | kept,
            dict.fromkeys(kept.patterns),
        )
        if precision is not None:
            mode.precision, mode.policy = precision, _o1_policy(precision)
        if not process.rules:
            table.read_lists()
        wrap.install()
        yield
        if error := next(filter(None, mode.unmatched.values()), None):
            raise error


def _o1_policy(precision: str) -> Policy | None:
    if precision == "fp32":
        return None
    devices = {"cpu", default_device_type(), *getattr(process.policy, "device_types", ())}
    return Policy.by_lists(PRECISIONS[precision], tuple(sorted(devices)), caching=False)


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
