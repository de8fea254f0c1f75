"""Loads the emulated CUDA module in the CPU module's place, and runs the self-check on it.

Usage: run_checks.py LIBRARY [FILE:LINE of a barrier to remove]... Prints the failures as JSON.
"""

import json
import mmap
import os
import sys

import numpy
import torch

from apex.kernels import backends, self_check

library, *barriers = sys.argv[1:]
torch.ops.load_library(library)
backends._loaded["cpu"] = backends.Backend(torch.ops.apex_cpu, torch.ops.apex_cpu.describe())
checks = dict(self_check.checks(torch.device("cpu")))
ops = backends.backend("cpu").ops


def labels_out_of_range():
    """ASan is the judge of whether anything is read out of bounds."""
    logits = torch.ones(2, 9)
    for label in (-1, 9, 2**40):
        labels = torch.tensor([3, label])
        try:
            ops.cross_entropy_forward(logits, labels, 0.1, 0)
        except RuntimeError as error:
            assert "device-side assert" in str(error)
        else:
            raise AssertionError(f"no assert for the label {label}")
        ops.cross_entropy_backward(torch.ones(2), logits, labels, 0.1, 0, torch.ones(2, 2))


def rows_beyond_32_bits():
    """Emulating 2³¹ elements would take hours, so two short rows lie that far apart."""
    memory = numpy.frombuffer(mmap.mmap(-1, 2**32 + 2**13), dtype=numpy.float16)
    logits = torch.from_numpy(memory).as_strided((2, 99), (2**31 + 3, 1)).normal_()
    results = []
    for x in (logits, logits.contiguous()):
        losses, statistics = ops.cross_entropy_forward(x, labels := torch.tensor([5, 98]), 0.1, 0)
        results.append([losses, ops.cross_entropy_backward(losses, x, labels, 0.1, 0, statistics)])
    torch.testing.assert_close(*results)


checks |= {check.__name__: check for check in (labels_out_of_range, rows_beyond_32_bits)}


def failure(name):
    try:
        checks[name]()
    except AssertionError as error:
        return repr(error)
    return None


report = {"backend": backends.backend("cpu").description, "intact": {name: failure(name) for name in checks}}
for barrier in barriers:
    os.environ["REMOVED_BARRIER"] = barrier
    report[barrier] = failure("LayerNorm")
print(json.dumps(report))
