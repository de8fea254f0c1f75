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

from apex.amp import checks, forward, levels
from apex.amp.casting import decorators
from apex.amp.casting.policy import Policy, device_types
from apex.amp.handle import AmpHandle, set_policy
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.model import cast_model, masters_in
from apex.amp.scaler import LossScaler, usable_scale
from apex.amp.stand_ins import save_pretrained_in_float32
from apex.amp.state import listed, maybe_print, process
from apex.amp.training import sharding, step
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
        _end_policy()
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
    new_models = [model for model in model_list if model not in process.models]
    for model in new_models:
        sharding.check_model(model, properties, kept)
    sharding.check_order(new_optimizers, [*model_list, *listed(process.models)])

    if not (new_models or new_optimizers) and _same_limits(scalers, properties):
        scalers = process.loss_scalers  # a notebook cell run again
    elif optimizers is None and (loss_scale, num_losses) == (None, 1) and listed(process.optimizers):
        scalers = getattr(process, "loss_scalers", scalers)  # a teacher must not change its student's
    _end_policy()
    process.opt_properties, process.loss_scalers, process.verbosity = properties, scalers, verbosity
    _collect_dead_models(model_list)
    with unwatched():
        _prepare(new_models, new_optimizers, properties, cast_model_outputs, kept)
    with process.lock:
        process.policy_models.update(model_list)
    if properties.patch_torch_functions:
        policy = Policy(
            properties.half_dtype or torch.float16, device_types(model_list), verbose=verbosity >= 2
        )
        process.handle = AmpHandle(policy)
        set_policy(policy)
    elif properties.cast_model_type in HALF_DTYPES:  # for the parts of a model that are called directly
        own = (vars(model)["_amp_forward"].own_policy for model in model_list)
        set_policy(next(filter(None, own), None))
    settings = ", ".join(f"{name}={value}" for name, value in properties.options.items() if name != "enabled")
    maybe_print(f"apex.amp: {settings}", rank0=True)
    return result


def _same_limits(scalers: list[LossScaler], properties: Properties) -> bool:
    def limits(of: list[LossScaler]) -> list[Any]:
        return [(scaler._min_loss_scale, scaler._max_loss_scale) for scaler in of]

    return getattr(process, "opt_properties", None) == properties and limits(process.loss_scalers) == limits(
        scalers
    )


def _collect_dead_models(current: list[nn.Module]) -> None:
    """A model and its forward refer to each other, and Python seldom looks for cycles that old."""
    others = sum(
        p.numel()
        for m in listed(process.models)
        if m not in current
        for p in m.parameters()
        if not nn.parameter.is_lazy(p)
    )
    if others >= _WEIGHTS_WORTH_COLLECTING:
        gc.collect()


def _prepare(
    models: list[nn.Module],
    optimizers: list[Optimizer],
    properties: Properties,
    output_dtype: torch.dtype | None,
    kept: set[nn.Module],
) -> None:
    dtype = properties.cast_model_type
    for model in models:
        if dtype is not None:
            cast_model(model, properties, kept)
        if dtype in HALF_DTYPES and properties.master_weights:
            save_pretrained_in_float32(model)
        forward.wrap_model(model, properties, output_dtype, kept)
        with process.lock:
            process.models.add(model)
    for optimizer in map(sharding.stepping_optimizer, optimizers):
        if dtype is not None and not properties.master_weights and optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # casts the state as the weights were cast
        step.attach(optimizer, properties)
    park([master for model in models for master in masters_in(model) if not master.is_bound])


def _end_policy() -> None:
    set_policy(None)
    process.policy_models.clear()
    for name in ("opt_properties", "loss_scalers", "handle"):
        vars(process).pop(name, None)


def reset() -> None:
    """End the policy, forget the loss scales and what `register_*` added, and release float32 models.

    A model whose weights were cast to 16 bits stays as it is, master weights included, and still runs.
    """
    decorators.drop_registrations()
    _end_policy()
    process.verbosity = 1
    for model in listed(process.models):
        if not any(param.dtype in HALF_DTYPES for param in model.parameters()):
            forward.unwrap_model(model)
            process.models.discard(model)
    for optimizer in listed(process.optimizers):
        if not optimizer._amp_stash.masters:
            step.detach(optimizer)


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
    if not hasattr(process, "opt_properties"):
        raise RuntimeError(f"amp.{caller} needs amp.initialize first.")
    return getattr(process, "loss_scalers", [])
