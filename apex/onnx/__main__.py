"""apex-onnx in.onnx out.onnx"""

import argparse
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import apex
from apex.onnx.api import PRECISIONS, convert
from apex.onnx.job import VerificationError
from apex.onnx.measures import MEASURES
from apex.onnx.report import check_report_path


def main() -> None:
    arguments = vars(_parser().parse_args())
    for name in ("tolerance", "provider_options"):
        arguments[name] = dict(arguments[name])
    if any(":" in metric for metric in arguments["metric"]):
        sys.path.append(os.getcwd())  # as under `python -m`, for the user's own function
    try:
        _run(arguments.pop("report"), arguments)
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run(report_path: str | None, arguments: dict[str, Any]) -> None:
    if report_path:
        check_report_path(report_path)
        if Path(report_path).resolve() in (Path(arguments[k]).resolve() for k in ("source", "destination")):
            raise ValueError(f"The report would replace the model {report_path}: choose another name.")
    try:
        with warnings.catch_warnings(record=True):
            report = convert(**arguments)
    except VerificationError as error:
        if report_path:
            error.report.save(report_path)
        raise
    print(report)
    for message in report.warnings:
        print(f"warning: {message}", file=sys.stderr)
    if report_path:
        report.save(report_path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="apex-onnx",
        description="Write an ONNX file at a half or a quarter of its size, and check the result.",
    )
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("source", help="the ONNX file to read")
    add("destination", help="the file to write; an earlier one is replaced only if the new one passes")
    add(
        "--samples",
        **several,
        metavar="PATH",
        help="real inputs: .npz files from np.savez(path, name=array), .npy files, folders or globs",
    )
    add("--precision", choices=PRECISIONS, default="fp16", help="the number format (default: fp16)")
    add(
        "--metric",
        **repeated,
        metavar="[OUTPUT=]NAME",
        help=f"how to judge an output: {', '.join(MEASURES)} or package.module:function "
        "(default: chosen for each)",
    )
    add(
        "--tolerance",
        **repeated,
        type=tolerance,
        metavar="[OUTPUT=]ERROR",
        help="the largest error, in the metric's unit (default: the metric's own)",
    )
    add("--provider", metavar="NAME", help="choose and check on webgpu, cuda, tensorrt, ...")
    add(
        "--provider-option",
        **repeated,
        type=_setting,
        dest="provider_options",
        metavar="KEY=VALUE",
        help="an option for the provider",
    )
    add("--io", choices=("fp32", "fp16"), default="fp32", help="the type of float inputs and outputs")
    add("--keep-fp32", **several, metavar="PATTERN", help="globs on the names of nodes that compute in fp32")
    add("--report", metavar="FILE", help="also write the report, to an .html or .json file")
    add("--version", action="version", version=apex.__version__)
    return parser


def tolerance(text: str) -> tuple[str, float]:
    output, _, value = text.rpartition("=")
    return output, float(value)


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"write it as KEY=VALUE, such as device_id=1, not {text!r}")
    return key, value


if __name__ == "__main__":
    main()
