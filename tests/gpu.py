"""What a block of code costs on CUDA devices, real or simulated."""

import contextlib
import dataclasses
import warnings

import cuda_sim
import torch

SIMULATED = cuda_sim.native is not None
_SYNC_WARNING = "called a synchronizing CUDA operation"


@dataclasses.dataclass
class Cost:
    launches: int = 0  # kernels and copies. A card splits some ops, so compare with a peer's count.
    host_syncs: int = 0  # times that the host waited for a device, `torch.cuda.synchronize` aside
    peak_bytes: int = 0  # above what was allocated at the start, summed over the devices
    kept_bytes: int = 0  # the same, at the end
    sync_sites: list[str] = dataclasses.field(default_factory=list, compare=False)  # as "file:line"


@contextlib.contextmanager
def measure():
    """Yields a Cost that covers all threads, and is filled in when the block ends.

    Run the code once before: on a card, the first call also allocates the libraries' workspaces.
    """
    cost = Cost()
    with _memory(cost), _launches(cost), _host_syncs(cost):
        yield cost


@contextlib.contextmanager
def _memory(cost):
    devices = range(torch.cuda.device_count())
    torch.cuda.init()
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    before = sum(map(torch.cuda.memory_allocated, devices))
    yield
    cost.peak_bytes = sum(map(torch.cuda.max_memory_allocated, devices)) - before
    cost.kept_bytes = sum(map(torch.cuda.memory_allocated, devices)) - before


@contextlib.contextmanager
def _launches(cost):
    if SIMULATED:
        before = cuda_sim.native.launches()
        yield
        cost.launches = cuda_sim.native.launches() - before
    else:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield
        on_device = [event for event in profile.events() if event.device_type.name == "CUDA"]
        cost.launches = sum(not event.is_user_annotation for event in on_device)


@contextlib.contextmanager
def _host_syncs(cost):
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
    cost.sync_sites = [f"{w.filename}:{w.lineno}" for w in caught if _SYNC_WARNING in str(w.message)]
    cost.host_syncs = len(cost.sync_sites)
