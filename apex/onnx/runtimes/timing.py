"""How fast files run on a provider. Nothing is chosen by it, since no timing can be repeated exactly."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from apex.onnx.arrays import Arrays
from apex.onnx.runtimes.providers import Provider, ProviderError

_MOST_ROUNDS = 25
_SECONDS = 0.5
_LARGE_BYTES = 200_000_000


def seconds_of(provider: Provider, paths: Sequence[Path], feeds: Arrays, size: int) -> list[float] | None:
    """The median time of each file. None if the provider cannot run them all. `size` is of the largest.

    Taking turns is fairer on a busy machine, but large files must not all be in memory at once.
    """
    groups = [paths] if size <= _LARGE_BYTES else [[path] for path in paths]
    try:
        return [seconds for group in groups for seconds in _in_turns(provider, group, feeds)]
    except ProviderError:
        return None


def _in_turns(provider: Provider, paths: Sequence[Path], feeds: Arrays) -> list[float]:
    """The first run of each only warms it up."""
    times: list[list[float]] = [[] for _ in paths]
    with contextlib.ExitStack() as sessions:
        runs = [sessions.enter_context(provider.open_file(path)) for path in paths]
        while len(times[0]) < 2 or (
            len(times[0]) <= _MOST_ROUNDS and sum(sum(own[1:]) for own in times) < _SECONDS
        ):
            for run, own in zip(runs, times, strict=True):
                start = time.perf_counter()
                run(feeds)
                own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]
