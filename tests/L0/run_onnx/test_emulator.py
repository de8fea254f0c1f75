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
    assert_right,
    build,
    rows,
    run,
    shrink,
    weight,
    write,
)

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
