"""Give every node and value a name of its own."""

from collections.abc import Sequence

import onnx_ir as ir

from apex.onnx.graph import fresh_name, name_of, values_of


def name_uniquely(model: ir.Model) -> None:
    """Across subgraphs too, which onnx_ir's own pass allows to share names."""
    values, nodes = values_of(model), list(model.graph.all_nodes())
    groups: list[Sequence[ir.Value | ir.Node]] = [values, nodes]
    for items in groups:
        taken, seen = {name_of(item) for item in items} | {""}, {""}
        for index, item in enumerate(items):
            if name_of(item) in seen:
                item.name = fresh_name(item.name or f"{nodes[index].op_type}_{index}", taken)
            seen.add(name_of(item))
