"""Files that a careless judge would call verified, though they are wrong."""

import numpy as np
import onnx
import pytest
import torch
from L0.run_onnx.models import (
    RESULT,
    SOURCE,
    assert_right,
    build,
    normal,
    rows,
    run,
    run_rounded,
    shrink,
    weight,
    write,
)

from apex import amp
from apex.onnx import convert, source


def cancelling(columns):
    """Exact in 16 bits, and blind to an offset in its input, which 16-bit activations are not."""
    matrix = np.round(normal(64, columns) * 64) / 64
    matrix[0] -= matrix.sum(0)
    return matrix


def test_the_standard_domain_by_its_other_name():
    text = "g (float[n, 4, 64] x) => (float[n, 4, 64] y) { h = MatMul(x, w) y = Softmax<axis=1>(h) }"
    model = build(text, 11, w=weight())
    model.opset_import[0].domain = "ai.onnx"
    onnx.save(model, SOURCE)
    assert shrink({"x": normal(2, 4, 64)}).verified
    assert_right({"x": normal(3, 4, 64)}, runners=[run])


def test_the_source_itself_has_the_last_word(monkeypatch):
    def spoil(model):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"

    write("g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) y = Relu(h) }", w=weight())
    monkeypatch.setattr(source, "fold_weights", spoil)
    with pytest.warns(UserWarning, match="the source differs"):
        assert not shrink().verified


def test_labels_from_a_float_table():
    write(
        """g (float[n, 64] x) => (int64[n] y) {
            s = MatMul(x, w)  i = ArgMax<axis=1, keepdims=0>(s)  f = Gather(table, i)  y = Cast<to=7>(f)
        }""",
        w=np.eye(64, dtype=np.float32),
        table=np.arange(10001, 10065, dtype=np.float32),
    )
    assert shrink({"x": np.eye(64, dtype=np.float32)[:2]}).verified
    assert run_rounded(RESULT, {"x": np.eye(64, dtype=np.float32)})[0].tolist() == list(range(10001, 10065))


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


def test_an_epsilon_for_each_column():
    text = (
        "g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) a = Abs(h) d = Add(a, e) y = Div(h, d) }"
    )
    write(text, w=np.eye(64, dtype=np.float32), e=np.full(64, 1e-8, np.float32))
    shrink()
    assert not run_rounded(RESULT, rows(scale=0))[0].any()


def test_a_few_weights_that_cannot_be_rounded_stay_in_fp32():
    class Head(torch.nn.Linear):
        def forward(self, x):
            return torch.cat([x[:, :1] * 0 + 4000, super().forward(x + 300).sigmoid()], 1)

    model, (example, x) = Head(32, 1), torch.randn(2, 256, 32)
    model.weight.data.normal_(0, 2).sub_(model.weight.data.mean())
    assert amp.export_onnx(model, (example,), RESULT, dynamo=False, input_names=["x"]).verified
    assert np.abs(run_rounded(RESULT, {"x": x.numpy()})[0] - model(x).detach().numpy()).max() < 2e-2


def test_no_unseen_input_is_claimed_where_none_can_be_made():
    write(
        """g (string[n] x) => (float[n, 64] y) {
            i = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_int64s=[0, 1]>(x)
            e = Gather(w, i)  y = MatMul(e, w)
        }""",
        domains=', "ai.onnx.ml": 2',
        w=weight(),
    )
    assert "unseen input" not in shrink({"x": np.array(["a"])}, {"x": np.array(["b"])}).checks


def test_a_loop_that_takes_no_trip():
    write(
        """g (float[n, 64] x, int64 trips) => (float[m, 64] y) {
            l = Loop<body = b (int64 i, bool c) => (bool d, float[64] row) {
                d = Identity(c)  row = Gather(x, i)
            }>(trips, going)
            y = MatMul(l, w)
        }""",
        w=weight(),
        going=np.array(True),
    )
    assert shrink(*(rows() | {"trips": np.array(trips)} for trips in (3, 0))).verified
    assert_right(rows() | {"trips": np.array(2)}, runners=[run])


def test_a_functions_node_is_kept_by_its_name_in_the_report():
    text = """g (float[n, 64] x) => (float[n, 64] y) { h = local.F(x, w)  y = local.F(h, w) }
        <domain: "local", opset_import: ["": 17]> F (a, b) => (c) { c = MatMul(a, b) }"""
    write(text, domains=', "local": 1', w=weight())
    name = shrink().layers[1].name
    assert shrink(keep_fp32=[name]).kept_fp32 == {name: "keep_fp32"}


def test_the_sources_data_is_no_destination():
    model = build("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=weight())
    onnx.save(model, SOURCE, save_as_external_data=True, location="weights")
    with pytest.raises(ValueError, match="is the external data of"):
        convert(SOURCE, "weights", samples=[rows()])
    assert run(SOURCE, rows())[0].shape == (4, 64)
