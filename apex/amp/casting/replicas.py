"""DataParallel's replicas, which take the calling thread's scope to the threads that run them.

A replica refers to itself only weakly, so its weights are freed as soon as the call returns.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from apex._torch_private import REPLICATE_METHOD
from apex.amp.casting.policy import Scope, current_scope
from apex.amp.state import thread


def replicate(module: nn.Module, mode: TorchFunctionMode) -> nn.Module:
    replica = getattr(type(module), REPLICATE_METHOD)(module)
    reference: Any = weakref.ref(replica)
    vars(replica)["forward"] = functools.partial(
        _run, reference, mode, current_scope(), threading.get_ident()
    )
    vars(replica)[REPLICATE_METHOD] = lambda: replicate(reference(), mode)
    return replica


def expect_replicas(module: nn.Module, count: int, mode: TorchFunctionMode) -> None:
    """For a module that has not been through `initialize` itself, such as a part of the model."""
    attributes, made = vars(module), [0]

    def replicate_once() -> nn.Module:
        made[0] += 1
        if made[0] == count:
            del attributes[REPLICATE_METHOD]
        return replicate(module, mode)

    if "forward" not in attributes and not hasattr(module, "_c"):  # another library's wrapper, or TorchScript
        attributes.setdefault(REPLICATE_METHOD, replicate_once)


def _run(reference: Any, mode: Any, scope: Scope, home: int, /, *args: Any, **kwargs: Any) -> Any:
    replica = reference()
    with contextlib.ExitStack() as undo:
        if not thread.in_replica and threading.get_ident() != home:
            thread.in_replica = True
            undo.callback(setattr, thread, "in_replica", False)
            undo.enter_context(scope.entered())
            if scope.policy is not None:
                undo.enter_context(mode)
        if (forward := vars(replica).get("_amp_forward")) is not None:
            return forward.run(replica, args, kwargs)
        return type(replica).forward(replica, *args, **kwargs)
