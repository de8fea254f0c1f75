"""The command, and the report that it prints and saves."""

import html.parser
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from L0.run_onnx.models import MLP, RESULT, SOURCE, assert_right, build, mlp, rows, shrink, weight, write

import apex


def started(*arguments):
    """Any import of torch fails, in the worker too."""
    Path("blocked").mkdir(exist_ok=True)
    Path("blocked/torch.py").write_text("raise SystemExit('torch was imported')")
    path = os.pathsep.join([os.path.abspath("blocked"), str(Path(apex.__file__).parents[1])])
    line = [sys.executable, "-m", "apex.onnx", SOURCE, RESULT, *arguments]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(line, **pipes, text=True, env=os.environ | {"PYTHONPATH": path})


def command(*arguments):
    process = started(*arguments)
    outputs = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, *outputs)


def test_it_converts_and_reports_without_torch():
    onnx.save(mlp(), SOURCE)
    for name in ("a.npz", "b.npz"):
        np.savez(name, **rows())
    done = command("--samples", "a.npz", "b.npz", "--keep-fp32", "sec*", "--report", "report.json")
    assert (done.returncode, done.stderr) == (0, "")
    for words in (
        "1 of 2 (50%), 50% of multiply-adds",
        "second: keep_fp32",
        "Casts",
        "times the source's on CPUExecutionProvider",
        "does not model 16-bit accumulation",
    ):
        assert words in done.stdout
    data = json.loads(Path("report.json").read_text())
    assert (data["verified"], data["samples"], data["size_bytes"]) == (True, 2, os.path.getsize(RESULT))
    assert_right()


def test_what_cannot_be_checked_is_a_warning():
    write(MLP.replace("Relu", "example.Twice"), domains=', "example": 1', a=weight(), b=weight())
    done = command()
    assert (
        done.returncode == 0
        and "guesses" in done.stderr
        and "warning: out.onnx: rounded run is unverified" in done.stderr
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--tolerance", "1e-6"], "tolerance is 1e-06"),
        (["--report", "r.txt"], "r.txt"),
        (["--samples", "b.npz"], "b.npz"),
    ],
)
def test_a_failure_is_one_line_and_leaves_the_old_output(arguments, words):
    onnx.save(mlp(), SOURCE)
    Path(RESULT).write_bytes(b"earlier")
    done = command(*arguments)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("error: ") and words in line
    assert Path(RESULT).read_bytes() == b"earlier"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text():
    name = "<script>alert(1)</script> $\\frac{ \x1b[2J"
    model = build(MLP, a=weight(scale=1e4), b=weight(scale=1e-2))
    model.graph.node[0].name = name
    onnx.save(model, SOURCE)
    report = shrink()
    report.save("report.html")
    page = Page("report.html")
    assert "svg" in page.tags and "script" not in page.tags and all(link[0] == "#" for link in page.links)
    for words in (
        name,
        SOURCE,
        "difference",
        "values reach",
        f"{report.size_ratio:.2f}",
        f"{report.errors['y']:.1e}",
        "Casts",
    ):
        assert words in page.text
    assert "\x1b" not in str(report) and [layer.error > 0 for layer in report.layers] == [True] * 3


def test_a_page_can_be_saved_where_nothing_was_measured():
    write("g (int64[n] x) => (int64[n] y) { y = Neg(x) }")
    shrink({"x": np.arange(3)}, verify=False).save("report.html")
    assert "not verified" in Page("report.html").text


def test_a_refusal_writes_the_report_too():
    onnx.save(mlp(), SOURCE)
    assert command("--tolerance", "1e-6", "--report", "report.html").returncode == 1
    page = Page("report.html")
    assert "out.onnx: refused" in page.text and "tolerance is 1e-06" in page.text and "svg" in page.tags
    assert not Path(RESULT).exists()


def test_a_metric_of_the_users_own_and_options_for_the_provider():
    onnx.save(mlp(), SOURCE)
    np.save("a.npy", rows()["x"])
    Path("judges.py").write_text(
        "def mean(inputs, expected, actual): return abs(actual['y'] - expected['y']).mean()"
    )
    provider = "--provider", "cpu", "--provider-option", "use_arena=0"
    done = command("--samples", "a.npy", "--metric", "y=judges:mean", "--tolerance", "y=0.005", *provider)
    assert done.returncode == 0 and "by judges:mean, at most 0.005" in done.stdout
    assert_right()


def test_version():
    assert command("--version").stdout.split() == [apex.__version__]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_output_and_nothing_else(stop):
    onnx.save(mlp(), SOURCE)
    Path(RESULT).write_bytes(b"earlier")
    Path("waiting.py").write_text(
        "import time\ndef metric(*_): print('judging', flush=True); time.sleep(600)"
    )
    with started("--metric", "waiting:metric") as process:
        assert process.stdout.readline() == "judging\n" and list(Path().glob(".apex-onnx-*"))
        process.send_signal(stop)
        assert process.wait() != 0 and process.stderr.read() == ""
    assert Path(RESULT).read_bytes() == b"earlier" and not list(Path().glob(".apex-onnx-*"))
