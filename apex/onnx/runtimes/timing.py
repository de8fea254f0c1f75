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


def seconds_in_turns(provider: Provider, paths: Sequence[Path], feeds: Arrays) -> list[float] | None:
    """The median time of each file, after a run to warm it up. None if the provider cannot run them all."""
    times: list[list[float]] = [[] for _ in paths]
    with contextlib.suppress(ProviderError), contextlib.ExitStack() as sessions:
        runs = [sessions.enter_context(provider.open_file(path)) for path in paths]
        while len(times[0]) < 2 or (
            len(times[0]) <= _MOST_ROUNDS and sum(sum(own[1:]) for own in times) < _SECONDS
        ):
            for run, own in zip(runs, times, strict=True):
                start = time.perf_counter()
                run(feeds)
                own.append(time.perf_counter() - start)
        return [statistics.median(own[1:]) for own in times]
    return None
