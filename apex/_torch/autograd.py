"""The running backward pass, custom Functions and activation checkpoints."""

from __future__ import annotations

import sys
from typing import Any

import torch

from apex._torch import _C, look_up, private, renamed

__getattr__ = renamed(
    __name__,
    backward_pass_id="torch._C._current_graph_task_id",  # -1 outside backward
    backward_reaches_every_leaf="torch.autograd._is_checkpoint_valid",  # it has no `inputs`
    running_node="torch._C._current_autograd_node",
    forward_grad_enabled="torch._C._is_fwd_grad_enabled",  # not in a Function, or in inference mode
    saved_tensors_hooks="torch._C._autograd._top_saved_tensors_default_hooks",
)


_nodes = private("torch._C._functions")


def after_backward(callback: Any) -> None:
    look_up("torch.autograd.Variable._execution_engine").queue_callback(callback)


def function_of(context: object) -> Any:
    """The custom autograd Function behind a `ctx`, or None."""
    return getattr(context, "_forward_cls", None)


def running_functions() -> dict[Any, Any]:
    """The `ctx` of each custom Function whose forward is running, with the frame, which alone knows it."""
    found = {}
    frame: Any = None if _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled() else sys._getframe()
    while frame is not None and (frame := frame.f_back) is not None:
        if (code := frame.f_code).co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, torch.autograd.function.FunctionCtx):
                found[context] = frame
    return found


def checkpoint_behind(pack_hook: Any) -> Any:
    """The state of the non-reentrant checkpoint that this hook saves tensors for, if it does."""
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = (cell.cell_contents for cell in getattr(pack_hook, "__closure__", None) or ())
    return next((value for value in cells if hasattr(value, "recompute_fn")), None)


def leaves_of(outputs: list[torch.Tensor]) -> tuple[dict[int, torch.Tensor], list[Any]]:
    """By id, the tensors that their backward pass gives a gradient, and the Functions that may hide more."""
    nodes: list[Any] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen: set[Any] = {None, *nodes}
    accumulator, leaves = _nodes.AccumulateGrad, {}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if type(earlier) is accumulator:
                leaf = earlier.variable
                leaves[id(leaf)] = leaf
            elif earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    hiding = {
        kind
        for kind in set(map(type, nodes))
        if (function := function_of(kind))
        and not function.__module__.startswith(("apex.", "torch.distributed."))
    }
    return leaves, [node for node in nodes if type(node) in hiding] if hiding else []
