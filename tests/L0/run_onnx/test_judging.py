"""No false "verified", and no needless fp32."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from L0.run_onnx.models import (
    MLP,
    RESULT,
    SOURCE,
    assert_right,
    build,
    error,
    mlp,
    rows,
    run,
    run_rounded,
    shrink,
    types_of,
    weight,
    write,
)

from apex.onnx import VerificationError
from apex.onnx.runtimes import emulator
from apex.onnx.measures import DIFFERENCE
error_of = DIFFERENCE.error


@pytest.mark.parametrize(("to", "torch_dtype"), [(10, torch.float16), (16, torch.bfloat16)])
@given(
    values=arrays(
        np.float32, st.integers(0, 40), elements=st.floats(width=32) | st.floats(-7e4, 7e4, width=32)
    )
)
def test_the_emulator_rounds_as_torch_does(to, torch_dtype, values):
    edges = np.array([65519, 65520, 2**-25, 1.5 * 2**-24, 2049, 2051, np.finfo(np.float32).min], np.float32)
    values = np.concatenate([values, edges])
    kind = onnx.TensorProto.DataType.Name(to).lower()
    model = ir.from_proto(build(f"g (float[n] x) => ({kind}[n] y) {{ y = Cast <to = {to}> (x) }}"))
    actual = emulator.Emulator(model).runner(model)({"x": values})["y"]
    np.testing.assert_array_equal(actual, torch.tensor(values).to(torch_dtype).float().numpy())


@pytest.mark.parametrize(
    ("actual", "expected", "result"),
    [
        ([1.0, -4.5], [1.0, -4.0], 0.125),
        ([0.5], [0.0], 0.5),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([math.nan, -math.inf, 3.0], [math.nan, -math.inf, 2.0], 0.5),
        ([-3e38, 3.0], [-3e38, 2.0], 0.5),
        ([-math.inf, 2.0], [-3e38, 2.0], math.inf),
        ([1.0, 1.0], [1.0], math.inf),
        ([], [], 0.0),
        ([[640.0, 480.0, 0.75]], [[640.0, 480.0, 0.5]], 0.25),  # a score beside coordinates
        ([[2.0, 0.0015]] * 16, [[2.0, 0.001]] * 16, 0.5),  # a column that is small throughout
        ([4.0, -2.0, 0.5], [4.0, -2.0, 0.0], 0.125),  # a logit near zero is no part of its own
        ([[2.0] * 31 + [0.0]] * 16, [[2.0] * 31 + [1e-3]] * 16, 5e-4),  # nor is a quiet unit
        ([0] * 99 + [1], [0] * 98 + [1, 1], 0.5),  # a rare class is missed
        ([False] * 97 + [True] * 3, [False] * 98 + [True] * 2, 0.5),  # or found where it is not
    ],
)
def test_the_measure_of_error(actual, expected, result):
    assert error_of(np.array(actual), np.array(expected)) == pytest.approx(result)


@given(values=arrays(np.float64, (5, 20), elements=st.floats(-1e3, 1e3)), share=st.floats(0, 0.1))
def test_no_part_errs_by_more_than_its_elements_do(values, share):
    assert error_of(values * (1 + share), values) <= share + 1e-9 or np.abs(values).max() < 1e-300


OFFSET = "shifted = Add(x, offset) h = MatMul(shifted, a)"  # 16 bits lose most of x


def centred(columns):
    """Columns that sum to zero exactly, in either type."""
    half = weight(32, columns).astype(np.float16).astype(np.float32)
    return np.concatenate([half, -half])


def test_a_score_beside_coordinates_is_judged_by_itself():
    write(
        f"""g (float[n, 64] x) => (float[n, 5] y) {{ {OFFSET}
            score = Sigmoid(h)
            boxes = MatMul(x, b)
            y = Concat <axis = 1> (boxes, score)
        }}""",
        offset=np.float32(300),
        a=centred(1),
        b=weight(64, 4, scale=600),
    )
    assert shrink(rows(64)).verified and sorted(types_of("MatMul")) == ["float", "float16"]
    feeds = rows(64)
    assert np.abs(run_rounded(RESULT, feeds)[0] - run(SOURCE, feeds)[0])[:, 4].max() < 1e-2


def test_a_rare_class_is_judged_by_itself():
    write(
        f"g (float[n, 64] x) => (bool[n, 64] y) {{ {OFFSET} y = Greater(h, threshold) }}",
        offset=np.float32(300),
        a=centred(64),
        threshold=np.float32(3.5),
    )
    assert shrink(rows(256)).verified
    feeds = rows(256)
    (actual,), (expected,) = run_rounded(RESULT, feeds), run(SOURCE, feeds)
    assert 0 < expected.mean() < 0.02 and (actual != expected).sum() <= 0.02 * expected.sum()


def test_the_bytes_of_a_picture_may_be_off_by_one():
    ending = "h2 = MatMul(r, b) s = Sigmoid(h2) p = Mul(s, top) y = Cast <to = 2> (p)"
    write(
        f"g (float[n, 64] x) => (uint8[n, 64] y) {{ r = MatMul(x, a) {ending} }}",
        a=weight(),
        b=weight(),
        top=np.float32(255),
    )
    report = shrink(rows(64))
    assert report.verified and report.half_products == 2
    assert_right()


RANKED = """g (float[n, 64] x) => (float[n, 500] best, int64[n, 500] which) {
    h = MatMul(x, a)
    scores = MatMul(h, b)
    best, which = TopK(scores, k)
}"""
SUPPRESSED = """g (float[n, 64] x) => (float[m, 4] kept)
    <int64[3] boxes = {1, -1, 4}, int64[3] row = {1, 1, -1}> {
    h = MatMul(x, a)
    raw = MatMul(h, b)
    corners = Reshape(raw, boxes)
    mean = ReduceMean <axes = [2]> (corners)
    scores = Reshape(mean, row)
    picks = NonMaxSuppression(corners, scores, k, overlap)
    index = Gather <axis = 1> (picks, two)
    flat = Squeeze(corners)
    kept = Gather(flat, index)
}"""


@pytest.mark.parametrize("text", [RANKED, SUPPRESSED], ids=["TopK", "NMS"])
def test_close_scores_leave_the_backbone_in_16_bits_and_the_order_unverified(text):
    write(text, a=weight(), b=weight(64, 4000), k=np.array([500]), overlap=np.float32(0.5), two=np.array(2))
    with pytest.warns(UserWarning, match="close scores change places"):
        report = shrink()
    assert not report.verified and report.half_products == 2 and 0 < max(report.errors.values()) < 2e-2
    feeds = rows()
    actual, expected = (np.sort(run(path, feeds)[0].mean(-1))[-4:] for path in (RESULT, SOURCE))
    assert error(actual, expected) < 1e-2


def test_scores_that_rounding_ruins_are_not_excused_as_close():
    body = "h = MatMul(x, a) s = Add(h, offset) y = ArgMax <axis = 1> (s)"
    text = f"g (float[n, 64] x) => (int64[n, 1] y) {{ {body} }}"
    write(text, a=weight(), offset=np.float32(2000))
    shrink(rows(32))
    feeds = rows(200)
    assert (run_rounded(RESULT, feeds)[0] == run(SOURCE, feeds)[0]).mean() > 0.98


def test_a_metric_judges_in_place_of_the_outputs(real_worker):
    write(RANKED, a=weight(), b=weight(64, 4000), k=np.array([500]))

    def overlap(inputs, expected, actual):
        assert (list(inputs), list(expected), list(actual)) == (["x"], ["best", "which"], ["best", "which"])
        return 1 - np.isin(actual["which"][0], expected["which"][0]).mean()

    report = shrink(metric=overlap)
    assert report.verified and report.half_products == 2 and list(report.errors) == ["metric"]
    feeds = rows()
    assert error(run(RESULT, feeds)[0], run(SOURCE, feeds)[0]) < 1e-2


@pytest.mark.parametrize(
    ("result", "kind"), [(math.nan, VerificationError), (1, VerificationError), (None, TypeError)]
)
def test_a_metric_that_gives_no_small_number_passes_nothing(result, kind):
    onnx.save(mlp(), SOURCE)
    with pytest.raises(kind, match="metric"):
        shrink(metric=lambda inputs, expected, actual: result)


def test_errors_that_vary_widely_leave_the_file_unverified():
    def spiky(inputs, expected, actual):
        return 0.015 if len(inputs["x"]) == 1 else 0.001

    onnx.save(mlp(), SOURCE)
    with pytest.warns(UserWarning, match="varies so much"):
        assert not shrink(rows(), rows(), rows(1), metric=spiky).verified
    assert_right()


def test_an_output_that_is_always_empty_proves_nothing():
    onnx.save(mlp(), SOURCE)
    with pytest.warns(UserWarning, match="unverified"):
        report = shrink(rows(0))
    assert not report.verified and report.half_products == 0
    assert_right()


def test_a_random_output_is_unverified_and_its_products_are_in_16_bits():
    write(
        MLP.replace("r = Relu(h)", "noise = RandomNormalLike <scale = 1e-4> (h) r = Add(h, noise)"),
        a=weight(),
        b=weight(),
    )
    with pytest.warns(UserWarning, match=r"random outputs \['y'\]"):
        report = shrink()
    assert not report.verified and report.half_products == 2 and report.size_ratio < 0.55
    assert_right()


def test_an_endless_loop_is_unverified(monkeypatch):
    monkeypatch.setattr(emulator, "MAX_TRIPS", 50)
    write(
        """g (float[n, 64] x) => (float[n, 64] y) <bool yes = {1}> {
            h = MatMul(x, a)
            y = Loop ("", yes, h) <
            body = step (int64 i, bool on, float[n, 64] s) => (bool c, float[n, 64] q) {
                c = Identity(on)
                q = Neg(s)
            }>
        }""",
        a=weight(),
    )
    with pytest.warns(UserWarning, match="unverified"):
        assert "have not ended" in shrink().checks["rounded run"]


def test_the_error_names_the_output_and_the_first_node():
    onnx.save(mlp(), SOURCE)
    with pytest.raises(VerificationError, match=r"samples\[0\], output 'y'.*tolerance is 1e-05") as caught:
        shrink(tolerance=1e-5)
    assert (caught.value.node, caught.value.module, caught.value.output) == ("first", None, "y")
