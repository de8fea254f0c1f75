"""Drop the stack traces and scopes that torch's exporters note on every node.

They can outweigh the weights of a small model. All other metadata stays.
"""

import re

import onnx_ir as ir

from apex.onnx.graph import values_of

_KEY = re.compile(r"pkg\.(torch|onnxscript)\.|namespace$")
_FRAME = re.compile(r'\.py\(\d+\)|\.py", line \d+')


def drop_traces(model: ir.Model) -> None:
    edges = {*model.graph.inputs, *model.graph.outputs}
    items: list[ir.Graph | ir.Node | ir.Value] = [*model.graphs(), *model.graph.all_nodes()]
    items += (value for value in values_of(model) if value not in edges)
    for item in items:
        for key in list(filter(_KEY.match, item.metadata_props)):
            del item.metadata_props[key]
        if _FRAME.search(item.doc_string or ""):
            item.doc_string = None
