"""Write a model, and check the file as other programs will meet it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime

from apex.amp.export.onnx.errors import VerificationError
from apex.amp.export.onnx.graph.job import PASSED, Case, unverified
from apex.amp.export.onnx.graph.sessions import lacks_kernel
from apex.amp.export.onnx.graph.values import initializers_of

# Protocol buffers end at 2 GiB, and the graph needs some of that.
_SINGLE_FILE_LIMIT = 1_900_000_000
# Shape inference cannot read external data, so shapes and scales must stay in the file.
_INLINE_BYTES = 1024


def save(model: ir.Model, path: Path, *, external_data: bool) -> None:
    sizes = [value.const_value.nbytes for value in initializers_of(model) if value.const_value is not None]
    if (external_data and max(sizes, default=0) > _INLINE_BYTES) or sum(sizes) > _SINGLE_FILE_LIMIT:
        ir.save(
            model, path, "protobuf", external_data=f"{path.name}.data", size_threshold_bytes=_INLINE_BYTES
        )
        return
    for value in initializers_of(model):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = _inlined(tensor)
    ir.save(model, path, "protobuf")


def _inlined(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    return ir.external_data.convert_tensors_from_external([tensor])[0]


def load(path: Path) -> ir.Model:
    return ir.load(path, "protobuf")


def check_with_onnx(path: Path) -> str:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise VerificationError(f"The file fails ONNX's own check: {error}") from None
    return PASSED


def check_with_onnxruntime(
    path: Path, cases: Sequence[Case], accept: Callable[[Sequence[Any], Case], None], *, is_bf16: bool
) -> str:
    """Load and run the file with default options, as a user would."""
    onnxruntime.set_default_logger_severity(4)
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        results = [session.run(None, case.feeds) for case in cases]
    except Exception as error:
        if not lacks_kernel(error):
            raise VerificationError(f"onnxruntime cannot load and run the file: {error}") from None
        lack = (
            "bf16 arithmetic" if is_bf16 else f"kernel for this graph ({str(error).split(' : ')[-1].strip()})"
        )
        return unverified(f"its CPU provider has no {lack}")
    for actual, case in zip(results, cases, strict=True):
        accept(actual, case)
    return PASSED
