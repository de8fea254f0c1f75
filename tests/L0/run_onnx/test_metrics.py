"""Which measure judges an output: the one that is asked for, or the one that suits it."""

import numpy as np
import pytest
from L0.run_onnx.models import (
    RESULT,
    SOURCE,
    assert_right,
    error,
    normal,
    refused,
    rows,
    run,
    run_rounded,
    shrink,
    weight,
    write,
)

from apex.onnx import VerificationError


def softmax(logits):
    return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))


def write_head(ending="y = Identity(z)", classes=512, offset=0.0, scale=3.0):
    write(
        f"g (float[n, 64] x) => (float[n, {classes}] y) {{ h = MatMul(x, a) z = Gemm(h, b, bias) {ending} }}",
        a=weight(),
        b=weight(64, classes, scale),
        bias=np.full(classes, offset, np.float32),
    )


@pytest.mark.parametrize(
    ("head", "metric"),
    [
        ({}, "logits"),
        ({"classes": 10, "offset": -100}, "logits"),
        ({"ending": "y = LogSoftmax(z)", "classes": 10}, "logits"),
        ({"ending": "y = Softmax(z)"}, "probability"),
        ({"ending": "y = Sigmoid(z)", "classes": 1}, "probability"),
        ({"ending": "y = Tanh(z)"}, "difference"),
        ({"ending": "y = Relu(z)"}, "difference"),
    ],
)
def test_the_default_suits_the_output_and_is_reported(head, metric):
    write_head(**head)
    report = shrink(rows(16), rows(16))
    assert report.verified and report.metrics == {"y": metric} and f"by {metric}" in str(report)


@pytest.mark.parametrize("classes", [3, 512])
@pytest.mark.parametrize("offset", [-300, 900])
def test_a_common_offset_hides_no_error_in_logits(offset, classes):
    write_head(classes=classes, offset=offset)
    assert shrink(*(rows(32) for _ in range(6))).verified
    feeds = rows(64)
    assert np.abs(softmax(run_rounded(RESULT, feeds)[0]) - softmax(run(SOURCE, feeds)[0])).max() <= 2e-2


def test_a_common_offset_hides_no_error_in_a_regression():
    """Years, of which fp16 holds no fraction."""
    write_head(classes=1, offset=1990, scale=2)
    assert shrink(rows(32)).verified
    feeds = rows(64)
    assert error(run_rounded(RESULT, feeds)[0] - 1990, run(SOURCE, feeds)[0] - 1990) <= 2e-2


def test_a_probability_near_zero_may_be_off_by_a_large_share():
    write_head("y = Sigmoid(z)", classes=1, offset=-14, scale=1)
    report = shrink(*(rows(1) for _ in range(8)))
    assert report.verified and report.size_ratio < 0.55
    feeds = rows(64, scale=8)
    (actual,), (expected,) = run_rounded(RESULT, feeds), run(SOURCE, feeds)
    assert expected.max() > 0.5 and np.abs(actual - expected).max() <= 2e-2


TWO_OUTPUTS = """g (float[n, 64] x) => (float[n, 64] embedding, float[n, 64] scores) {
    embedding = MatMul(x, a)
    scores = MatMul(embedding, b)
}"""


@pytest.mark.parametrize(
    ("metric", "metrics"),
    [
        ("cosine", ("cosine", "cosine")),
        ("embedding=cosine", ("cosine", "difference")),
        (["logits", "embedding=cosine"], ("cosine", "logits")),
        ({"scores": "top1"}, ("difference", "top1")),
    ],
)
def test_each_output_may_have_its_own_metric_with_its_own_tolerance(metric, metrics):
    write(TWO_OUTPUTS, a=weight(), b=weight())
    report = shrink(metric=metric)
    assert report.verified and tuple(report.metrics.values()) == metrics
    assert list(report.tolerances.values()) == [0.001 if name == "cosine" else 0.02 for name in metrics]
    assert_right()


def test_a_tolerance_in_one_metrics_unit_loosens_no_other_output():
    write(TWO_OUTPUTS, a=weight(), b=weight())
    assert shrink(metric="scores=top1", tolerance=0.5).tolerances == {"embedding": 0.02, "scores": 0.5}
    assert shrink(tolerance={"scores": 0.1}).tolerances == {"embedding": 0.02, "scores": 0.1}


