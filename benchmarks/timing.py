"""Interleaved timing, so that drift in the machine hits every contender alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Run = Callable[[], object]


def size_factor(device: str) -> int:
    """How many times larger than on the CPU a problem has to be to fill the device: 8 on an H100."""
    if not device.startswith("cuda"):
        return 1
    return max(1, round(torch.cuda.get_device_properties(device).total_memory / (10 * 2**30)))


def median_seconds(
    contenders: Mapping[str, Run],
    *,
    rounds: int = 21,
    warmup: int = 2,
    device: str = "cpu",
    back_to_back: bool = False,
) -> dict[str, float]:
    """Call the contenders in turn, `rounds` times, and return each one's median time.

    A GPU is idle when each call starts, so the host's time counts. With `back_to_back` it may still be
    working on the call before, which hides the time that the host takes to issue this one.
    """
    timed = _between_events if device.startswith("cuda") else _by_the_clock
    readings: dict[str, list[Callable[[], float]]] = {name: [] for name in contenders}
    for _ in range(warmup + rounds):
        for name, run in contenders.items():
            if timed is _between_events and not back_to_back:
                torch.cuda.synchronize()
            readings[name].append(timed(run))
    return {name: statistics.median(read() for read in taken[warmup:]) for name, taken in readings.items()}


def _by_the_clock(run: Run) -> Callable[[], float]:
    start = time.perf_counter()
    run()
    seconds = time.perf_counter() - start
    return lambda: seconds


def _between_events(run: Run) -> Callable[[], float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()

    def read() -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return read
