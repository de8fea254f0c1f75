"""Writes the checkpoints in checkpoints/ that are missing. Never remake one: each stands for users' files.

Each holds a run after three steps, and the values that it reached, uninterrupted, three steps later.
The gradients are small multiples of 1/16 whatever the weights, so they are exact on any processor.
"""

from pathlib import Path

import torch
from torch import nn

from apex import amp, optimizers
from apex.fp16_utils import FP16_Optimizer, FP16Model

FOLDER = Path(__file__).with_name("checkpoints")
BEFORE, AFTER = range(3), range(3, 6)
MOMENTUM = {"lr": 1e-2, "momentum": 0.9}
ADAPTIVE = {"lr": 1e-2, "weight_decay": 0.1}
CASES = {
    "O1": ("O1", torch.optim.Adam, ADAPTIVE),
    "O2": ("O2", torch.optim.Adam, ADAPTIVE),
    "FusedAdagrad": ("O2", optimizers.FusedAdagrad, ADAPTIVE),
    "FusedAdam": ("O2", optimizers.FusedAdam, ADAPTIVE),
    "FusedLAMB": ("O2", optimizers.FusedLAMB, ADAPTIVE),
    "FusedMixedPrecisionLamb": ("O2", optimizers.FusedMixedPrecisionLamb, ADAPTIVE),
    "FusedNovoGrad": ("O2", optimizers.FusedNovoGrad, ADAPTIVE),
    "FusedSGD": ("O2", optimizers.FusedSGD, MOMENTUM),
    "FP16_Optimizer": (None, torch.optim.SGD, MOMENTUM),
    "pickled_O2_model": ("O2", torch.optim.SGD, MOMENTUM),
}


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.Linear(4, 3))


def prepare(case, model):
    level, kind, options = CASES[case]
    optimizer = kind(model[1].parameters(), **options)
    if level is None:
        scaling = {"init_scale": 256.0, "scale_window": 5}
        return FP16Model(model), FP16_Optimizer(optimizer, 1.0, True, scaling)
    return amp.initialize(model, optimizer, opt_level=level, verbosity=0)


def quarters(step, *shape):
    return (torch.arange(shape[0] * shape[1]).view(shape) * (step + 2) % 7 - 2) / 4


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss = (model(quarters(step, 2, 4)).float() * quarters(step + 1, 2, 3)).sum()
        if isinstance(optimizer, FP16_Optimizer):
            optimizer.backward(loss)
        else:
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        optimizer.step()


def outcome(model, optimizer):
    scaler = getattr(optimizer, "loss_scaler", None) or amp._amp_state.loss_scalers[0]
    return {
        "weights": [weight.detach() for weight in amp.master_params(optimizer)],
        "output": model(quarters(9, 2, 4)).detach(),
        "scale": scaler.loss_scale(),
    }


def state(case, model, optimizer):
    saved = {"model": model if "pickled" in case else model.state_dict(), "optimizer": optimizer.state_dict()}
    return saved if CASES[case][0] is None else {**saved, "amp": amp.state_dict()}


def started(case):
    model, optimizer = prepare(case, network(seed=0))
    if CASES[case][0] is not None:  # the scale is due to double after the checkpoint
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 256.0, "unskipped": 1995}})
    train(model, optimizer, BEFORE)
    return model, optimizer


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for case in CASES:
        if not (FOLDER / f"{case}.pt").exists():
            model, optimizer = started(case)
            torch.save(state(case, model, optimizer), FOLDER / f"{case}.pt")
            train(model, optimizer, AFTER)
            torch.save(outcome(model, optimizer), FOLDER / f"{case}.expected.pt")
            amp.reset()
