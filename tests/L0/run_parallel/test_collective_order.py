"""Whatever each rank does under apex's DDP, all issue the same collectives and get the right gradients."""

import copy
import gc
import random

import pytest
import torch
import torch.distributed as dist
from L0.run_parallel.ranks import on_ranks
from L0.run_parallel.test_ddp import check_gradients, each_timing, plain
from L0.run_parallel.training import (
    assert_ranks_agree,
    assert_same_training,
    backward,
    batch,
    flat,
    from_each_rank,
    initialized,
    loss_of,
    network,
    train,
    weights,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils._python_dispatch import TorchDispatchMode

from apex import amp
from apex.parallel import DistributedDataParallel, convert_syncbn_model


class AsNccl(TorchDispatchMode):
    """Notes each collective, and refuses a sparse one. gloo alone lets a swap of equal sizes pass."""

    def __init__(self):
        super().__init__()
        self.issued = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(leaf)]
            assert not any(tensor.is_sparse for tensor in tensors)
            self.issued.append((str(func), [(tensor.shape, tensor.dtype) for tensor in tensors]))
        return func(*args, **(kwargs or {}))

    def assert_ranks_agree(self):
        dist.all_gather_object(both := [None, None], self.issued)
        assert both[0] and both[0] == both[1]


class Stage(nn.Module):
    """Adds any of three layers to its input, and may then normalise."""

    def __init__(self, norm):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=index == 1) for index in range(3))
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()

    def branches(self, x, route):
        for index in route:
            x = x + self.layers[index](x).tanh()
        return x

    def forward(self, x, route):
        return self.norm(self.branches(x, route)).sin()


class Stages(nn.ModuleList):
    def forward(self, x, routes):
        for stage, route in zip(self, routes, strict=True):
            x = stage(x, route)
        return x


def on_the_joined_batch(stages, x, routes_of_ranks):
    for stage, routes in zip(stages, zip(*routes_of_ranks, strict=True), strict=True):
        x = stage.norm(torch.cat(list(map(stage.branches, x.chunk(2), routes)))).sin()
    return x


@pytest.mark.parametrize("norm", [None, "converted before", "converted after"])
@pytest.mark.parametrize("wrappers", ["one", "one a stage"])
@on_ranks
def test_each_rank_takes_its_own_route(rank, norm, wrappers, device):
    reference = Stages(Stage(norm) for _ in range(3))
    model = copy.deepcopy(reference).to(device)
    if norm == "converted before":
        convert_syncbn_model(model)
    ddp = (
        DistributedDataParallel(model, 1)
        if wrappers == "one"
        else Stages(DistributedDataParallel(stage, 1) for stage in model)
    )
    convert_syncbn_model(model)
    draw = random.Random(0)
    for step in range(12):
        routes = [[draw.sample(range(3), draw.randrange(4)) for _ in model] for _ in range(2)]
        if step == 3:
            routes = [[[], [], []], [[0], [1], [2]]]
        x = batch(step)[0].requires_grad_(not norm)  # with norms, only one rank's first input may need one
        reference.zero_grad(), ddp.zero_grad()
        on_the_joined_batch(reference, x, routes).square().mean().backward()
        with AsNccl() as collectives:
            ddp(x.chunk(2)[rank].to(device), routes[rank]).square().mean().backward()
        collectives.assert_ranks_agree()
        grads = [[param.grad for param in each.parameters()] for each in (model, reference)]
        torch.testing.assert_close(*grads, check_device=False)


@on_ranks
def test_wrappers_that_the_ranks_call_in_different_orders(rank):
    both = nn.ModuleList(DistributedDataParallel(network(seed), 20) for seed in range(2))

    def run(models, step, rank):
        sum(models[index](batch(step, rank)[0]).square().mean() for index in (rank, 1 - rank)).backward()

    alone = nn.ModuleList(network(seed) for seed in range(2))
    run(alone, 0, 0), run(alone, 0, 1), run(both, 0, rank)
    torch.testing.assert_close(
        *(flat(p.grad for p in each.parameters()).float() * k for each, k in ((both, 2), (alone, 1)))
    )


@on_ranks
def test_a_lone_wrapper_reduces_alongside_the_pass(rank):
    gc.collect()
    teacher = DistributedDataParallel(network().requires_grad_(False))
    ddp, x = DistributedDataParallel(network(), 20), batch(0, rank)[0].clone().requires_grad_()
    x.register_hook(lambda _: sent_early.append(len(collectives.issued)))
    sent_early = []
    for _ in range(3):  # the first two find the order of the buckets
        with AsNccl() as collectives:
            (ddp(x) * teacher(x)).sum().backward()
    assert sent_early[-1] > 0


