"""onnxruntime's CPU provider as a calculator: it runs exactly the nodes that it is given."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from apex.onnx.arrays import Arrays
from apex.onnx.graph import FLOAT, HALF_TYPES

CPU = "CPUExecutionProvider"

Run = Callable[[Arrays], Arrays]


def quiet_options() -> onnxruntime.SessionOptions:
    """Several sessions are alive at once: they must not each keep their threads spinning."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def runner(session: onnxruntime.InferenceSession) -> Run:
    """fp16 inputs and outputs come and go as fp32 arrays."""
    narrow = [value.name for value in session.get_inputs() if value.type == "tensor(float16)"]
    names = [value.name for value in session.get_outputs()]

    def run(feeds: Arrays) -> Arrays:
        results = session.run(None, feeds | {name: cast(feeds[name], ir.DataType.FLOAT16) for name in narrow})
        return dict(zip(names, map(widened, results), strict=True))

    return run


def plain_session(model: onnx.ModelProto | Path, *, threaded: bool) -> onnxruntime.InferenceSession:
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    _share_one_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.intra_op_num_threads = 0 if threaded else 1
    given = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(given, options, [CPU], enable_fallback=0)


def plain_outputs(path: Path, feeds: Arrays) -> Arrays | None:
    """What a file gives as it stands, or None if the CPU provider cannot run it."""
    try:
        return runner(plain_session(path, threaded=True))(feeds)
    except Exception:
        return None


@functools.cache
def _share_one_arena() -> None:
    """Fresh pages for each large result would take as long as the arithmetic."""
    kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    growth = onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1})  # by what is asked for, not by doubling
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), growth)


def release_memory() -> None:
    """Give back what the plain sessions' arena holds and does not use."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    _caster(FLOAT, ir.DataType.FLOAT16).run(None, {"x": np.zeros(1, np.float32)}, options)


def cast(array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    """Between fp32 and 16 bits. For fp16, onnxruntime is many times faster than numpy."""
    source = ir.DataType.from_numpy(array.dtype)
    if {source, dtype} == {FLOAT, ir.DataType.FLOAT16}:
        return _caster(source, dtype).run(None, {"x": array})[0]
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype.numpy(), copy=False)


def widened(item: Any) -> Any:
    if isinstance(item, list):
        return [widened(part) for part in item]
    is_half = isinstance(item, np.ndarray) and item.dtype in [dtype.numpy() for dtype in HALF_TYPES]
    return cast(item, FLOAT) if is_half else item


@functools.cache
def _caster(source: ir.DataType, target: ir.DataType) -> onnxruntime.InferenceSession:
    x, y = ir.val("x", source), ir.val("y", target)
    node = ir.node("Cast", [x], {"to": target}, outputs=[y])
    graph = ir.Graph([x], [y], nodes=[node], opset_imports={"": 13}, name="cast")
    return plain_session(ir.to_proto(ir.Model(graph, ir_version=7)), threaded=False)
