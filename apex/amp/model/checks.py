"""What `initialize` refuses, found before it changes anything."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from apex._torch.modes import registered_name
from apex._torch.modules import uncompiled
from apex.amp.levels import HALF_DTYPES, Properties
from apex.amp.model.selection import kept_modules, select_modules
from apex.amp.model.survey import Model, model_of
from apex.amp.state import process, refuse
from apex.amp.training import sharding
from apex.amp.training.stash import find_stash, wrapped_optimizers


def checked_models(models: Any, properties: Properties, output_dtype: torch.dtype | None) -> list[nn.Module]:
    listed = models if isinstance(models, list) else [models]
    for model in listed:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"models must be a torch.nn.Module or a list of them, not {type(model).__name__}."
            )
    listed = list(dict.fromkeys(map(uncompiled, listed)))
    for model in listed:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            raise RuntimeError(
                f"The model is already inside {type(model).__name__}. Call amp.initialize on the model "
                "itself, and wrap the model that it returns."
            )
        _check_weights(model, properties, output_dtype)
    return listed


def checked_kept_modules(models: list[nn.Module], keep_fp32: Any) -> set[nn.Module]:
    kept = select_modules(models, keep_fp32)
    # Attention computes with the weights of its `out_proj`, and never calls it.
    parts = (part for model in models for part in model.modules())
    kept |= {part for part in parts if isinstance(part, nn.MultiheadAttention) and part.out_proj in kept}
    for model in models:
        earlier = model_of(model)
        if earlier is not None and _binds(earlier):
            if not kept.intersection(model.modules()).issubset(kept_modules(model)):
                raise RuntimeError(
                    f"This {type(model).__name__} has already been through amp.initialize with other "
                    "settings (keep_fp32). Make a new model and optimizer."
                )
            kept.update(kept_modules(model))
    return kept


def _check_weights(model: nn.Module, properties: Properties, output_dtype: torch.dtype | None) -> None:
    already_cast = set()
    for module in model.modules():
        if (earlier := model_of(module)) is not None and _binds(earlier):
            if (earlier.properties, earlier.output_dtype) != (properties, output_dtype):
                raise RuntimeError(_other_settings(type(module).__name__, earlier.properties, properties))
            already_cast |= {*module.parameters(), *module.buffers()}
        if properties.cast_model_type in HALF_DTYPES and _is_exported(module):
            raise RuntimeError(
                f"The module of an ExportedProgram has its dtypes built in, so {properties.opt_level} cannot "
                "cast its weights. Initialise the model that it was exported from, or use O1 or O4."
            )
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor) and properties.cast_model_type in HALF_DTYPES:
            raise RuntimeError(f"{name} has no shape yet. Run the lazy model once before amp.initialize.")
        if (
            tensor.dtype in HALF_DTYPES
            and tensor.requires_grad  # a frozen base may be 16-bit already, as for LoRA
            and tensor not in already_cast
            and not process.allow_incoming_model_not_fp32
        ):
            refuse(
                f"{name} is {tensor.dtype}, but amp.initialize takes a float32 model and casts it itself. "
                "Remove the call to .half() or .bfloat16(), or call model.float() first."
            )


def _is_exported(module: nn.Module) -> bool:
    graph = getattr(module, "graph", None)
    nodes = graph.nodes if isinstance(graph, torch.fx.Graph) else ()
    return any(registered_name(node.target).startswith("aten::") for node in nodes)


def _binds(earlier: Model) -> bool:
    """A copy of an initialised model is free to take other settings, as long as its weights are float32."""
    root: Any = earlier.root()
    return not earlier.is_copy or any(param.dtype in HALF_DTYPES for param in root.parameters())


def checked_optimizers(optimizers: Any, properties: Properties) -> list[Optimizer]:
    """The optimizers that amp does not know yet."""
    listed = [] if optimizers is None else optimizers if isinstance(optimizers, list) else [optimizers]
    fresh = []
    for given in listed:
        if any(base.__name__ == "FP16_Optimizer" for base in type(given).__mro__):
            raise RuntimeError(
                "FP16_Optimizer does amp's job itself. Pass amp.initialize the plain optimizer."
            )
        if (stash := find_stash(given)) is not None:
            if stash.properties != properties:
                raise RuntimeError(_other_settings(type(given).__name__, stash.properties, properties))
        elif optimizer := next((o for o in wrapped_optimizers(given) if isinstance(o, Optimizer)), None):
            sharding.check_optimizer(optimizer, properties)
            fresh.append(optimizer)
        else:
            raise TypeError(
                "optimizers must be a torch.optim.Optimizer, a LARC, a list of them or None, not "
                f"{type(given).__name__}."
            )
    return list(dict.fromkeys(fresh))


def _other_settings(name: str, earlier: Properties, wanted: Properties) -> str:
    changes = [f"{k}={v!r}" for k, v in earlier.options.items() if wanted.options[k] != v]
    way_out = "" if earlier.cast_model_type in HALF_DTYPES else ", or call amp.reset() first"
    return (
        f"This {name} has already been through amp.initialize with other settings "
        f"({', '.join(changes) or 'cast_model_outputs'}). Make a new model and optimizer{way_out}."
    )
