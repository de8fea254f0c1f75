"""One call from a PyTorch model to a half-size ONNX file that is shown to be right."""

from apex.amp.export.onnx.api import export_onnx
from apex.amp.export.onnx.errors import VerificationError
from apex.amp.export.onnx.report import ExportReport

__all__ = ["ExportReport", "VerificationError", "export_onnx"]
