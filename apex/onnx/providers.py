"""onnxruntime: its providers by name, and sessions that say so when they do not run what they were given."""

import functools
import importlib
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from apex.onnx import files
from apex.onnx.graph import FLOAT, HALF_TYPES, name_of, values_of
from apex.onnx.job import Arrays, Case, VerificationError

CPU = "CPUExecutionProvider"
_SUFFIX = "ExecutionProvider"
_HOW_TO_GET = {
    "webgpu": "pip install onnxruntime-ep-webgpu; on Linux it needs a Vulkan driver (see docs/onnx.md)",
    "cuda": "pip install onnxruntime-gpu in place of onnxruntime; it needs an NVIDIA GPU, CUDA and cuDNN",
    "tensorrt": "pip install onnxruntime-gpu in place of onnxruntime; it needs an NVIDIA GPU and TensorRT",
    "dml": "pip install onnxruntime-directml in place of onnxruntime",
    "openvino": "pip install onnxruntime-openvino in place of onnxruntime",
}
_COPIES = {"Cast", "MemcpyFromHost", "MemcpyToHost"}
_PRODUCT = """
<ir_version: 8, opset_import: ["": 17]>
square (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }
"""

Run = Callable[[Arrays], Arrays]


class ProviderError(RuntimeError):
    """A provider cannot load or run a model. `culprits` are the operators or nodes that it names."""

    def __init__(self, message: str, culprits: Collection[str]) -> None:
        super().__init__(message)
        self.culprits = culprits


class Provider:
    """Runs whole models with onnxruntime's default options, as a user would."""

    def __init__(self, name: str, folder: Path) -> None:
        onnxruntime.set_default_logger_severity(4)
        self._folder = folder
        self._short = name.lower().removesuffix(_SUFFIX.lower())
        self._devices = _plugin_devices(self._short)
        known = {
            full.removesuffix(_SUFFIX).lower(): full
            for full in (*onnxruntime.get_all_providers(), *onnxruntime.get_available_providers())
        }
        if self._short not in known:
            raise ValueError(f"There is no provider {name!r}. onnxruntime knows {', '.join(sorted(known))}.")
        self.name = known[self._short]
        self._latest: onnxruntime.InferenceSession | None = None
        if not self._devices and self.name not in onnxruntime.get_available_providers():
            raise self._missing("is not available")

    def require_working(self) -> None:
        path = self._folder / "product.onnx"
        onnx.save(onnx.parser.parse_model(_PRODUCT), path)
        try:
            self.open_file(path, ir.load(path))({"x": np.ones((8, 8), np.float32)})
        except ProviderError as error:
            raise self._missing(f"does not start ({error})") from None

    def can_run(self, model: ir.Model, cases: Sequence[Case]) -> bool:
        try:
            run = self.open(model.clone())
            for case in cases:
                run(case.feeds)
        except ProviderError:
            return False
        return True

    def open(self, model: ir.Model, watch: Collection[str] = ()) -> Run:
        """Also gives the values of the main graph that `watch` names. It may change `model`."""
        wanted = (value for value in values_of(model) if value.name in watch and value.graph is model.graph)
        model.graph.outputs.extend([value for value in wanted if not value.is_graph_output()])
        files.save(model, self._folder / "trial.onnx", external_data=True)
        return self.open_file(self._folder / "trial.onnx", model)

    def open_file(self, path: Path, model: ir.Model) -> Run:
        """16-bit inputs and outputs come and go as fp32 arrays."""
        _release_memory()
        try:
            session = self._session(path)
        except Exception as error:
            raise _failure(error) from None
        if self.name != CPU:
            self._latest = session  # while it lives, a GPU's provider keeps the kernels that it has compiled
            self._require_on_device(session, model)
        tensors = (value for value in model.graph.inputs if isinstance(value.type, ir.TensorType))
        narrow = {name_of(value): value.dtype for value in tensors if value.dtype in HALF_TYPES}
        names = [output.name for output in session.get_outputs()]

        def run(feeds: Arrays) -> Arrays:
            feeds = feeds | {name: cast(feeds[name], dtype) for name, dtype in narrow.items()}
            try:
                results = session.run(None, feeds)
            except Exception as error:
                raise _failure(error) from None
            return {name: widened(result) for name, result in zip(names, results, strict=True)}

        return run

    def _session(self, path: Path) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self._devices:
            options.add_provider_for_devices(self._devices[:1], {})
        # TensorRT leaves what it lacks to CUDA.
        chain = [self.name, "CUDAExecutionProvider"] if self._short == "tensorrt" else [self.name]
        return onnxruntime.InferenceSession(
            path, options, None if self._devices else chain, enable_fallback=0
        )

    def _require_on_device(self, session: onnxruntime.InferenceSession, model: ir.Model) -> None:
        if self.name not in session.get_providers():
            raise self._missing("did not start, and the session fell back to the CPU")
        parts = session.get_provider_graph_assignment_info()
        placed = [(part.ep_name, node) for part in parts for node in part.get_nodes()]
        computing = (node for node in model.graph if node.op_type != "Cast")
        halves = {name_of(node) for node in computing if any(v.dtype in HALF_TYPES for v in node.outputs)}
        if on_cpu := halves.intersection(node.name for owner, node in placed if owner == CPU):
            raise ProviderError(f"it leaves {min(on_cpu)!r} to the CPU", on_cpu)
        elsewhere = {node.op_type for owner, node in placed if owner != self.name} - _COPIES
        if elsewhere and all(owner != self.name or node.op_type in _COPIES for owner, node in placed):
            raise VerificationError(
                f"{self.name} runs none of this model: {', '.join(sorted(elsewhere))} would fall back to the "
                "CPU. Name another provider, or none."
            )

    def _missing(self, how: str) -> VerificationError:
        remedy = _HOW_TO_GET.get(self._short, "install a build of onnxruntime, or a plugin, that has it")
        return VerificationError(f"The provider {self._short!r} {how}. To get it: {remedy}.")


