"""Overflow on four ranks: FSDP2 over tensor parallelism."""

import pytest
import torch
import torch.distributed as dist
from L0.run_parallel.ranks import Ranks, on_ranks
from L0.run_parallel.training import backward, initialized
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from apex import amp


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks"), count=4)
    yield ranks
    ranks.stop()


@pytest.mark.parametrize("level", ["O1", "O2"])
@on_ranks
def test_an_overflow_on_any_rank_skips_the_step_on_all(rank, level):
    for _ in range(6):
        dist.new_group()  # so that the names of the mesh's groups do not sort as its dimensions do
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    for overflowing_row in (0, 2, 4, 6, None):  # each rank holds two rows
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8, bias=False))
        before = model[0].weight.detach().clone()
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(output_layouts=Replicate())})
        model, optimizer = initialized(level, model=fully_shard(model, mesh=mesh["data"]))
        slopes = torch.tensor([1000.0 if row == overflowing_row else 0.5 for row in range(8)])
        backward((model(torch.ones(1, 4)) * slopes).sum(), optimizer)
        optimizer.step()
        step, scale = (0.05, 1024) if overflowing_row is None else (0, 512)
        torch.testing.assert_close(model.state_dict()["0.weight"].full_tensor(), before - step)
        assert amp.state_dict()["loss_scaler0"]["loss_scale"] == scale
        amp.reset()
