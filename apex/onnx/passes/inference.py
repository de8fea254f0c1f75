"""Give values their types and shapes, as far as ONNX's inference reaches."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from apex.onnx.graph import op_of


def infer_types(model: ir.Model) -> None:
    # Inference would rename the dynamic axes that the author has named.
    shapes = [(value, value.shape) for value in model.graph.outputs if value.shape is not None]
    maps = [node for node in model.graph if op_of(node) == "ai.onnx.ml::ZipMap"]
    for node in maps:
        node.op_type = "Hidden"  # onnx_ir could not read back the type that inference gives it
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for node in maps:
        node.op_type = "ZipMap"
    for value, shape in shapes:
        value.shape = shape
