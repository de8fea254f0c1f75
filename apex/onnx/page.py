"""A report as one self-contained page."""

import html
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_FULL, _LIMIT = "#e07b1a", "#b3261e"
_COLOURS = ("#2a78b5", "#3a9a5c", "#8a5fb5", "#666666")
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


def page(title: str, figures: Mapping[str, str], summary: Mapping[str, str], data: Mapping[str, Any]) -> str:
    """`data` is a report's `to_dict()`. Names from the model appear only in tables, escaped."""
    tiles = "".join(
        f"<li><b>{html.escape(figure)}</b>{html.escape(label)}</li>" for label, figure in figures.items()
    )
    kept = [
        (str(place), layer["name"], layer["op"], layer["form"], f"{layer['peak']:.3g}", layer["reason"] or "")
        for place, layer in enumerate(data["layers"])
        if layer["reason"] or (layer["form"] != "fp32" and not layer["is_half"])
    ]
    outputs = [
        (
            name,
            metric,
            f"{float(data['errors'][name]):.1e}" if name in data["errors"] else "unknown",
            f"{data['tolerances'][name]:g}",
        )
        for name, metric in data["metrics"].items()
    ]
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{html.escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>{html.escape(title)}</h1><ul>{tiles}</ul>
{_table((), summary.items())}
<h2>Outputs</h2>{_table(("Output", "Metric", "Error", "Tolerance"), outputs)}
<h2>Range and error along the graph</h2>{_plots(data["layers"], data["precision"])}
<h2>{"The form of each layer" if data["precision"] == "int8" else "Nodes kept in fp32"}</h2>
{_table(("Position", "Node", "Operator", "Form", "Largest value", "Why"), kept)}
<h2>Weights stored in fp32</h2>{_table(("Weight", "Why"), data["fp32_weights"].items())}
</body></html>
"""


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return f"<table>{row('th', heads)}{body}</table>" if body else "<p>None.</p>"


def _plots(layers: Sequence[Mapping[str, Any]], precision: str) -> str:
    import ml_dtypes
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.4), layout="constrained")
    ranges, errors = figure.subplots(2, sharex=True)
    forms = dict.fromkeys(layer["form"] for layer in layers if layer["form"] != "fp32")
    colours = {"fp32": _FULL} | dict(zip(forms, _COLOURS, strict=False))
    for axes, key, label in ((ranges, "peak", "largest value"), (errors, "error", "difference from fp32")):
        for form, colour in colours.items():
            points = [
                (x, layer[key]) for x, layer in enumerate(layers) if layer["form"] == form and layer[key]
            ]
            if points:
                axes.scatter(*zip(*points, strict=True), s=12, color=colour, label=form)
        axes.set(yscale="log", ylabel=label)
        axes.grid(alpha=0.25)
    limits = ml_dtypes.finfo(ml_dtypes.bfloat16 if precision == "bf16" else "float16")
    low, high = float(limits.smallest_normal), float(limits.max)
    ranges.axhline(high, color=_LIMIT, label=f"overflow ({high:.5g})")
    ranges.axhline(low, color=_LIMIT, linestyle=":", label=f"subnormal ({low:.2g})")
    # A mask of finfo.min, or bf16's limits, would squeeze everything else into a line.
    ranges.set_ylim(max(ranges.get_ylim()[0], 1e-9), min(ranges.get_ylim()[1], 1e9))
    errors.set_xlabel("position of the node in the graph")
    errors.xaxis.get_major_locator().set_params(integer=True)
    ranges.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False)
    figure.savefig(
        svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return svg.getvalue()[svg.getvalue().index("<svg") :]
