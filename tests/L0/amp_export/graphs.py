"""Running what was exported, on inputs other than the example."""

import contextlib
import functools
import tempfile
from pathlib import Path
from unittest import mock

import onnx
import onnx.reference
import onnxruntime
import torch
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

HALF_TYPES = {onnx.TensorProto.FLOAT16: torch.float16, onnx.TensorProto.BFLOAT16: torch.bfloat16}
PRODUCTS = ("MatMul", "Gemm", "Einsum", "Attention", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN")
_TABLES = [(ONNXRegistry, "from_torchlib"), (export_utils, "_materialize_cpp_cia_ops")]
_CACHED_TABLES = {place: staticmethod(functools.cache(getattr(*place))) for place in _TABLES}


@contextlib.contextmanager
def exporter_tables_cached():
    """The default exporter builds these anew for each file, which takes most of its time on a small one."""
    with contextlib.ExitStack() as undo:
        for (owner, name), cached in _CACHED_TABLES.items():
            undo.enter_context(mock.patch.object(owner, name, cached))
        yield


class OnnxFile:
    """A checked ONNX model that can be called like the module."""

    def __init__(self, proto):
        onnx.checker.check_model(proto, full_check=True)
        self.proto = onnx.shape_inference.infer_shapes(proto)

    @classmethod
    def of(cls, model, *args, dynamo, **options):
        options |= {"verbose": False} if dynamo else {"opset_version": options.get("opset_version", 20)}
        with tempfile.TemporaryDirectory() as folder, exporter_tables_cached():
            torch.onnx.export(model, args, Path(folder, "model.onnx"), dynamo=dynamo, **options)
            return cls(onnx.load(Path(folder, "model.onnx")))

    @property
    def half_dtypes(self):
        graph = self.proto.graph
        types = {
            value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.input, *graph.output)
        }
        types |= {initializer.data_type for initializer in graph.initializer}
        return {dtype for onnx_type, dtype in HALF_TYPES.items() if onnx_type in types}

    @property
    def product_dtypes(self):
        """By the node's op and first output."""
        graph = self.proto.graph
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
        nodes = (node for node in graph.node if node.op_type in PRODUCTS)
        return {(n.op_type, n.output[0]): HALF_TYPES.get(types[n.output[0]], torch.float32) for n in nodes}

    def __call__(self, *args):
        feeds = {value.name: x.cpu().numpy() for value, x in zip(self.proto.graph.input, args, strict=True)}
        if torch.bfloat16 in self.half_dtypes:  # onnxruntime's CPU provider has no bfloat16 products
            runner = onnx.reference.ReferenceEvaluator(self.proto)
        else:
            runner = onnxruntime.InferenceSession(self.proto.SerializeToString())
        return torch.from_numpy(runner.run(None, feeds)[0].astype("float32"))


TRACERS = {
    "jit.trace": torch.jit.trace,
    "onnx torchscript": lambda model, x: OnnxFile.of(model, x, dynamo=False),
    "onnx dynamo": lambda model, x: OnnxFile.of(model, x, dynamo=True),
}
EVERY_TRACER = TRACERS | {"torch.export": lambda model, x: torch.export.export(model, (x,)).module()}


def assert_matches(actual, expected, dtype=torch.float32):
    """Equal but for a few roundings in `dtype`, at the size of the largest value."""
    tolerance = (16 if dtype is torch.float32 else 4) * torch.finfo(dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(actual.float().cpu(), expected.float().cpu(), atol=tolerance, rtol=0)
