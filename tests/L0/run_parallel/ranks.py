"""Gloo ranks that stay up for many tests, since starting a process is slow."""

import datetime
import faulthandler
import functools
import gc
import importlib
import os
import pickle
import select
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from apex import amp

TESTS = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
HANG_SECONDS = 180


def on_ranks(scenario):
    """Turn `scenario(rank, **parameters)` into a test that runs it on every rank."""

    @functools.wraps(scenario)
    def test(rank, **parameters):
        rank.run(f"L0.run_parallel.{Path(scenario.__code__.co_filename).stem}", scenario.__name__, parameters)

    return test


class Ranks:
    def __init__(self, new_folder, count=2):
        self.new_folder, self.count, self.workers = new_folder, count, []

    def start(self):
        self.folder = folder = self.new_folder()
        path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
        self.workers = [
            subprocess.Popen(
                [sys.executable, "-m", "L0.run_parallel.ranks", str(rank), str(self.count)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=folder,
                env={**os.environ, **LOOPBACK, "PYTHONPATH": path},
            )
            for rank in range(self.count)
        ]

    def stop(self):
        for worker in self.workers:
            worker.kill()
            worker.communicate()
        self.workers = []

    def run(self, *request):
        if not self.workers:
            self.start()
        for worker in self.workers:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
        waiting = {worker.stdout: rank for rank, worker in enumerate(self.workers)}
        while waiting:
            ready = select.select(list(waiting), [], [], HANG_SECONDS)[0]
            pipe = (ready or list(waiting))[0]
            failure = "hung" if not ready else pickle.load(pipe) if pipe.peek() else "died"
            if failure:
                self.stop()  # the other rank may be stuck in a collective
                crash = (self.folder / f"crash{waiting[pipe]}").read_text()
                pytest.fail(f"rank {waiting[pipe]}: {failure}\n{crash}", pytrace=False)
            del waiting[pipe]


def serve(rank, count):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable(os.open(f"crash{rank}", os.O_WRONLY | os.O_CREAT))
    timeout = datetime.timedelta(seconds=HANG_SECONDS)
    dist.init_process_group(
        "gloo", store=dist.FileStore("store", count), rank=rank, world_size=count, timeout=timeout
    )
    importlib.import_module("torch._dynamo")  # DDP does; here it is before the freeze
    gc.freeze()
    while sys.stdin.buffer.peek():
        failure = None
        try:
            module, name, parameters = pickle.load(sys.stdin.buffer)
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "This rank's weights")
                getattr(importlib.import_module(module), name).__wrapped__(rank, **parameters)
            amp.reset()
            gc.collect()
            dist.barrier()
        except BaseException:
            failure = traceback.format_exc()
        pickle.dump(failure, replies)
        replies.flush()


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
