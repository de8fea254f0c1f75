"""Stand-ins for the parts of `torch.cuda` and `torch._C` that the CPU-only build leaves out."""

import contextlib
import ctypes
import sys
import types
import weakref

import torch

DEVICES = 2  # kDevices in device.h
MEMORY = 16 << 30
native: ctypes.CDLL
_kernels = torch.library.Library("aten", "IMPL")


def _index(device=None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _cuda(device=None) -> torch.device:
    return torch.device("cuda", _index(device))


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    earlier = _index()
    torch.accelerator.set_device_index(index)
    return earlier


def _properties(device=None):
    return types.SimpleNamespace(
        name="cuda_sim", major=8, minor=0, total_memory=MEMORY, multi_processor_count=8, warp_size=32
    )


def _limit_memory(fraction, device=None):
    native.limit_memory(_index(device), ctypes.c_int64(int(fraction * MEMORY)))


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, _cuda(device), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda")


def _stream(device=None, *, default=False):
    current = torch.accelerator.current_stream(_index(device))
    stream_id = 0 if default else current.stream_id
    return Stream(stream_id=stream_id, device_index=current.device_index, device_type=current.device_type)


class CUDAGraph:
    def capture_begin(self, *_, **__):
        self._id = native.begin_capture()
        self.reset = weakref.finalize(self, native.free_graph, self._id)

    def capture_end(self):
        native.end_capture()

    def replay(self):
        torch.ops.cuda_sim.replay(self._id)

    def pool(self):
        return None


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, **_):
    with stream or Stream():
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()


def _new_storage(cls, *args, device=None, **options):
    """For `torch.load` and `copy.deepcopy`. The constructor knows only the devices that were compiled in."""
    if device is None or torch.device(device).type != "cuda":
        options |= {} if device is None else {"device": device}
        return torch._C.StorageBase.__new__(cls, *args, **options)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size):
    """For FSDP, which frees its gathered weights in this way."""
    if not storage.is_cuda:
        return torch._C.StorageBase.resize_(storage, size)
    native.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
    return storage


def _scatter(tensor, devices, chunk_sizes, dim, streams):
    chunks = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return [
        chunk.to(_cuda(device), non_blocking=True) for chunk, device in zip(chunks, devices, strict=False)
    ]


def _gather(tensors, dim, destination):
    device = "cpu" if destination == -1 else _cuda(destination)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _broadcast(tensor, devices):
    return [tensor.to(_cuda(device)) for device in devices]


def _broadcast_coalesced(tensors, devices, buffer_size):
    return [[tensor.to(_cuda(device)) for tensor in tensors] for device in devices]


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (reset, update, new), (h_reset, h_update, h_new) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    new = (new + (reset + h_reset).sigmoid() * h_new).tanh()
    return new + (update + h_update).sigmoid() * (hidden - new), input_gates


def _as_native(function):
    """It stands in for C++, which no function mode sees."""

    def call(*args):
        with torch._C.DisableTorchFunction():
            return function(*args)

    return call


def _cuda_attributes():
    return {
        "_initialized": True,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),  # dynamo wants two functions
        "is_available": lambda: True,
        "device_count": lambda: DEVICES,
        "current_device": lambda: _index(),
        "set_device": lambda device: torch.accelerator.set_device_index(_index(device)),
        "synchronize": lambda device=None: torch.accelerator.synchronize(_index(device)),
        "get_device_properties": _properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "default_generators": tuple(torch.ops.cuda_sim.default_generator(index) for index in range(DEVICES)),
        "empty_cache": lambda: None,
        "memory_allocated": lambda device=None: native.live_bytes(_index(device)),
        "max_memory_allocated": lambda device=None: native.peak_bytes(_index(device)),
        "reset_peak_memory_stats": lambda device=None: native.reset_peak(_index(device)),
        "set_per_process_memory_fraction": _limit_memory,
        "Stream": Stream,
        "Event": Event,
        "current_stream": _stream,
        "default_stream": lambda device=None: _stream(device, default=True),
        "set_stream": torch.accelerator.set_stream,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "graph_pool_handle": lambda: None,
        "is_current_stream_capturing": lambda: bool(native.is_capturing()),
    }


def install(library: ctypes.CDLL) -> None:
    global native
    native = library
    torch.cuda._initialized = True
    # torch.cuda's submodules have imported these names from it, and it from them.
    modules = [module for name, module in sys.modules.items() if f"{name}.".startswith("torch.cuda.")]
    for name, value in _cuda_attributes().items():
        for module in modules:
            if name in vars(module):
                setattr(module, name, value)
    for function in (_scatter, _gather, _broadcast, _broadcast_coalesced):
        setattr(torch._C, function.__name__, _as_native(function))
    torch._C._cuda_get_sync_debug_mode = lambda: native.get_sync_debug_mode()  # dynamo hashes these
    torch._C._cuda_set_sync_debug_mode = lambda mode: native.set_sync_debug_mode(mode)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage
    torch.cuda.nccl.is_available = lambda tensors: False
    # Recurrent layers on CUDA call fused cells that have no CPU kernel.
    _kernels.impl("_thnn_fused_lstm_cell", _as_native(_lstm_cell), "CompositeImplicitAutograd")
    _kernels.impl("_thnn_fused_gru_cell", _as_native(_gru_cell), "CompositeImplicitAutograd")
