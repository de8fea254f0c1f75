"""What the tests of int8 share. Files are judged on inputs that the converter has not seen."""

import collections

import numpy as np
import onnx
import onnxruntime
from L0.run_onnx.models import RESULT, SOURCE, normal, run, write

from apex.onnx import convert


def to_int8(make, count=9, **options):
    return convert(SOURCE, RESULT, samples=[make() for _ in range(count)], precision="int8", **options)


def inputs(*shape):
    return lambda: {"x": normal(*shape)}


def l2(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.astype(float), expected.astype(float)
    return np.sqrt((actual - expected).var(-1).sum() / expected.var(-1).sum())


def assert_close(feeds, tolerance=0.03, runner=run):
    """Also in each row's mean, which `l2` does not see."""
    onnx.checker.check_model(RESULT, full_check=True)
    for actual, expected in zip(runner(RESULT, feeds), run(SOURCE, feeds), strict=True):
        assert l2(actual, expected) <= tolerance
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def forms(report):
    """Of the nodes that a test has named, which has no digit or underscore in its names."""
    return {layer.name: layer.form for layer in report.layers if layer.name.isalpha()}


def reasons(report):
    return {layer.name: layer.reason for layer in report.layers}


def stored_bytes():
    """Of the new file's constants, by type."""
    found = collections.Counter()
    for array in map(onnx.numpy_helper.to_array, onnx.load(RESULT).graph.initializer):
        found[array.dtype.name] += array.nbytes
    return found


def operators_that_run():
    """Once onnxruntime has fused what it can."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 4
    onnxruntime.InferenceSession(RESULT, options, providers=["CPUExecutionProvider"])
    return collections.Counter(node.op_type for node in onnx.load("optimized.onnx").graph.node)


def kernel(*shape):
    return normal(*shape, scale=np.prod(shape[1:]) ** -0.5)


def write_residual_network(opset=17):
    write(
        """g (float[n, 3, h, w] x) => (float[n, 16, p, q] y) {
            [stem] s = Conv<pads=[1, 1, 1, 1]>(x, a)
            normed = BatchNormalization(s, gain, bias, mean, variance)
            r = Relu(normed)
            pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
            [inner] i = Conv<pads=[1, 1, 1, 1]>(pooled, b, bias)
            j = Relu(i)
            [outer] o = Conv(j, c)
            total = Add(o, pooled)
            y = Relu(total)
        }""",
        opset,
        a=kernel(16, 3, 3, 3),
        b=kernel(16, 16, 3, 3),
        c=kernel(16, 16, 1, 1),
        gain=np.exp(normal(16, scale=0.3)),
        bias=normal(16, scale=0.2),
        mean=normal(16, scale=0.2),
        variance=np.exp(normal(16, scale=0.3)),
    )


def write_tied_model(copy="transposed", width=64):
    """A language model whose head is its table: stored again, or read through a Transpose."""
    table = normal(600, width) * np.exp(normal(600, 1, scale=0.3))
    head = {"transposed": "", "shared": "head = Transpose(table)", "equal": "head = Transpose(again)"}[copy]
    again = {"transposed": {"head": table.T.copy()}, "shared": {}, "equal": {"again": table}}[copy]
    write(
        f"""g (int64[n, t] ids) => (float[n, t, 600] y) {{
            [lookup] e = Gather(table, ids)
            h = Tanh(e)
            {head}
            [head] y = MatMul(h, head)
        }}""",
        **again,
        table=table,
    )


def tokens(count=600):
    return {"ids": (np.abs(normal(3, 11)) * 1e5).astype(np.int64) % count}
