"""How an int8 file is judged, how its layers fall back, and what the user is told."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from L0.run_onnx.int8_models import (
    assert_close,
    forms,
    inputs,
    kernel,
    l2,
    reasons,
    stored_bytes,
    to_int8,
    write_residual_network,
)
from L0.run_onnx.models import RESULT, SOURCE, mlp, normal, refused, rows, run, weight, write

from apex.onnx import VerificationError, convert


def test_the_command_needs_no_torch_and_reports_each_layer():
    onnx.save(mlp(), SOURCE)
    os.mkdir("samples")
    for number in range(3):
        np.savez(f"samples/{number}.npz", **rows(16))
    Path("torch.py").write_text("raise SystemExit('torch was imported')")
    line = [SOURCE, RESULT, "--samples", "samples", "--precision", "int8", "--report", "report.json"]
    paths = {"PYTHONPATH": os.pathsep.join([os.getcwd(), *sys.path])}
    done = subprocess.run(
        [sys.executable, "-m", "apex.onnx", *line], capture_output=True, text=True, env=os.environ | paths
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "2 in int8" in done.stdout and "fitted to 2" in done.stdout and "by l2" in done.stdout
    report = json.loads(Path("report.json").read_text())
    assert [layer["form"] for layer in report["layers"]] == ["int8", "fp32", "int8"] and report["verified"]
    assert_close(rows(7))


@pytest.mark.parametrize("copies", [0, 1, 3])
def test_it_needs_two_different_samples(copies):
    onnx.save(mlp(), SOURCE)
    refused("int8 needs real samples.*at least 2", samples=[rows()] * copies, precision="int8")


def test_two_samples_of_one_row_are_enough():
    onnx.save(mlp(), SOURCE)
    assert to_int8(inputs(1, 64), 2).int8_products == 2
    assert_close(rows(50))


def test_an_opset_without_integer_operators_is_refused():
    onnx.save(mlp(9), SOURCE)
    refused("opset 9, and int8 needs 10", samples=[rows(), rows()], precision="int8")


def test_the_error_is_that_of_the_held_out_samples_together_and_they_change_no_weight():
    write(
        "g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, a) y = Add(h, b) }",
        a=weight(),
        b=np.float32(100),
    )
    samples = [rows(count) for count in range(3, 9)]
    report = convert(SOURCE, RESULT, samples=samples, precision="int8")
    assert (report.metrics, report.tolerances, report.fitted_samples) == ({"y": "l2"}, {"y": 0.05}, 4)
    held_out = {"x": np.concatenate([sample["x"] for sample in samples[1::3]])}
    assert report.errors["y"] == pytest.approx(l2(run(RESULT, held_out)[0], run(SOURCE, held_out)[0]), 1e-3)
    first = Path(RESULT).read_bytes()
    samples[1::3] = rows(), rows()
    convert(SOURCE, RESULT, samples=samples, precision="int8", tolerance=report.errors["y"] * 1.2)
    assert Path(RESULT).read_bytes() == first


def test_a_held_out_sample_does_not_widen_a_range():
    write("g (float[n, 32, t] x) => (float[n, 32, u] y) { [layer] y = Conv(x, a) }", a=kernel(32, 32, 3))
    samples = [{"x": normal(1, 32, 50, scale=scale)} for scale in (1, 20, 1)]
    assert forms(convert(SOURCE, RESULT, samples=samples, precision="int8")) == {"layer": "int8 weights"}
    assert_close({"x": normal(1, 32, 50, scale=20)})


def test_a_single_column_is_judged_about_zero():
    text = "g (float[n, 64] x) => (float[n, 1] y) { h = MatMul(x, a) y = MatMul(h, b) }"
    write(text, a=weight(), b=weight(64, 1))
    samples = [rows(30), rows(30)]
    report = convert(SOURCE, RESULT, samples=samples, precision="int8")
    (actual,), (expected,) = run(RESULT, samples[1]), run(SOURCE, samples[1])
    assert report.errors["y"] == pytest.approx(
        np.linalg.norm(actual - expected) / np.linalg.norm(expected), 1e-3
    )


def test_a_metric_overrules_l2():
    onnx.save(mlp(), SOURCE)
    report = to_int8(inputs(16, 64), metric="cosine", tolerance=1e-5)
    assert report.metrics == {"y": "cosine"} and report.errors["y"] <= 1e-5 and not report.int8_products


@pytest.mark.parametrize(
    ("gain", "form", "why"),
    [
        (1, "int8", None),
        (14, "int8 weights", "loses accuracy with 8-bit inputs"),
        (100, "fp16 weights", "loses accuracy with 8-bit weights"),
    ],
)
def test_a_sensitive_layer_falls_back_alone_and_no_further_than_it_must(gain, form, why):
    """The subtraction leaves little but the error of the layer before it."""
    basis, matrix = normal(8, 64, scale=8**-0.5), weight()
    write(
        """g (float[n, 64] x, float[n, 64] exact) => (float[64, n] y) {
            [first] p = MatMul(x, a)
            negated = Neg(x)
            [sensitive] q = MatMul(negated, b)
            [last] r = MatMul(p, c)
            d = Sub(q, exact)
            e = Mul(d, gain)
            total = Add(r, e)
            y = Transpose(total)
        }""",
        a=weight(),
        b=matrix,
        c=weight(),
        gain=np.float32(gain),
    )

    def make():
        x = normal(200, 8) @ basis
        return {"x": x, "exact": -x @ matrix}

    report = to_int8(make)
    assert forms(report) == {"first": "int8", "sensitive": form, "last": "int8"}
    assert reasons(report)["sensitive"] == why and report.verified
    assert_close(make(), 0.05)


def test_a_slight_weight_is_not_rounded_to_8_bits_for_float_arithmetic():
    write(
        "g (float[n, 2, t] x) => (float[n, t, 256] y) { [stem] h = Conv(x, a) "
        "t = Transpose<perm=[0, 2, 1]>(h) u = Tanh(t) [body] y = MatMul(u, b) }",
        a=kernel(64, 2, 1),
        b=weight(64, 256),
    )

    def with_a_click():
        x = normal(1, 2, 100)
        x[..., 0] = 300
        return {"x": x}

    report = to_int8(with_a_click)
    assert forms(report) == {"stem": "fp16 weights", "body": "int8"} and "small" in reasons(report)["stem"]
    assert_close(with_a_click())


def test_keep_fp32_keeps_a_layer_out_of_8_bits():
    onnx.save(mlp(), SOURCE)
    report = to_int8(inputs(16, 64), keep_fp32="sec*")
    assert forms(report)["second"] == "fp16 weights" and report.kept_fp32 == {"second": "keep_fp32"}
    assert stored_bytes()["float16"] == 2 * 64 * 64
    assert_close(rows(7))


def test_a_tolerance_out_of_reach_leaves_the_earlier_file():
    onnx.save(mlp(), SOURCE)
    options = {"samples": [rows(), rows()], "precision": "int8", "tolerance": 1e-6}
    refused("the tolerance is 1e-06", VerificationError, **options)


def test_inputs_and_outputs_may_be_fp16():
    onnx.save(mlp(), SOURCE)
    assert to_int8(inputs(16, 64), io="fp16").int8_products == 2
    x = normal(5, 64).astype(np.float16)
    (expected,) = run(SOURCE, {"x": x.astype(np.float32)})
    assert l2(run(RESULT, {"x": x})[0], expected.astype(np.float16)) < 0.03


def test_the_same_samples_give_the_same_file():
    write_residual_network()
    samples = [inputs(1, 3, 16, 16)() for _ in range(4)]
    for name in (RESULT, "again.onnx"):
        convert(SOURCE, name, samples=samples, precision="int8")
    assert Path(RESULT).read_bytes() == Path("again.onnx").read_bytes()


def test_an_int8_file_can_be_converted_again():
    onnx.save(mlp(), SOURCE)
    to_int8(inputs(16, 64))
    os.replace(RESULT, SOURCE)
    to_int8(inputs(16, 64))
    assert_close(rows(7))


def test_a_large_column_does_not_wipe_out_a_table():
    table = normal(300, 64)
    table[:, 0] += 1000
    write("g (int64[n] i) => (float[n, 64] y) { y = Gather(t, i) }", t=table)
    to_int8(lambda: {"i": np.abs(normal(9, scale=50)).astype(np.int64)})
    np.testing.assert_allclose(run(RESULT, {"i": np.arange(300)})[0][:, 1:], table[:, 1:], atol=0.01)


def test_scores_beside_pixel_coordinates_are_judged_by_themselves():
    write(
        """g (float[1, 16, 200] x) => (float[1, 24, 200] y) {
            c = Conv(x, first)
            r = Relu(c)
            shifts = Conv(r, to_boxes)
            boxes = Add(shifts, grid)
            logits = Conv(r, to_scores)
            scores = Sigmoid(logits)
            y = Concat<axis = 1>(boxes, scores)
        }""",
        first=normal(128, 16, 1, scale=0.25),
        to_boxes=normal(4, 128, 1, scale=0.3),
        to_scores=normal(20, 128, 1, scale=0.5),
        grid=np.tile(np.linspace(0, 640, 200, dtype=np.float32), (1, 4, 1)),
    )
    *samples, unseen = np.random.default_rng(0).standard_t(4, (17, 1, 16, 200)).astype(np.float32)
    to_int8(lambda: {"x": samples.pop()}, count=len(samples))
    assert l2(*(run(path, {"x": unseen})[0][:, 4:] for path in (RESULT, SOURCE))) < 0.05


def test_loud_samples_do_not_hide_quiet_ones():
    write(
        "g (float[1, 16, n] x) => (float[1, 16, n] y) { c = Conv(x, a) r = Relu(c) y = Conv(r, b) }",
        a=normal(64, 16, 1, scale=0.25),
        b=normal(16, 64, 1, scale=0.125),
    )
    levels = [1, 0.003] * 6
    to_int8(lambda: {"x": normal(1, 16, 100, scale=levels.pop())}, count=len(levels))
    quiet = {"x": normal(1, 16, 100, scale=0.003)}
    assert l2(run(RESULT, quiet)[0], run(SOURCE, quiet)[0]) < 0.2
