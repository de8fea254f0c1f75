"""Dispatch modes. Their base class is private, so import this file only where one is needed."""

from __future__ import annotations

from typing import Any

from apex._torch import _C, exists, look_up

_DispatchMode: Any = look_up("torch.utils._python_dispatch.TorchDispatchMode")


class ThreadDispatchMode(_DispatchMode):
    """A dispatch mode that leaves alone the process-wide flags that torch's own `with` saves and restores."""

    supports_higher_order_operators = True

    # On older torch, only those flags tell a compiled function to run as written.
    if exists("torch.utils._python_dispatch.any_torch_dispatch_mode_on_stack"):

        def __enter__(self) -> Any:
            _C._push_on_torch_dispatch_stack(self)
            return self

        def __exit__(self, *exception: Any) -> None:
            _C._pop_torch_dispatch_stack(None)


class StopAtFirstOp(_DispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError


class BatchNormsInOneDtype(ThreadDispatchMode):
    """vmap's rule for a batch norm's backward hands it a float32 gradient beside its 16-bit input."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.startswith("native_batch_norm_backward") and args[0].dtype is not args[1].dtype:
            args = [arg.float() if hasattr(arg, "float") else arg for arg in args]
        return func(*args, **(kwargs or {}))


def argument_types(op: Any) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in op._schema.arguments}
