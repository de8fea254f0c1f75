"""What stays in fp32 although the samples show no error."""

import numpy as np
import pytest
from L0.run_onnx.models import (
    RESULT,
    SOURCE,
    assert_right,
    error,
    normal,
    rows,
    run,
    run_rounded,
    run_with_narrow_sums,
    shrink,
    types_of,
    weight,
    write,
)

from apex.onnx import convert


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


@pytest.mark.parametrize("is_fixed", [True, False])
@pytest.mark.parametrize("mean", ["GlobalAveragePool(r)", "ReduceMean <axes = [2, 3]> (r)"])
def test_a_mean_over_a_large_map(mean, is_fixed):
    size = 512 if is_fixed else "side"
    write(
        f"""g (float[1, 2, {size}, {size}] x) => (float[1, 4, 1, 1] y) {{
            h = Conv(x, a)  r = Abs(h)  y = {mean}
        }}""",
        a=normal(4, 2, 1, 1),
    )
    sample = normal(1, 2, 512, 512) if is_fixed else normal(1, 2, 8, 8)
    assert shrink({"x": sample}).half_products == 1
    assert_right({"x": normal(1, 2, 512, 512)}, runners=[run_with_narrow_sums])


ATTENTION = """g (float[1, 8] x, float[keys, 8] memory) => (float[1, 8] y) {
    query = MatMul(x, a)  turned = Transpose(memory)  scores = MatMul(query, turned)
    shares = Softmax(scores)  y = MatMul(shares, memory)
}"""


@pytest.mark.parametrize(("keys", "kind"), [(100, "float16"), (70_000, "float")])
def test_softmax_attention_stays_in_16_bits_unless_its_rows_are_very_long(keys, kind):
    def feeds():
        return {"x": normal(1, 8), "memory": 1 + normal(keys, 8)}

    write(ATTENTION, a=weight(8, 8, 0.01))
    assert shrink(feeds()).verified and types_of("Softmax") == [kind]
    assert_right(feeds(), runners=[run_with_narrow_sums])


def test_the_shapes_alone_may_show_a_very_long_row():
    write(
        ATTENTION.replace("keys", "70000").replace(
            "query = MatMul(x, a)", "t = Tanh(x) query = MatMul(t, a)"
        ),
        a=weight(8, 8, 0.01),
    )
    with pytest.warns(UserWarning, match="no samples"):
        convert(SOURCE, RESULT)
    assert_right({"x": normal(1, 8), "memory": 1 + normal(70_000, 8)}, runners=[run_with_narrow_sums])


SUMS = {
    "MatMul": "turned = Transpose(r) total = MatMul(turned, r)",
    "Gemm": "total = Gemm <transA = 1> (r, r)",
    "Einsum": 'total = Einsum <equation = "ti,tj->ij"> (r, r)',
}


@pytest.mark.parametrize("lengths", [(40,), (40, 90)])
@pytest.mark.parametrize("op", SUMS)
def test_a_product_that_sums_over_a_dynamic_axis(op, lengths):
    """As in linear attention."""
    write(
        f"""g (float[time, 64] x) => (float[time, 8] y) {{
            h = MatMul(x, a)  r = Abs(h)  {SUMS[op]}
            mixed = MatMul(r, total)  size = ReduceMax(total)  y = Div(mixed, size)
        }}""",
        a=weight(64, 8, scale=3),
    )
    assert shrink(*map(rows, lengths)).verified and types_of("MatMul")[0] == "float16"
    assert_right(rows(12_000))


def test_a_phase_that_is_added_up_does_not_drift():
    write(
        """g (float[time, 64] x) => (float[time, 1] y) <int64 axis = {0}> {
            h = MatMul(x, a)  s = Sigmoid(h)  pitch = Mul(s, top)  phase = CumSum(pitch, axis)  y = Sin(phase)
        }""",
        a=weight(64, 1),
        top=np.float32(0.3141),
    )
    assert shrink(rows(20), rows(30)).verified
    assert_right({"x": normal(1, 64).repeat(20_000, 0)}, tolerance=2e-2)


