"""Fixtures and helpers for the tests of everything that stands on the kernels."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch

from apex.kernels import backends, updates
from apex.normalization import routing

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "transposed", "misaligned", "gapped"]

_AVERAGING, _DECAY = updates.Averaging((0.9, 0.99), 1e-6, 3), updates.Decay(0.01, 0.02)
# Each takes the weights, and two lists of positive state.
UPDATES = {
    "adam": lambda w, m, v: updates.adam(w, m, v, 0.01, _AVERAGING, _DECAY),
    "lamb": lambda w, m, v: updates.lamb(w, m, v, 0.01, _AVERAGING, _DECAY),
    "sgd": lambda w, m, v: updates.sgd(
        w, m, 0.01, _DECAY, momentum=0.9, dampening=0, nesterov=True, first_run=False
    ),
    "adagrad": lambda w, m, v: updates.adagrad(w, v, 0.01, 1e-6, _DECAY),
    "novograd": lambda w, m, v: updates.novograd(
        w, m, None, 0.01, _AVERAGING, weight_decay=0.1, reg_inside_moment=True, norm_type=2
    ),
}


@pytest.fixture(params=["native", "reference"], autouse=True)
def each_backend(request, monkeypatch):
    monkeypatch.setattr(routing, "SMALL_ON_CPU", 0)
    with backends.reference_only() if request.param == "reference" else contextlib.nullcontext():
        yield request.param


def laid_out(values, layout):
    """The same values, elsewhere in memory."""
    if layout == "transposed":
        backwards = list(reversed(range(values.dim())))
        return values.permute(backwards).clone(memory_format=torch.contiguous_format).permute(backwards)
    if layout == "misaligned":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if layout == "gapped":
        return values.new_empty(*values.shape, 2)[..., 0].copy_(values)
    return values.clone()


def new_flag(device, value=0):
    return torch.full((1,), value, dtype=torch.int32, device=device)


def run_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)
