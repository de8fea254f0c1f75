"""Lists the public names and signatures. Run this file to rewrite surface.txt after a deliberate change."""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import apex

PINNED = Path(__file__).with_name("surface.txt")
MODULES = [
    "amp_C",
    "apex.amp",
    "apex.amp.export.onnx",
    "apex.contrib.clip_grad",
    "apex.contrib.group_norm",
    "apex.contrib.layer_norm",
    "apex.contrib.layer_norm.layer_norm",
    "apex.contrib.optimizers",
    "apex.contrib.xentropy",
    "apex.fp16_utils",
    "apex.fused_dense",
    "apex.mlp",
    "apex.multi_tensor_apply",
    "apex.normalization",
    "apex.normalization.fused_layer_norm",
    "apex.onnx",
    "apex.optimizers",
    "apex.parallel",
    "apex.parallel.LARC",
    "apex.parallel.distributed",
    "apex.parallel.optimized_sync_batchnorm",
    "apex_C",
    "fused_layer_norm_cuda",
    "fused_weight_gradient_mlp_cuda",
    "scaled_masked_softmax_cuda",
    "scaled_softmax_cuda",
    "scaled_upper_triang_masked_softmax_cuda",
]
SINGLE_NAMES = [
    "apex.DeprecatedFeatureWarning",
    "apex.amp._initialize.applier",
    "apex.amp.scaler.LossScaler",
    "apex.check_cudnn_version_and_warn",
    "apex.deprecated_warning",
]


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("apex", *MODULES)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(cls):
    """Those that apex defines; torch's own change with its version."""
    found = {}
    for base in reversed([base for base in cls.__mro__ if is_ours(base)]):
        found |= {k: v for k, v in vars(base).items() if k in ("__init__", "__call__") or k[0] != "_"}
    if dataclasses.is_dataclass(cls):  # a result: programs read it, and do not build it
        found |= {field.name: None for field in dataclasses.fields(cls) if field.name[0] != "_"}
        found.pop("__init__")
    return sorted(found.items())


def describe(path, value, seen):
    if inspect.ismodule(value) or not (inspect.isclass(value) or inspect.isroutine(value)):
        yield path
    elif not is_ours(value):
        yield f"{path} is torch's"
    elif seen.setdefault(value, path) != path:
        yield f"{path} is {seen[value]}"
    elif inspect.isclass(value):
        yield path
        for name, member in members(value):
            member = getattr(member, "__func__", member)
            yield f"{path}.{name}{signature(member) if inspect.isfunction(member) else ''}"
    else:
        yield path + signature(value)


def surface():
    lines, seen = [], {}
    for package in ("apex", "apex.contrib"):
        found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
        lines += sorted(f"import {module.name}" for module in found if "._" not in module.name)
    lines += [f"apex.{name}" for name in sorted(apex.__all__)]
    for name in MODULES:
        module = importlib.import_module(name)
        defined = (
            k for k, v in vars(module).items() if k[0] != "_" and getattr(v, "__module__", None) == name
        )
        for attribute in sorted(getattr(module, "__all__", defined)):
            lines += describe(f"{name}.{attribute}", getattr(module, attribute), seen)
    for path in SINGLE_NAMES:
        lines += describe(path, pkgutil.resolve_name(path), seen)
    return lines


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
