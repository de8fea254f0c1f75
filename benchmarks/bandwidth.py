"""What the kernels' benchmarks share: options, a probe of memory bandwidth, and the table."""

import argparse
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from timing import median_seconds

from apex.kernels import backends

GROWTH = 10


class Contest(NamedTuple):
    ours: Callable[[], object]
    peer: Callable[[], object]
    bytes_moved: int  # that the fused algorithm has to read and write
    prepare: Callable[[], object] = lambda: None  # runs before each call of `ours`, untimed


def parse_device(description: str | None) -> str:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help="cpu (default) or cuda")
    device = parser.parse_args().device
    kernels = backends.backend(torch.device(device).type).description
    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads, kernels: {kernels}\n")
    return device


def _seconds_alone(contest: Contest, device: str) -> float:
    return median_seconds({"prepare": contest.prepare, "ours": contest.ours}, rounds=5, device=device)["ours"]


def print_table(contests: Mapping[str, Callable[[int], Contest]], device: str, rounds: int = 15) -> None:
    """Each contest is made for a multiple of its base size. Bandwidth is that of negating 512 MB in place."""
    memory = torch.ones(128_000_000, device=device)
    print("| Case | PyTorch, ms | apex, ms | PyTorch / apex | apex, GB/s | Share of bandwidth ", end="")
    print(f"| Time at {GROWTH} times the size |\n" + "|---" * 7 + "|")
    bandwidths = []
    for name, make in contests.items():
        ours, peer, bytes_moved, prepare = make(1)
        # The probe also empties the caches between contenders, as the rest of a training step would.
        contenders = {
            "probe": memory.neg_,
            "peer": peer,
            "prepare": prepare,
            "flush": memory.neg_,
            "ours": ours,
        }
        seconds = median_seconds(contenders, rounds=rounds, device=device)
        large = _seconds_alone(make(GROWTH), device)
        bandwidths.append(2 * memory.nbytes / min(seconds["probe"], seconds["flush"]))
        speed = bytes_moved / seconds["ours"]
        print(
            f"| {name} | {seconds['peer'] * 1e3:.2f} | {seconds['ours'] * 1e3:.2f} "
            f"| {seconds['peer'] / seconds['ours']:.2f} | {speed / 1e9:.1f} | {speed / bandwidths[-1]:.0%} "
            f"| {large / seconds['ours']:.1f}x |",
            flush=True,
        )
    print(f"\nBandwidth, read plus write: {min(bandwidths) / 1e9:.1f} to {max(bandwidths) / 1e9:.1f} GB/s.")
