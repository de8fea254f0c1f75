"""The two sides of benchmarks/training_step.py, on a narrower model."""

import importlib
from pathlib import Path

import pytest


def test_both_sides_losses_fall_alike(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    benchmark = importlib.import_module("training_step")
    size = benchmark.Size(width=32, layers=1, batch=4, length=16)
    steps = [benchmark.make_step(side, size, "cpu", lr=0.02) for side in ("autocast, eager", "apex, eager")]
    theirs, ours = ([step().item() for _ in range(25)] for step in steps)
    assert ours[-1] < ours[0] / 3
    assert ours == pytest.approx(theirs, rel=0.02)
