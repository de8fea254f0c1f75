import os
import re
import socket
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from L0.run_parallel.ranks import LOOPBACK, TESTS

from apex.parallel import multiproc


@pytest.mark.parametrize("example", ["distributed.py", "sharded.py"])
def test_the_example_under_torchrun(tmp_path, example):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    finished = subprocess.run(
        [
            sys.executable,
            *launcher,
            f"--master-port={port}",
            TESTS.parent / "examples" / example,
            "--onnx=m.onnx",
        ],
        cwd=tmp_path,
        env={**os.environ, **LOOPBACK},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    assert float(re.search(r"accuracy: (\S+)", finished.stdout)[1]) > 0.9
    session, points = onnxruntime.InferenceSession(tmp_path / "m.onnx"), torch.randn(1000, 4).numpy()
    (logits,) = session.run(None, {session.get_inputs()[0].name: points})
    assert np.mean(logits.argmax(1) == (points[:, 0] * points[:, 1] > 0)) > 0.9


@pytest.fixture
def launch(tmp_path, monkeypatch):
    def run(script, *arguments, gpus=0):
        (tmp_path / "train.py").write_text(f"import sys, time\n{script}")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["multiproc", "train.py", *arguments])
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(multiproc.signal, "signal", lambda *_: None)
        return multiproc._main()

    return run


@pytest.mark.parametrize(("gpus", "world_size"), [(0, 2), (3, 3)])
def test_multiproc_numbers_its_processes(launch, tmp_path, capfd, gpus, world_size):
    assert launch("print(*sys.argv[1:])", "--world-size", "2", "--r", "-b", "4", gpus=gpus) == 0
    outputs = [capfd.readouterr().out, *(log.read_text() for log in sorted(tmp_path.glob("GPU_*.log")))]
    assert outputs == [f"--r -b 4 --world-size {world_size} --rank {rank}\n" for rank in range(world_size)]


def test_multiproc_ends_all_ranks_when_one_fails(launch):
    assert launch("while sys.argv[-1] == '0': time.sleep(1)\nsys.exit(3)", gpus=2) == 3


def test_multiproc_without_a_gpu_asks_for_the_world_size(launch, capsys):
    with pytest.raises(SystemExit):
        launch("")
    assert "--world-size N" in capsys.readouterr().err
