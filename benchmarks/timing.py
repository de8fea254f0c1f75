"""Interleaved timing, so that drift in the machine hits every contender alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 21, warmup: int = 2, device: str = "cpu"
) -> dict[str, float]:
    """Call the contenders in turn, `rounds` times, and return each one's median time."""
    finish = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warmup + rounds):
        for name, run in contenders.items():
            finish()
            start = time.perf_counter()
            run()
            finish()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples[warmup:]) for name, samples in times.items()}