@pytest.mark.parametrize(
    ("inputs", "start"),
    [
        ("int64[n, 1] at", "p = Cast <to = 1> (at)"),
        ("float[n, 1] at", "p = Identity(at)"),
    ],
)
def test_positions_that_reach_a_bias_through_a_product(inputs, start):
    def feeds(first):
        return {
            "x": normal(8, 64),
            "at": np.arange(first, first + 8, dtype=inputs[:5].replace("float", "f"))[:, None],
        }

    write(
        f"""g (float[n, 64] x, {inputs}) => (float[n, n] y) {{
            h = MatMul(x, a)  scores = Gemm <transB = 1> (h, h)  {start}
            slope = MatMul(p, rate)  bias = Transpose(slope)  sum = Add(scores, bias)  y = Softmax(sum)
        }}""",
        a=weight(scale=0.1),
        rate=np.float32([[0.5]]),
    )
    assert shrink(feeds(0), feeds(8)).half_products == 2
    assert_right(feeds(5001), tolerance=2e-2)


def test_class_numbers_in_a_float_output_are_not_made_fp16():
    classes = normal(3000, 16)
    classes /= np.linalg.norm(classes, axis=1, keepdims=True)
    write(
        """g (float[n, 16] x) => (float[n, 2] y, float[n, 1] best) {
            s = MatMul(x, a)  best = ReduceMax <axes = [1]> (s)  i = ArgMax <axis = 1> (s)
            label = Cast <to = 1> (i)  y = Concat <axis = 1> (best, label)
        }""",
        a=classes.T,
    )
    shrink({"x": classes[:6]}, io="fp16")
    y, best = run_rounded(RESULT, {"x": np.float16(classes[[2049, 2999]])})
    assert y[:, 1].tolist() == [2049, 2999] and best.dtype == np.float16


def test_ids_in_a_float_input_are_not_made_fp16():
    text = "g (float[n] x) => (float[n, 8] y) { ids = Cast <to = 7> (x)  y = Gather(table, ids) }"
    write(text, table=normal(4000, 8))
    shrink({"x": np.float32([5, 1, 9])}, io="fp16")
    feeds = {"x": np.float32([2049, 3999])}
    assert error(run(RESULT, feeds)[0], run(SOURCE, feeds)[0]) < 1e-2


@pytest.mark.parametrize("norm", ["InstanceNormalization", "GroupNormalization <num_groups = 2>"])
def test_a_norm_over_a_map_of_any_size(norm):
    text = f"g (float[1, 2, n, n] x) => (float[1, 4, n, n] y) {{ h = Conv(x, a) y = {norm}(h, gain, bias) }}"
    write(text, 21, a=normal(4, 2, 1, 1), gain=normal(4), bias=normal(4))
    assert shrink({"x": normal(1, 2, 8, 8)}).half_products == 1 and types_of(norm.split()[0]) == ["float"]
    assert_right({"x": normal(1, 2, 512, 512)}, runners=[run])


NORM = """mean = ReduceMean <axes = [-1]> (h)  c = Sub(h, mean)  square = Pow(c, two)
    variance = ReduceMean <axes = [-1]> (square)  sum = Add(variance, epsilon)  size = Sqrt(sum)
    unit = Div(c, size)  y = Mul(unit, gain)"""
NORM_CONSTANTS = {"two": np.float32(2), "epsilon": np.float32(1e-12), "gain": np.full(64, 1.5, np.float32)}


def test_a_written_out_norm_keeps_its_epsilon_where_its_input_can_be_quiet():
    write(
        f"g (float[n, 64] x) => (float[n, 64] y) {{ h = MatMul(x, a) {NORM} }}", a=weight(), **NORM_CONSTANTS
    )
    assert shrink().verified
    assert_right(rows(scale=3e-4))


def test_a_written_out_norm_behind_a_table_stays_in_16_bits():
    write(
        f"g (int64[n] ids) => (float[n, 64] y) {{ h = Gather(a, ids) {NORM} }}", a=weight(), **NORM_CONSTANTS
    )
    assert shrink({"ids": np.array([5, 1, 9])}).verified and types_of("Sqrt") == ["float16"]
    assert_right({"ids": np.arange(64)})


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_whole_numbers_in_one_column_of_a_table(precision):
    table = normal(300, 64)
    table[:, 0] = np.arange(300) * 7 + 1000
    write("g (int64[n] i) => (float[n, 64] y) { y = Gather(t, i) }", t=table)
    shrink(*({"i": np.arange(9) + 9 * index} for index in range(6)), precision=precision)
    assert np.array_equal(run_rounded(RESULT, {"i": np.arange(300)})[0][:, 0], table[:, 0])
