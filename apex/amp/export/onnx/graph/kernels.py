"""Run one node in fp32, and round its results to the types that the graph declares.

onnxruntime's CPU provider runs most fp16 operators in fp32 and drops the casts between them, which
hides overflow, and it has almost no bf16. Rounding after every node shows what 16-bit hardware gives.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.rounding import round_in_place
from apex.amp.export.onnx.graph.sessions import lacks_kernel, plain_session
from apex.amp.export.onnx.graph.values import FLOAT, HALF_TYPES, op_of

Kernel = Callable[[dict[str, Any]], Sequence[Any]]


class RunError(RuntimeError):
    """A node failed on the values that it was given."""

    def __init__(self, node: ir.Node, cause: object) -> None:
        super().__init__(f"{op_of(node)} failed: {cause}")
        self.node = node


class NoKernelError(RunError):
    """Neither onnxruntime nor ONNX's reference implements the node."""


class Kernels:
    """One-node sessions, shared between nodes that differ only in shapes and weights."""

    def __init__(self, opsets: Mapping[str, int], ir_version: int) -> None:
        self._opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        self._ir_version = ir_version
        self._cache: dict[bytes, Kernel] = {}

    def run(self, node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
        """The node's results. 16-bit values come and go as fp32 arrays."""
        feeds = {f"x{index}": value for index, value in enumerate(inputs) if value is not None}
        graph = _one_node_graph(node, feeds)
        key = graph.SerializeToString()
        try:
            if key not in self._cache:
                self._cache[key] = self._build(node, graph)
            computed = iter(self._cache[key](feeds))
        except NoKernelError:
            raise
        except Exception as error:
            raise RunError(node, error) from error
        results = [next(computed) if value.name else None for value in node.outputs]
        if op_of(node) == "Cast" or op_of(node) not in ops.MOVES:
            for index, value in enumerate(node.outputs):
                if value.dtype in HALF_TYPES and isinstance(result := results[index], np.ndarray):
                    if any(np.may_share_memory(result, feed) for feed in feeds.values()):
                        results[index] = result = result.copy()
                    round_in_place(result, value.dtype)
        return results

    def _build(self, node: ir.Node, graph: onnx.GraphProto) -> Kernel:
        model = onnx.helper.make_model(graph, opset_imports=self._opsets, ir_version=self._ir_version)
        try:
            session = plain_session(model, threaded=op_of(node) in ops.PRODUCTS)
        except Exception as error:
            if not lacks_kernel(error):
                raise
            return _reference_kernel(node, model)
        return lambda feeds: session.run(None, feeds)


def _reference_kernel(node: ir.Node, model: onnx.ModelProto) -> Kernel:
    from onnx.reference import ReferenceEvaluator

    try:
        evaluator = ReferenceEvaluator(model)
    except (NotImplementedError, RuntimeError) as error:
        raise NoKernelError(node, "neither onnxruntime nor onnx.reference implements it") from error
    return lambda feeds: [np.array(result, order="C") for result in evaluator.run(None, feeds)]


def _one_node_graph(node: ir.Node, feeds: Mapping[str, Any]) -> onnx.GraphProto:
    inputs = [f"x{index}" if f"x{index}" in feeds else "" for index in range(len(node.inputs))]
    outputs = [f"y{index}" if value.name else "" for index, value in enumerate(node.outputs)]
    proto = onnx.helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    proto.attribute.extend(ir.serde.serialize_attribute(_widen(attr)) for attr in node.attributes.values())
    described = [
        _describe(name, feeds[name], value) for name, value in zip(inputs, node.inputs, strict=True) if name
    ]
    results = [onnx.helper.make_empty_tensor_value_info(name) for name in outputs if name]
    return onnx.helper.make_graph([proto], "node", described, results)


def _widen(attr: ir.Attr) -> ir.Attr:
    if attr.name in ("to", "dtype") and attr.value in HALF_TYPES:
        return ir.AttrInt64(attr.name, FLOAT)
    if attr.type == ir.AttributeType.TENSOR and attr.value.dtype in HALF_TYPES:
        return ir.AttrTensor(attr.name, ir.tensor(attr.value.numpy().astype(np.float32)))
    return attr


def _describe(name: str, feed: Any, value: ir.Value | None) -> onnx.ValueInfoProto:
    if isinstance(feed, list):
        declared = value.dtype if value is not None and value.dtype else FLOAT
        element = ir.DataType.from_numpy(feed[0].dtype) if feed else declared
        return onnx.helper.make_tensor_sequence_value_info(name, element, None)
    return onnx.helper.make_tensor_value_info(name, ir.DataType.from_numpy(feed.dtype), None)
