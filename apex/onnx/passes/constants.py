"""Make every constant an initializer of the main graph."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from apex.onnx.graph import give_own_node, name_of, op_of


def lift_constants(model: ir.Model) -> None:
    for graph in model.graphs():
        for index, value in enumerate(graph.outputs):
            producer = value.producer()
            if value.is_initializer() or (producer is not None and op_of(producer) == "Constant"):
                name, value.name = name_of(value), f"{value.name}_value"
                give_own_node(graph, index, name)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
