"""onnxruntime's providers by name, and sessions that say so when they do not run what they were given."""

import contextlib
import functools
import glob
import importlib
import json
import pkgutil
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveUnusedNodesPass

from apex.onnx import files
from apex.onnx.arrays import Arrays
from apex.onnx.graph import HALF_TYPES, name_of, values_of
from apex.onnx.job import Case, VerificationError
from apex.onnx.passes.draws import fix_draws
from apex.onnx.runtimes.sessions import CPU, Run, quiet_options, release_memory, runner

_SUFFIX = "ExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_PLUGIN = "onnxruntime_ep_"
_HOW_TO_GET = {
    "webgpu": "pip install onnxruntime-ep-webgpu; on Linux it needs a Vulkan driver (see docs/onnx.md)",
    "cuda": "pip install onnxruntime-gpu in place of onnxruntime; it needs an NVIDIA GPU, CUDA and cuDNN",
    "tensorrt": "pip install onnxruntime-gpu in place of onnxruntime; it needs an NVIDIA GPU and TensorRT",
    "dml": "pip install onnxruntime-directml in place of onnxruntime",
    "openvino": "pip install onnxruntime-openvino in place of onnxruntime",
}
_MOST_KEPT_BYTES = 1 << 28
_COPIES = {"Cast", "MemcpyFromHost", "MemcpyToHost"}
_PRODUCT = """
<ir_version: 8, opset_import: ["": 17]>
square (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }
"""

Placement = list[tuple[str, str, str]]  # for each node: its provider, name and operator


class ProviderError(RuntimeError):
    """A provider cannot load or run a model. `culprits` are the operators or nodes that it names."""

    def __init__(self, message: str, culprits: Collection[str]) -> None:
        super().__init__(message)
        self.culprits = culprits


