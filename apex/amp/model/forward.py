"""What runs around the `forward` of each module of an initialised model."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from apex._nested import cast_floats, map_nested
from apex._torch import modes
from apex._torch.distributed import is_in_fsdp1
from apex._torch.dynamo import (
    constant_under_dynamo,
    frame_callback,
    only_inlined_by_dynamo,
    passed_over_by_dynamo,
    while_compiling,
)
from apex._torch.modules import CALL_METHOD, first_parameter
from apex._torch.tracers import unobserved
from apex._tracing import is_capturing_graph, is_symbolic_tracing, is_tracing
from apex.amp import wrap
from apex.amp.casting import decorators, layers, placement, scope
from apex.amp.casting.policies import Policy
from apex.amp.casting.recomputation import Record
from apex.amp.casting.switch import Scope
from apex.amp.levels import HALF_DTYPES
from apex.amp.model.methods import WeakMethod
from apex.amp.model.selection import KEPT
from apex.amp.model.survey import LINK, Model
from apex.amp.state import listed, process, thread
from apex.amp.training import ranks, sharding
from apex.optimizers.masters import Master, hide_wide_gradients, show_edits

_NO_TENSORS = (int, float, bool, str, type(None), torch.dtype, torch.device)


class Link:
    """Ties one module to its model. It lives in the module's attributes, and does not refer back."""

    policy: Policy | None = None  # that the module asks for
    passed: tuple[Policy, ...] = ()  # under which it just runs
    idles_in: Any = False  # the Policy under which it does so if its inputs are 16-bit
    is_untrained = False  # it has float32 weights in a 16-bit model
    masters: Sequence[Master] = ()  # with those of its children
    dtypes: Sequence[torch.dtype] = []  # of their weights, at the latest survey
    caller: tuple[int, Record] | None = None  # of a replica: the thread and scope that DataParallel ran in

    def __init__(self, model: Model, is_root: bool, inner: Any) -> None:
        self.model, self.is_root = model, is_root
        self.inner = inner  # another library's wrapper of `forward`

    def follow(self, policy: Policy | None, passed: list[Policy], module: nn.Module) -> None:
        is_plain = not (self.is_root or self.inner or KEPT in vars(module) or checks_dtypes(module))
        self.policy, self.passed = policy, (*passed,) if is_plain else ()
        self.idles_in = policy if is_plain and policy is not None and policy.is_idle else False

    @passed_over_by_dynamo
    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._run_traced(module, args, kwargs)
        entered: list[Scope] = []
        try:
            args, kwargs = self._begin(module, args, kwargs, entered)
            output = self._call(module, args, kwargs)
        finally:
            while entered:
                scope.leave(entered.pop())
        return self._cast_output(output) if self.is_root else output

    @passed_over_by_dynamo
    def run_idly(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """`run`, for a 16-bit part of a model that has float32 tensors elsewhere, in plain eager code."""
        with modes.without_function_modes():
            is_narrow = _are_narrow(self.idles_in, args, kwargs)
        if not is_narrow:
            return self.run(module, args, kwargs)
        policy, mode = thread.policy, placement.uninstall()
        try:
            thread.policy, thread.real_scope = self.idles_in, (self.idles_in, False)
            return type(module).forward(module, *args, **kwargs)
        finally:
            thread.policy, thread.real_scope = policy, (policy, False)
            if mode is not None:
                placement.install(mode)

    @passed_over_by_dynamo
    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        name = CALL_METHOD if isinstance(module, torch.jit.ScriptModule) else "forward"
        return getattr(type(module), name)(module, *args, **kwargs)

    @only_inlined_by_dynamo
    def _begin(self, module: nn.Module, args: Any, kwargs: Any, entered: list[Scope]) -> Any:
        if is_symbolic_tracing():
            return args, kwargs
        tracing = is_tracing()
        if self.caller is not None and self.caller[0] != threading.get_ident() and not thread.level:
            entered.append(self.caller[1].replay(wrap.mode))
        if self.is_root or thread.policy is None:
            with unobserved() if tracing else modes.without_function_modes():
                self._catch_up(module, tracing)
        args, kwargs = self._cast_input(module, args, kwargs)
        policy, disable = self._wanted(module)
        if policy is not None and (policy.is_idle or policy.may_idle):
            with modes.without_function_modes():
                if not _are_narrow(policy, args, kwargs):
                    policy = self.model.watchful if self.is_root else self.model.mixed
            if policy.is_idle and (tracing or thread.export or thread.policy is self.model.watchful):
                policy = self.model.watchful
        if policy is None and not (disable or tracing):
            return args, kwargs
        if policy is not None and not (policy.is_idle or tracing or thread.policy):
            scope.add_policy(policy.promoting_only)  # for the loss and the backward pass that come next
            decorators.follow_custom_fwd()
        # With a mode on, nn.TransformerEncoder also leaves its fast path, which tracers cannot record.
        is_idle = policy is not None and policy.is_idle
        mode = False if is_idle else None if wrap.is_installed() else wrap.mode
        entered.append(scope.enter(policy, self.is_root, disable, mode))
        return args, kwargs

    def _catch_up(self, module: nn.Module, tracing: bool) -> None:
        model, weight = self.model, first_parameter(module)
        if self.is_root:
            _note_wrappers(is_in_fsdp1(module), model.properties.cast_model_type)
        if self.caller is not None:
            return
        model.thread_id = threading.get_ident()
        is_moved = not (tracing or weight is None or weight.device.type in model.device_types)
        is_recast = [master.param.dtype for master in self.masters] != self.dtypes
        if is_moved or is_recast or model.revision != process.revision:
            model.survey(module)
        show_edits(self.masters)
        if self.is_root and self.masters and not (tracing or is_capturing_graph()):
            model.averages.before_call(self.masters)

    def _run_traced(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        _ready_for_dynamo()
        if self.is_root:
            _note_wrappers(is_in_fsdp1(module), self.model.properties.cast_model_type)
        args, kwargs = self._cast_input(module, args, kwargs)
        policy, disable = self._wanted(module)
        fields = None if policy is None else (*policy,)
        if fields is None and not disable:
            output = self._call(module, args, kwargs)
        else:
            is_passed = bool(self.passed) and not disable and _is_passed(fields, thread.real_scope)
            entered = contextlib.nullcontext() if is_passed else scope.traced(fields, self.is_root, disable)
            with contextlib.nullcontext() if wrap.is_installed() else wrap.mode, entered:
                output = self._call(module, args, kwargs)
        return self._cast_output(output) if self.is_root else output

    def _wanted(self, module: nn.Module) -> tuple[Policy | None, bool]:
        """The policy for a call, and whether to disable the casts of its lists."""
        disable = KEPT in module.__dict__ or isinstance(module, torch.jit.ScriptModule)
        if (export := placement.precision_mode()) is not None and export.precision is not None:
            return export.policy, disable or export.policy is None
        return self.policy, disable

    def _cast_input(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        properties = self.model.properties
        if KEPT in module.__dict__:
            return map_nested((args, kwargs), upcast)
        if checks_dtypes(module):
            return as_its_weights(module, (args, kwargs))
        if self.is_root and properties.cast_model_type is torch.float32:
            return cast_floats((args, kwargs), torch.float32)
        export = placement.precision_mode()
        is_pure = (
            self.is_root
            and properties.opt_level == "O3"
            and not (export and (export.precision or export.kept))
        )
        if is_pure and self.policy is not None and self.policy.is_idle:
            return cast_floats((args, kwargs), self.policy.dtype)
        return args, kwargs

    @only_inlined_by_dynamo
    def _cast_output(self, output: Any) -> Any:
        is_cast = self.model.properties.cast_model_type is not None
        dtype = self.model.output_dtype or (torch.float32 if is_cast else None)
        return output if dtype is None or is_symbolic_tracing() else cast_floats(output, dtype)


def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self._amp_link.run(self, args, kwargs)


class Forward(WeakMethod):
    """Shadows the class's. Not a hook: `model.forward(x)` skips those, and TorchScript compiles them."""

    link: Link

    @passed_over_by_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (is_dynamo_compiling() or frame_callback()) and (module := self.module()) is not None:
            link, policy, forward = self.link, thread.policy, type(module).forward
            if policy is link.idles_in:
                is_lone = len(args) == 1 and not kwargs and getattr(args[0], "dtype", None) is policy.dtype
                if is_lone or _are_narrow(policy, args, kwargs):
                    return forward(module, *args, **kwargs)
            elif policy in link.passed:
                is_layer = forward in layers.FORWARDS and len(args) == 1 and not kwargs
                output = layers.run(forward, module, args[0]) if is_layer else None
                return forward(module, *args, **kwargs) if output is None else output
            elif link.idles_in and policy is link.model.mixed and scope.plain_policy() and not thread.export:
                return link.run_idly(module, args, kwargs)
        return self.function(self.owner(), *args, **kwargs)


@only_inlined_by_dynamo
def _are_narrow(policy: Any, args: Any, kwargs: Any) -> bool:
    """Whether no floating tensor of another dtype can be among them."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            if value.dtype is not policy.dtype and value.is_floating_point():
                return False
        elif isinstance(value, (list, tuple, dict)):
            if not _are_narrow(policy, value.values() if isinstance(value, dict) else value, None):
                return False
        elif not isinstance(value, _NO_TENSORS) and (
            hasattr(value, "to") or hasattr(value, "__dataclass_fields__")
        ):
            return False
    return True


def survey_all() -> None:
    with unobserved():
        for root in listed(process.models):
            if (model := vars(root)[LINK].model).revision != process.revision:
                model.survey(root)


@constant_under_dynamo
def _ready_for_dynamo() -> None:
    if not thread.traced_scopes:
        with wrap.installed(False):  # dynamo has taken all modes off, and wants to find none afterwards
            survey_all()
        # It would break the graph at each weight that has a float32 gradient.
        if params := [param for hook in listed(process.cast_modules.values()) for param in hook.masters]:
            while_compiling(lambda: hide_wide_gradients(params))


@constant_under_dynamo
def _is_passed(fields: Any, guard: Any) -> bool:
    wanted, current = Policy(*fields), thread.policy
    return current is not None and current.dtype is wanted.dtype and current.narrows >= wanted.narrows


@constant_under_dynamo
def _note_wrappers(is_flattened: bool, cast_model_type: torch.dtype | None) -> None:
    """Those that came after `initialize` show themselves only when they call the model."""
    ranks.note_running_ddp()
    if is_flattened:
        sharding.note_running_fsdp1(cast_model_type)


def upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def checks_dtypes(module: nn.Module) -> bool:
    """Recurrent layers check the input's dtype before any op runs, and TorchScript code sees no mode."""
    return isinstance(module, (nn.RNNBase, torch.jit.ScriptModule))


def as_its_weights(module: nn.Module, inputs: Any) -> Any:
    """Give such a module its inputs in the dtype of its weights."""
    dtypes = [weight.dtype for weight in module.parameters() if weight.is_floating_point()]
    if half := [dtype for dtype in dtypes if dtype in HALF_DTYPES]:
        return map_nested(inputs, lambda tensor: tensor.to(half[0]) if tensor.is_floating_point() else tensor)
    is_in_cast_model = LINK in module.__dict__ and module.__dict__[LINK].model.is_cast
    return inputs if is_in_cast_model and not dtypes else map_nested(inputs, upcast)
