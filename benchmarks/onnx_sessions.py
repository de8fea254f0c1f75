"""Ways to run an ONNX file that use none of apex's code."""

import functools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def size_of(path: Path) -> int:
    """With its external data."""
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def on_cpu(path: Path) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(path, _options(), ["CPUExecutionProvider"])


@functools.cache
def _webgpu() -> object:
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name())


def on_webgpu(path: Path) -> onnxruntime.InferenceSession:
    (options := _options()).add_provider_for_devices([_webgpu()], {})
    session = onnxruntime.InferenceSession(path, options, enable_fallback=0)
    assert "WebGpuExecutionProvider" in session.get_providers()
    return session


def really_rounded(path: Path) -> onnxruntime.InferenceSession:
    """The CPU provider skips most rounding. Here each fp16 result is computed in fp32, and then rounded."""
    model = onnx.load(path)
    del model.graph.value_info[:]  # a converter may leave stale types there
    model = onnx.shape_inference.infer_shapes(model)
    _round_results(model.graph)
    (options := _options()).graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _round_results(graph: onnx.GraphProto) -> None:
    values = (*graph.input, *graph.output, *graph.value_info)
    halves = [value for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16]
    names, nodes = {value.name for value in halves}, []
    for value in halves:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in (*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    for node in graph.node:
        nodes.append(node)
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
                names.add(node.output[0])
            elif attribute.HasField("g"):
                _round_results(attribute.g)
        for index, name in enumerate(node.output):
            if name in names:
                node.output[index] = f"{name}/exact"
                nodes.append(
                    helper.make_node("Cast", [f"{name}/exact"], [f"{name}/half"], to=TensorProto.FLOAT16)
                )
                nodes.append(helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT))
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(nodes)
