"""torch's sharding engines: FSDP2 and other DTensors, FSDP1, and ZeroRedundancyOptimizer."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._torch import modes
from apex._torch.distributed import (
    fsdp1_groups,
    fsdp2_await_gradients,
    fsdp2_groups,
    fsdp2_has_replaced,
    fsdp2_has_run,
    fsdp2_reshard_before_state_dicts,
    fsdp2_weights,
    fsdp_held_gradients,
    fsdp_reduces,
    is_flattened,
    is_fsdp1,
    is_zero,
    rebuild_buckets,
    running_fsdp1,
    shapes_replaced_by,
)
from apex._torch.modules import BatchNorm
from apex._torch.tensors import is_dtensor
from apex._tracing import never_compiled
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.scaler import LossScaler
from apex.amp.state import process
from apex.kernels import shards
from apex.optimizers.masters import show_edits
from apex.optimizers.partition import Partition, save_masters, set_partition

Groups = dict[Any, torch.device]  # process groups, each with a device that it serves
_held_scales: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()  # by wrapper or group
_REPLACED = (
    "FSDP has replaced the weights that this optimizer was made for, so it would learn nothing. "
    "Shard the model first, then make the optimizer, then call amp.initialize."
)


class Spread:
    """How an optimizer's weights are spread over ranks. Made for its first pass, when all wrappers exist."""

    is_synced = False  # the ranks have agreed on their loss scales

    def __init__(self, weights: Collection[Tensor], models: Iterable[nn.Module], partition: Partition | None):
        modules = {module: None for model in models for module in model.modules()}
        wrappers = [w for w in process.fsdp1_wrappers if w.module in modules]
        self.fsdp1 = list(filter(is_fsdp1, (*modules, *wrappers)))
        self.fsdp2 = [group for module in modules for group in fsdp2_groups(module)]
        self.dtensors = [weight for weight in weights if is_dtensor(weight)]
        if (self.fsdp1 or self.fsdp2) and _are_outdated(weights, modules, self.fsdp2):
            raise RuntimeError(_REPLACED)
        self.groups: Groups = {
            group: torch.device(weight.device_mesh.device_type)  # type: ignore[attr-defined]
            for weight in self.dtensors
            for group, _ in shards.mesh_groups(weight)
        }
        self.groups |= {g: w.compute_device for w in self.fsdp1 for g in fsdp1_groups(w)}
        if partition is not None:
            self.groups[partition.zero.process_group] = partition.zero.join_device

    def holds_back(self) -> bool:
        """Whether FSDP keeps this pass's gradients, still scaled, for a later pass to reduce."""
        return bool(self.fsdp1 or self.fsdp2) and any(
            not fsdp_reduces(unit) or fsdp_held_gradients(unit) for unit in (*self.fsdp1, *self.fsdp2)
        )

    def rescale_held(self, scale: float) -> None:
        """Bring the gradients that FSDP holds back to the scale of the pass that will add to them."""
        for unit in (*self.fsdp1, *self.fsdp2):
            if (earlier := _held_scales.get(unit, scale)) != scale:
                for grad in fsdp_held_gradients(unit):
                    grad.detach().mul_(scale / earlier)
            _held_scales[unit] = scale

    def lay_out_gradients(self) -> None:
        """A sum that tensor parallelism has left undone could overflow after the check."""
        for group in self.fsdp2:
            fsdp2_await_gradients(group)
        for weight in self.dtensors:
            if (grad := weight.grad) is not None:
                weight.grad = shards.laid_out_like(grad, weight)


def _are_outdated(weights: Collection[Tensor], modules: Collection[nn.Module], fsdp2: list[Any]) -> bool:
    """During a pass FSDP has stand-ins in the modules, but its own weights can be told from the old ones."""
    held = {id(param) for module in modules for param in module.parameters(recurse=False)}
    strays = {weight for weight in weights if id(weight) not in held}
    sharded = {weight for group in fsdp2 for weight in fsdp2_weights(group)}
    return _were_replaced(strays, sharded.difference(weights)) or not any(
        id(w) in held or is_dtensor(w) or is_flattened(w) for w in weights
    )


def _were_replaced(strays: Collection[Tensor], untrained: Iterable[Tensor]) -> bool:
    """Optimizers may hold weights of no model. Replaced ones have FSDP's mark, or left their shapes."""
    own = (w for w in strays if not (nn.parameter.is_lazy(w) or is_dtensor(w)))
    shapes = {weight.shape for weight in own}
    replaced = (shapes_replaced_by(weight) for weight in untrained if weight.requires_grad)
    return any(map(fsdp2_has_replaced, strays)) or any(s and s <= shapes for s in replaced)


def groups_of(spreads: Iterable[Spread]) -> Groups:
    """In the order of the weights and of their meshes' dimensions, which all ranks share. Names give none."""
    return {group: device for spread in spreads for group, device in spread.groups.items()}


def share_overflow(groups: Groups, scaler: LossScaler) -> None:
    """Every rank takes part, whichever gradients it has."""
    for group, device in groups.items():
        if (flag := scaler.overflow_flag(device)) is not None:
            dist.all_reduce(flag, dist.ReduceOp.MAX, group)


