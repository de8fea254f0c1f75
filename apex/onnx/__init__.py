"""Any ONNX file to a smaller one that is shown to do the same task. It imports no torch."""

from apex.onnx.api import convert
from apex.onnx.job import VerificationError
from apex.onnx.report import Report

__all__ = ["Report", "VerificationError", "convert"]