def new_head(model, rank):
    torch.manual_seed(rank)
    model[-1] = nn.Linear(16, 4)


def new_layer(model, rank):
    torch.manual_seed(rank)
    model.append(nn.Linear(4, 4))


def lost_layer(model, rank):
    del model[1]


def assigned(model, rank):
    model.load_state_dict(network(5 + rank).state_dict(), assign=True)


def weight_norm(model, rank):
    nn.utils.parametrizations.weight_norm(model[0])


@each_timing
@pytest.mark.parametrize("change", ["new_head", "new_layer", "lost_layer", "assigned", "weight_norm"])
@on_ranks
def test_parameters_that_change_after_the_wrapping(rank, delay, change):
    change = globals()[change]
    ddp = DistributedDataParallel(network(), 20, delay)
    check_gradients(rank, ddp, plain)
    change(ddp.module, 0)
    if rank == 0:
        ddp(batch(0)[0])  # still no collective in forward
    check_gradients(rank, ddp, plain)

    ddp = DistributedDataParallel(network(), 20, delay)
    change(ddp.module, rank)
    change(first_ranks := network(), 0)
    plain(ddp, 0, rank)
    assert torch.equal(flat(ddp.parameters()), flat(first_ranks.parameters()))
    assert torch.equal(*from_each_rank(flat(param.grad for param in ddp.parameters())))


@on_ranks
def test_a_new_head_is_reduced_when_forward_goes_around_the_wrapper(rank):
    ddp = DistributedDataParallel(network())
    new_head(ddp.module, 0)
    check_gradients(rank, ddp, lambda model, *at: plain(getattr(model, "module", model), *at))


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bags = nn.Embedding(9, 4, sparse=True), nn.EmbeddingBag(9, 4, sparse=True)
        self.head = nn.Linear(4, 1)

    def forward(self, ids, bagged):
        x = self.words(ids) + (self.bags(ids[None]) if bagged else 0)
        return self.head(x).square().sum()


@pytest.mark.parametrize(
    ("options", "factor"),
    [({}, 0.5), ({"allreduce_always_fp32": True, "gradient_average": False, "delay_allreduce": True}, 1.0)],
)
@on_ranks
def test_sparse_gradients_travel_as_dense_tensors(rank, options, factor):
    alone = Lookups()
    ddp = DistributedDataParallel(copy.deepcopy(alone), 1, **options)
    for batches in ([[1, 1, 4], [4]], [[2], [8, 0, 3, 3]], [[], []]):
        inputs = [(torch.tensor(ids, dtype=torch.long), len(ids) > 1) for ids in batches]
        alone.zero_grad(), ddp.zero_grad()
        (factor * sum(alone(*each) for each in inputs)).backward()
        with AsNccl() as collectives:
            ddp(*inputs[rank]).backward()
        collectives.assert_ranks_agree()
        assert ddp.module.words.weight.grad.is_sparse
        dense = [
            [p.grad if p.grad is None else p.grad.to_dense() for p in m.parameters()] for m in (ddp, alone)
        ]
        torch.testing.assert_close(*dense)


@on_ranks
def test_a_users_hook_gets_the_sparse_buckets_too(rank):
    ddp = DistributedDataParallel(nn.Embedding(3, 1, sparse=True))
    ddp.register_comm_hook(None, allreduce_hook)
    ddp(torch.tensor([rank])).sum().backward()
    assert ddp.module.weight.grad.to_dense().flatten().tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("level", ["O1", "O2"])
@on_ranks
def test_a_new_head_trains_under_amp(rank, level):
    def run(level, rank):
        model, optimizer = initialized(level)
        trained = model if rank is None else DistributedDataParallel(model)
        train(trained, optimizer, range(1), rank)
        new_head(model, 0)
        optimizer.add_param_group({"params": model[-1].to(model[0].weight.dtype).parameters()})
        start = weights(optimizer)
        train(trained, optimizer, range(1, 4), rank)
        return model, optimizer, start

    _, plain_optimizer, start = run("O0", None)
    expected = weights(plain_optimizer)
    amp.reset()
    model, optimizer, _ = run(level, rank)
    assert_ranks_agree(model, optimizer)
    assert_same_training(weights(optimizer), expected, start)


@on_ranks
def test_one_ranks_overflow_in_new_weights_skips_the_step_on_all(rank):
    ddp = DistributedDataParallel(model := network())
    assigned(model, 0)
    _, optimizer = initialized("O1", model=model)
    before = weights(optimizer)
    with ddp.no_sync():
        backward(loss_of(ddp, 0, rank) * (1e9 if rank else 1), optimizer)
    backward(loss_of(ddp, 1, rank), optimizer)
    optimizer.step()
    assert_ranks_agree(model, optimizer)
    assert torch.equal(weights(optimizer), before)
