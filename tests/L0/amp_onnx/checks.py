"""Judge a file without any of apex's code: ONNX's numpy reference computes in the declared types."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from apex.amp.export.onnx import export_onnx

FP32, FP16, BF16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


class Net(nn.Module):
    """A module from a function `forward(self, ...)` and its parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))


def quick_export(model, args, path, **options):
    """With the faster exporter, for what does not depend on the exporter."""
    return export_onnx(model, args, path, **{"dynamo": False} | options)


def run_reference(path, *inputs):
    model = onnx.load(path)
    feeds = {value.name: x.cpu().numpy() for value, x in zip(model.graph.input, inputs, strict=True)}
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def run_onnxruntime(path, *inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(
        None, {v.name: x.cpu().numpy() for v, x in zip(session.get_inputs(), inputs, strict=True)}
    )


def error(actual, expected):
    expected = expected.detach().double().cpu().numpy()
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def assert_matches(path, model, *inputs, tolerance=1e-2, runners=(run_reference, run_onnxruntime)):
    expected = model(*inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for run in runners:
        for actual, wanted in zip(run(path, *inputs), expected, strict=True):
            assert error(actual, wanted) <= tolerance
    assert_well_formed(path)


def stored(path):
    return {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}


def typed_graph(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.output, *graph.value_info)}
    return graph, types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def compute_types(path, *op_types):
    graph, types = typed_graph(path)
    return [types[node.output[0]] for node in graph.node if node.op_type in op_types]


def assert_well_formed(path):
    """Valid, fp32 at its edges, and without a Cast that could be left out."""
    onnx.checker.check_model(path, full_check=True)
    graph, types = typed_graph(path)
    assert not {types[value.name] for value in (*graph.input, *graph.output)} & {FP16, BF16}
    casts = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Cast"}
    constants = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Transpose", "Reshape", "Identity") and node.input[0] in constants:
            constants.add(node.output[0])
    assert len({(source, types[result]) for result, source in casts.items()}) == len(casts)
    for result, source in casts.items():
        assert types[result] != types[source]
        assert not (source in constants and types[source] == FP32 and types[result] in (FP16, BF16))
        assert not (source in casts and {types[source], types[result]} <= {FP32, FP16, BF16})


def scaled(layer, factor):
    with torch.no_grad():
        layer.weight *= factor
    return layer
