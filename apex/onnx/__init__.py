"""Any ONNX file to a half-size one that is shown to be right. It imports no torch."""

from apex.onnx.api import convert
from apex.onnx.job import VerificationError
from apex.onnx.report import Report

__all__ = ["Report", "VerificationError", "convert"]
