"""The stack of function modes, and autocast."""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from apex._torch import _C, look_up, private, renamed

__getattr__ = renamed(
    __name__,
    without_function_modes="torch._C.DisableTorchFunction",
    without_subclass_overrides="torch._C.DisableTorchFunctionSubclass",
    with_overrides="torch._C._EnableTorchFunction",
    without_autocast="torch._C._DisableAutocast",
    any_autocast_enabled="torch._C._is_any_autocast_enabled",
    count_function_modes="torch._C._len_torch_function_stack",
    push_function_mode="torch._C._push_on_torch_function_stack",
    pop_function_mode="torch._C._pop_torch_function_stack",
)
_ops, _torch = private("torch._ops"), private("torch")
_CUSTOM_FWD = torch.amp.custom_fwd(lambda: None, device_type="cpu").__code__


def function_modes() -> list[TorchFunctionMode]:
    return list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def default_device_mode() -> TorchFunctionMode | None:
    """The mode behind torch.set_default_device, which insists on the bottom of the stack."""
    return getattr(_torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def without_override_check(function: types.FunctionType) -> types.FunctionType:
    """A copy of one of torch's Python functions that runs its body although a mode is on."""
    names = dict(function.__globals__)
    for check in ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"):
        names[check] = lambda *_: False
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def native_function(name: str) -> Any:
    return look_up(f"torch._C._nn.{name}")


def registered_name(function: Any) -> str:
    """Such as "aten::mm" for anything in `torch.ops`, and empty for any other function."""
    packet = function.overloadpacket if isinstance(function, _ops.OpOverload) else function
    return packet._qualified_op_name if isinstance(packet, _ops.OpOverloadPacket) else ""


def is_higher_order(function: Any) -> bool:
    return isinstance(function, _ops.HigherOrderOperator)


def has_autocast_rule(op: Any, device_type: str) -> bool:
    overloads = [op] if isinstance(op, _ops.OpOverload) else [getattr(op, o) for o in op.overloads()]
    return any(
        _C._dispatch_has_kernel(overload.name())
        and _C._dispatch_has_kernel_for_dispatch_key(overload.name(), f"Autocast{device_type.upper()}")
        for overload in overloads
    )


def declared_cast(forward: Any) -> tuple[str, torch.dtype] | None:
    """The device type and `cast_inputs` of a function that has torch.amp.custom_fwd."""
    if getattr(forward, "__code__", None) is not _CUSTOM_FWD:
        return None
    given = inspect.getclosurevars(forward).nonlocals
    return given["cast_inputs"] and (given["device_type"], given["cast_inputs"])