class Provider:
    """Runs whole models with onnxruntime's default options, as a user would. Its files go under `folder`."""

    def __init__(self, name: str, settings: Mapping[str, str], folder: Path | None = None) -> None:
        onnxruntime.set_default_logger_severity(4)
        self._settings, self._folder, self._short = dict(settings), folder, _shortened(name)
        if self._short == "cuda" or "tensorrt" in self._short:
            onnxruntime.preload_dlls()  # the libraries that pip has installed are on no search path
        plugin = _plugins().get(self._short) if self._short != "cpu" else None
        names = [*onnxruntime.get_all_providers(), *onnxruntime.get_available_providers()]
        known = {_shortened(full): full for full in names} | (
            {self._short: plugin.get_ep_name()} if plugin else {}
        )
        if self._short not in known:
            listed = ", ".join(sorted({*known, *_plugins()}))
            raise ValueError(f"There is no provider {name!r}. onnxruntime knows {listed}.")
        self.name = known[self._short]
        self._devices = self._devices_of(plugin) if plugin else []
        if not self._devices and self.name not in onnxruntime.get_available_providers():
            raise self._missing("is not available")
        # While a session lives, a GPU's provider keeps its compiled kernels. This one maps no file.
        self._keeper = self._start() if self.name != CPU or settings else None
        self._loaded_bytes = 0

    def can_run(self, model: ir.Model, cases: Sequence[Case]) -> bool:
        try:
            with self.open(model.clone()) as run:
                for case in cases:
                    run(case.feeds)
        except ProviderError:
            return False
        return True

    @contextlib.contextmanager
    def open(self, model: ir.Model, watch: Collection[str] = ()) -> Iterator[Run]:
        """Also gives the values of the main graph that `watch` names. It uses `model` up."""
        wanted = (value for value in values_of(model) if value.name in watch and value.graph is model.graph)
        model.graph.outputs.extend([value for value in wanted if not value.is_graph_output()])
        fix_draws(model)
        RemoveUnusedNodesPass()(model)
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            files.save(model, path := Path(folder, "trial.onnx"), external_data=True)
            with self.open_file(path, model) as run:
                yield run

    @contextlib.contextmanager
    def open_file(self, path: Path, model: ir.Model | None = None) -> Iterator[Run]:
        """Given the file's `model`, it makes sure that the provider itself runs that.

        The session ends with the block, since Windows cannot delete a file that is still mapped.
        """
        release_memory()
        self._make_room(path)
        held: list[Run] = []
        unplaced = [] if model is None or self.name == CPU else [model]

        def run(feeds: Arrays) -> Arrays:
            while unplaced:
                self._require_on_device(self._traced(path, feeds), unplaced.pop())
            return _attempt(lambda: held[0](feeds))

        session = _attempt(lambda: self._session(path))
        try:
            if self.name not in session.get_providers():
                raise self._missing("did not start, and the session fell back to the CPU")
            if unplaced and hasattr(session, "get_provider_graph_assignment_info"):
                self._require_on_device(_assigned(session), unplaced.pop())
            held.append(runner(session))
            yield run
        finally:
            held.clear()
            session = None

    def _make_room(self, path: Path) -> None:
        """WebGPU also keeps the weights of each session that has ended, until the last one ends."""
        if self._keeper and self._loaded_bytes > _MOST_KEPT_BYTES:
            self._keeper, self._loaded_bytes = None, 0
            self._keeper = self._start()
        with_data = path.parent.glob(f"{glob.escape(path.name)}*")
        self._loaded_bytes += sum(file.stat().st_size for file in with_data)

    def _devices_of(self, plugin: Any) -> list[Any]:
        """Providers that are packages of their own, as WebGPU is, have to be registered."""
        try:
            if not any(device.ep_name == self.name for device in onnxruntime.get_ep_devices()):
                _register(plugin)
        except Exception as error:
            raise self._missing(f"does not load from {plugin.get_library_path()} ({_gist(error)})") from None
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == self.name]

    def _start(self) -> onnxruntime.InferenceSession:
        try:
            session = self._session(onnx.parser.parse_model(_PRODUCT).SerializeToString())
            session.run(None, {"x": np.ones((8, 8), np.float32)})
        except Exception as error:
            how = f"does not start ({_gist(error)})"
        else:
            if self.name in session.get_providers():
                return session
            how = "did not start, and the session fell back to the CPU"
        raise self._missing(how + (f" with the options {self._settings}" if self._settings else ""))

    def _session(self, model: Path | bytes, profile: Path | None = None) -> onnxruntime.InferenceSession:
        options = quiet_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        if self._devices:
            options.add_provider_for_devices(self._devices[:1], self._settings)
        # TensorRT leaves what it lacks to CUDA.
        chain = [(self.name, self._settings), *([(_CUDA, {})] if self._short == "tensorrt" else [])]
        return onnxruntime.InferenceSession(
            model, options, None if self._devices else chain, enable_fallback=0
        )

    def _traced(self, path: Path, feeds: Arrays) -> Placement:
        """Before onnxruntime 1.24, only the profile of a run says where the nodes are."""

        def events(folder: str) -> list[dict[str, Any]]:
            session = self._session(path, Path(folder, "profile"))
            runner(session)(feeds)
            return json.loads(Path(session.end_profiling()).read_bytes())

        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            found = [
                event for event in _attempt(lambda: events(folder)) if "provider" in event.get("args", ())
            ]
        return [
            (e["args"]["provider"], e["name"].removesuffix("_kernel_time"), e["args"]["op_name"])
            for e in found
        ]

    def _require_on_device(self, placed: Placement, model: ir.Model) -> None:
        computing = (node for node in model.graph if node.op_type != "Cast")
        halves = {name_of(node) for node in computing if any(v.dtype in HALF_TYPES for v in node.outputs)}
        if on_cpu := halves.intersection(name for owner, name, _ in placed if owner == CPU):
            raise ProviderError(f"it leaves {min(on_cpu)!r} to the CPU", on_cpu)
        elsewhere = {op for owner, _, op in placed if owner != self.name} - _COPIES
        if elsewhere and all(owner != self.name or op in _COPIES for owner, _, op in placed):
            raise VerificationError(
                f"{self.name} runs none of this model: {', '.join(sorted(elsewhere))} would fall back to the "
                "CPU. Name another provider, or none."
            )

    def _missing(self, how: str) -> VerificationError:
        remedy = _HOW_TO_GET.get(self._short, "install a build of onnxruntime, or a plugin, that has it")
        return VerificationError(f"The provider {self._short!r} {how}. To get it: {remedy}.")


def _shortened(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower()).removesuffix(_SUFFIX.lower())


def _plugins() -> dict[str, Any]:
    """The installed plugins' modules, by their own names and by their providers', which may differ."""
    found: dict[str, Any] = {}
    for name in (module.name for module in pkgutil.iter_modules() if module.name.startswith(_PLUGIN)):
        with contextlib.suppress(AttributeError, ImportError):
            plugin = importlib.import_module(name)
            found |= dict.fromkeys(
                map(_shortened, (name.removeprefix(_PLUGIN), plugin.get_ep_name())), plugin
            )
    return found


@functools.cache
def _register(plugin: Any) -> None:
    onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())


def _assigned(session: onnxruntime.InferenceSession) -> Placement:
    parts = session.get_provider_graph_assignment_info()
    return [(part.ep_name, node.name, node.op_type) for part in parts for node in part.get_nodes()]


def _attempt(action: Any) -> Any:
    try:
        return action()
    except Exception as error:
        failure = _failure(error)
    raise failure  # outside the handler, whose traceback would keep the session alive


def _gist(error: Exception) -> str:
    return " ".join(str(error).split()).rpartition(" : ")[2][:500]


def _failure(error: Exception) -> ProviderError:
    named = re.findall(
        r"while running (\w+) node|implementation for (\w+)\(|of operator \((\w+)\)|Op \((\w+)\)", str(error)
    )
    return ProviderError(_gist(error), {op for groups in named for op in groups if op})
