"""Methods that are bound to one module, and do not keep it alive."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from apex._torch.dynamo import passed_over_by_dynamo


class WeakMethod:
    """Passes for a bound method. A real one in the module's own attributes would make a reference cycle."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.__func__, self.__module__, self.__doc__ = function, function.__module__, function.__doc__
        self.function = function  # dynamo before torch 2.14 looks for `__func__` on a real method's class
        self.module: Callable[[], Any] = weakref.ref(module)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType

    @property
    def __self__(self) -> nn.Module:
        return self.owner()

    def owner(self) -> nn.Module:
        if (module := self.module()) is None:
            raise ReferenceError("The module of this method has been freed. Keep the module, not the method.")
        return module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    @passed_over_by_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.owner(), *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (self.__self__, self.__func__.__name__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return getattr(memo.get(id(self.__self__), self.__self__), self.__func__.__name__)

    def outlive(self, module: nn.Module) -> None:
        """Whoever holds just this method still has a model, as with a real one."""
        if type(vars(module)) is dict:
            module.__dict__ = _Attributes(vars(module))
        kind, attributes = type(module), weakref.ref(vars(module))

        def take_over(_: Any) -> None:
            """The module is being freed, and its attributes will be next."""
            if (left := attributes()) is not None:
                heir = object.__new__(kind)
                vars(heir).update({k: v for k, v in left.items() if not issubclass(type(v), WeakMethod)})
                self.module = lambda: heir

        self.module = weakref.ref(module, take_over)


class _Attributes(dict[str, Any]):
    """A plain dict takes no weak reference."""


@functools.lru_cache  # so that like layers share their compiled code
def disguised(function: Callable[..., Any], module_type: type[nn.Module]) -> FunctionType:
    """With the signature, source and names in scope of the class's own `forward`, for TorchScript's sake."""
    original = inspect.getattr_static(module_type, "forward")
    code = function.__code__.replace(co_name="forward")  # a copy: dynamo counts recompilations by code object
    if not inspect.isfunction(original):
        return FunctionType(code, {})
    names = original.__globals__
    if set(original.__code__.co_freevars) - {"__class__"}:
        names = {**names, **inspect.getclosurevars(original).nonlocals}
    result: Any = functools.wraps(original)(FunctionType(code, names))
    result.__name__, result.__signature__ = "forward", inspect.signature(original)
    return result
