"""Fixtures and helpers for the tests of everything that stands on the kernels."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch

from apex.kernels import backends

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "transposed", "misaligned", "gapped"]


@pytest.fixture(params=["native", "reference"], autouse=True)
def each_backend(request):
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