def test_a_refusal_names_the_metric_that_would_pass():
    """Any rounding of the weights moves the phase of this voice, and nobody hears that."""
    write(
        """g (float[1, 64] x) => (float[1, 8192] y) {
            h = MatMul(x, a)  r = Abs(h)  phase = MatMul(r, b)
            ramp = Range(start, end, step)  angle = Add(phase, ramp)  y = Sin(angle)
        }""",
        a=weight(64, 1024),
        b=weight(1024, 1, scale=3000),
        start=np.float32(0),
        end=np.float32(2048),
        step=np.float32(0.25),
    )
    with pytest.raises(VerificationError, match="would pass with `--metric spectrum`"):
        shrink(rows(1), rows(1))
    report = shrink(rows(1), rows(1), metric="spectrum")
    assert report.verified and report.size_ratio < 0.6 and report.tolerances == {"y": 2}
    feeds = rows(1)
    actual, expected = (
        np.abs(np.fft.rfft(runner(path, feeds)[0] * np.hanning(8192)))
        for runner, path in ((run_rounded, RESULT), (run, SOURCE))
    )
    assert error(actual, expected) < 2e-2


LABELS = """g (float[n, 64] x) => ({}[n, 1] y) {{
    h = MatMul(x, a)  s = Add(h, offset)  i = ArgMax <axis = 1> (s)  {}
}}"""


@pytest.mark.parametrize(
    ("kind", "ending"), [("int64", "y = Identity(i)"), ("float", "y = Cast <to = 1> (i)")]
)
def test_labels_that_change_on_the_samples_are_mended(kind, ending):
    exact = weight().astype(np.float16).astype(np.float32)
    write(LABELS.format(kind, ending), a=exact, offset=np.float32(4))
    sample = rows(2000)
    assert shrink(sample).verified
    assert np.array_equal(run_rounded(RESULT, sample)[0], run(SOURCE, sample)[0])


def test_labels_that_cannot_be_mended_are_refused():
    write(LABELS.format("int64", "y = Identity(i)"), a=1 + weight(scale=1e-3), offset=np.float32(0))
    refused("no label may change", VerificationError, samples=[rows(100)])


@pytest.mark.parametrize(("last", "size"), [("GlobalAveragePool", 1), ("LeakyRelu", 4)])
def test_top1_finds_the_channels_of_a_convolution(last, size):
    write(
        f"g (float[n, 64, 4, 4] x) => (float[n, 32, {size}, {size}] y) {{ c = Conv(x, w) y = {last}(c) }}",
        w=normal(1, 64, 1, 1, scale=0.125) + normal(32, 64, 1, 1, scale=0.01),
    )
    shrink(*({"x": normal(16, 64, 4, 4)} for _ in range(9)), precision="int8", metric="top1")
    feeds = {"x": normal(500, 64, 4, 4)}
    assert np.mean(run(RESULT, feeds)[0].argmax(1) != run(SOURCE, feeds)[0].argmax(1)) < 0.06


def test_the_cosine_of_a_pooled_embedding():
    text = "g (float[n, 64, 4, 4] x) => (float[n, 128, 1, 1] y) { c = Conv(x, w) y = GlobalAveragePool(c) }"
    write(text, w=normal(128, 64, 1, 1, scale=0.125))
    report = shrink(*({"x": normal(16, 64, 4, 4)} for _ in range(9)), metric="cosine")
    assert report.verified and 0 < report.errors["y"] < 1e-5
    assert_right({"x": normal(3, 64, 4, 4)})


def test_a_single_number_has_no_cosine():
    write("g (float[n, 64] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=weight(64, 1))
    with pytest.raises(ValueError, match="no cosine"):
        shrink(metric="cosine")


def test_the_unit_of_a_regression_does_not_get_it_refused():
    text = "g (float[n, 64] x) => (float[n, 8] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }"
    for _ in range(4):
        write(text, a=weight(), b=weight(64, 8, scale=1000))
        report = shrink(*(rows(1) for _ in range(12)))
        assert report.verified and report.half_products == 2
        assert_right()


def test_columns_with_offsets_of_their_own():
    text = "g (float[n, 64] x) => (float[n, 2] y) { h = MatMul(x, w) y = Add(h, place) }"
    write(text, w=weight(64, 2, scale=0.02), place=np.float32([48.85, -122.3]))
    shrink(*(rows() for _ in range(6)))
    feeds = rows(200)
    np.testing.assert_allclose(run_rounded(RESULT, feeds)[0], run(SOURCE, feeds)[0], atol=1e-3, rtol=0)
