"""The fused optimizers and the list ops on DTensors, against themselves on whole tensors."""

import pytest
import torch
from L0.run_optimizers.training import MAKERS, assert_near
from L0.run_parallel.ranks import on_ranks
from L0.run_parallel.sharded import mesh_of, whole
from L0.run_parallel.test_collective_order import AsNccl
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from apex import optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from apex.kernels import backends
from apex.parallel.LARC import LARC

# Even, uneven, empty on rank 1, by columns, replicated, and no DTensor.
LAYOUTS = [
    ((4, 3), Shard(0)),
    ((5, 3), Shard(0)),
    ((1, 6), Shard(0)),
    ((2, 7), Shard(1)),
    ((3,), Replicate()),
    ((3,), None),
]
OPTIMIZERS = {
    **MAKERS,
    "largest novograd": lambda groups: optimizers.FusedNovoGrad(groups, norm_type=0),
    "clipping adam": lambda groups: optimizers.FusedAdam(groups, lr=0.1, eps=0.1, max_grad_norm=0.5),
    "larc": lambda groups: LARC(optimizers.FusedSGD(groups, lr=1.0)),
}


def spread(tensor, placement, mesh):
    placements = [Replicate()] * (mesh.ndim - 1) + [placement]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None) if placement else tensor


def twins(mesh, copies=1):
    plain = [nn.Parameter(torch.randn(shape)) for shape, _ in LAYOUTS * copies]
    layouts = zip(plain, LAYOUTS * copies, strict=True)
    return plain, [nn.Parameter(spread(p.detach().clone(), placement, mesh)) for p, (_, placement) in layouts]


def give_gradients(plain, sharded, mesh):
    for index, (param, twin) in enumerate(zip(plain, sharded, strict=True)):
        param.grad = torch.randn_like(param)
        twin.grad = spread(param.grad.clone(), LAYOUTS[index % len(LAYOUTS)][1], mesh)


def in_groups(params):
    return [{"params": params[start : start + 3]} for start in range(0, len(params), 3)]


@pytest.mark.parametrize(
    ("name", "shape"), [*((name, (2,)) for name in OPTIMIZERS), ("lamb", (1, 2)), ("lamb", (2, 1))], ids=str
)
@on_ranks
def test_shards_step_as_the_whole_tensors_do(rank, name, shape):
    plain, sharded = twins(mesh := mesh_of(*shape))
    both = [OPTIMIZERS[name](in_groups(params)) for params in (plain, sharded)]
    for step in range(3):
        give_gradients(plain, sharded, mesh)
        plain[step].grad = sharded[step].grad = None
        for optimizer in both:
            optimizer.step()
    assert_near(list(map(whole, sharded)), plain)


@pytest.mark.parametrize(
    ("name", "count"),
    [("adam", 0), ("sgd", 0), ("adagrad", 0), ("lamb", 2), ("mixed lamb", 2), ("novograd", 1)],
)
@on_ranks
def test_collectives_depend_neither_on_the_tensors_nor_on_their_gradients(rank, name, count):
    plain, sharded = twins(mesh := mesh_of(2), copies=7)
    optimizer = OPTIMIZERS[name](in_groups(sharded))
    for idle in (0, 4, len(sharded)):
        give_gradients(plain, sharded, mesh)
        for param in sharded[: idle * rank]:
            param.grad = None
        with AsNccl() as collectives:
            optimizer.step()
        assert len(collectives.issued) == count
        if count:
            collectives.assert_ranks_agree()


@pytest.mark.parametrize("kind", [optimizers.FusedAdam, optimizers.FusedMixedPrecisionLamb])
@on_ranks
def test_a_step_that_is_given_a_grad_scaler_skips_on_all_ranks(rank, kind):
    _, (param, *_) = twins(mesh_of(2))
    optimizer, scaler = kind([param]), torch.amp.GradScaler("cpu", init_scale=16.0)
    for overflows in (True, False):
        before = whole(param)
        optimizer.zero_grad()
        scaler.scale(param.to_local().sum() * (torch.inf if overflows and rank else 1)).backward()
        optimizer.step(grad_scaler=scaler)
        scaler.update()
        assert torch.equal(whole(param), before) == overflows and scaler.get_scale() == 8


class Namespaces(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += [func.namespace] + ["DTensor"] * (DTensor in types)
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(backends.backend("cpu").ops is None, reason="the kernels are not built")
@pytest.mark.parametrize("name", list(MAKERS))
@on_ranks
def test_the_kernel_runs_on_the_local_shards(rank, name):
    plain, sharded = twins(mesh := mesh_of(2))
    give_gradients(plain, sharded, mesh)
    (optimizer := MAKERS[name](sharded)).step()
    with Namespaces() as ops:
        optimizer.step()
    assert "apex_cpu" in ops.seen and "DTensor" not in ops.seen


@pytest.mark.parametrize("order", [2, 1, 3.5, torch.inf])
@on_ranks
def test_clipping(rank, order):
    plain, sharded = twins(mesh := mesh_of(2))
    give_gradients(plain, sharded, mesh)
    sharded[4].grad = DTensor.from_local(plain[4].grad * (3 * rank - 1), mesh, [Partial()])
    _, idle = twins(mesh)
    idle[0].grad = torch.ones_like(idle[0]) if rank else None
    with AsNccl() as collectives:
        norm = clip_grad_norm_([*sharded[:4], idle[0]], 1e9, order)
    collectives.assert_ranks_agree()
    assert len(collectives.issued) == 1 and type(norm) is torch.Tensor
    torch.testing.assert_close(
        clip_grad_norm_(sharded, 0.5, order), nn.utils.clip_grad_norm_(plain, 0.5, order)
    )
    assert_near([whole(param.grad) for param in sharded], [param.grad for param in plain])


@pytest.mark.parametrize("name", ["adam", "lamb"])
@on_ranks
def test_gradients_in_another_layout_than_their_weights(rank, name):
    plain, sharded = twins(mesh := mesh_of(2))
    give_gradients(plain, sharded, mesh)
    for index in (1, 4):
        sharded[index].grad = DTensor.from_local(plain[index].grad * (3 * rank - 1), mesh, [Partial()])
    for params in (plain, sharded):
        MAKERS[name](params).step()
    assert_near(list(map(whole, sharded)), plain)


@on_ranks
def test_a_step_fails_a_waiting_backward_pass_as_torchs_does(rank):
    _, (param, *_) = twins(mesh_of(2))
    param.grad, loss = torch.ones_like(param), param.square().sum()
    optimizers.FusedAdam([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
