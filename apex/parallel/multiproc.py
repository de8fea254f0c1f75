"""`python -m apex.parallel.multiproc script.py ...`: one process for each GPU. New scripts use torchrun.

Each process gets `--world-size` and `--rank`. Ranks above 0 print to GPU_<rank>.log.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import subprocess
import sys
import time

import torch


def _run(command: list[str], world_size: int) -> int:
    """The first failure's exit status, or 0. A failure ends the other ranks, which would wait for ever."""
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(world_size):
            log = stack.enter_context(open(f"GPU_{rank}.log", "w")) if rank else None
            placement = ["--world-size", str(world_size), "--rank", str(rank)]
            workers.append(stack.enter_context(subprocess.Popen([*command, *placement], stdout=log)))
            stack.callback(workers[-1].terminate)
        while True:
            statuses = [worker.poll() for worker in workers]
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            time.sleep(0.1)


def _main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m apex.parallel.multiproc", add_help=False, allow_abbrev=False
    )
    parser.add_argument("--world-size", type=int, default=0)
    parser.add_argument("--rank")
    given, arguments = parser.parse_known_args()
    world_size = torch.cuda.device_count() or given.world_size
    if not arguments:
        parser.error("name the script to run")
    if world_size < 1:
        parser.error("no GPU is visible; pass --world-size N to start N processes on the CPU")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return _run([sys.executable, *arguments], world_size)


if __name__ == "__main__":
    sys.exit(_main())
