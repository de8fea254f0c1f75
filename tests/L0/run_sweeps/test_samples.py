"""A seeded sample of each sweep of torch's OpInfo. `make sweep-casting sweep-export` runs them whole."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]
# One of each kind of fault, beside those that are drawn.
CASTING = [
    "geqrf",
    "grid_sampler_2d",
    "lerp",
    "max.reduction_with_dim",
    "masked.norm",
    "square",
    "fake_quantize.fused",
]
EXPORT = ["arange.length", "scatter_add", "nn.functional.conv1d", "var"]


def sweep(script, *arguments):
    path = os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, TESTS / "sweeps" / script, *arguments]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_casting():
    sweep("casting.py", *CASTING, "--sample=20", "--samples=3")


@pytest.mark.cuda
def test_casting_against_cudas_autocast():
    pytest.importorskip("expecttest")  # which torch's OpInfo database imports
    sweep("casting.py", *CASTING, "--sample=20", "--samples=2", "--seed=1", "--device=cuda", "--levels=O1")


def test_export(tmp_path):
    sweep("export.py", *EXPORT, "--sample=2", "--samples=1", f"--cache={tmp_path}")
