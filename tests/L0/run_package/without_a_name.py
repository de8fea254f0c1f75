"""For each private name of torch's that it is given: imports apex without that name, and tries its features.

The name is hidden from apex alone, since torch uses most of them itself. Prints the failures as JSON.
"""

import importlib
import json
import os
import sys

import torch
import torch._dynamo  # optimizers import it, which takes seconds
from torch import nn


def import_all():
    for name in ("amp", "optimizers", "normalization", "parallel", "fp16_utils", "mlp", "contrib.xentropy"):
        importlib.import_module(f"apex.{name}")


def norms():
    from apex.normalization import FusedLayerNorm

    torch.testing.assert_close(FusedLayerNorm(4)(x := torch.randn(2, 4)), nn.LayerNorm(4)(x))


def training():
    from apex import amp

    for level in ("O1", "O2"):
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        amp.initialize(model, optimizer, opt_level=level, loss_scale=8.0, verbosity=0)
        with amp.scale_loss(model(torch.ones(1, 4)).sum(), optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()


def export():
    from apex import amp

    model = nn.Linear(4, 4)
    with amp.export_mode("fp16"):
        torch.jit.trace(model, torch.ones(1, 4))


def failures_without(path):
    from apex import _torch

    owner, name = path.rsplit(".", 1)
    owner, member = _torch.look_up(owner), _torch._member
    _torch._member = lambda of, wanted: (
        getattr(None, name) if (of, wanted) == (owner, name) else member(of, wanted)
    )
    failures = {}
    for label, feature in {
        "import": import_all,
        "norms": norms,
        "training": training,
        "export": export,
    }.items():
        try:
            feature()
        except Exception as error:
            failures[label] = str(error)
    return failures


def in_a_fork(path):
    reader, writer = os.pipe()
    if not os.fork():
        os.write(writer, json.dumps(failures_without(path)).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        return json.load(pipe)


if __name__ == "__main__":
    print(json.dumps({path: in_a_fork(path) for path in sys.argv[1:]}))
