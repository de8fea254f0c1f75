"""What a conversion returns."""

import collections
import dataclasses
import json
import math
import os
import re
from pathlib import Path
from typing import Any

from apex.onnx.destination import Destination
from apex.onnx.job import UNVERIFIED, require_packages
from apex.onnx.measures import MEASURES
from apex.onnx.page import page

_MAX_LINES = 8
_NO_SAMPLES = (
    "no samples were given, so the ranges are guesses, and arithmetic stays in fp32 unless its values "
    "are bounded. Samples would give more 16-bit arithmetic, and a verified file"
)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A node that computes a float, or that reads a table of 8-bit values."""

    name: str
    op: str
    is_half: bool
    peak: float  # the largest magnitude of its result on the samples
    error: float | None  # its `difference` from the fp32 graph, on one sample
    reason: str | None  # why it does not have the best form
    form: str  # "fp32", "fp16", "bf16" or "int8" arithmetic; or fp32 from "int8 weights" or "fp16 weights"


def _empty() -> Any:
    return dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What was written, or refused, and how it was checked. It prints as a table."""

    path: Path
    source: str
    precision: str
    refusal: str | None = None  # why the file was not written
    size_bytes: int = 0  # with the external data
    fp32_size_bytes: int = 0  # of the source
    products: int = 0
    half_products: int = 0
    int8_products: int = 0
    multiply_adds: int = 0  # of the products, on the samples
    half_multiply_adds: int = 0
    int8_multiply_adds: int = 0
    casts: int = 0
    kept_fp32: dict[str, str] = (
        _empty()
    )  # node name to reason; from a PyTorch model, module name ("" for its own)
    fp32_weights: dict[str, str] = _empty()  # weight name to reason
    # These three are by output.
    errors: dict[str, float] = _empty()
    metrics: dict[str, str] = _empty()
    tolerances: dict[str, float] = _empty()
    tolerance: float = 0.0  # of the first output
    checks: dict[str, str] = _empty()  # "passed", or "unverified: " or "skipped: " and why
    checked_on: str = "nothing"
    samples: int = 0  # how many real inputs there were
    fitted_samples: int = 0  # how many of them the rounding was fitted to; it was checked on the rest
    seconds: float | None = None  # of one run
    source_seconds: float | None = None
    timed_on: str | None = None
    layers: tuple[Layer, ...] = ()

    @property
    def size_ratio(self) -> float:
        return self.size_bytes / max(self.fp32_size_bytes, 1)

    @property
    def speed(self) -> float | None:
        """Against the source: above 1, the new file is faster."""
        return self.source_seconds / self.seconds if self.seconds and self.source_seconds else None

    @property
    def half_product_share(self) -> float:
        """The share of matrix products, convolutions and RNNs in 16 bits; 0 if there are none."""
        return self.half_products / max(self.products, 1)

    @property
    def half_multiply_add_share(self) -> float:
        return self.half_multiply_adds / max(self.multiply_adds, 1)

    @property
    def verified(self) -> bool:
        """True if real samples have checked every output, and every check could be run."""
        return bool(self.samples) and not self.refusal and not self._open_checks()

    @property
    def warnings(self) -> list[str]:
        """What the caller may not expect. That bf16 is beyond onnxruntime's CPU provider is expected."""
        expected = ("verification", "onnxruntime" if self.precision == "bf16" else "")
        found = [
            f"{name} is {status}" for name, status in self._open_checks().items() if name not in expected
        ]
        return [
            f"{self.path.name}: {text}"
            for text in ([] if self.samples or self.refusal else [_NO_SAMPLES]) + found
        ]

    def to_dict(self) -> dict[str, Any]:
        """The fields and properties, as plain data that `json` can write."""
        properties = [name for name, member in vars(Report).items() if isinstance(member, property)]
        return _plain(self) | {name: getattr(self, name) for name in properties}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page with plots (.html), or `to_dict()` (.json)."""
        check_report_path(path)
        if Path(path).suffix.lower() == ".json":
            text = json.dumps(self.to_dict(), indent=2)
        else:
            figures = {
                f"of the source's size: {_size(self.size_bytes)}": f"{self.size_ratio:.2f}",
                "times the source's speed": f"{self.speed:.2f}" if self.speed else "unknown",
                "Casts": str(self.casts),
                f"of multiply-adds in {self.precision}": f"{self._shares()[1]:.0%}",
                f"of products in {self.precision}": f"{self._shares()[0]:.0%}",
            }
            verdict = "refused" if self.refusal else "verified" if self.verified else "not verified"
            summary = {"source": self.source, **self._evidence()}
            text = page(
                f"{self.path.name}: {verdict}", figures if self.size_bytes else {}, summary, self.to_dict()
            )
        Path(path).write_text(text, encoding="utf-8", errors="backslashreplace")

    def _open_checks(self) -> dict[str, str]:
        return {name: status for name, status in self.checks.items() if status.startswith(UNVERIFIED)}

    def _shares(self) -> tuple[float, float]:
        """Of the products, and of their work, that is done in the file's precision."""
        work = self.half_multiply_adds + self.int8_multiply_adds
        return (self.half_products + self.int8_products) / max(self.products, 1), work / max(
            self.multiply_adds, 1
        )

    def _evidence(self) -> dict[str, str]:
        samples = str(self.samples or ("none" if self.refusal else _NO_SAMPLES))
        if self.fitted_samples:
            samples += f": the rounding is fitted to {self.fitted_samples}, and checked on the others"
        found = {"checked on": self.checked_on, "samples": samples, **self.checks}
        if self.speed and self.seconds and self.source_seconds:
            times = f"{self.seconds * 1e3:.2f} ms against {self.source_seconds * 1e3:.2f} ms"
            found = {"speed": f"{self.speed:.2f} times the source's on {self.timed_on} ({times})"} | found
        elif self.checked_on != "nothing" and not self.refusal:
            found = {"speed": "unknown: the provider at hand cannot run both files"} | found
        return found | ({"refused": self.refusal} if self.refusal else {})

    def _error_lines(self) -> list[str]:
        def line(name: str) -> str:
            unit = MEASURES[self.metrics[name]].unit if self.metrics[name] in MEASURES else ""
            limit = f"at most {self.tolerances[name]:g}"
            return f"{name}: {self.errors[name]:.1e}{unit} by {self.metrics[name]}, {limit}"

        return [
            line(n) for n in sorted(self.errors, key=lambda n: -self.errors[n] / (self.tolerances[n] or 1))
        ]

    def _rows(self) -> dict[str, list[str]]:
        is_int8, count = self.precision == "int8", self.half_products + self.int8_products
        shares = " ({:.0%}), {:.0%} of multiply-adds".format(*self._shares()) if self.products else ""
        forms = collections.Counter(layer.form for layer in self.layers if layer.form != "fp32")
        return {
            "file": [f"{self.path} ({self.precision})"],
            "size": [
                f"{_size(self.size_bytes)}, {self.size_ratio:.2f} of fp32 ({_size(self.fp32_size_bytes)})"
            ],
            f"{'int8' if is_int8 else '16-bit'} products": [f"{count} of {self.products}{shares}"],
            "layers": [
                ", ".join(
                    f"{n} with {form}" if " " in form else f"{n} in {form}" for form, n in forms.items()
                )
            ]
            if is_int8 and forms
            else [],
            "Casts": [str(self.casts)],
            "kept in fp32": _grouped(self.kept_fp32)
            or ["nothing" if self.precision != "fp32" else "everything"],
            "stored in fp32": _grouped(self.fp32_weights),
            "error": self._error_lines(),
            **{title: [text] for title, text in self._evidence().items()},
            "verified": ["yes" if self.verified else "no"],
        }

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(map(len, rows)) + 2
        return "\n".join(
            f"{title if index == 0 else '':{width}}{_printable(line)}"
            for title, lines in rows.items()
            for index, line in enumerate(_shortened(lines))
        )


def check_report_path(path: str | os.PathLike[str]) -> None:
    if (suffix := Destination(path).path.suffix.lower()) not in (".html", ".json"):
        raise ValueError(f"A report is an .html or a .json file: rename {os.fspath(path)!r}.")
    require_packages("An HTML report", ["matplotlib"] if suffix == ".html" else [])


def _printable(line: str) -> str:
    """A name from the model must not steer the terminal."""
    return line if line.isprintable() else repr(line)[1:-1]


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
        pattern = re.sub(r"(?<![^._/])\d+(?![^./])", "*", name)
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
    is_json = isinstance(data, str | int | None) or (isinstance(data, float) and math.isfinite(data))
    return data if is_json else str(data)
