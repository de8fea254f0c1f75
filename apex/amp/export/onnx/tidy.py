"""Bring either exporter's graph to one form, in which precision can be chosen.

- Tied weights are one initializer.
- The graph is optimised as torch would, except that no weight is folded, fused or merged into another,
  and no epsilon is dropped.
- Constants are initializers of the main graph, values have types, and nodes have unique names.
- No Cast leaves its input's type unchanged or repeats another.
"""

import contextlib
from collections.abc import Iterator, Mapping

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from onnx_ir.tensor_adapters import TorchTensor

from apex.amp.export.onnx.graph.transposes import separate_transposes_from_products
from apex.amp.export.onnx.graph.values import give_own_node, inputs_of, is_float32, name_of, op_of


def tidy(model: ir.Model, state: Mapping[str, torch.Tensor], *, dynamo: bool, optimize: bool) -> set[str]:
    """Change `model` in place. Returns the names of its initializers that are float weights."""
    passes.InlinePass()(model)
    passes.NameFixPass()(model)
    weights = _merge_tied(model.graph, state)
    _lift_constants(model)
    with _as_inputs(model.graph, weights + _epsilons(model.graph, weights)):
        if optimize and dynamo:
            torch.onnx.ONNXProgram(model, None).optimize()
        elif optimize:
            onnxscript.optimizer.fold_constants(model)
        passes.RemoveUnusedNodesPass()(model)
        _lift_constants(model)
        passes.DeduplicateHashedInitializersPass()(model)
        passes.OutputFixPass()(model)
        passes.NameFixPass()(model)
        _infer_types(model)
        _simplify_casts(model)
    separate_transposes_from_products(model)
    passes.RemoveUnusedNodesPass()(model)
    taken: set[str] = set()
    for node in model.graph.all_nodes():
        while not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_{len(taken)}"
        taken.add(node.name)
    return {name_of(value) for value in weights if value.is_initializer()}


def _lift_constants(model: ir.Model) -> None:
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for graph in model.graphs():
        for index, value in enumerate(graph.outputs):
            if value.is_initializer():
                name, value.name = name_of(value), f"{value.name}_value"
                give_own_node(graph, index, name)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)


def _epsilons(graph: ir.Graph, weights: list[ir.Value]) -> list[ir.Value]:
    """onnxscript takes a scalar of 1e-8 or less for zero, and drops the Add that guards a division."""
    hidden = set(weights)
    return [
        value
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None
        and value not in hidden
        and tensor.size == 1
        and tensor.dtype.is_floating_point()
        and 0 < abs(tensor.numpy().item()) < 1e-7
    ]


def _merge_tied(graph: ir.Graph, state: Mapping[str, torch.Tensor]) -> list[ir.Value]:
    """Keep each tensor once, under the first of its names that the graph reads."""
    kept: dict[object, ir.Value] = {}
    for name, tensor in state.items():
        value = graph.initializers.get(name)
        if value is None or not is_float32(value) or not value.uses() or value.is_graph_output():
            continue
        # The model's own memory: the exporter's copy is freed, and a buffer that tracing changed is undone.
        if tensor.dtype == torch.float32 and value.shape == tuple(tensor.shape):
            value.const_value = TorchTensor(tensor.detach(), name)
        first = kept.setdefault((tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()), value)
        if first is not value:
            value.replace_all_uses_with(first, replace_graph_outputs=True)
            del graph.initializers[name]
    return list(kept.values())


@contextlib.contextmanager
def _as_inputs(graph: ir.Graph, weights: list[ir.Value]) -> Iterator[None]:
    """What an optimiser cannot read, it cannot fold."""
    inputs, tensors = list(graph.inputs), [(name_of(value), value.const_value) for value in weights]
    for value in weights:
        del graph.initializers[name_of(value)]
        value.const_value = None
    graph.inputs.extend(weights)
    yield
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    for value, (name, tensor) in zip(weights, tensors, strict=True):
        assert tensor is not None
        value.name = tensor.name = name
        value.const_value = tensor
        graph.register_initializer(value)


def _infer_types(model: ir.Model) -> None:
    nodes = list(model.graph.all_nodes())
    operands = [value for node in nodes if op_of(node) == "MatMul" for value in inputs_of(node)]
    is_typed = all(value.type is not None for node in nodes for value in node.outputs if value.name)
    if is_typed and all(value.shape is not None for value in operands):
        return
    # Inference invents names for the dynamic axes that the caller has named.
    shapes = [(value, value.shape) for value in model.graph.outputs if value.shape is not None]
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for value, shape in shapes:
        value.shape = shape


def _simplify_casts(model: ir.Model) -> None:
    for graph in model.graphs():
        casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        for node in graph:
            result = node.outputs[0]
            if (
                op_of(node) not in ("Cast", "CastLike")
                or (source := node.inputs[0]) is None
                or not result.dtype
            ):
                continue
            if node.op_type == "CastLike":
                node.op_type = "Cast"
                node.resize_inputs(1)
                node.attributes["to"] = ir.AttrInt64("to", result.dtype)
            same = (
                source if source.dtype == result.dtype else casts.setdefault((source, result.dtype), result)
            )
            if same is not result:
                node.op_type = "Identity"
                node.attributes.clear()
                node.replace_input_with(0, same)
    passes.IdentityEliminationPass()(model)
    passes.OutputFixPass()(model)
