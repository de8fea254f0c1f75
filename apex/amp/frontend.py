"""`initialize`, `reset`, and amp's own state dict."""

from __future__ import annotations

import dataclasses
import gc
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from apex._torch.tensors import is_dtensor
from apex.amp import levels
from apex.amp.casting import decorators
from apex.amp.casting.policies import Policy, device_types
from apex.amp.handle import AmpHandle, set_policy
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.model import averaged_model, checks, linking
from apex.amp.model.selection import KEPT
from apex.amp.model.state_dicts import masters_in
from apex.amp.model.survey import model_of
from apex.amp.model.weights import cast_model, release_masters
from apex.amp.scaler import LossScaler, usable_scale
from apex.amp.state import listed, maybe_print, process
from apex.amp.training import buffers, sharding, step
from apex.optimizers.masters import park, unwatched

_WEIGHTS_WORTH_COLLECTING = 1 << 18


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    keep_fp32: Any = (),
) -> Any:
    """Set up models and optimizers for mixed precision, in place, and return them as they were given.

        model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
        with amp.scale_loss(criterion(model(x), y), optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    O0 is float32. O1 casts around each op. O2 casts the model and keeps float32 master weights. O3 is pure
    float16. O4 and O5 are O1 and O2 in bfloat16. The five arguments after `opt_level` override its choices.
    `keep_fp32` takes modules, module classes and name patterns; those keep float32 weights and arithmetic.
    Wrap the model in DataParallel or DDP after this call.
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _forget_settings()
        process.opt_properties = dataclasses.replace(levels.LEVELS["O0"], enabled=False)
        process.verbosity = verbosity
        return result

    properties = levels.resolve(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    levels.check_dtype("cast_model_outputs", cast_model_outputs)
    if not isinstance(num_losses, int) or num_losses < 1:
        raise ValueError(f"num_losses must be a whole number of at least 1, not {num_losses!r}.")
    scalers = [
        LossScaler(properties.loss_scale, min_loss_scale=min_loss_scale, max_loss_scale=max_loss_scale)
        for _ in range(num_losses)
    ]
    model_list = checks.checked_models(models, properties, cast_model_outputs)
    kept = checks.checked_kept_modules(model_list, keep_fp32)
    new_optimizers = checks.checked_optimizers(optimizers, properties)
    new_models = [model for model in model_list if (known := model_of(model)) is None or known.is_copy]
    for model in new_models:
        sharding.check_model(model, properties, kept)
    sharding.check_order(new_optimizers, [*model_list, *listed(process.models)])

    is_as_before = getattr(process, "opt_properties", None) == properties
    is_as_before = is_as_before and _kind(scalers) == _kind(process.loss_scalers)
    if not (new_models or new_optimizers) and is_as_before:
        scalers = process.loss_scalers  # a notebook cell run again
    elif optimizers is None and (loss_scale, num_losses) == (None, 1) and listed(process.optimizers):
        scalers = getattr(process, "loss_scalers", scalers)  # a teacher must not change its student's
    _forget_settings()
    process.opt_properties, process.loss_scalers, process.verbosity = properties, scalers, verbosity
    _collect_dead_optimizers(model_list)
    for stash in (optimizer._amp_stash for optimizer in listed(process.optimizers)):
        if _kind(stash.scalers) == _kind(scalers):  # any other model still needs the scale that it has
            stash.scalers = scalers
    for module in kept:
        vars(module)[KEPT] = True
    with unwatched():
        _cast(model_list, new_models, new_optimizers, properties)
        for model in new_models:
            linking.link_model(model, properties, cast_model_outputs)
        for optimizer in map(sharding.stepping_optimizer, new_optimizers):
            if properties.cast_model_type is not None and not properties.master_weights and optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())  # casts the state as the weights were cast
            step.attach(optimizer, properties, scalers)
        for model in model_list if scalers[0].dynamic and optimizers is not None else ():
            buffers.watch(model).save()
        park([master for model in model_list for master in masters_in(model) if not master.is_bound])
    if properties.cast_model_type in HALF_DTYPES:
        averaged_model.serve_earlier_ones()
    if properties.patch_torch_functions:
        policy = Policy.by_lists(
            properties.half_dtype or torch.float16,
            device_types(m for model in model_list for m in model.modules()),
            verbose=verbosity >= 2,
        )
        process.policy = policy.outside(process.policy)
        process.handle = AmpHandle(process.policy._replace(caching=True))
    set_policy(process.policy)
    settings = ", ".join(f"{name}={value}" for name, value in properties.options.items() if name != "enabled")
    maybe_print(f"apex.amp: {settings}", rank0=True)
    return result


def _kind(scalers: list[LossScaler]) -> list[Any]:
    return [(s._min_loss_scale, s._max_loss_scale) if s.dynamic else s.loss_scale() for s in scalers]


def _collect_dead_optimizers(current: list[nn.Module]) -> None:
    """An optimizer and its methods refer to each other, and Python seldom looks for cycles that old."""
    weights = {p for optimizer in listed(process.optimizers) for p in optimizer._amp_stash.model_weights()}
    weights.difference_update(*(model.parameters() for model in current))
    size = sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight))
    del weights
    if size >= _WEIGHTS_WORTH_COLLECTING:
        gc.collect()


def _cast(
    models: list[nn.Module], new: list[nn.Module], optimizers: list[Optimizer], properties: Properties
) -> None:
    if properties.cast_model_type is None:
        return
    given = {
        weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]
    }
    given.update(*(o._amp_stash.model_weights() for o in listed(process.optimizers)))
    for model in models if optimizers else new:
        if model in new:
            sharding.prepare_cast(model)
        # As in a model that was pickled, or initialised without an optimizer.
        untrained = {
            m for m in masters_in(model) if not (m.is_bound or m.param in given or m.weight in given)
        }
        if optimizers and not any(map(is_dtensor, model.parameters())):
            release_masters(model, untrained, widen=True)
        cast_model(model, properties, given if optimizers else None)


def _forget_settings() -> None:
    if process.policy is not None and process.policy.narrows:  # that of `amp.init`
        set_policy(None)
    process.is_suspended = False
    for name in ("opt_properties", "loss_scalers", "handle"):
        vars(process).pop(name, None)


def reset() -> None:
    """End the casts, forget the loss scales and what `register_*` added, and release float32 models.

    A model whose weights were cast to 16 bits stays as it is, master weights included, and still runs.
    """
    decorators.drop_registrations()
    _forget_settings()
    set_policy(None)
    process.verbosity = 1
    while process.hooks:
        process.hooks.popitem()[1].remove()
    for model in listed(process.models):
        known: Any = model_of(model)
        if not (known.is_cast and (known.is_copy or any(p.dtype in HALF_DTYPES for p in model.parameters()))):
            linking.unlink_model(model)
    for optimizer in listed(process.optimizers):
        if not optimizer._amp_stash.masters:
            step.detach(optimizer)
        else:
            optimizer._amp_stash.is_current = False


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """The loss scales, to be saved beside the model's and the optimizer's state dicts."""
    destination = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(_scalers("state_dict")):
        destination[f"loss_scaler{index}"] = {
            "loss_scale": scaler.loss_scale(),
            "unskipped": scaler._unskipped,
        }
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the loss scales, in order. Call it after `initialize`."""
    scalers = _scalers("load_state_dict")
    saved = [_checked_entry(key, entry) for key, entry in state_dict.items()]
    if len(saved) != len(scalers) and process.opt_properties.enabled:
        print(
            f"Warning: the state dict has {len(saved)} loss scalers, but amp was set up with {len(scalers)}."
        )
    for scaler, (scale, unskipped) in zip(scalers, saved, strict=False):
        scaler._loss_scale, scaler._unskipped = usable_scale(scale, scaler.loss_scale()), unskipped


def _checked_entry(key: str, entry: Any) -> tuple[float, int]:
    if (
        "loss_scaler" not in str(key)
        or not isinstance(entry, Mapping)
        or {"loss_scale", "unskipped"} - entry.keys()
    ):
        raise RuntimeError(
            f"Unexpected entry {key!r} in the state dict. amp.load_state_dict takes what amp.state_dict() "
            "gave: 'loss_scaler0' and so on, each with 'loss_scale' and 'unskipped'."
        )
    return float(entry["loss_scale"]), int(entry["unskipped"])


def _scalers(caller: str) -> list[LossScaler]:
    """Those of the latest `initialize`, and then any dynamic ones that earlier models still use."""
    if not hasattr(process, "opt_properties"):
        raise RuntimeError(f"amp.{caller} needs amp.initialize first.")
    latest = getattr(process, "loss_scalers", [])
    stashes = sorted((o._amp_stash for o in listed(process.optimizers)), key=lambda stash: stash.number)
    earlier = (scaler for stash in stashes if stash.is_current and stash.models for scaler in stash.scalers)
    return list(dict.fromkeys([*latest, *(scaler for scaler in earlier if scaler.dynamic)]))
