"""Do arithmetic on weights alone in advance, as for a frozen batch norm's scale.

Weights that are only moved keep their names and shapes, and the file never grows. onnxscript is shown nothing
but the nodes to fold: given the whole graph, it would trust the shapes that the file declares, and a stale
one would fix a dynamic axis. Constants must be initializers, and values must have their shapes.
"""

import math
from collections.abc import Collection

import onnx_ir as ir
from onnxscript.optimizer import fold_constants

from apex.onnx import ops
from apex.onnx.graph import (
    FLOAT,
    inputs_of,
    is_float32,
    name_of,
    op_of,
    read,
    size_of,
    subgraphs_of,
    upstream,
)

_RESHAPES = {"Cast", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_MOST_RESHAPES = 32
_SMALL = 4096  # elements that may be stored twice


def fold_weights(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if _computes_one_float(node) and _is_worth_folding(node) and (tensor := _result_of(node, model)):
            result = node.outputs[0]
            folded = ir.val(name_of(result), FLOAT, tensor.shape.numpy(), const_value=tensor)
            result.replace_all_uses_with(folded)
            assert node.graph is not None
            node.graph.remove(node, safe=True)
            model.graph.register_initializer(folded)


def _computes_one_float(node: ir.Node) -> bool:
    if node.domain or subgraphs_of(node) or ops.is_random(node) or ops.is_quantized(node):
        return False
    is_inner = len(node.outputs) == 1 and not node.outputs[0].is_graph_output()
    return is_inner and is_float32(node.outputs[0]) and op_of(node) not in ops.MOVES


def _is_reshape(node: ir.Node) -> bool:
    return op_of(node) in _RESHAPES


def _is_worth_folding(node: ir.Node) -> bool:
    moves = upstream(inputs_of(node), _is_reshape)
    values = {value for reader in (node, *moves) for value in inputs_of(reader)}
    sources = [value for value in values if value.producer() is None]
    if len(moves) > _MOST_RESHAPES or not all(
        [*map(_is_reshape, moves), *(v.is_initializer() for v in sources)]
    ):
        return False
    # The file would grow for a tied weight, or an integer one.
    is_shared = any(
        _has_other_readers(v, {node, *moves}) for v in values if v.producer() or size_of(v) > _SMALL
    )
    freed = 0 if is_shared else sum(size_of(value) for value in sources if is_float32(value))
    shape = node.outputs[0].shape
    return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= max(freed, _SMALL)


def _has_other_readers(value: ir.Value, nodes: Collection[ir.Node]) -> bool:
    return any(reader not in nodes for reader in value.consumers())


def _result_of(node: ir.Node, model: ir.Model) -> ir.TensorProtocol | None:
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports), name="constants")

    def copy(value: ir.Value) -> ir.Value:
        if (producer := value.producer()) is None:
            tensor = ir.tensor(read(value.const_value))
            constant = ir.val(
                f"c{len(graph.initializers)}", tensor.dtype, tensor.shape.numpy(), const_value=tensor
            )
            graph.register_initializer(constant)
            return constant
        inputs = [given and copy(given) for given in producer.inputs]
        graph.append(made := ir.Node("", producer.op_type, inputs, producer.attributes.values()))
        return made.outputs[0]

    graph.outputs.append(copy(node.outputs[0]))
    fold_constants(
        ir.Model(graph, ir_version=model.ir_version), should_fold=lambda _: True, output_size_limit=1 << 62
    )
    tensor = graph.outputs[0].const_value
    return (
        tensor
        if tensor is not None and (tensor.dtype, tensor.shape) == (FLOAT, node.outputs[0].shape)
        else None
    )
