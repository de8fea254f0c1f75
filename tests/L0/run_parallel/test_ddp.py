"""apex's DistributedDataParallel against the mean of the gradients that each rank gets alone."""

import copy
import gc
import pickle

import pytest
import torch
import torch.distributed as dist
from L0.run_parallel.ranks import on_ranks
from L0.run_parallel.training import batch, flat, from_each_rank, loss_of, network
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex.parallel import DistributedDataParallel, Reducer
from apex.parallel.distributed import flat_dist_call

each_timing = pytest.mark.parametrize("delay", [False, True])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, route, reentrant=False):
        for index in route:
            layer = self.layers[index]
            x = checkpoint(layer, x.requires_grad_(), use_reentrant=True) if reentrant else layer(x)
        return {"loss": x.square().mean()}


def check_gradients(rank, ddp, run, factor=0.5, steps=3):
    """`run(model, step, rank)` makes gradients. The wrapper's must be `factor` times the ranks' sum."""
    for step in range(steps):
        alone = copy.deepcopy(ddp.module)
        alone.zero_grad()
        for each in range(2):
            run(alone, step, each)
        ddp.zero_grad()
        run(ddp, step, rank)
        for param, reference in zip(ddp.parameters(), alone.parameters(), strict=True):
            expected = None if reference.grad is None else reference.grad * factor
            torch.testing.assert_close(param.grad, expected)


def plain(model, step, rank):
    loss_of(model, step, rank).backward()


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({}, 0.5),
        ({"message_size": 1}, 0.5),
        ({"delay_allreduce": True, "message_size": 20}, 0.5),
        ({"allreduce_always_fp32": True, "num_allreduce_streams": 2, "prof": True}, 0.5),
        ({"gradient_predivide_factor": 8.0}, 0.5),
        ({"gradient_average": False}, 1.0),
        ({"gradient_average": False, "gradient_predivide_factor": 8.0}, 1 / 8),
        ({"retain_allreduce_buffers": True, "message_size": 20}, 0.5),
    ],
)
@on_ranks
def test_options_also_in_copies(rank, options, factor):
    ddp = DistributedDataParallel(network(rank), **options)
    assert torch.equal(flat(ddp.parameters()), flat(network(0).parameters()))
    assert all(key.startswith("module.") for key in ddp.state_dict())
    for each in (ddp, copy.deepcopy(ddp), pickle.loads(pickle.dumps(ddp))):
        check_gradients(rank, each, plain, factor)


@on_ranks
def test_a_float32_sum_does_not_overflow(rank):
    ddp = DistributedDataParallel(nn.Linear(1, 1, bias=False).half(), allreduce_always_fp32=True)
    ddp(torch.full((1, 1), 60000.0).half()).sum().backward()
    assert ddp.module.weight.grad.item() == 60000


@on_ranks
def test_retained_buffers_hold_the_gradients(rank):
    ddp = DistributedDataParallel(network(), retain_allreduce_buffers=True, message_size=20)
    for step in range(3):
        ddp.zero_grad()
        plain(ddp, step, rank)
        grads = [param.grad for param in ddp.parameters()]
        assert torch.equal(flat(ddp.allreduce_buffers).sort().values, flat(grads).sort().values)
        for buffer in ddp.allreduce_buffers:
            buffer.zero_()
        assert not flat(grads).any()
    assert len(ddp.allreduce_buffers) > 1


@on_ranks
def test_buffers_are_never_broadcast(rank):
    norm = nn.BatchNorm1d(8, momentum=0.0)
    norm.running_mean.fill_(rank)
    DistributedDataParallel(norm)(batch(0, rank)[0]).sum().backward()
    assert norm.running_mean.tolist() == [rank] * 8


@each_timing
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks
def test_unused_weights_differ_by_rank_and_step(rank, delay, reentrant):
    routes = [([0], [0]), ([0], [1]), ([2, 1], [0, 2]), ([1], [1])]

    def run(model, step, rank):
        model(batch(step, rank)[0].clone(), routes[step][rank], reentrant)["loss"].backward()

    check_gradients(rank, DistributedDataParallel(Branches(), 1, delay), run, steps=4)


@on_ranks
def test_delay_allows_a_weight_in_several_checkpoints(rank):
    def run(model, step, rank):
        model(batch(step, rank)[0].clone(), [0, 1, 0], reentrant=True)["loss"].backward()

    check_gradients(rank, DistributedDataParallel(Branches(), delay_allreduce=True), run)


def two_forwards(model, x):
    (model(x, [0])["loss"] + model(x, [1])["loss"]).backward()


def two_backwards(model, x):
    loss = model(x, [0, 1])["loss"]
    loss.backward(retain_graph=True)
    loss.square().backward()


def weight_outside_forward(model, x):
    (model(x, [0])["loss"] + list(model.parameters())[-1].sum()).backward()


def around_the_wrapper(model, x):
    getattr(model, "module", model)(x, [0, 1])["loss"].backward()


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x, [0, 1])["loss"], x, create_graph=True)
    slope.square().sum().backward()


def switched_off_after_forward(model, x):
    first, second = model(x, [0, 1])["loss"], model(2 * x, [0])["loss"]
    getattr(model, "disable_allreduce", int)()
    first.backward()
    getattr(model, "enable_allreduce", int)()
    second.backward()


@each_timing
@pytest.mark.parametrize(
    "habit",
    [
        "two_forwards",
        "two_backwards",
        "weight_outside_forward",
        "around_the_wrapper",
        "gradient_penalty",
        "switched_off_after_forward",
    ],
)
@on_ranks
def test_habits_of_old_scripts(rank, delay, habit):
    ddp = DistributedDataParallel(Branches(), 1, delay)
    check_gradients(rank, ddp, lambda model, step, rank: globals()[habit](model, batch(step, rank)[0]))


