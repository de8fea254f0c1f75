"""The public call, and the checks of its arguments, which come before any slow work."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from apex._torch.modules import uncompiled
from apex.amp.export.onnx.calls import example_call, require_dynamic, sample_calls
from apex.amp.model import half_dtype_of, kept_modules, select_modules
from apex.amp.training.sharding import refuse_export
from apex.onnx import arguments
from apex.onnx.api import conversion
from apex.onnx.job import VerificationError, require_packages
from apex.onnx.report import Report

Selector = torch.nn.Module | type[torch.nn.Module] | str

_PRECISIONS = ("fp16", "bf16", "fp32", "int8")
_LARGEST_DEFAULT = (
    0.65  # of fp32's size. A larger fp16 file of a bf16 model has weights that only bf16 holds.
)
_BF16_CONV_OPSET = 22


@dataclasses.dataclass(frozen=True, repr=False)
class ExportReport(Report):
    """What was written and how it was checked. It prints as a table."""

    captured: tuple[Any, ...] = ()  # as in export_mode()

    def _rows(self) -> dict[str, list[str]]:
        return super()._rows() | {
            "captured tensors": [str(tensor.path) for tensor in self.captured] or ["none"]
        }


def export_onnx(
    model: torch.nn.Module,
    args: Any,
    f: str | os.PathLike[str],
    *,
    precision: str | None = None,
    samples: Iterable[Any] = (),
    keep_fp32: Iterable[Selector] | Selector = (),
    tolerance: arguments.Tolerance = None,
    verify: bool = True,
    io: str = "fp32",
    provider: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
    metric: arguments.Metric = None,
    **torch_onnx_export_kwargs: Any,
) -> ExportReport:
    """Write `model` as an ONNX file of a half or a quarter of the size, and show that the file is right.

        report = amp.export_onnx(model, (images,), "model.onnx", samples=[(more_images,)])
        print(report)

    Only what would overflow or lose accuracy keeps a wider type.
    The model is exported in eval mode and left as it was, and an earlier file is replaced only once the
    new one has passed.

    Args:
        model: Any module, initialised with amp or not. DataParallel, DDP and torch.compile are unwrapped.
        args: The example input, as for `torch.onnx.export`. Real data shows the real ranges.
        f: The path to write. External data goes beside it.
        precision: "fp16", "bf16", "int8" or "fp32". None is "fp16", which onnxruntime's CPU provider can
            open, and "bf16" only for a bfloat16 model that fp16 does not hold. "int8" needs `samples`.
        samples: More inputs, each laid out like `args`, to measure ranges and error on.
        keep_fp32: Modules, module classes or name patterns ("encoder.*.norm") that compute in fp32.
        tolerance, verify, io, provider, provider_options, metric: As for `apex.onnx.convert`.
        torch_onnx_export_kwargs: Passed on, such as `kwargs`, `dynamic_shapes`, `input_names`, `dynamo`.

    Raises:
        VerificationError: The file failed a check and was not written.
    """
    require_packages("amp.export_onnx")
    _check_model(model)
    refuse_export(model)
    inner = _unwrap(model)
    precisions = _precisions_to_try(precision, model, inner)
    given = arguments.checked(precisions[0], io, metric, tolerance, provider, provider_options, verify)
    exporter = _exporter_options(inner, precisions[0], torch_onnx_export_kwargs)
    # torch orders keywords as `forward` does in just these cases, and input_names follow that order.
    reorder = not exporter["dynamo"] or bool(
        exporter.get("dynamic_axes") and not exporter.get("dynamic_shapes")
    )
    example = example_call(inner, args, exporter.pop("kwargs", None), reorder=reorder)
    if device := _input_device(model):
        example = example.replacing({index: x.to(device) for index, x in example.tensors.items()})
    calls = sample_calls(example, samples)
    if precision == "int8" and not calls:
        raise ValueError(
            "int8 needs real samples: some to fit the rounding to, and others to check it on. Beside the "
            "example, pass at least 1, and better 15, in `samples`."
        )
    if not (exporter.get("dynamic_shapes") or exporter.get("dynamic_axes")):
        for number, call in enumerate(calls):
            require_dynamic(f"samples[{number}]", call, example, dict.fromkeys(example.tensors, ()))
    if exporter.get("input_names"):
        exporter["input_names"] = example.bind_names(inner, exporter["input_names"])
    chosen = select_modules([inner, model], keep_fp32).union(kept_modules(inner))
    kept = {name for name, module in inner.named_modules(remove_duplicate=False) if module in chosen}

    def write(precision: str) -> ExportReport:
        from apex.amp.export.onnx.cases import Export  # needs the optional packages

        def accept(report: Report) -> None:
            if precision != precisions[-1] and _has_weights_past_fp16(report):
                error = VerificationError(f"Its weights do not fit {precision}.")
                error.report = report
                raise error

        options = dict(exporter)
        if precision == "bf16" and options["dynamo"] and options.get("opset_version") is None:
            options["opset_version"] = _BF16_CONV_OPSET
        own = dataclasses.replace(given, options=dataclasses.replace(given.options, precision=precision))
        name = f"the PyTorch model {type(inner).__name__}"
        with conversion("export_onnx", name, f, own) as running:
            running.callbacks.announce("exporting in fp32")
            export = Export(inner, name, example, calls, options, running.scratch)
            report = running.finish(
                export.source, export.cases, export.nodes_of(kept), export.origin, export.vary, accept
            )
        return ExportReport(**vars(report), captured=export.captured)

    for earlier in precisions[:-1]:
        try:
            return write(earlier)
        except VerificationError as error:
            if not error.report.size_bytes:  # rounding is not the cause
                raise
    return write(precisions[-1])


def _has_weights_past_fp16(report: Report) -> bool:
    is_past = any(why.startswith("holds") for why in report.fp32_weights.values())
    return is_past and report.size_ratio > _LARGEST_DEFAULT


def _check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}: wrap it in one.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name} has no values yet: load the weights, or run a lazy module once.")


def _precisions_to_try(precision: str | None, given: torch.nn.Module, model: torch.nn.Module) -> list[str]:
    if precision is None:
        trained_in = half_dtype_of(given) or half_dtype_of(model)
        stored_in = {parameter.dtype for parameter in model.parameters()}
        return ["fp16", "bf16"] if torch.bfloat16 in ({trained_in} if trained_in else stored_in) else ["fp16"]
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be None or one of {_PRECISIONS}, not {precision!r}.")
    return [precision]


def _check_opset(opset: object, precision: str) -> None:
    from onnx.defs import onnx_opset_version

    from apex.onnx.formats import FORMATS

    oldest, newest = FORMATS[precision].oldest_opset, onnx_opset_version()
    if opset is not None and not (isinstance(opset, int) and oldest <= opset <= newest):
        raise ValueError(
            f"opset_version must be an int from {oldest} to {newest} for {precision}, not {opset!r}."
        )


def _exporter_options(model: torch.nn.Module, precision: str, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, checked and with `dynamo` decided."""
    known = inspect.signature(torch.onnx.export).parameters
    if unknown := sorted(given.keys() - known.keys()):
        raise TypeError(f"Neither export_onnx nor torch.onnx.export has an argument named {unknown[0]!r}.")
    if not given.get("export_params", True):
        raise ValueError("export_params=False leaves no weights to shrink or verify: use torch.onnx.export.")
    if given.get("training", torch.onnx.TrainingMode.EVAL) != torch.onnx.TrainingMode.EVAL:
        raise ValueError("export_onnx exports in eval mode: drop `training`, or use torch.onnx.export.")
    _check_opset(given.get("opset_version"), precision)
    is_scripted = isinstance(model, torch.jit.ScriptModule)
    options = {"dynamo": not is_scripted} | given
    if options["dynamo"] and is_scripted:
        raise ValueError("torch's default exporter does not take TorchScript modules: pass dynamo=False.")
    if not options["dynamo"] and options.get("dynamic_shapes"):
        raise ValueError("The TorchScript exporter (dynamo=False) takes dynamic_axes, not dynamic_shapes.")
    return options


def _unwrap(model: torch.nn.Module) -> torch.nn.Module:
    while True:
        if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := uncompiled(model)) is not model:
            model = inner
        else:
            return model


def _input_device(model: torch.nn.Module) -> torch.device | None:
    """Where the parallel wrapper around the model, if any, would have moved its inputs."""
    model = uncompiled(model)
    return next(model.parameters(), torch.empty(0)).device if getattr(model, "device_ids", None) else None
