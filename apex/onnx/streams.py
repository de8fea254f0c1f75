"""Run a model for many steps on its own state, with the other inputs taken from the samples."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from apex.onnx.arrays import Arrays, is_float, peak_of
from apex.onnx.job import Case
from apex.onnx.runtimes.emulator import RunError
from apex.onnx.runtimes.sessions import Run
from apex.onnx.states import State

_BUDGET = 2_000_000_000  # elements that one stream may read
_FEWEST_STEPS, _MANY_STEPS, _MOST_STEPS = 8, 256, 4096
_CACHE_SHARE = 8  # of those steps. A cache is only copied, so its errors do not add up.
_CHECKPOINTS = 32
_MEAN_HOLD = 8  # steps for which one sample's inputs stay
_NUDGE = 1e-3
_EXPLOSION = 1e4


@dataclass(frozen=True)
class Stream:
    """The fp32 graph's stream. Its checkpoints are by step."""

    states: Sequence[State]
    samples: Sequence[Arrays]
    checkpoints: dict[int, Case]
    growing: frozenset[str]  # the states that get larger and larger
    is_slow: bool  # a state still remembers a nudge after many steps

    def replay(self, run: Run) -> Iterator[tuple[Case, Arrays]]:
        """Each checkpoint, with what `run` gives there from its own state."""
        steps = itertools.islice(_steps(run, self.states, self.samples), max(self.checkpoints) + 1)
        return (
            (self.checkpoints[n], outputs) for n, (_, outputs) in enumerate(steps) if n in self.checkpoints
        )


def record(run: Run, states: Sequence[State], cases: Sequence[Case], work: float) -> Stream | None:
    """`work` is what one step reads. None if the states do not behave as such."""
    caches = [state for state in states if state.axis is not None]
    first = max(cases, key=lambda case: sum(case.feeds[state.input].size for state in caches)).feeds
    own = {state.input for state in states}
    samples = [first] + [
        case.feeds
        for case in cases
        if case.feeds is not first
        and (caches or all(np.shape(x) == np.shape(first[k]) for k, x in case.feeds.items() if k not in own))
    ]
    is_recurrent = len(caches) < len(states)
    most = max(int(min(_BUDGET / work, _MOST_STEPS) / (1 if is_recurrent else _CACHE_SHARE)), _FEWEST_STEPS)
    count = _telling_length(run, states, samples, most) if is_recurrent else most
    wanted = {*np.linspace(0, count - 1, _CHECKPOINTS).astype(int).tolist()}
    checkpoints = {}
    try:
        for number, (feeds, outputs) in zip(range(count), _steps(run, states, samples), strict=False):
            if number in wanted and number:
                label = f"step {number + 1:,} of a stream in which {states[0].output!r} is fed back"
                checkpoints[number] = Case(label, feeds, outputs, is_real=False)
    except RunError:  # such as at the end of a table of positions
        pass
    if not checkpoints:
        return None
    peaks = [[peak_of((c.expected or {})[state.output]) for c in checkpoints.values()] for state in states]
    growing = (
        s.input for s, p in zip(states, peaks, strict=True) if p[-1] > 1.25 * max(p[: len(p) // 2 + 1])
    )
    return Stream(
        states, samples, checkpoints, frozenset(growing), is_recurrent and count == most >= _MANY_STEPS
    )


def _telling_length(run: Run, states: Sequence[State], samples: Sequence[Arrays], most: int) -> int:
    """A twin of the stream is nudged once. If it forgets that, a few times as many steps show all there is.
    If it magnifies that, the stream is chaotic from there on, and not even fp32 follows it."""
    names = [state.output for state in states if state.axis is None]
    twins = zip(_steps(run, states, samples), _steps(run, states, samples, _NUDGE), strict=True)
    calm, start = 0, max(peak_of(sample[state.input]) for sample in samples for state in states)
    largest_trace = 0.0
    try:
        for number, ((_, plain), (_, nudged)) in zip(range(1, most), twins, strict=False):
            peak = max(peak_of(plain[name]) for name in names)
            start = max(start, peak) if number < _FEWEST_STEPS else start
            if not all(np.isfinite(plain[name]).all() for name in names) or peak > _EXPLOSION * start:
                return 0
            gap = max(peak_of(plain[name] - nudged[name]) / (peak_of(plain[name]) or 1) for name in names)
            if gap > 100 * _NUDGE:
                return calm // 2
            # Not beside the state's size: one that grows would seem to forget.
            trace = max(peak_of(plain[name] - nudged[name]) for name in names)
            largest_trace = max(largest_trace, trace)
            if number >= _FEWEST_STEPS and trace <= largest_trace / 100:
                return min(8 * number, most)
            calm = number if gap < 10 * _NUDGE else calm
    except RunError:
        return calm
    return most


def _steps(
    run: Run, states: Sequence[State], samples: Sequence[Arrays], nudge: float = 0.0
) -> Iterator[tuple[Arrays, Arrays]]:
    """The inputs and the outputs of each step, without end."""
    random, feeds = np.random.default_rng(0), samples[0]
    cache = next((state for state in states if state.axis is not None), None)
    while True:
        yield feeds, (outputs := run(feeds))
        # A new token on each step, or a signal that stays for a while.
        changes = cache or random.random() * _MEAN_HOLD < 1
        other = samples[int(random.integers(len(samples)))] if changes else feeds
        following = {
            name: other[name] if np.shape(other[name]) == np.shape(x) else x for name, x in feeds.items()
        }
        if cache and cache.axis is not None:
            past, total = feeds[cache.input].shape[cache.axis], outputs[cache.output].shape[cache.axis]
            following |= _advanced(feeds, past, total)
        feeds = following | {state.input: outputs[state.output] for state in states}
        if nudge:
            noise = np.random.default_rng(1)
            for name in (state.input for state in states):
                x = feeds[name]
                feeds[name] = np.asarray(x + nudge * peak_of(x) * noise.choice([-1, 1], x.shape), x.dtype)
            nudge = 0.0


def _advanced(feeds: Arrays, past: int, total: int) -> Arrays:
    """The inputs that keep step with a cache: its mask gets longer, and positions and lengths count on."""
    found = {}
    for name, x in feeds.items():
        if not isinstance(x, np.ndarray) or x.dtype.kind not in "fiub" or not x.size:
            continue
        is_mask = x.max() <= 1 and len(np.unique(x)) <= 2 and (x.max() == 1 or x.size > 1 or is_float(x))
        if is_mask and x.ndim and x.shape[-1] == total:
            found[name] = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, total - past)], constant_values=x.max())
        elif x.dtype.kind in "iu" and x.max() in (past, total - 1, total):
            found[name] = np.asarray(x + (total - past), x.dtype)
    return found
