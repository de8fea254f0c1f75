"""Writes what users store from a run, with the apex that it imports. Never remake a file.

    python make_runs.py FORMAT [CASE ...]

Each archive holds a run after three steps in every form that its case has: state dicts, a distributed
checkpoint, and pickles with and without the optimizer. `expected.pt` has its weights then, and three steps
later. The gradients are small multiples of 1/16 whatever the weights, so they are exact on any processor.
"""

import contextlib
import copy
import functools
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from apex import amp, optimizers

FOLDER = Path(__file__).with_name("checkpoints")
BEFORE, AFTER = range(3), range(3, 6)
ADAM = {"lr": 1e-2, "weight_decay": 0.1}
CASES = {
    **{
        level: (level, functools.partial(torch.optim.AdamW, **ADAM))
        for level in ("O0", "O1", "O2", "O4", "O5")
    },
    "O3": ("O3", functools.partial(torch.optim.SGD, lr=1e-2, momentum=0.5)),
    "FusedAdam": ("O2", functools.partial(optimizers.FusedAdam, **ADAM)),
    "FusedAdam, missed steps": ("O5", functools.partial(optimizers.FusedAdam, **ADAM)),
    "capturable, missed steps": ("O2", functools.partial(optimizers.FusedAdam, capturable=True, **ADAM)),
    "FusedNovoGrad": ("O2", functools.partial(optimizers.FusedNovoGrad, **ADAM)),
    "FusedAdam, own masters": (
        None,
        functools.partial(optimizers.FusedAdam, capturable=True, master_weights=True, **ADAM),
    ),
    "Lamb, own masters": (
        None,
        functools.partial(optimizers.FusedMixedPrecisionLamb, reduced_precision_dtype=torch.float16, **ADAM),
    ),
}


class Network(nn.Module):
    """It has a frozen layer, a kept one, a buffer, a recurrent layer and a part with many modules."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.trained, self.kept = nn.Linear(4, 3), nn.Linear(4, 3)
        self.frozen = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 4))
        self.recurrent = nn.GRU(4, 3)
        self.frozen.requires_grad_(False), self.recurrent.requires_grad_(False)
        self.register_buffer("offset", torch.randn(3))

    def forward(self, x):
        x = x.to(self.trained.weight.dtype)
        rest = self.recurrent(self.frozen(x))[0] + self.offset
        return self.trained(x) + self.kept(x).to(x.dtype) + rest

    def save_pretrained(self):
        return self.trained.weight.dtype


def prepare(case, model, optimizer=None):
    level, make = CASES[case]
    model = model if level else model.half()
    optimizer = optimizer or make([*model.trained.parameters(), *model.kept.parameters()])
    kept = {"keep_fp32": "kept"} if "keep_fp32" in amp.initialize.__code__.co_varnames else {}
    return amp.initialize(model, optimizer, bool(level), level, max_loss_scale=256.0, verbosity=0, **kept)


def quarters(step, *shape):
    return (torch.arange(shape[0] * shape[1]).view(shape) * (step + 2) % 7 - 2) / 4


def train(case, model, optimizer, steps):
    for step in steps:
        model.trained.bias.requires_grad_(step != 1 or "missed" not in case)
        optimizer.zero_grad()
        loss = (model(quarters(step, 2, 4)).float() * quarters(step + 1, 2, 3)).sum()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()


def distributed_state(model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "amp": amp.state_dict()}


def outcome(model):
    return {"weights": copy.deepcopy(model.state_dict()), "output": model(quarters(9, 2, 4)).detach()}


def write(case, folder):
    model, optimizer = prepare(case, Network(seed=0))
    train(case, model, optimizer, BEFORE)
    dcp.save(distributed_state(model, optimizer), checkpoint_id=folder / "distributed", no_dist=True)
    torch.save([model.state_dict(), optimizer.state_dict(), amp.state_dict()], folder / "state_dicts.pt")
    saved = outcome(model)
    torch.save(model, folder / "model.pt")
    torch.save(model.frozen, folder / "part.pt")
    torch.save((model, optimizer), folder / "both.pt")
    train(case, model, optimizer, AFTER)
    torch.save({"saved": saved, "later": outcome(model)}, folder / "expected.pt")
    if level := CASES[case][0]:
        served = amp.initialize(Network(seed=0), opt_level=level, verbosity=0)
        torch.save((served, outcome(served)), folder / "without_optimizer.pt")
    amp.reset()


def archive(format, case):
    return FOLDER / f"format_{format}" / f"{case.replace(',', '').replace(' ', '_')}.zip"


if __name__ == "__main__":
    from L0.run_promises.make_runs import write  # so that pickles name an importable module

    for case in sys.argv[2:] or CASES:
        if not (path := archive(sys.argv[1], case)).exists():
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                write(case, Path())
                shutil.make_archive(path.with_suffix(""), "zip", folder)