@each_timing
@pytest.mark.parametrize("detour", ["evaluate", "local_backward", "trace", "export", "cast_and_back"])
@on_ranks
def test_rank_0_works_alone_between_steps(rank, delay, detour):
    ddp = DistributedDataParallel(network(), 20, delay)
    example, other = batch(8)[0], batch(9)[0]
    for _ in range(3):
        check_gradients(rank, ddp, plain, steps=1)
        if rank == 1:
            continue
        if detour == "evaluate":
            ddp(example)
        elif detour == "local_backward":
            with ddp.no_sync():
                plain(ddp, 0, 0)
        elif detour == "trace":
            torch.testing.assert_close(torch.jit.trace(ddp, example)(other), ddp(other))
        elif detour == "export":
            torch.testing.assert_close(torch.export.export(ddp, (example,)).module()(other), ddp(other))
        else:
            ddp.double().float()


@each_timing
@on_ranks
def test_freezing_unfreezing_and_casting_after_the_wrapping(rank, delay):
    model = network()
    model[0].requires_grad_(False)
    ddp = DistributedDataParallel(model, 20, delay, gradient_average=False)
    for first, last in ((False, True), (True, True), (False, False), (True, True)):
        model[0].requires_grad_(first)
        model[-1].requires_grad_(last)
        check_gradients(rank, ddp, plain, factor=1.0)
    ddp.double()
    check_gradients(rank, ddp, lambda model, *at: model(batch(*at)[0].double()).sum().backward(), factor=1.0)


@on_ranks
def test_a_failed_backward_pass_does_not_end_the_reduction(rank):
    ddp = DistributedDataParallel(network(), delay_allreduce=True)
    x = batch(0, rank)[0].clone().requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ddp(x).sum().backward()
    check_gradients(rank, ddp, plain)


@on_ranks
def test_a_dropped_wrapper_lets_go(rank):
    model = network()
    plain(DistributedDataParallel(model), 0, rank)
    gc.collect()
    model.zero_grad()
    plain(model, 0, rank)
    assert not torch.equal(*from_each_rank(model[0].weight.grad))


@each_timing
@on_ranks
def test_sparse_gradients(rank, delay):
    ddp = DistributedDataParallel(nn.Embedding(3, 1, sparse=True), delay_allreduce=delay)
    ddp(torch.tensor([rank, 1])).sum().backward()
    assert ddp.module.weight.grad.to_dense().flatten().tolist() == [0.5, 1.5, 0]


@on_ranks
def test_uneven_inputs_are_refused(rank):
    with pytest.raises(NotImplementedError, match="torch.nn.parallel"):
        DistributedDataParallel(network()).join()


@on_ranks
def test_compiled(rank):
    ddp = DistributedDataParallel(network())
    compiled = torch.compile(ddp, backend="aot_eager")
    check_gradients(rank, ddp, lambda model, *at: plain(compiled if model is ddp else model, *at))


@on_ranks
def test_flat_dist_call_and_reducer_on_tensors(rank):
    def tensors():
        return [torch.arange(6.0).view(2, 3).T + 2 * rank, torch.full((2,), 2.0 * rank).half()]

    for call, extra, offset in (
        (dist.all_reduce, None, 1),
        (dist.all_reduce, (dist.ReduceOp.MAX,), 2),
        (dist.broadcast, (0,), 0),
    ):
        flat_dist_call(values := tensors(), call, extra)
        assert torch.equal(values[0], torch.arange(6.0).view(2, 3).T + offset)
        assert values[1].tolist() == [offset] * 2
    first, second = tensors()
    Reducer([first, [[second], None]]).reduce()
    assert (first[0, 0].item(), second[0].item()) == (1, 1)
    with pytest.raises(TypeError, match="floating"):
        flat_dist_call([torch.arange(2)], dist.all_reduce)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shared_param": True}, ValueError, "delay_allreduce=True"),
        ({"delay_allreduce": True, "num_allreduce_streams": 2}, ValueError, "Drop num_allreduce_streams"),
        ({"delay_allreduce": True, "allreduce_trigger_params": []}, ValueError, "allreduce_trigger_params"),
        ({"gradient_predivide_factor": 0}, ValueError, "positive"),
        ({}, RuntimeError, "init_process_group"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        DistributedDataParallel(network(), **options)


@each_timing
@on_ranks
def test_a_wholly_frozen_model_is_broadcast_and_may_thaw(rank, delay):
    ddp = DistributedDataParallel(network(seed=rank).requires_grad_(False), delay_allreduce=delay)
    assert torch.equal(flat(ddp.parameters()), flat(network().parameters()))
    for wrapper in (ddp, copy.deepcopy(ddp)):
        wrapper(torch.ones(1, 8, requires_grad=True)).sum().backward()
        assert not any(param.requires_grad or param.grad is not None for param in wrapper.parameters())
    check_gradients(rank, ddp.requires_grad_(True), plain)


class Tables(nn.ModuleList):
    def forward(self, index):
        return self[index](torch.tensor([1])).sum()


@each_timing
@on_ranks
def test_sparse_weights_may_go_unused(rank, delay):
    tables = Tables(nn.Embedding(3, 2, sparse=True) for _ in range(3))
    ddp = DistributedDataParallel(tables, delay_allreduce=delay)
    for _ in range(2):
        ddp.zero_grad()
        ddp(rank).backward()
        for table in list(tables)[:2]:
            assert table.weight.grad.to_dense().tolist() == [[0, 0], [0.5, 0.5], [0, 0]]
        assert tables[2].weight.grad is None
