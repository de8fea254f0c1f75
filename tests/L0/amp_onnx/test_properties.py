"""Random graphs, and the pieces that everything else rests on."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from L0.amp_onnx.checks import (
    Net,
    assert_matches,
    quick_export,
    run_onnxruntime,
    run_reference,
)
from torch import nn

from apex.amp.export.onnx.graph.compare import error_of
from apex.amp.export.onnx.graph.kernels import Kernels
from apex.amp.export.onnx.graph.rounding import round_in_place
from apex.amp.export.onnx.graph.runner import run_graph

STEPS = {
    "linear": lambda layer, a, b: layer(a),
    "loud": lambda layer, a, b: (layer(a.tanh()) * 1e6).relu() / 1e6,
    "add": lambda layer, a, b: a + b,
    "gate": lambda layer, a, b: a * b.sigmoid(),
    "mix": lambda layer, a, b: torch.cat([a[:, :4], b[:, 4:]], 1),
    "turn": lambda layer, a, b: a.t().contiguous().t().flip(1),
    "attend": lambda layer, a, b: (a @ b.t() / 8).softmax(-1) @ b,
    "norm": lambda layer, a, b: a * (a.pow(2).mean(-1, keepdim=True) + 1e-2).rsqrt(),
    "select": lambda layer, a, b: torch.where(torch.arange(8) % 2 == 0, a, b) + torch.ones_like(a),
    "count": lambda layer, a, b: a + torch.arange(a.shape[0]).float()[:, None] / 4,
}


@settings(max_examples=30)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 9), st.booleans()), min_size=1, max_size=7
    ),
    precision=st.sampled_from(["fp16", "bf16"]),
    rows=st.integers(1, 6),
)
def test_any_graph_is_valid_lean_and_right(tmp_path_factory, steps, precision, rows):
    def forward(m, x):
        values = [m.layers[0](x)]
        for (step, other, _), layer in zip(steps, m.layers[1:], strict=True):
            values.append(STEPS[step](layer, values[-1], [x, *values][other % (len(values) + 1)]))
        return values[-1], values[len(values) // 2 - 1]

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("graph") / "model.onnx"
    model = Net(forward, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(len(steps) + 1)))
    keep = [layer for (*_, kept), layer in zip(steps, model.layers, strict=False) if kept]
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
    quick_export(model, torch.randn(5, 8), path, precision=precision, keep_fp32=keep, **axes)
    tolerance = {"fp16": 5e-3, "bf16": 4e-2}[precision]
    assert_matches(path, model, torch.randn(rows, 8), tolerance=tolerance, runners=[run_reference])


@pytest.mark.parametrize(
    ("dtype", "torch_dtype"), [(ir.DataType.FLOAT16, torch.float16), (ir.DataType.BFLOAT16, torch.bfloat16)]
)
@given(
    values=arrays(
        np.float32, st.integers(0, 40), elements=st.floats(width=32) | st.floats(-7e4, 7e4, width=32)
    )
)
def test_rounding_is_torchs(dtype, torch_dtype, values):
    edges = np.array([65519, 65520, 2**-25, 1.5 * 2**-24, 2049, 2051, np.finfo(np.float32).min], np.float32)
    values = np.resize(np.concatenate([values, edges]), 70_001)
    expected = torch.tensor(values).to(torch_dtype).float().numpy()
    round_in_place(values, dtype)
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "result"),
    [
        ([1.0, -4.5], [1.0, -4.0], 0.125),
        ([0.5], [0.0], 0.5),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([math.nan, -math.inf, 3.0], [math.nan, -math.inf, 2.0], 0.5),
        ([-3e38, 3.0], [-3e38, 2.0], 0.5),
        ([-math.inf, 2.0], [-3e38, 2.0], math.inf),
        ([1.0, 1.0], [1.0], math.inf),
        ([5001, 7, 7, 7], [5000, 7, 7, 7], 0.25),
        ([], [], 0.0),
    ],
)
def test_the_measure_of_error(actual, expected, result):
    assert error_of(np.array(actual), np.array(expected)) == result


CONTROL_FLOW = """
<ir_version: 9, opset_import: ["": 20]>
graph (float[3, 2] x, float[2] start, int64 trips) => (float[2] total, float[3, 2] sums, float[N, 2] powers) {
    total, sums = Scan <num_scan_inputs = 1,
        body = add (float[2] sum, float[2] row) => (float[2] a, float[2] b) {
        a = Add(sum, row)
        b = Mul(a, start)
    }> (start, x)
    yes = Constant <value = bool {1}> ()
    last, powers = Loop <body = multiply (int64 i, bool on, float[2] p) => (bool c, float[2] q, float[2] r) {
        c = Identity(on)
        q = Mul(p, total)
        r = Neg(q)
    }> (trips, yes, start)
}
"""


def test_scans_and_loops_run_as_in_onnxruntime(path):
    onnx.save(onnx.parser.parse_model(CONTROL_FLOW), path)
    inputs = {"x": torch.randn(3, 2), "start": torch.randn(2), "trips": torch.tensor(4)}
    model = ir.load(path)
    actual = run_graph(
        model, Kernels(model.opset_imports, 9), {name: x.numpy() for name, x in inputs.items()}
    )
    for ours, theirs in zip(actual, run_onnxruntime(path, *inputs.values()), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
