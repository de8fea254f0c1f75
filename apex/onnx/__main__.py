"""python -m apex.onnx in.onnx out.onnx"""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from apex.onnx import convert
from apex.onnx.report import check_report_path


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m apex.onnx", description="Write an ONNX file at half its size, and check the result."
    )
    add = parser.add_argument
    add("source", help="the ONNX file to read")
    add("destination", help="the file to write; an earlier one is replaced only if the new one passes")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add(
        "--samples", **several, metavar="FILE.npz", help="real inputs, as saved by np.savez(path, name=array)"
    )
    add("--precision", choices=("fp16", "bf16"), default="fp16")
    add("--io", choices=("fp32", "fp16"), default="fp32", help="the type of float inputs and outputs")
    add("--keep-fp32", **several, metavar="PATTERN", help="globs on the names of nodes that compute in fp32")
    add("--tolerance", type=float, default=2e-2, help="the largest relative error (default: 2e-2)")
    add(
        "--provider",
        metavar="NAME",
        help="choose and check on webgpu, cuda, tensorrt, ... (default: an emulator)",
    )
    add("--report", metavar="FILE", help="also write the report, to an .html or .json file")
    arguments = vars(parser.parse_args())
    report_path = arguments.pop("report")
    try:
        if report_path:
            check_report_path(report_path)
            if Path(report_path).resolve() in (
                Path(arguments[k]).resolve() for k in ("source", "destination")
            ):
                raise ValueError(f"The report would replace the model {report_path}: choose another name.")
        with warnings.catch_warnings(record=True):
            report = convert(**arguments)
        print(report)
        for message in report.warnings:
            print(f"warning: {message}", file=sys.stderr)
        if report_path:
            report.save(report_path)
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
