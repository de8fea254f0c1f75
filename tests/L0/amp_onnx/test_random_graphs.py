"""Random graphs."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.amp_onnx.checks import (
    Net,
    assert_matches,
    quick_export,
    run_reference,
)
from torch import nn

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
