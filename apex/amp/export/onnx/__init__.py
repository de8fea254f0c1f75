"""One call from a PyTorch model to a half-size ONNX file: capture it in fp32, and hand it to apex.onnx."""

from apex.amp.export.onnx.api import ExportReport, export_onnx
from apex.onnx import VerificationError

__all__ = ["ExportReport", "VerificationError", "export_onnx"]
