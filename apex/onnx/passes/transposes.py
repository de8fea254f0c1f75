"""onnxruntime 1.32 dies in MatmulTransposeFusion on Transpose, Cast, MatMul, when the Transpose moves the
first axis behind the other batch axes and the operands differ in rank. Its CPU provider adds that Cast to
any fp16 MatMul, and batch-first attention has that Transpose. Two exact rewrites remove the pattern:

- where the Transpose leaves the last axis alone and the other operand is a matrix, it follows the MatMul;
- otherwise the operand of lower rank gets axes of size one.
"""

import numpy as np
import onnx_ir as ir

from apex.onnx.graph import inputs_of, op_of


def separate_transposes_from_products(model: ir.Model) -> None:
    def batch_order(value: ir.Value) -> list[int]:
        producer = value.producer()
        order = (
            list(producer.attributes.get_ints("perm") or ())
            if producer and op_of(producer) == "Transpose"
            else []
        )
        return order if len(order) > 2 and order[:-2] == list(range(1, len(order) - 1)) else []

    def beside(op: str, value: ir.Value, **attributes: list[int]) -> ir.Node:
        name, inputs = f"{node.outputs[0].name}_{op}", [value]
        if "axes" in attributes and model.opset_imports[""] >= 13:
            axes = ir.tensor(np.array(attributes.pop("axes"), np.int64))
            inputs.append(ir.val(f"{name}_axes", axes.dtype, [axes.size], const_value=axes))
            model.graph.register_initializer(inputs[1])
        return ir.node(op, inputs, attributes, outputs=[ir.val(name, value.dtype)], name=f"{node.name}_{op}")

    def follow(follower: ir.Node) -> None:
        old, new = node.outputs[0], follower.outputs[0]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        follower.replace_input_with(0, old)
        node.append(follower)
        old.name, new.name, old.shape, new.shape = new.name, old.name, None, old.shape

    for node in [node for node in model.graph.all_nodes() if op_of(node) == "MatMul"]:
        operands = inputs_of(node)
        orders = [batch_order(value) for value in operands]
        ranks = [len(order or value.shape or ()) for order, value in zip(orders, operands, strict=True)]
        if not any(orders) or not all(ranks) or ranks[0] == ranks[1]:
            continue
        if orders[0] and orders[0][-1] == ranks[0] - 1 and ranks[1] == 2:
            node.replace_input_with(0, operands[0].producer().inputs[0])  # type: ignore[union-attr]
            follow(beside("Transpose", node.outputs[0], perm=orders[0]))
            continue
        side, rank = ranks.index(min(ranks)), max(ranks)
        added = list(range(rank - ranks[side]))
        if ranks[1] == 1:  # a vector on the right is a column
            added[-1] = rank - 1
        node.prepend(unsqueeze := beside("Unsqueeze", operands[side], axes=added))
        node.replace_input_with(side, unsqueeze.outputs[0])
        if ranks[side] == 1:
            follow(beside("Squeeze", node.outputs[0], axes=[rank - 2 + side]))
