"""A small training problem for the distributed tests."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from apex import amp, optimizers, parallel

WRAPPERS = {"apex": parallel.DistributedDataParallel, "torch": nn.parallel.DistributedDataParallel}
OPTIMIZERS = {"sgd": torch.optim.SGD, "fused": optimizers.FusedSGD}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 4))


def initialized(level, seed=0, optimizer="sgd", model=None, **options):
    model = network(seed) if model is None else model
    optimizer = OPTIMIZERS[optimizer](model.parameters(), lr=0.1, momentum=0.9)
    return amp.initialize(model, optimizer, opt_level=level, verbosity=0, max_loss_scale=1024.0, **options)


def batch(step, rank=None):
    """A rank's half of the step's batch, or all of it."""
    generator = torch.Generator().manual_seed(step)
    whole = torch.randn(8, 8, generator=generator), torch.randn(8, 4, generator=generator)
    return whole if rank is None else tuple(tensor.chunk(2)[rank] for tensor in whole)


def loss_of(model, step, rank=None):
    inputs, targets = batch(step, rank)
    return F.mse_loss(model(inputs), targets)


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps, rank=None):
    for step in steps:
        optimizer.zero_grad()
        backward(loss_of(model, step, rank), optimizer)
        optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def weights(optimizer):
    return flat(amp.master_params(optimizer))


def from_each_rank(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(gathered, tensor)
    return gathered


def assert_ranks_agree(model, optimizer):
    """Bit for bit: weights, masters, the optimizer's state and the loss scales."""
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    scales = [torch.tensor(list(entry.values())) for entry in amp.state_dict().values()]
    for tensors in (model.parameters(), amp.master_params(optimizer), state + scales):
        first, second = from_each_rank(flat(tensors))
        assert torch.equal(first, second)


def assert_same_training(actual, expected, start):
    """The two runs moved the weights alike, to within float16's rounding of the gradients."""
    assert (actual - expected).norm() < 3e-3 * (expected - start).norm()
