"""Refuse bad arguments before any slow work."""

import importlib
import inspect
import math
import numbers
from typing import Any

import torch

from apex.amp.model import half_dtype_of

_PACKAGES = ("onnx", "onnx_ir", "onnxscript", "onnxruntime", "tqdm")
_PRECISIONS = ("fp16", "bf16", "fp32")
_BF16_CONV_OPSET = 22


def require_packages() -> None:
    if missing := [name for name in _PACKAGES if not _is_installed(name)]:
        raise ImportError(
            f'amp.export_onnx needs {", ".join(missing)}. In a clone of apex, run: pip install ".[onnx]"'
        )


def _is_installed(name: str) -> bool:
    try:
        importlib.import_module(name)
    except ImportError:
        return False
    return True


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}: wrap it in one.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name} has no values yet: load the weights, or run a lazy module once.")


def check_tolerance(tolerance: float) -> None:
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise TypeError(f"tolerance must be a number such as 2e-2, not {tolerance!r}.")
    if not 0 < tolerance < math.inf:
        raise ValueError(
            f"tolerance must be positive and finite, not {tolerance!r}; verify=False checks nothing."
        )


def choose_precision(precision: str | None, given: torch.nn.Module, model: torch.nn.Module) -> str:
    if precision is None:
        trained_in = half_dtype_of(given) or half_dtype_of(model)
        stored_in = {parameter.dtype for parameter in model.parameters()}
        return "bf16" if torch.bfloat16 in ({trained_in} if trained_in else stored_in) else "fp16"
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be None or one of {_PRECISIONS}, not {precision!r}.")
    return precision


def _check_opset(opset: object) -> None:
    from onnx.defs import onnx_opset_version

    if opset is not None and not (isinstance(opset, int) and 7 <= opset <= onnx_opset_version()):
        raise ValueError(f"opset_version must be an int from 7 to {onnx_opset_version()}, not {opset!r}.")


def exporter_options(model: torch.nn.Module, precision: str, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, checked and with `dynamo` decided."""
    known = inspect.signature(torch.onnx.export).parameters
    if unknown := sorted(given.keys() - known.keys()):
        raise TypeError(f"Neither export_onnx nor torch.onnx.export has an argument named {unknown[0]!r}.")
    if not given.get("export_params", True):
        raise ValueError("export_params=False leaves no weights to shrink or verify: use torch.onnx.export.")
    if given.get("training", torch.onnx.TrainingMode.EVAL) != torch.onnx.TrainingMode.EVAL:
        raise ValueError("export_onnx exports in eval mode: drop `training`, or use torch.onnx.export.")
    _check_opset(given.get("opset_version"))
    is_scripted = isinstance(model, torch.jit.ScriptModule)
    options = {"dynamo": not is_scripted} | given
    if options["dynamo"] and is_scripted:
        raise ValueError("torch's default exporter does not take TorchScript modules: pass dynamo=False.")
    if not options["dynamo"] and options.get("dynamic_shapes"):
        raise ValueError("The TorchScript exporter (dynamo=False) takes dynamic_axes, not dynamic_shapes.")
    if precision == "bf16" and options["dynamo"] and options.get("opset_version") is None:
        options["opset_version"] = _BF16_CONV_OPSET
    return options
