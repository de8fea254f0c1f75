"""What stays in fp32 although the samples show no error."""

import numpy as np
from L0.run_onnx.models import (
    RESULT,
    rows,
    run_rounded,
    shrink,
    write,
)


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


def test_an_epsilon_for_each_column():
    text = (
        "g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) a = Abs(h) d = Add(a, e) y = Div(h, d) }"
    )
    write(text, w=np.eye(64, dtype=np.float32), e=np.full(64, 1e-8, np.float32))
    shrink()
    assert not run_rounded(RESULT, rows(scale=0))[0].any()
