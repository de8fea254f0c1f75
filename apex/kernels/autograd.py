"""What the layers that stand on a kernel share."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor


class TraceableFunction:
    """Used like an autograd.Function, through `apply`. It is not one, since tracers cannot see through those.

    A subclass gets a `forward` that takes `ctx` and then the arguments of its `apply`: Megatron reads that
    signature to learn which arguments it may pass.
    """

    apply: ClassVar[Callable[..., Tensor]]
    forward: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        def forward(ctx: Any, *args: Any, **kwargs: Any) -> Tensor:
            return cls.apply(*args, **kwargs)

        parameters = [
            inspect.signature(forward).parameters["ctx"],
            *inspect.signature(cls.apply).parameters.values(),
        ]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        if "forward" not in vars(cls):
            cls.forward = staticmethod(forward)


def has_memory(gradient: Tensor) -> bool:
    """False for the gradients of a batched backward pass, and for the lazy zeros that `sgn` passes back."""
    try:
        return gradient.data_ptr() != 0
    except RuntimeError:
        return False