def note_running_fsdp1(cast_model_type: torch.dtype | None) -> None:
    for wrapper in running_fsdp1():
        _check_fsdp1(cast_model_type)
        process.fsdp1_wrappers.add(wrapper)


def _check_fsdp1(cast_model_type: torch.dtype | None) -> None:
    if cast_model_type in HALF_DTYPES:
        raise RuntimeError(
            "amp cannot cast the flat weights of FSDP1 (FullyShardedDataParallel) to 16 bits. Use opt_level "
            "O1 or O4 with it, or shard with FSDP2 (torch.distributed.fsdp.fully_shard)."
        )


def check_model(model: nn.Module, properties: Properties, kept: Collection[nn.Module]) -> None:
    """For one that `initialize` is about to prepare."""
    if properties.cast_model_type not in HALF_DTYPES:
        return
    if any(map(is_flattened, model.parameters())):
        _check_fsdp1(properties.cast_model_type)
    if any(map(fsdp2_has_run, _fsdp2_groups_in(model))):
        raise RuntimeError(
            "FSDP2 has run this model, and keeps the dtypes that it saw. Call amp.initialize after "
            "fully_shard and before the first forward pass."
        )
    if any(is_dtensor(param) and param.is_meta for param in model.parameters()):
        raise RuntimeError(
            "The sharded weights are on the meta device, so there is nothing to make masters from. Call "
            "model.to_empty(), and initialise or load the weights, before amp.initialize."
        )
    exempt = {param for module in kept for param in module.parameters()}
    wide = exempt | _batch_norm_weights(model, properties)
    for group in _fsdp2_groups_in(model):
        trained = {weight for weight in fsdp2_weights(group) if weight.requires_grad}
        if trained - wide and (stuck := trained & exempt):
            name = next(name for name, param in model.named_parameters() if param in stuck)
            raise RuntimeError(
                f"keep_fp32: FSDP2 has {name} in a group with weights that are cast, and a group has one "
                "dtype. Call fully_shard on each module that is to stay in float32, before its parent."
            )


def refuse_export(model: nn.Module) -> None:
    if _fsdp2_groups_in(model) or any(map(is_flattened, model.parameters())):
        raise RuntimeError(
            "A model that FSDP has sharded cannot be exported. Gather its weights on all ranks with "
            "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), load them into a "
            "model that is not sharded, and export that."
        )


def _batch_norm_weights(model: nn.Module, properties: Properties) -> set[Tensor]:
    norms = (module for module in model.modules() if isinstance(module, BatchNorm))
    return {param for norm in norms for param in norm.parameters() if properties.keep_batchnorm_fp32}


def prepare_cast(model: nn.Module) -> None:
    for group in _fsdp2_groups_in(model):
        fsdp2_reshard_before_state_dicts(group)  # ahead of our hooks, which know the shards
    if fsdp2_groups(model):  # whose own hook gathers its weights before our forward runs
        model.register_forward_pre_hook(_show_edits, prepend=True)


@never_compiled
def _show_edits(model: nn.Module, _: Any) -> None:
    show_edits(getattr(vars(model).get("_amp_link"), "masters", ()))


def check_order(optimizers: Iterable[Any], models: Iterable[nn.Module]) -> None:
    held = {param for model in models for param in model.parameters()}
    trained = {w for optimizer in optimizers for group in optimizer.param_groups for w in group["params"]}
    if _were_replaced(trained - held, held - trained):
        raise RuntimeError(_REPLACED)


def check_optimizer(optimizer: Any, properties: Properties) -> None:
    is_untouched = properties.loss_scale == 1.0 and properties.cast_model_type not in HALF_DTYPES
    if is_zero(optimizer) and not (is_untouched or _inner_of(optimizer)):
        raise RuntimeError(
            "ZeroRedundancyOptimizer with overlap_with_ddp=True steps during the backward pass, where "
            "gradients are scaled and masters unknown. Leave that option out, or use opt_level O4."
        )


def _inner_of(zero: Any) -> Any:
    """ZeRO's own optimizer, from inside any LARC. With `overlap_with_ddp` there is none."""
    inner = getattr(zero, "optim", None)
    return inner if inner is None or isinstance(inner, torch.optim.Optimizer) else _inner_of(inner)


def stepping_optimizer(zero: Any) -> Any:
    """Of ZeRO, the inner one, which amp takes over: a skipped step then still has ZeRO's broadcasts."""
    if not (is_zero(zero) and (inner := _inner_of(zero))):
        return zero
    rebuild_buckets(zero)
    if "zero_grad" not in vars(zero):
        set_partition(inner, zero)
        inner.register_state_dict_post_hook(save_masters)
        zero.register_load_state_dict_post_hook(_take_loaded_state)
        zero.zero_grad = functools.partial(_zero_all_grads, zero)
    return inner


def _take_loaded_state(zero: Any) -> None:
    if (stash := vars(_inner_of(zero)).get("_amp_stash")) is not None:
        with modes.without_function_modes():
            stash.adopt(is_first=True)


def _zero_all_grads(zero: Any, set_to_none: bool = True) -> None:
    zero.optim.zero_grad(set_to_none)
    type(zero).zero_grad(zero, set_to_none)


def _fsdp2_groups_in(model: nn.Module) -> list[Any]:
    return [group for module in model.modules() for group in fsdp2_groups(module)]
