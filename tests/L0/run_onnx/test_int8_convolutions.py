"""Convolutions in int8."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.run_onnx.int8_models import (
    assert_close,
    forms,
    inputs,
    kernel,
    operators_that_run,
    reasons,
    to_int8,
    write_residual_network,
)
from L0.run_onnx.models import RESULT, normal, reseed, run, write

TWO_LAYERS = """g (float[n, 16, t] x) => (float[n, 16, t] y) {{
    [first] h = Conv<pads=[1, 1]>(x, a, bias)
    {between}
    [second] y = Conv<pads=[1, 1]>(r, b)
}}"""


def write_two_layers(between, opset=17, **weights):
    usual = {"a": kernel(16, 16, 3), "b": kernel(16, 16, 3), "bias": normal(16)}
    write(TWO_LAYERS.format(between=between), opset, **(usual | weights))


@settings(max_examples=25)
@given(
    taps=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    groups=st.sampled_from([1, 2, 5]),
    channels=st.tuples(st.integers(1, 7), st.integers(1, 5)),
    stride=st.integers(1, 2),
    padding=st.sampled_from(["none", "uneven", "dilated", "SAME_UPPER", "SAME_LOWER", "VALID"]),
)
def test_a_convolution_of_any_shape_is_right(taps, groups, channels, stride, padding):
    reseed()
    rank, reads, gives = len(taps), groups * channels[0], groups * channels[1]
    more = {"none": "", "uneven": f", pads={[2] * rank + [0] * rank}", "dilated": f", dilations={[2] * rank}"}
    more = more.get(padding, f', auto_pad="{padding}"')
    before, after = ", ".join("abc"[:rank]), ", ".join("def"[:rank])
    write(
        f"""g (float[n, {reads}, {before}] x) => (float[n, {gives}, {after}] y) {{
            y = Conv<group={groups}, strides={[stride] * rank}{more}>(x, k, bias)
        }}""",
        k=kernel(gives, channels[0], *taps),
        bias=normal(gives),
    )
    assert to_int8(inputs(2, reads, *[6] * (rank - 1), 40)).int8_products == 1
    assert_close({"x": normal(3, reads, *[5] * (rank - 1), 33)}, 0.05)


def test_maps_stay_in_8_bits_through_norms_pools_and_sums():
    write_residual_network()
    assert to_int8(inputs(2, 3, 24, 24)).int8_products == 3
    running = operators_that_run()
    assert (running["QuantizeLinear"], running["QLinearConv"], running["DequantizeLinear"]) == (1, 3, 1)
    assert_close({"x": normal(3, 3, 18, 30)}, 0.05)


def test_an_old_opset_without_an_8_bit_pool_is_right():
    write_residual_network(opset=10)
    assert to_int8(inputs(2, 3, 24, 24)).int8_products == 3
    assert_close({"x": normal(3, 3, 18, 30)}, 0.05)


def test_a_picture_does_not_depend_on_its_batch_and_may_be_a_fifth_louder_than_the_samples():
    write_residual_network()
    to_int8(inputs(2, 3, 24, 24))
    own = normal(1, 3, 24, 24, scale=1.2)
    (together,) = run(RESULT, {"x": np.concatenate([own, own * 100])})
    np.testing.assert_array_equal(together[:1], run(RESULT, {"x": own})[0])
    assert_close({"x": own}, 0.05)


@pytest.mark.parametrize(
    ("between", "opset"),
    [
        ("r = Clip(h, zero, one)", 17),
        ("r = Clip<min=0.0, max=1.0>(h)", 10),
        ("r = Clip(h, zero)", 17),
        ("r = Clip(h, , one)", 17),
        ("r = LeakyRelu(h)", 17),
        ("s = Sigmoid(h) r = Mul(h, s)", 17),
        ("s = Relu(h) r = Add(h, s)", 17),
        ("s = Mul(h, by_channel) r = Add(by_channel, s)", 17),
        ("r = Add(h, x)", 17),
        ("s = GlobalAveragePool(h) r = Add(h, s)", 17),
    ],
)
def test_what_stands_between_two_convolutions_still_does_its_work(between, opset):
    write_two_layers(between, opset, zero=np.float32(0), one=np.float32(1), by_channel=normal(16, 1))
    assert to_int8(inputs(2, 16, 200)).int8_products == 2
    assert_close({"x": normal(3, 16, 77)}, 0.05)


def test_channels_of_very_different_sizes_are_evened_out():
    sizes = np.logspace(-1, 0, 16, dtype=np.float32)[:, None]
    a, b = kernel(16, 16, 3) * sizes[:, None], kernel(16, 16, 3) / sizes
    write_two_layers("r = Relu(h)", a=a, b=b, bias=np.zeros(16, np.float32))
    assert to_int8(inputs(4, 16, 2000)).int8_products == 2
    assert_close({"x": normal(3, 16, 77)}, 0.04)


def test_a_channel_with_no_weights_keeps_its_bias():
    a = kernel(16, 16, 3)
    a[0], a[1] = 0, a[1] * 1e-9
    write_two_layers("r = Relu(h)", a=a, bias=np.full(16, 2, np.float32))
    assert to_int8(inputs(2, 16, 200)).int8_products == 2
    assert_close({"x": normal(3, 16, 77)}, 0.05)


def test_shared_and_transposed_kernels_get_8_bit_weights():
    write(
        """g (float[n, 32, t] x) => (float[n, 32, u] y) {
            [first] h = Conv(x, a)
            [second] i = Conv(h, a)
            [up] y = ConvTranspose<strides=[2]>(i, b)
        }""",
        a=kernel(32, 32, 3),
        b=kernel(32, 32, 4),
    )
    report = to_int8(inputs(2, 32, 50))
    assert forms(report) == dict.fromkeys(["first", "second", "up"], "int8 weights")
    assert "shares its kernel" in reasons(report)["second"]
    assert_close({"x": normal(3, 32, 77)})


def test_onnxruntime_does_not_round_a_float_layer_between_two_integer_ones():
    write(
        """g (float[n, 16, h, w] x) => (float[n, 16, h, w] y) {
            p = Conv(x, a)
            q = Clip(p, zero, six)
            [kept] r = Conv(q, b)
            s = Clip(r, zero, six)
            t = Conv(s, c)
            u = Clip(t, zero, six)
            [last] y = Conv(u, d)
        }""",
        **{name: kernel(16, 16, 1, 1) for name in "abcd"},
        zero=np.float32(0),
        six=np.float32(6),
    )
    assert to_int8(inputs(2, 16, 9, 9), keep_fp32="kept").int8_products == 3
    assert operators_that_run()["QLinearConv"] == 3
