"""What the kernels' benchmarks share: options, a probe of memory bandwidth, and the table."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import torch
from timing import median_seconds

from apex.kernels import backends

GROWTH = 10


class Contest(NamedTuple):
    ours: Callable[[], object]
    peer: Callable[[], object]
    bytes_moved: int  # that the fused algorithm has to read and write


def parse_device(description: str | None) -> str:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help="cpu (default) or cuda")
    device = parser.parse_args().device
    kernels = backends.backend(torch.device(device).type).description
    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads, kernels: {kernels}\n")
    return device


def print_table(contests: dict[str, Callable[[int], Contest]], device: str, rounds: int = 21) -> None:
    """Each contest is made for a multiple of its base size. Bandwidth is that of an in-place pass over 1 GB."""
    memory = torch.ones(250_000_000, device=device)
    print(
        "| Case | Size | PyTorch, ms | apex, ms | PyTorch / apex | apex, GB/s | Share of bandwidth | Time / base size's |"
    )
    print("|---|---|---|---|---|---|---|---|")
    bandwidths = []
    for name, make in contests.items():
        for multiple in (1, GROWTH):
            contest = make(multiple)
            # The probe also empties the caches between contenders, as the rest of a training step would.
            contenders = {
                "probe": memory.neg_,
                "peer": contest.peer,
                "flush": memory.neg_,
                "ours": contest.ours,
            }
            seconds = median_seconds(contenders, rounds=rounds if multiple == 1 else 5, device=device)
            bandwidths.append(2 * memory.nbytes / min(seconds["probe"], seconds["flush"]))
            ours, speed = seconds["ours"], contest.bytes_moved / seconds["ours"]
            if multiple == 1:
                base = ours
            print(
                f"| {name} | {multiple}x | {seconds['peer'] * 1e3:.2f} | {ours * 1e3:.2f} | {seconds['peer'] / ours:.2f} "
                f"| {speed / 1e9:.1f} | {speed / bandwidths[-1]:.0%} | {ours / base:.1f} |",
                flush=True,
            )
            del contest, contenders
    print(
        f"\nMemory bandwidth, read plus write: {min(bandwidths) / 1e9:.1f} to {max(bandwidths) / 1e9:.1f} GB/s."
    )
