"""Loads the emulated CUDA module in the CPU module's place, and runs the self-check on it.

Usage: run_checks.py LIBRARY [FILE:LINE of a barrier to remove]... Prints the failures as JSON.
"""

import json
import os
import sys

import torch

from apex.kernels import backends, self_check

library, *barriers = sys.argv[1:]
torch.ops.load_library(library)
backends._loaded["cpu"] = backends.Backend(torch.ops.apex_cpu, torch.ops.apex_cpu.describe())
checks = dict(self_check.checks(torch.device("cpu")))


def failure(name):
    try:
        checks[name]()
    except AssertionError as error:
        return str(error)
    return None


report = {"backend": backends.backend("cpu").description, "intact": {name: failure(name) for name in checks}}
for barrier in barriers:
    os.environ["REMOVED_BARRIER"] = barrier
    report[barrier] = failure("LayerNorm")
print(json.dumps(report))
