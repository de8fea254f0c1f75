"""Small ONNX files from text, judged with none of apex's code. Each test works in a folder of its own."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from L0.amp_onnx.checks import typed_graph
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from apex.onnx import convert

SOURCE, RESULT = "in.onnx", "out.onnx"
_random = np.random.default_rng(0)


def reseed():
    _random.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape, scale=1.0):
    return (_random.standard_normal(shape) * scale).astype(np.float32)


def weight(rows=64, columns=64, scale=1.0):
    return normal(rows, columns, scale=scale / rows**0.5)


def build(text, opset=17, domains="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), k) for k, x in weights.items())
    return model


def write(text, opset=17, domains="", **weights):
    onnx.save(build(text, opset, domains, **weights), SOURCE)


MLP = """mlp (float[batch, 64] x) => (float[batch, 64] y) {
    [first] h = MatMul(x, a)
    [relu] r = Relu(h)
    [second] y = MatMul(r, b)
}"""


def mlp(opset=17):
    return build(MLP, opset, a=weight(), b=weight())


def rows(count=4, scale=1.0):
    return {"x": normal(count, 64, scale=scale)}


def shrink(*samples, **options):
    return convert(SOURCE, RESULT, samples=samples or [rows()], **options)


def run(path, feeds):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)


def run_rounded(path, feeds):
    """ONNX's numpy reference computes in the declared types."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.load(path)).run(None, feeds)


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).max() / np.abs(expected).max()


def assert_right(feeds=None, runners=(run, run_rounded), tolerance=1e-2):
    feeds = feeds or rows(7)
    onnx.checker.check_model(RESULT, full_check=True)
    for runner in runners:
        for actual, expected in zip(runner(RESULT, feeds), run(SOURCE, feeds), strict=True):
            assert actual.dtype == expected.dtype and error(actual, expected) <= tolerance


def count(op, path=RESULT):
    return sum(node.op_type == op for node in onnx.load(path).graph.node)


def types_of(op):
    graph, types = typed_graph(RESULT)
    names = (
        onnx.TensorProto.DataType.Name(types[node.output[0]]) for node in graph.node if node.op_type == op
    )
    return [name.lower() for name in names]


def cancelling(columns):
    """Exact in 16 bits, and blind to an offset in its input, which 16-bit activations are not."""
    matrix = np.round(normal(64, columns) * 64) / 64
    matrix[0] -= matrix.sum(0)
    return matrix


def refused(words, kind=ValueError, **options):
    Path(RESULT).write_bytes(b"earlier")
    before = set(os.listdir())
    with pytest.raises(kind, match=words) as caught:
        convert(SOURCE, RESULT, **options)
    assert Path(RESULT).read_bytes() == b"earlier" and set(os.listdir()) == before
    assert "\n" not in str(caught.value)


def stored_types(path=RESULT):
    return {
        t.name: onnx.TensorProto.DataType.Name(t.data_type).lower() for t in onnx.load(path).graph.initializer
    }


def _sum_in_order(x, axes):
    """Term by term in the type of `x`, with the summed axes kept."""
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    totals = np.cumsum(rows.reshape(*rows.shape[: -len(axes)], -1), -1, x.dtype)[..., -1]
    return np.expand_dims(totals, tuple(axes))


def _mean(x, axes):
    total = _sum_in_order(x, axes)
    return (total.astype(np.float32) * total.size / x.size).astype(x.dtype)


class ReduceMean(OpRun):
    def _run(self, x, axes=None, keepdims=1, **_):
        return (_mean(x, axes) if keepdims else _mean(x, axes).squeeze(tuple(axes)),)


class GlobalAveragePool(OpRun):
    def _run(self, x):
        return (_mean(x, range(2, x.ndim)),)


class Softmax(OpRun):
    def _run(self, x, axis=-1):
        powers = np.exp(x - x.max(axis, keepdims=True))
        return (powers / _sum_in_order(powers, [axis]),)


def run_with_narrow_sums(path, feeds):
    """As on WebGPU, a mean or a softmax adds up in the type of its input."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(path, new_ops=[ReduceMean, GlobalAveragePool, Softmax]).run(None, feeds)
