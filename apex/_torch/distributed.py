"""DDP, FSDP and ZeRO. Their packages are slow to import, and unused until the user has imported them."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from apex._torch import private
from apex._torch.tensors import is_dtensor

COMM_HOOKS = "_comm_hooks"
_DDP = private("torch.nn.parallel.DistributedDataParallel")


def running_ddp() -> DistributedDataParallel | None:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _DDP._get_active_ddp_module() if is_distributed else None


def will_rebuild_bucket_views(ddp: Any) -> bool:
    return ddp.gradient_as_bucket_view and not ddp._has_rebuilt_buckets


def run_ddp_forward(ddp: DistributedDataParallel, args: Any, kwargs: Any) -> Any:
    """The wrapped module's forward, without DDP's work before and after it."""
    return ddp._run_ddp_forward(*args, **kwargs)


def start_reducer(ddp: Any) -> None:
    ddp.reducer._rebuild_buckets()  # once, into the order in which the gradients arrive
    ddp.reducer.prepare_for_backward([])


def mark_gradient_ready(ddp: Any, index: int) -> None:
    ddp.reducer._autograd_hook(index)


def _loaded_class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def _callers_of_type(kind: Any, method: str) -> list[Any]:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == method)
    return [caller for frame in frames if isinstance(caller := frame.f_locals.get("self"), kind)]


def fsdp2_groups(module: Any) -> list[Any]:
    """The sets of weights that `fully_shard(module)` gathers and reduces together."""
    if not isinstance(module, _loaded_class("torch.distributed.fsdp", "FSDPModule")):
        return []
    state = module._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def fsdp2_weights(group: Any) -> list[torch.Tensor]:
    return [param.sharded_param for param in group.fsdp_params]


def fsdp_weights_behind(wrapper_or_group: Any) -> dict[int, list[torch.Tensor]]:
    """By the id of each tensor that FSDP computes with, the weights that get its gradient."""
    if is_fsdp1(wrapper_or_group):
        flat = wrapper_or_group._flat_param
        return {} if flat is None or not wrapper_or_group._use_orig_params else {id(flat): flat._params}
    params = wrapper_or_group.fsdp_params
    return {id(p._unsharded_param): [p.sharded_param] for p in params if hasattr(p, "_unsharded_param")}


def fsdp2_has_replaced(weight: torch.Tensor) -> bool:
    return "_fsdp_orig_uid" in vars(weight)


def fsdp2_has_run(group: Any) -> bool:
    """The first run takes the weights' dtypes and memory as they are then."""
    return group._reset_sharded_params


def fsdp2_reshard_before_state_dicts(group: Any) -> None:
    group._register_state_dict_hooks()


def fsdp2_await_gradients(group: Any) -> None:
    """After `set_is_last_backward(False)` another stream may still be writing the sharded gradients."""
    if group._post_reduce_event is not None:
        group.device_handle.current_stream().wait_event(group._post_reduce_event)
    for param in group.fsdp_params:
        if param.grad_offload_event is not None:
            param.grad_offload_event.synchronize()


def fsdp_reduces(wrapper_or_group: Any) -> bool:
    if is_fsdp1(wrapper_or_group):
        return wrapper_or_group._sync_gradients
    return wrapper_or_group.reduce_grads and wrapper_or_group.all_reduce_grads


def fsdp_held_gradients(wrapper_or_group: Any) -> list[torch.Tensor]:
    """Those that wait for a later pass's reduction, where the `.grad` of no optimizer's weight shows them."""
    if is_fsdp1(wrapper_or_group):  # which shows the unreduced ones, in place of the earlier shard
        flat = wrapper_or_group._flat_param
        is_shown = flat is None or (wrapper_or_group._use_orig_params and flat.grad is None)
        held = [] if is_shown else [getattr(flat, "_saved_grad_shard", None)]
    else:
        held = [wrapper_or_group._partial_reduce_output]
        for param in wrapper_or_group.fsdp_params:
            unsharded = getattr(param, "_unsharded_param", None)
            held += [param.unsharded_accumulated_grad, None if unsharded is None else unsharded.grad]
    return [grad for grad in held if grad is not None]


def is_fsdp1(module: Any) -> bool:
    return isinstance(module, _loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel"))


def is_flattened(weight: torch.Tensor) -> bool:
    """Whether this is one of FSDP1's flat weights, or a view of one."""
    return getattr(weight, "_fsdp_flattened", False)


def shapes_replaced_by(weight: Any) -> set[torch.Size]:
    """Of the weights whose place this one has taken, if FSDP has left no mark on those."""
    fsdp2 = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param")
    if fsdp2 and is_dtensor(weight) and not hasattr(fsdp2, "_get_orig_param_uid"):  # as in torch 2.10
        return {weight.shape}
    return set(vars(weight).get("_shapes", ())) if is_flattened(weight) else set()


def is_in_fsdp1(model: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in model.__dict__


def running_fsdp1() -> list[Any]:
    """The wrappers around the model that is being called."""
    return _callers_of_type(_loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel"), "forward")


def fsdp1_groups(wrapper: Any) -> list[Any]:
    return list(filter(None, [wrapper.process_group, getattr(wrapper, "_inter_node_pg", None)]))


def is_zero(optimizer: Any) -> bool:
    return isinstance(optimizer, _loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer"))


def zero_being_built() -> Any:
    """The ZeroRedundancyOptimizer that is making its inner optimizer, or None."""
    return next(filter(is_zero, _callers_of_type(torch.optim.Optimizer, "_init_local_optimizer")), None)


def repartition(zero: Any) -> None:
    """Its record of each rank's weights is the inner optimizer's own lists, until it is made anew."""
    zero._clear_cache()


def rebuild_buckets(zero: Any) -> None:
    """After a cast. A bucket has one dtype, and would give it to every weight."""
    if len({weight.dtype for group in zero.param_groups for weight in group["params"]}) > 1:
        zero.parameters_as_bucket_view, zero._buckets = False, []
    zero._build_param_buckets()
