"""What export_onnx returns."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from apex.amp.export.onnx.graph.job import PASSED

_MAX_LINES = 8


@dataclasses.dataclass(frozen=True, repr=False)
class ExportReport:
    """What was written and how it was checked. It prints as a table."""

    path: Path
    precision: str
    size_bytes: int  # with the external data
    fp32_size_bytes: int
    products: int
    half_products: int
    kept_fp32: dict[str, str]  # module name ("" for the model itself) to reason
    fp32_weights: dict[str, str]  # state_dict name to reason
    errors: dict[str, float]  # output name to its largest error over all inputs
    tolerance: float
    checks: dict[str, str]  # "passed", or "unverified: " and why
    captured: tuple[Any, ...]  # as in export_mode()

    @property
    def size_ratio(self) -> float:
        return self.size_bytes / self.fp32_size_bytes

    @property
    def half_product_share(self) -> float:
        """The share of matrix products, convolutions and RNNs in 16 bits; 0 if there are none."""
        return self.half_products / max(self.products, 1)

    @property
    def verified(self) -> bool:
        """True if every check could be run. A check that fails raises instead."""
        return all(status == PASSED for status in self.checks.values())

    def to_dict(self) -> dict[str, Any]:
        """The fields and properties, as plain data that `json` can write."""
        data = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        data |= {name: getattr(self, name) for name in ("size_ratio", "half_product_share", "verified")}
        return _plain(data)

    def __repr__(self) -> str:
        share = f" ({self.half_product_share:.0%})" if self.products else ""
        rows = {
            "file": [f"{self.path} ({self.precision})"],
            "size": [
                f"{_size(self.size_bytes)}, {self.size_ratio:.2f} of fp32 ({_size(self.fp32_size_bytes)})"
            ],
            "16-bit products": [f"{self.half_products} of {self.products}{share}"],
            "kept in fp32": _grouped(self.kept_fp32)
            or ["nothing" if self.precision != "fp32" else "everything"],
            "stored in fp32": _grouped(self.fp32_weights),
            f"error (max {self.tolerance:g})": [
                f"{name}: {error:.1e}"
                for name, error in sorted(self.errors.items(), key=lambda item: -item[1])
            ],
            "captured tensors": [str(tensor.path) for tensor in self.captured] or ["none"],
            **{check: [status] for check, status in self.checks.items()},
        }
        width = max(map(len, rows)) + 2
        return "\n".join(
            f"{title if index == 0 else '':{width}}{line}"
            for title, lines in rows.items()
            for index, line in enumerate(_shortened(lines))
        )


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_LINES:
        return lines
    return [*lines[: _MAX_LINES - 1], f"and {len(lines) - _MAX_LINES + 1} more: see to_dict()"]


def _grouped(reasons: dict[str, str]) -> list[str]:
    """One line for the same part of many numbered layers, kept for the same kind of reason."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, reason in reasons.items():
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
        groups.setdefault((pattern, re.sub(r" [\d.e+-]+$", "", reason)), []).append(name)
    lines = []
    for (pattern, _), names in groups.items():
        label = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "(the model's own forward)"
        lines.append(f"{label}: {max((reasons[name] for name in names), key=_figure)}")
    return lines


def _figure(reason: str) -> float:
    found = re.search(r" (\d[\d.e+-]*)$", reason)
    return float(found[1]) if found else 0.0


def _plain(data: Any) -> Any:
    if dataclasses.is_dataclass(data):
        data = {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
    if isinstance(data, dict):
        return {key: _plain(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_plain(item) for item in data]
    return data if isinstance(data, str | int | float | None) else str(data)
