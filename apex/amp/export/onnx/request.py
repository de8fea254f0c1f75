"""The checked arguments of one export."""

from dataclasses import dataclass
from typing import Any

import torch

from apex.amp.export.onnx.calls import Call


@dataclass(frozen=True)
class Request:
    model: torch.nn.Module
    example: Call
    samples: list[Call]
    precision: str
    kept_modules: set[str]
    tolerance: float
    verify: bool
    exporter: dict[str, Any]  # for torch.onnx.export
