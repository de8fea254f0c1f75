"""How outputs are compared with the source's, also behind a ranking."""

import math

import numpy as np
import onnx
import pytest
from L0.run_onnx.models import (
    RESULT,
    SOURCE,
    assert_right,
    cancelling,
    error,
    mlp,
    normal,
    rows,
    run,
    run_rounded,
    shrink,
    types_of,
    weight,
    write,
)

from apex.onnx import VerificationError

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


def test_the_error_names_the_output_and_the_first_node():
    onnx.save(mlp(), SOURCE)
    with pytest.raises(VerificationError, match=r"samples\[0\], output 'y'.*tolerance is 1e-05") as caught:
        shrink(tolerance=1e-5)
    assert (caught.value.node, caught.value.module, caught.value.output) == ("first", None, "y")


def test_a_score_beside_columns_of_every_scale():
    write(
        """g (float[n, 64] x) => (float[n, 6] y) {
            b = MatMul(x, v)  s = Sigmoid(b)  box = Mul(s, scales)
            a = Add(x, offset)  l = MatMul(a, w)  score = Sigmoid(l)  y = Concat<axis=1>(box, score)
        }""",
        v=normal(64, 5),
        scales=np.float32([320, 320, 50, 50, 7]),
        offset=np.float32(600),
        w=cancelling(1),
    )
    assert shrink(rows(64)).verified
    feeds = rows(64)
    assert np.abs(run_rounded(RESULT, feeds)[0] - run(SOURCE, feeds)[0])[:, 5].max() < 2e-2


def test_a_head_behind_a_ranking_that_chose_otherwise():
    write(
        """g (float[n, 64] x) => (float[300, 8] y, int64[300] i) {
            s = MatMul(x, v)  top, i = TopK(s, k)
            g = Gather(x, i)  a = Add(g, offset)  l = MatMul(a, w)  y = Sigmoid(l)
        }""",
        v=normal(64),
        k=np.array([300]),
        offset=np.float32(900),
        w=cancelling(8),
    )
    with pytest.warns(UserWarning, match="close scores"):
        assert shrink(rows(1000)).half_products == 1
    feeds = rows(1000)
    (actual, picks), (expected, right_picks) = run_rounded(RESULT, feeds), run(SOURCE, feeds)
    assert np.abs(actual - expected)[picks == right_picks].max() < 2e-2


def test_no_varied_input_is_claimed_where_none_can_be_made():
    write(
        """g (string[n] x) => (float[n, 64] y) {
            i = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_int64s=[0, 1]>(x)
            e = Gather(w, i)  y = MatMul(e, w)
        }""",
        domains=', "ai.onnx.ml": 2',
        w=weight(),
    )
    assert "varied input" not in shrink({"x": np.array(["a"])}, {"x": np.array(["b"])}).checks
