"""What the kernels' benchmarks share: options, probes of bandwidth and memory, the table and the plots."""

import argparse
import gc
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from timing import Run, median_seconds, size_factor
from torch.profiler import ProfilerActivity, profile

from apex.kernels import backends

GROWTH = 10
PLOTTED_MULTIPLES = (1 / 64, 1 / 16, 1 / 4, 1, 4)

# A layer, the tensors that get a gradient, of which it takes the first, and its output's gradient.
Layer = tuple[Callable[..., torch.Tensor], list[torch.Tensor], torch.Tensor]


class Contest(NamedTuple):
    ours: Run
    peers: Mapping[str, Run]
    bytes_moved: int  # that the fused algorithm has to read and write
    prepare: Run = lambda: None  # runs before each call of `ours`, untimed
    compiled: Run | None = None  # `ours` under torch.compile


Contests = Mapping[str, Callable[[float], Contest]]  # each is made for a multiple of its base size


def parse_options(description: str | None, plots: bool = True) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help="cpu (default) or cuda")
    parser.add_argument("--rounds", type=int, default=15, help="timed calls of each contender")
    if plots:
        parser.add_argument(
            "--only", default="", metavar="TEXT", help="only the cases with this in their name"
        )
        parser.add_argument("--plot", type=Path, metavar="PNG", help="plot speed and memory against size")
    options = parser.parse_args()
    kernels = backends.backend(torch.device(options.device).type).description
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads, {kernels}")
    print(f"Sizes are {size_factor(options.device)} times those that this script names.\n")
    return options


def both_passes(layer: Callable[..., torch.Tensor], inputs: list[torch.Tensor], dy: torch.Tensor) -> Run:
    return lambda: torch.autograd.grad(layer(inputs[0]), inputs, dy)


def layer_contest(ours: Layer, peer: Layer, bytes_moved: int) -> Contest:
    def compiled(layer: Layer) -> Run:
        return both_passes(torch.compile(layer[0], fullgraph=True, dynamic=False), *layer[1:])

    torch.compiler.reset()
    peers = {"eager": both_passes(*peer), "inductor": compiled(peer)}
    return Contest(both_passes(*ours), peers, bytes_moved, compiled=compiled(ours))


def peak_bytes(run: Run, device: str) -> int:
    """The most that torch's allocator holds during the call, above what it held before."""
    gc.collect()
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(
        itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0)
    )


class Bench:
    """Negates 512 MB or more in place before each contender: that gives the bandwidth, and empties caches."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.device, self.rounds = options.device, options.rounds
        self.size = size_factor(self.device)
        self.memory = torch.ones(128_000_000 * self.size, device=self.device)
        self.bandwidths: list[float] = []

    def seconds(self, contest: Contest) -> dict[str, float]:
        runs = {**contest.peers, "apex": contest.ours} | (
            {"compiled": contest.compiled} if contest.compiled else {}
        )
        sequence = {"prepare": contest.prepare}
        for name, run in runs.items():
            sequence |= {f"probe before {name}": self.memory.neg_, name: run}
        seconds = median_seconds(sequence, rounds=self.rounds, device=self.device, back_to_back=True)
        self.bandwidths.append(2 * self.memory.nbytes / min(seconds[f"probe before {name}"] for name in runs))
        return {name: seconds[name] for name in runs}

    def megabytes(self, contest: Contest) -> dict[str, float]:
        contest.prepare()
        runs = {"apex": contest.ours, **contest.peers}
        return {name: peak_bytes(run, self.device) / 1e6 for name, run in runs.items()}


def report(contests: Contests, options: argparse.Namespace) -> None:
    chosen = {name: make for name, make in contests.items() if options.only in name}
    if options.plot:
        _plot(chosen, Bench(options), options.plot)
    elif chosen:
        _print_table(chosen, Bench(options))


def _print_table(contests: Contests, bench: Bench) -> None:
    print("| Case | Peers, ms | apex, ms | Fastest peer / apex | Share of bandwidth ", end="")
    print(f"| Peak MB, apex / that peer | Time at {GROWTH} times the size | Compiled, torch / apex |")
    print("|---" * 8 + "|")
    for name, make in contests.items():
        contest = make(bench.size)
        seconds, megabytes = bench.seconds(contest), bench.megabytes(contest)
        ours, fastest = seconds["apex"], min(contest.peers, key=seconds.__getitem__)
        share = contest.bytes_moved / ours / bench.bandwidths[-1]
        peers = ", ".join(f"{peer} {seconds[peer] * 1e3:.2f}" for peer in contest.peers)
        compiled = f"{seconds['inductor'] / seconds['compiled']:.2f}" if contest.compiled else ""
        del contest
        growth = bench.seconds(make(GROWTH * bench.size)._replace(peers={}, compiled=None))["apex"] / ours
        print(
            f"| {name} | {peers} | {ours * 1e3:.2f} | {seconds[fastest] / ours:.2f} | {share:.0%} "
            f"| {megabytes['apex']:.0f} / {megabytes[fastest]:.0f} | {growth:.1f}x | {compiled} |",
            flush=True,
        )
    low, high = min(bench.bandwidths) / 1e9, max(bench.bandwidths) / 1e9
    print(f"\nBandwidth, read plus write: {low:.1f} to {high:.1f} GB/s.")


def _plot(contests: Contests, bench: Bench, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.8 * len(contests)), layout="constrained")
    for (name, make), (speed, memory) in zip(
        contests.items(), figure.subplots(len(contests), 2, squeeze=False), strict=True
    ):
        points = []
        for multiple in PLOTTED_MULTIPLES:
            contest = make(multiple * bench.size)._replace(compiled=None)
            points.append((contest.bytes_moved / 1e6, bench.seconds(contest), bench.megabytes(contest)))
        sizes = [size for size, _, _ in points]
        for who, style in zip(("apex", *contest.peers), ("o-", "^:", "x--"), strict=False):
            speed.plot(sizes, [size / 1e3 / seconds[who] for size, seconds, _ in points], style, label=who)
            memory.plot(sizes, [megabytes[who] / size for size, _, megabytes in points], style)
        for axes, label in ((speed, "speed, GB/s"), (memory, "peak memory / size")):
            axes.set(title=name, xscale="log", xlabel="size: MB that must be moved", ylabel=label)
            axes.axhline(0, color="gray", linewidth=0.5)
        speed.legend()
    figure.savefig(path, dpi=90)
