"""Writes checkpoints/objects_1.pt. Run it only with the release of format 1, and never again."""

import copy
from pathlib import Path

import torch
from torch import nn

from apex import amp, optimizers

PATH = Path(__file__).with_name("checkpoints") / "objects_1.pt"
X = torch.arange(8.0).view(2, 4) / 4


def step(model, optimizer):
    optimizer.zero_grad()
    model(X.half()).sum().backward()
    optimizer.step()


if __name__ == "__main__" and not PATH.exists():
    torch.manual_seed(0)
    half = nn.Linear(4, 3).half()
    adam = optimizers.FusedAdam(half.parameters(), lr=1e-4, capturable=True, master_weights=True)
    step(half, adam)
    objects = {
        "own masters": copy.deepcopy((half, adam)),
        "state without masters": copy.deepcopy(adam.state_dict()),
    }
    step(half, adam)
    objects["own masters, a step later"] = adam.param_groups_master[0]["params"]

    model = nn.Linear(4, 3)
    amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level="O2")
    average = objects["average"] = copy.deepcopy(model)
    average.state_dict()["bias"].fill_(0.1)  # which the 16-bit bias has not seen yet
    average.weight.data.fill_(0.5)  # which the master has not

    recurrent = objects["recurrent"] = [nn.GRU(4, 3), nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 3))]
    objects["recurrent outputs"] = [each(X)[0].detach() for each in recurrent]
    amp.initialize(recurrent, opt_level="O1")
    torch.save(objects, PATH)
