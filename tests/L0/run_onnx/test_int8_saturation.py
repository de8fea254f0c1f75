"""x86 without VNNI adds each two neighbouring products of 8-bit values in 16 bits, with saturation."""

import numpy as np
import onnx
import pytest
from L0.run_onnx.int8_models import inputs, kernel, l2, to_int8
from L0.run_onnx.models import RESULT, SOURCE, normal, run, write
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnxruntime.quantization import quantize_dynamic


def saturating_product(codes, zero, weights):
    """As vpmaddubsw does it. The zero point is taken off afterwards, in 32 bits."""
    terms = codes.astype(np.int64)[..., None] * weights
    pairs = np.add.reduceat(terms, np.arange(0, len(weights), 2), -2)
    return pairs.clip(-(2**15), 2**15 - 1).sum(-2) - int(zero) * weights.sum(0)


class MatMulInteger(OpRun):
    def _run(self, codes, weights, zero, weights_zero=0):
        assert (codes.dtype, weights.dtype) == (np.uint8, np.int8) and not np.any(weights_zero)
        return (saturating_product(codes, zero, weights).astype(np.int32),)


class QLinearConv(OpRun):
    """In one dimension and without padding. A patch is laid out tap by tap, with the channels innermost."""

    def _run(self, x, step, zero, weights, scales, _, new_step, new_zero, bias, group, **attributes):
        patches = np.lib.stride_tricks.sliding_window_view(x, weights.shape[2], 2).transpose(0, 2, 3, 1)
        sums = [
            saturating_product(own.reshape(*own.shape[:2], -1), zero, part.T.reshape(-1, len(part)))
            for own, part in zip(np.split(patches, group, 3), np.split(weights, group), strict=True)
        ]
        codes = np.rint((np.concatenate(sums, 2) + bias) * (step * scales / new_step)) + new_zero
        return (codes.clip(0, 255).astype(np.uint8).transpose(0, 2, 1),)


def without_vnni(feeds):
    return ReferenceEvaluator(RESULT, new_ops=[MatMulInteger, QLinearConv]).run(None, feeds)[0]


def stored_codes(op, place):
    graph = onnx.load(RESULT).graph
    (name,) = (node.input[place] for node in graph.node if node.op_type == op)
    return next(onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == name)


def assert_no_input_saturates(weights):
    for signs in (weights.T > 0, weights.T < 0):  # the worst input for each output
        codes = 255 * signs.astype(np.int64)
        np.testing.assert_array_equal(saturating_product(codes, 0, weights), codes @ weights)


def write_level_product(width):
    """Weights of one size are the worst, since all of them round to the largest code."""
    text = f"g (float[n, {width}] x) => (float[n, 32] y) {{ y = MatMul(x, a) }}"
    write(text, a=np.sign(normal(width, 32)))


def test_the_emulation_shows_the_fault_in_a_file_that_has_it():
    write_level_product(64)
    quantize_dynamic(SOURCE, RESULT)
    feeds = {"x": normal(20, 64)}
    assert l2(without_vnni(feeds), run(SOURCE, feeds)[0]) > 0.2


@pytest.mark.parametrize("width", [64, 33, 1542])
def test_a_product_never_saturates(width):
    write_level_product(width)
    to_int8(inputs(40, width))
    assert_no_input_saturates(stored_codes("MatMulInteger", 1))
    feeds = {"x": normal(20, width)}
    assert l2(without_vnni(feeds), run(RESULT, feeds)[0]) < 1e-3
    assert l2(without_vnni(feeds), run(SOURCE, feeds)[0]) < 0.03


@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (3, 1), (5, 2), (1, 8)])
def test_a_convolution_never_saturates(channels, groups):
    reads = channels * groups
    text = f"g (float[n, {reads}, t] x) => (float[n, 8, u] y) {{ y = Conv<group={groups}>(x, a) }}"
    write(text, 21, a=np.sign(kernel(8, channels, 3)))
    to_int8(inputs(2, reads, 100))
    assert_no_input_saturates(stored_codes("QLinearConv", 3).T.reshape(-1, 8))
    feeds = {"x": normal(2, reads, 50)}
    assert l2(without_vnni(feeds), run(RESULT, feeds)[0]) < 3e-3
    assert l2(without_vnni(feeds), run(SOURCE, feeds)[0]) < 0.05