@functools.cache
def _plugin_devices(name: str) -> list[Any]:
    """Providers that are packages of their own, as WebGPU is, have to be registered."""
    try:
        plugin = importlib.import_module(f"onnxruntime_ep_{name}")
    except ImportError:
        return []
    if plugin.get_ep_name() not in onnxruntime.get_available_providers():
        onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]


def _failure(error: Exception) -> ProviderError:
    text = " ".join(str(error).split()).rpartition(" : ")[2]
    named = re.findall(
        r"while running (\w+) node|implementation for (\w+)\(|of operator \((\w+)\)|Op \((\w+)\)", str(error)
    )
    return ProviderError(text[:500], {op for groups in named for op in groups if op})


def plain_session(model: onnx.ModelProto | Path, *, threaded: bool) -> onnxruntime.InferenceSession:
    """A CPU session that runs exactly the nodes that it is given."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    _share_one_arena()
    # Dozens of sessions are alive at once: they must not each keep memory and spinning threads.
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.intra_op_num_threads = 0 if threaded else 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    given = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(given, options, [CPU], enable_fallback=0)


def plain_outputs(path: Path, feeds: Arrays) -> Arrays | None:
    """What a file gives as it stands, or None if the CPU provider cannot run it."""
    try:
        session = plain_session(path, threaded=True)
        narrow = [value.name for value in session.get_inputs() if value.type == "tensor(float16)"]
        results = session.run(None, feeds | {name: cast(feeds[name], ir.DataType.FLOAT16) for name in narrow})
    except Exception:
        return None
    return {value.name: widened(result) for value, result in zip(session.get_outputs(), results, strict=True)}


@functools.cache
def _share_one_arena() -> None:
    """Fresh pages for each large result would take as long as the arithmetic."""
    kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    growth = onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1})  # by what is asked for, not by doubling
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), growth)


def _release_memory() -> None:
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
