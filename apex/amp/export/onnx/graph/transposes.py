"""Keep onnxruntime from crashing as it loads the file.

onnxruntime 1.32 dies in MatmulTransposeFusion on Transpose, Cast, MatMul, when the Transpose moves the
first axis behind the other batch axes and the operands differ in rank. Its CPU provider adds that Cast to
any fp16 MatMul, and batch-first attention has that Transpose. Two exact rewrites remove the pattern:

- where the Transpose leaves the last axis alone and the other operand is a matrix, it follows the MatMul;
- otherwise the operand of lower rank gets axes of size one.
"""

import numpy as np
import onnx_ir as ir

from apex.amp.export.onnx.graph.values import inputs_of, op_of


def separate_transposes_from_products(model: ir.Model) -> None:
    for node in [node for node in model.graph.all_nodes() if op_of(node) == "MatMul"]:
        left, right = inputs_of(node)
        orders = _batch_order(left), _batch_order(right)
        ranks = [len(order) if order else _rank(x) for order, x in zip(orders, (left, right), strict=True)]
        if not any(orders) or not all(ranks) or ranks[0] == ranks[1]:
            continue
        if orders[0] and orders[0][-1] == ranks[0] - 1 and ranks[1] == 2:
            transpose = left.producer()
            assert transpose is not None
            node.replace_input_with(0, transpose.inputs[0])
            _follow(node, _beside(node, "Transpose", node.outputs[0], perm=orders[0]))
        else:
            _equalise_ranks(model, node, ranks)


def _rank(value: ir.Value) -> int:
    return 0 if value.shape is None else len(value.shape)


def _batch_order(value: ir.Value) -> list[int] | None:
    producer = value.producer()
    if producer is None or op_of(producer) != "Transpose":
        return None
    order = list(producer.attributes.get_ints("perm") or ())
    return order if len(order) > 2 and order[:-2] == list(range(1, len(order) - 1)) else None


def _equalise_ranks(model: ir.Model, node: ir.Node, ranks: list[int]) -> None:
    def with_axes(op: str, value: ir.Value, axes: list[int]) -> ir.Node:
        if model.opset_imports[""] < 13:
            return _beside(node, op, value, axes=axes)
        tensor = ir.tensor(np.array(axes, np.int64), name=f"{node.outputs[0].name}_{op}_axes")
        constant = ir.val(tensor.name, tensor.dtype, [len(axes)], const_value=tensor)
        model.graph.register_initializer(constant)
        return _beside(node, op, value, constant)

    side, rank = ranks.index(min(ranks)), max(ranks)
    axes = list(range(rank - ranks[side]))
    if ranks[1] == 1:  # a vector on the right is a column
        axes[-1] = rank - 1
    widened = with_axes("Unsqueeze", inputs_of(node)[side], axes)
    node.prepend(widened)
    node.replace_input_with(side, widened.outputs[0])
    if ranks[side] == 1:
        _follow(node, with_axes("Squeeze", node.outputs[0], [rank - 2 + side]))


def _beside(node: ir.Node, op: str, *inputs: ir.Value, **attributes: list[int]) -> ir.Node:
    """A new node that belongs to the same module as `node`."""
    output = ir.Value(name=f"{node.outputs[0].name}_{op}", type=inputs[0].type)
    name, metadata = f"{node.name}_{op}", dict(node.metadata_props)
    return ir.node(op, inputs, attributes, outputs=[output], name=name, metadata_props=metadata)


def _follow(node: ir.Node, follower: ir.Node) -> None:
    """Let `follower` give what `node` gave, under the same name."""
    old, new = node.outputs[0], follower.outputs[0]
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    follower.replace_input_with(0, old)
    node.append(follower)
    old.name, new.name, old.shape, new.shape = new.name, old.name, None, old.shape
