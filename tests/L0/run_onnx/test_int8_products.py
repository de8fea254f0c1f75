"""Matrix products and tables in int8."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.run_onnx.int8_models import (
    assert_close,
    forms,
    inputs,
    l2,
    operators_that_run,
    reasons,
    stored_bytes,
    to_int8,
    tokens,
    write_tied_model,
)
from L0.run_onnx.models import RESULT, SOURCE, count, mlp, normal, reseed, run, run_rounded, weight, write

LINEAR = "g (float[n, t, 64] x) => (float[n, t, 64] y) { [layer] h = MatMul(x, a) y = Add(h, b) }"


@pytest.mark.parametrize("opset", [10, 11, 13, 14, 18, 21])
def test_products_run_as_fused_integer_kernels_in_every_opset(opset):
    onnx.save(mlp(opset), SOURCE)
    report = to_int8(inputs(16, 64))
    assert report.verified and report.int8_products == report.products == 2
    assert operators_that_run()["MatMulIntegerToFloat"] == 2
    assert_close({"x": normal(7, 64)})
    old, new = onnx.load(SOURCE), onnx.load(RESULT)
    assert (new.graph.input, new.graph.output) == (old.graph.input, old.graph.output)
    assert new.opset_import == old.opset_import


@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 5), max_size=3),
    st.integers(8, 100),
    st.integers(8, 40),
    st.sampled_from([1e-6, 1.0, 1e3]),
)
def test_a_product_of_any_shape_and_scale_is_right(leading, width, outputs, scale):
    reseed()
    axes = "".join(f"d{axis}, " for axis in range(len(leading)))
    text = f"g (float[{axes}{width}] x) => (float[{axes}{outputs}] y) {{ h = MatMul(x, a) y = Add(b, h) }}"
    write(text, a=weight(width, outputs), b=normal(outputs, scale=scale))
    assert to_int8(lambda: {"x": normal(*leading, width, scale=scale) + scale}).int8_products == 1
    feeds = {"x": normal(*(size + 2 for size in leading), width, scale=scale) + scale}
    assert_close(feeds)
    assert_close(feeds, runner=run_rounded)


@pytest.mark.parametrize(
    ("node", "shapes", "form"),
    [
        ("Gemm(x, a)", {}, "int8"),
        ("Gemm<transB=1, alpha=-0.5, beta=2.0>(x, a, b)", {"a": (48, 64), "b": (48,)}, "int8"),
        ("Gemm(x, a, b)", {"b": (1, 48)}, "int8"),
        ("Gemm(x, a, b)", {"b": ()}, "int8"),
        ("Gemm(x, a, b)", {"b": (64, 1)}, "int8 weights"),
        ("Gemm<transA=1>(x, a)", {}, "int8 weights"),
        ("MatMul(a, x)", {"a": (48, 64)}, "int8 weights"),
        ('Einsum<equation="ij,jk->ik">(x, a)', {}, "int8 weights"),
        ("MatMul(x, a)", {"a": (64, 4)}, "fp32"),
    ],
)
def test_each_way_to_write_a_product_gets_a_form_or_a_reason(node, shapes, form):
    weights = {name: normal(*shape) for name, shape in ({"a": (64, 48)} | shapes).items()}
    write(f"g (float[64, 64] x) => (float[p, q] y) {{ [layer] y = {node} }}", **weights)
    report = to_int8(inputs(64, 64))
    assert forms(report) == {"layer": form} and (reasons(report)["layer"] is None) == (form == "int8")
    assert_close({"x": normal(64, 64)})


def test_a_weight_with_several_readers_is_stored_once():
    write(
        """g (float[n, 128] x) => (float[n, 128] y, float[1, 128] sums) {
            [first] h = MatMul(x, a)
            t = Tanh(h)
            [again] i = MatMul(t, a)
            [turned] y = Gemm<transB=1>(i, a)
            sums = ReduceMean<axes=[0]>(a)
        }""",
        a=weight(128, 128),
    )
    report = to_int8(inputs(32, 128))
    assert forms(report) == {"first": "int8", "again": "int8", "turned": "int8 weights"}
    assert "other way round" in reasons(report)["turned"]
    assert sum(stored_bytes().values()) < 1.3 * 128 * 128
    assert_close({"x": normal(5, 128)})


def test_layers_with_one_input_round_it_once_and_keep_their_biases_in_a_residual_sum():
    write(
        """g (float[n, 64] x) => (float[n, 64] y, float[n, 64] doubled) {
            p = Gemm(x, a, c)
            q = Gemm(x, b, d)
            both = Add(p, q)
            y = LayerNormalization(both, c, d)
            r = Gemm(x, b, c)
            doubled = Add(r, r)
        }""",
        a=weight(),
        b=weight(),
        c=normal(64),
        d=normal(64),
    )
    assert to_int8(inputs(16, 64)).int8_products == 3 and count("QuantizeLinear") == 1
    assert_close({"x": normal(5, 64)})


def test_loud_channels_and_offsets_cost_no_accuracy():
    loudness, offset = np.where(np.arange(64) % 31, 1, 60).astype(np.float32), normal(64, scale=20)
    write(LINEAR, a=weight() / loudness[:, None], b=normal(64))
    assert to_int8(lambda: {"x": normal(2, 40, 64) * loudness + offset}).int8_products == 1
    feeds = {"x": normal(3, 9, 64) * loudness + offset}
    (actual,), (expected,) = run(RESULT, feeds), run(SOURCE, feeds)
    assert np.std(actual - expected) < 0.03 * expected.std((0, 1)).mean()


def test_rounding_is_fitted_to_what_the_samples_span():
    basis = normal(8, 64)
    write(LINEAR, a=(matrix := weight()), b=np.zeros(64, np.float32))
    to_int8(lambda: {"x": normal(4, 64, 8) @ basis}, tolerance=2e-3)
    x, steps = normal(2, 50, 8) @ basis, np.abs(matrix).max(0) / 127
    nearest = x @ (np.rint(matrix / steps) * steps)
    assert stored_bytes()["int8"] >= matrix.size
    assert l2(run(RESULT, {"x": x})[0], x @ matrix) < l2(nearest, x @ matrix) / 2


def test_a_sequence_does_not_depend_on_its_batch():
    write(LINEAR, a=weight(), b=normal(64))
    assert to_int8(inputs(2, 8, 64)).int8_products == 1
    own = normal(1, 6, 64)
    others = [normal(1, 6, 64, scale=1e4), np.zeros_like(own), np.full_like(own, np.inf)]
    (together,) = run(RESULT, {"x": np.concatenate([own, *others])})
    np.testing.assert_array_equal(together[:1], run(RESULT, {"x": own})[0])
    assert_close({"x": others[0]})
    assert_close({"x": others[1]})


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("channel", [0, 40, 63])
def test_a_row_that_is_not_finite_gives_no_finite_result(bad, channel):
    write(LINEAR, a=weight(), b=normal(64))
    to_int8(inputs(2, 8, 64))
    x = normal(1, 3, 64)
    x[0, 1, channel] = bad
    assert np.isfinite(run(RESULT, {"x": x})[0][0]).sum(1).tolist() == [64, 0, 64]


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("shape", [(0, 3, 64), (2, 0, 64)])
def test_an_empty_input_gives_an_empty_result(opset, shape):
    write(LINEAR, opset, a=weight(), b=normal(64))
    to_int8(inputs(2, 8, 64))
    assert run(RESULT, {"x": normal(*shape)})[0].shape == shape


@pytest.mark.parametrize("copy", ["transposed", "shared", "equal"])
def test_a_tied_table_is_stored_once_in_8_bits(copy):
    write_tied_model(copy)
    assert forms(to_int8(tokens)) == {"lookup": "int8 weights", "head": "int8"}
    assert sum(stored_bytes().values()) < 1.2 * 600 * 64
    assert_close(tokens())


def test_a_quiet_row_of_a_table_keeps_its_digits():
    table = normal(600, 32) * np.logspace(-3, 1, 600, dtype=np.float32)[:, None]
    write("g (int64[n, t] ids) => (float[n, t, 32] y) { [lookup] y = Gather(table, ids) }", table=table)
    assert forms(to_int8(tokens)) == {"lookup": "int8 weights"}
    (rows,) = run(RESULT, {"ids": np.arange(-600, 0)[None]})[0]
    assert (np.abs(rows - table).max(1) <= np.abs(table).max(1) / 250).all()


def test_a_branch_that_no_sample_takes_keeps_float_arithmetic():
    write(
        """g (float[n, 64] x, bool flag) => (float[n, 64] y) {
            y = If(flag) <
                then_branch = one () => (float[n, 64] p) { [taken] p = MatMul(x, a) },
                else_branch = two () => (float[n, 64] q) { [untaken] q = MatMul(x, b) }>
        }""",
        a=weight(),
        b=weight(),
    )
    report = to_int8(lambda: {"x": normal(8, 64), "flag": np.array(True)})
    assert forms(report) == {"taken": "int8", "untaken": "fp16 weights"} and not report.verified
    assert_close({"x": normal(3, 64), "flag": np.array(True)})
    assert_close({"x": normal(3, 64), "flag": np.array(False)}, 1e-3)


def test_a_branch_that_no_output_needs_may_share_a_weight():
    write(
        """g (float[n, 64] x, bool flag) => (float[n, 64] y) {
            [layer] y = MatMul(x, a)
            unused = If(flag) <
                then_branch = one () => (float[n, 64] p) { p = MatMul(y, a) },
                else_branch = two () => (float[n, 64] q) { q = Relu(y) }>
        }""",
        a=weight(),
    )
    assert forms(to_int8(lambda: {"x": normal(8, 64), "flag": np.array(True)})) == {"layer": "int8"}
    assert_close({"x": normal(3, 64), "flag": np.array(False)})


def test_a_loop_computes_in_int8_from_a_constant_of_its_own():
    values = ", ".join(map(str, weight(32, 32).ravel()))
    write(
        f"""g (float[n, 32] x) => (float[n, 32] y) {{
            y = Loop(trips, , x) <body = step (int64 i, bool go, float[n, 32] s)
                                          => (bool on, float[n, 32] t) {{
                a = Constant<value = float[32, 32] {{{values}}}>()
                [layer] h = MatMul(s, a)
                t = Add(h, x)
                on = Identity(go)
            }}>
        }}""",
        trips=np.array(3),
    )
    assert forms(to_int8(inputs(8, 32))) == {"layer": "int8"}
    assert_close({"x": normal(5, 32)})


def test_a_recurrent_layer_gets_8_bit_weights():
    write(
        "g (float[t, n, 32] x) => (float[t, 1, n, 32] y) { [layer] y = LSTM<hidden_size=32>(x, a, b) }",
        a=normal(1, 128, 32, scale=0.2),
        b=normal(1, 128, 32, scale=0.2),
    )
    report = to_int8(inputs(6, 2, 32))
    assert forms(report) == {"layer": "int8 weights"} and "LSTM has no integer" in reasons(report)["layer"]
    assert_close({"x": normal(20, 3, 32)})
