"""Round to and widen from 16 bits, many times faster than numpy does for fp16."""

import functools
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from apex.amp.export.onnx.graph.sessions import plain_session
from apex.amp.export.onnx.graph.values import FLOAT

# Small enough to stay in the processor's cache between the two casts.
_CHUNK = 1 << 16


def cast(array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    result = np.empty(array.shape, dtype.numpy())
    _map_chunks(_caster(ir.DataType.from_numpy(array.dtype), dtype), array, result)
    return result


def round_in_place(array: np.ndarray, dtype: ir.DataType) -> None:
    """Replace each value of a contiguous fp32 array by the nearest that `dtype` holds."""
    down, up = _caster(FLOAT, dtype), _caster(dtype, FLOAT)
    _map_chunks(lambda chunk: up(down(chunk)), array, array)


def _map_chunks(function: Callable[[np.ndarray], np.ndarray], source: np.ndarray, target: np.ndarray) -> None:
    source, target = source.reshape(-1), target.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, source.size, _CHUNK):
            target[start : start + _CHUNK] = function(source[start : start + _CHUNK])


@functools.cache
def _caster(source: ir.DataType, target: ir.DataType) -> Callable[[np.ndarray], np.ndarray]:
    if ir.DataType.BFLOAT16 in (source, target):  # onnxruntime cannot hand these to numpy
        return lambda chunk: chunk.astype(target.numpy())
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Cast", ["x"], ["y"], to=int(target))],
        "cast",
        [onnx.helper.make_tensor_value_info("x", source, None)],
        [onnx.helper.make_tensor_value_info("y", target, None)],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 13)], ir_version=7)
    session = plain_session(model, threaded=False)
    return lambda chunk: session.run(None, {"x": chunk})[0]
