"""Remove each Cast that changes nothing, or that repeats another. Values must have their types."""

import onnx_ir as ir

from apex.onnx.graph import inputs_of, op_of


def simplify_casts(model: ir.Model) -> None:
    for graph in model.graphs():
        casts: dict[tuple[object, ...], ir.Value] = {}
        for node in graph:
            if op_of(node) not in ("Cast", "CastLike") or not (dtype := node.outputs[0].dtype):
                continue
            source, result = inputs_of(node)[0], node.outputs[0]
            if node.op_type == "CastLike":
                node.op_type = "Cast"
                node.resize_inputs(1)
                node.attributes["to"] = ir.AttrInt64("to", dtype)
            settings = sorted((name, attr.value) for name, attr in node.attributes.items())
            same = source if source.dtype == dtype else casts.setdefault((source, *settings), result)
            if same is not result and not result.is_graph_output():
                result.replace_all_uses_with(same)
                graph.remove(node, safe=True)
            elif same is not result:
                node.op_type = "Identity"
                node.attributes.clear()
                node.replace_input_with(0, same)
