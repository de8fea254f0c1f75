"""The public call."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from apex.amp.export.onnx import options
from apex.amp.export.onnx.calls import example_call, require_dynamic, sample_calls
from apex.amp.export.onnx.destination import Destination
from apex.amp.export.onnx.report import ExportReport
from apex.amp.export.onnx.request import Request
from apex.amp.export.onnx.subject import Selector, input_device, select_modules, unwrap, with_fp32_script
from apex.amp.export.onnx.worker import worker


def export_onnx(
    model: torch.nn.Module,
    args: Any,
    f: str | os.PathLike[str],
    *,
    precision: str | None = None,
    samples: Iterable[Any] = (),
    keep_fp32: Iterable[Selector] | Selector = (),
    tolerance: float = 2e-2,
    verify: bool = True,
    **torch_onnx_export_kwargs: Any,
) -> ExportReport:
    """Write `model` as a half-size ONNX file, and show that the file is right.

        report = amp.export_onnx(model, (images,), "model.onnx", samples=[(more_images,)])
        print(report)

    Weights are stored in 16 bits, and only what would overflow or lose accuracy computes in fp32.
    Float inputs and outputs are fp32. The model is exported in eval mode and left as it was, and an
    earlier file is replaced only once the new one has passed.

    Args:
        model: Any module, initialised with amp or not. DataParallel, DDP and torch.compile are unwrapped.
        args: The example input, as for `torch.onnx.export`. Real data shows the real ranges.
        f: The path to write. External data goes beside it, to `<f>.data`.
        precision: "fp16", "bf16" or "fp32". None is "bf16" for a model trained or stored in
            bfloat16, and otherwise "fp16".
        samples: More inputs, each laid out like `args`, to measure ranges and error on.
        keep_fp32: Modules, module classes or name patterns ("encoder.*.norm") that compute in fp32.
        tolerance: The most that an output may differ from the fp32 model's, as the largest difference
            over the largest expected value.
        verify: False chooses precisions in the same way, but checks nothing.
        torch_onnx_export_kwargs: Passed on, such as `kwargs`, `dynamic_shapes`, `input_names`, `dynamo`.

    Raises:
        VerificationError: The file failed a check and was not written.
    """
    options.require_packages()
    options.check_model(model)
    options.check_tolerance(tolerance)
    inner = unwrap(model)
    precision = options.choose_precision(precision, model, inner)
    exporter = options.exporter_options(inner, precision, torch_onnx_export_kwargs)
    # torch orders keywords as `forward` does in just these cases, and input_names follow that order.
    reorder = not exporter["dynamo"] or bool(
        exporter.get("dynamic_axes") and not exporter.get("dynamic_shapes")
    )
    example = example_call(inner, args, exporter.pop("kwargs", None), reorder=reorder)
    if device := input_device(model):
        example = example.replacing({index: x.to(device) for index, x in example.tensors.items()})
    calls = sample_calls(example, samples)
    if not (exporter.get("dynamic_shapes") or exporter.get("dynamic_axes")):
        for number, call in enumerate(calls):
            require_dynamic(f"samples[{number}]", call, example, dict.fromkeys(example.tensors, ()))
    kept = select_modules(model, keep_fp32)
    destination = Destination(f)
    request = Request(
        with_fp32_script(inner), example, calls, precision, kept, float(tolerance), verify, exporter
    )
    with destination.scratch() as scratch, worker(scratch / "worker.log") as build:
        from apex.amp.export.onnx.pipeline import run  # needs the optional packages

        return run(request, destination, scratch, build)
