"""What a conversion returns."""

import dataclasses
import html
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from apex.onnx.destination import Destination
from apex.onnx.job import PASSED, require_packages

_MAX_LINES = 8
_GUESSES = "no samples were given, so the inputs are made up and the ranges are guesses"
_HALF, _FULL, _LIMIT = "#2a78b5", "#e07b1a", "#b3261e"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
ul { display: flex; flex-wrap: wrap; gap: .6rem; padding: 0; list-style: none }
li { flex: 1 1 9rem; padding: .6rem .9rem; background: #f2f4f7; border-radius: 6px }
li b { display: block; font-size: 1.5rem }
table { border-collapse: collapse; width: 100% } svg { width: 100%; height: auto }
th, td { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #e3e3e3; text-align: left }
td { vertical-align: top; overflow-wrap: anywhere } td:first-child { min-width: 7rem }
"""


@dataclasses.dataclass(frozen=True)
class Layer:
    """A node that computes a float."""

    name: str
    op: str
    is_half: bool
    peak: float  # the largest magnitude of its result on the samples
    error: float | None  # against the fp32 graph, on the first sample
    reason: str | None  # why it is kept in fp32


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What was written and how it was checked. It prints as a table."""

    path: Path
    precision: str
    size_bytes: int  # with the external data
    fp32_size_bytes: int  # of the source
    products: int
    half_products: int
    multiply_adds: int  # of the products, on the samples
    half_multiply_adds: int
    casts: int
    kept_fp32: dict[str, str]  # node name to reason; from a PyTorch model, module name ("" for its own)
    fp32_weights: dict[str, str]  # weight name to reason
    errors: dict[str, float]  # output name to its largest error over all inputs
    tolerance: float
    checks: dict[str, str]  # "passed", or "unverified: " and why
    checked_on: str
    samples: int  # how many real inputs there were
    layers: tuple[Layer, ...]

    @property
    def size_ratio(self) -> float:
        return self.size_bytes / self.fp32_size_bytes

    @property
    def half_product_share(self) -> float:
        """The share of matrix products, convolutions and RNNs in 16 bits; 0 if there are none."""
        return self.half_products / max(self.products, 1)

    @property
    def half_multiply_add_share(self) -> float:
        return self.half_multiply_adds / max(self.multiply_adds, 1)

    @property
    def verified(self) -> bool:
        """True if every check could be run. A check that fails raises instead."""
        return all(status == PASSED for status in self.checks.values())

    @property
    def warnings(self) -> list[str]:
        """What the caller may not expect. That bf16 is beyond onnxruntime's CPU provider is expected."""
        expected = ("verification", "onnxruntime" if self.precision == "bf16" else "")
        open_checks = {name: status for name, status in self.checks.items() if status != PASSED}
        found = [f"{name} is {status}" for name, status in open_checks.items() if name not in expected]
        return [f"{self.path.name}: {text}" for text in ([] if self.samples else [_GUESSES]) + found]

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
            error = f"{max(self.errors.values()):.1e}" if self.errors else "unknown"
            figures = {
                f"of the source's size: {_size(self.size_bytes)}": f"{self.size_ratio:.2f}",
                f"error; at most {self.tolerance:g}": error,
                "Casts": str(self.casts),
                f"of multiply-adds in {self.precision}": f"{self.half_multiply_add_share:.0%}",
                f"of products in {self.precision}": f"{self.half_product_share:.0%}",
            }
            title = f"{self.path.name}: {'verified' if self.verified else 'not verified'}"
            text = _page(title, figures, self._evidence(), self.to_dict())
        Path(path).write_text(text, encoding="utf-8", errors="backslashreplace")

    def _evidence(self) -> dict[str, str]:
        return {"checked on": self.checked_on, "samples": str(self.samples or _GUESSES), **self.checks}

    def _rows(self) -> dict[str, list[str]]:
        shares = f" ({self.half_product_share:.0%}), {self.half_multiply_add_share:.0%} of multiply-adds"
        errors = sorted(self.errors.items(), key=lambda item: -item[1])
        return {
            "file": [f"{self.path} ({self.precision})"],
            "size": [
                f"{_size(self.size_bytes)}, {self.size_ratio:.2f} of fp32 ({_size(self.fp32_size_bytes)})"
            ],
            "16-bit products": [f"{self.half_products} of {self.products}{shares if self.products else ''}"],
            "Casts": [str(self.casts)],
            "kept in fp32": _grouped(self.kept_fp32)
            or ["nothing" if self.precision != "fp32" else "everything"],
            "stored in fp32": _grouped(self.fp32_weights),
            f"error (max {self.tolerance:g})": [f"{name}: {error:.1e}" for name, error in errors],
            **{title: [text] for title, text in self._evidence().items()},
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
    return data if isinstance(data, str | int | float | None) else str(data)


def _page(title: str, figures: Mapping[str, str], summary: Mapping[str, str], data: Mapping[str, Any]) -> str:
    """`data` is a report's `to_dict()`. Names from the model appear only in tables, escaped."""
    tiles = "".join(
        f"<li><b>{html.escape(figure)}</b>{html.escape(label)}</li>" for label, figure in figures.items()
    )
    kept = [
        (str(place), layer["name"], layer["op"], f"{layer['peak']:.3g}", layer["reason"])
        for place, layer in enumerate(data["layers"])
        if layer["reason"]
    ]
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{html.escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>{html.escape(title)}</h1><ul>{tiles}</ul>
{_table((), summary.items())}
<h2>Range and error along the graph</h2>{_plots(data["layers"], data["precision"], data["tolerance"])}
<h2>Nodes kept in fp32</h2>{_table(("Position", "Node", "Operator", "Largest value", "Why"), kept)}
<h2>Weights stored in fp32</h2>{_table(("Weight", "Why"), data["fp32_weights"].items())}
</body></html>
"""


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return f"<table>{row('th', heads)}{body}</table>" if body else "<p>None.</p>"


def _plots(layers: Sequence[Mapping[str, Any]], precision: str, tolerance: float) -> str:
    import ml_dtypes
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.4), layout="constrained")
    ranges, errors = figure.subplots(2, sharex=True)
    for axes, key, label in ((ranges, "peak", "largest value"), (errors, "error", "error against fp32")):
        for is_half, colour, name in ((True, _HALF, precision), (False, _FULL, "fp32")):
            points = [
                (x, layer[key])
                for x, layer in enumerate(layers)
                if layer["is_half"] == is_half and layer[key]
            ]
            if points:
                axes.scatter(*zip(*points, strict=True), s=12, color=colour, label=f"computes in {name}")
        axes.set(yscale="log", ylabel=label)
        axes.grid(alpha=0.25)
    limits = ml_dtypes.finfo(ml_dtypes.bfloat16 if precision == "bf16" else "float16")
    low, high = float(limits.smallest_normal), float(limits.max)
    ranges.axhline(high, color=_LIMIT, label=f"overflow ({high:.5g})")
    ranges.axhline(low, color=_LIMIT, linestyle=":", label=f"subnormal ({low:.2g})")
    # A mask of finfo.min, or bf16's limits, would squeeze everything else into a line.
    ranges.set_ylim(max(ranges.get_ylim()[0], 1e-9), min(ranges.get_ylim()[1], 1e9))
    errors.axhline(tolerance, color=_LIMIT, linestyle="--", label=f"tolerance at the outputs ({tolerance:g})")
    errors.set_xlabel("position of the node in the graph")
    errors.xaxis.get_major_locator().set_params(integer=True)
    for axes in (ranges, errors):
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
    figure.savefig(
        svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return svg.getvalue()[svg.getvalue().index("<svg") :]
