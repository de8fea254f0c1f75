"""The insides of modules and optimizers."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from apex._torch import private

BatchNorm: Any = nn.BatchNorm1d.__base__
SLOTS = "_parameters", "_buffers", "_modules"
own_parameters, own_buffers, own_children = map(operator.attrgetter, SLOTS)
STATE_DICT_HOOKS = "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks"
COMPILED_CALL = "_compiled_call_impl"  # set by Module.compile()
# torch looks these methods up on the instance.
CALL_METHOD, APPLY_METHOD, REPLICATE_METHOD = "_call_impl", "_apply", "_replicate_for_data_parallel"
SCHEDULER_MARK = "_wrapped_by_lr_sched"
_Module, _of_modules = private("torch.nn.Module"), private("torch.nn.modules.module")


def first_parameter(module: nn.Module) -> torch.Tensor | None:
    """`next(module.parameters())`, at a tenth of its cost."""
    for parameter in module._parameters.values():
        if parameter is not None:
            return parameter
    for child in module._modules.values():
        if child is not None and (found := first_parameter(child)) is not None:
            return found
    return None


def register_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """`register_load_state_dict_pre_hook`, which a scripted module refuses although it runs such hooks."""
    _Module._register_load_state_dict_pre_hook(module, hook, with_module=True)


def remove_global_hook(handle: torch.utils.hooks.RemovableHandle) -> None:
    """The handle forgets the entry for `with_kwargs`, and torch.compile would warn of it for good."""
    handle.remove()
    _of_modules._global_forward_hooks_with_kwargs.pop(handle.id, None)


def refresh_rnn_weights(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        module._update_flat_weights()


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper."""
    while "_orig_mod" in own_children(module):
        module = own_children(module)["_orig_mod"]
    return module


def mark_step_called(optimizer: torch.optim.Optimizer) -> None:
    """Tell LR schedulers that a step was called, although it was skipped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def step_hooks(optimizer: Any) -> list[Any]:
    """Those that its step runs, the global ones included."""
    of_all = sys.modules["torch.optim.optimizer"]
    tables = (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        getattr(of_all, "_global_optimizer_pre_hooks", {}),
        getattr(of_all, "_global_optimizer_post_hooks", {}),
    )
    return (
        [hook for hooks in tables for hook in hooks.values()]
        if hasattr(type(optimizer).step, "hooked")
        else []
    )


def register_first_post_hook(optimizer: Any, hook: Callable[..., None]) -> torch.utils.hooks.RemovableHandle:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    return handle


def scaler_found_inf(grad_scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """GradScaler's own verdict after `unscale_`, which covers the shards of other ranks."""
    return any(grad_scaler._found_inf_per_device(optimizer).values())
