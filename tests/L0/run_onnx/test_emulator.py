"""The emulator, and the fixed draws that it shares with the providers."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from L0.run_onnx.models import (
    RESULT,
    SOURCE,
    assert_right,
    build,
    cancelling,
    count,
    error,
    refused,
    rows,
    run,
    run_rounded,
    shrink,
    types_of,
    weight,
    write,
)
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from apex.onnx import VerificationError
from apex.onnx.runtimes import emulator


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


DRAWS = {
    "RandomNormalLike": "draw = RandomNormalLike(h)",
    "RandomUniformLike": "draw = RandomUniformLike(h)",
    "RandomNormal": "draw = RandomNormal <shape = [64]> ()",
    "RandomUniform": "draw = RandomUniform <shape = [64]> ()",
    "Bernoulli": "half = Mul(h, nought)  even = Sigmoid(half)  draw = Bernoulli(even)",
    "Dropout": "one = Sign(h)  draw = Dropout(one, ratio, training)",
}


@pytest.mark.parametrize("op", DRAWS)
def test_a_random_node_hides_no_error_and_still_draws(op):
    write(
        f"""g (float[n, 64] x, float volume) => (float[n, 64] y) {{
            shifted = Add(x, offset)  h = MatMul(shifted, a)  {DRAWS[op]}
            noise = Mul(draw, volume)  sum = Add(h, noise)  y = MatMul(sum, b)
        }}""",
        offset=np.float32(600),
        a=cancelling(64),
        b=weight(),
        nought=np.float32(0),
        ratio=np.float32(0.5),
        training=np.array(True),
    )
    report = shrink(rows() | {"volume": np.float32(1)})
    assert report.verified and types_of("MatMul") == ["float", "float16"] and count(op) == 1
    feeds = rows() | {"volume": np.zeros((), np.float32)}
    assert error(run_rounded(RESULT, feeds)[0], run(SOURCE, feeds)[0]) < 1e-2
    assert error(run(RESULT, feeds | {"volume": np.array(9, np.float32)})[0], run(SOURCE, feeds)[0]) > 0.1


def test_fixed_draws_have_their_distribution_and_stay_as_an_axis_grows():
    model = ir.from_proto(
        build("g (float[n, 64] x) => (float[n, 64] y) { y = RandomNormalLike <mean = 3.0, scale = 2.0> (x) }")
    )
    short, long = (emulator.Emulator(model).runner(model)(rows(n))["y"] for n in (5, 200))
    assert np.array_equal(short, long[:5]) and (long.mean(), long.std()) == pytest.approx((3, 2), abs=0.1)


class Twice(OpRun):
    op_domain = "example"

    def _run(self, x):
        return (2 * x,)


BEFORE_A_PLUGIN = """g (float[n, 64] x) => (float[n, 64] y) {
    shifted = Add(x, offset)  h = MatMul(shifted, a)  g = MatMul(h, b)  u = example.Twice(g)  y = MatMul(u, b)
}"""


def test_what_comes_before_a_plugin_is_checked_and_what_follows_stays_fp32():
    write(
        BEFORE_A_PLUGIN,
        domains=', "example": 1',
        offset=np.float32(600),
        a=cancelling(64),
        b=weight(scale=0.1),
    )
    with pytest.warns(UserWarning, match="example::Twice cannot be run"):
        report = shrink()
    assert not report.verified and [layer.is_half for layer in report.layers if layer.op == "MatMul"] == [
        False,
        True,
        False,
    ]
    feeds = rows()
    actual, expected = (
        ReferenceEvaluator(path, new_ops=[Twice]).run(None, feeds)[0] for path in (RESULT, SOURCE)
    )
    assert error(actual, expected) < 1e-2


def test_a_miss_before_a_plugin_is_refused():
    write(BEFORE_A_PLUGIN, domains=', "example": 1', offset=np.float32(0), a=weight(), b=weight())
    refused("the value 'g' differs", VerificationError, samples=[rows()], tolerance=1e-5)
