"""Each cell of the table in docs/export.md, for three kinds of model."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from L0.amp_export.graphs import OnnxFile, assert_matches
from L0.amp_helpers import LEVELS, OpLog, batch, set_up
from torch import nn

from apex import amp

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Linear(8, 8), nn.LSTM(8, 8)

    def forward(self, x):
        return self.lstm(self.embed(x))[0]


MODELS = {
    "conv": lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Conv1d(4, 2, 1)),
    "lstm": Recurrent,
    "encoder": lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
}


def compile_fullgraph(model, x):
    graphs = []

    def keep_graph(graph, _):
        graphs.append(graph)
        return lambda *inputs: (graphs.append(inputs), graph(*inputs))[1]

    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.compile(model, fullgraph=True, backend=keep_graph)(x)
    graph, inputs = graphs
    return lambda new: graph(*(new if given is x else given for given in inputs))[0]


TRACERS = {
    "torch.onnx.export": lambda model, x: OnnxFile.of(model, x, dynamo=True, opset_version=22),
    "torch.onnx.export(dynamo=False)": lambda model, x: OnnxFile.of(model, x, dynamo=False),
    "torch.jit.trace": torch.jit.trace,
    "torch.jit.freeze": lambda model, x: torch.jit.freeze(torch.jit.trace(model, x)),
    "torch.export.export": lambda model, x: torch.export.export(model, (x,)).module(),
    "torch.compile(fullgraph=True)": compile_fullgraph,
    "torch.jit.script": lambda model, x: torch.jit.script(model),
    "torch.fx.symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
}


def documented_cell(tracer, level):
    lines = (Path(__file__).parents[3] / "docs" / "export.md").read_text().splitlines()
    header, row = (next(line for line in lines if line.startswith(s)) for s in ("| Tracer", f"| `{tracer}`"))
    return next(c for h, c in zip(header.split("|"), row.split("|"), strict=True) if level in h)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_cell(tracer, level, kind):
    cell = documented_cell(tracer, level)
    dtype = DTYPES[re.search("|".join(DTYPES), cell).group()]
    model, _ = set_up(level, MODELS[kind]())
    x, new = batch(0, shape=(2, 3, 8)), batch(1, shape=(2, 3, 8))
    model(x)
    expected = model.eval()(new)
    lacks_forms = dtype is torch.bfloat16 and "dynamo=False" in tracer  # opset 20 has no such Conv or LSTM
    with amp.export_mode() if lacks_forms else contextlib.nullcontext():
        result = TRACERS[tracer](model, x)
    amp.reset()

    with OpLog() as log:
        output = result(new.to(dtype) if "input" in cell else new)
    if isinstance(result, OnnxFile):
        assert result.half_dtypes == {dtype} - {torch.float32}
        for (op, _), actual in result.product_dtypes.items():
            assert actual is (torch.float32 if lacks_forms and op in ("Conv", "LSTM") else dtype)
    else:
        assert log.dtypes_of("convolution", "_convolution", "addmm", "mm", "bmm") == {dtype}
    assert_matches(
        output,
        expected,
        {"O0": torch.float32, "O4": torch.bfloat16, "O5": torch.bfloat16}.get(level, torch.float16),
    )


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_inductor_trains_like_eager(level):
    model, _ = set_up(level, nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True))
    compiled = torch.compile(model, fullgraph=True)
    compiled(batch(0, shape=(2, 3, 8)))
    new = batch(1, shape=(2, 3, 8))
    outputs = [run(new) for run in (compiled, model)]
    assert_matches(*outputs, torch.float16)
    assert_matches(
        *(torch.autograd.grad((y * new).sum(), model.linear1.weight)[0] for y in outputs), torch.float16
    )
