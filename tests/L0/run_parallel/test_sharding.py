"""amp under ZeroRedundancyOptimizer, FSDP2, FSDP1 and tensor parallelism."""

import contextlib
import copy
import functools
from unittest import mock

import gpu
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from L0.run_parallel.ranks import on_ranks
from L0.run_parallel.sharded import (
    OPTIMIZERS,
    Model,
    assert_learnt,
    build,
    each_fp16_level,
    each_level,
    each_optimizer,
    fsdp1,
    fsdp2,
    fsdp2_in_part,
    groups_of,
    initialize,
    loss_of,
    loss_scale,
    mesh_of,
    no_sync,
    reference,
    train,
    weights,
)
from L0.run_parallel.test_collective_order import AsNccl
from L0.run_parallel.training import backward, batch, from_each_rank
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from apex import amp, parallel
from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.optimizers import FusedAdam as LegacyAdam
from apex.parallel.LARC import LARC

each_engine = pytest.mark.parametrize("engine", ["ZeRO", "FSDP2"])
fused_or_not = pytest.mark.parametrize("kind", ["SGD", "FusedSGD"])
CLIPS = {"torch": nn.utils.clip_grad_norm_, "apex": clip_grad_norm_}


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@each_engine
@each_fp16_level
@each_optimizer
@on_ranks
def test_every_optimizer_learns(rank, engine, level, kind):
    model, optimizer = build(engine, level, kind)
    train(model, optimizer, range(3), rank)
    assert_learnt(weights(model, optimizer), reference(kind)[0], level)


@each_engine
@each_level
@pytest.mark.parametrize(("kind", "clip"), [("AdamW", "torch"), ("FusedAdam", "apex")])
@on_ranks
def test_accumulating_and_clipping(rank, engine, level, kind, clip):
    model, optimizer = build(engine, level, kind)
    norms = train(model, optimizer, range(2), rank, [True, False, True], CLIPS[clip])
    expected, expected_norms = reference(kind, steps=2, passes=3, clipped=True)
    assert norms == pytest.approx(expected_norms, rel=2e-2 if level in ("O4", "O5") else 2e-3)
    assert torch.equal(*from_each_rank(torch.tensor(norms))) and min(norms) > 0.1
    assert_learnt(weights(model, optimizer), expected, level)


@pytest.mark.parametrize("engine", ["ZeRO", "FSDP2", "FSDP1", "FSDP1, original"])
@pytest.mark.parametrize("delay", [False, True])
@on_ranks
def test_the_scale_grows_only_between_reductions(rank, engine, delay):
    model, optimizer = any_engine(engine, "O1")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 64.0, "unskipped": 1998}})
    train(model, optimizer, range(2), rank, [True, False, False, True], delay=delay)
    assert loss_scale() == 128
    assert_learnt(weights(model, optimizer), expected_of(engine, steps=2, passes=4), "O1")


HOLDERS = {
    "FSDP2, fp32 sums": lambda: {"mp_policy": MixedPrecisionPolicy(torch.float16, torch.float32)},
    "FSDP2, replicated": lambda: {"mesh": mesh_of(2, 1)},
}


@contextlib.contextmanager
def no_all_reduce(model):
    model.set_requires_all_reduce(False)
    yield
    model.set_requires_all_reduce(True)


@pytest.mark.parametrize(
    ("engine", "level"),
    [("FSDP2", "O1"), *((e, "O2") for e in ("FSDP2", *HOLDERS)), ("FSDP1", "O1"), ("FSDP1, original", "O1")],
)
@on_ranks
def test_held_back_gradients_follow_the_scale_of_each_loss(rank, engine, level):
    if engine.startswith("FSDP1"):
        model = fsdp1(Model().requires_grad_(), use_orig_params="original" in engine)
        optimizer = OPTIMIZERS["SGD"](model.parameters())
    else:
        model, optimizer = build("FSDP2", None, **HOLDERS.get(engine, dict)())
    initialize(model, optimizer, level, num_losses=4)
    scales = enumerate([64.0, 1024.0, 16.0, 256.0])
    amp.load_state_dict({f"loss_scaler{i}": {"loss_scale": scale, "unskipped": 0} for i, scale in scales})
    hold = no_all_reduce if "replicated" in engine else no_sync
    for step in range(2):
        optimizer.zero_grad()
        for part, syncs in enumerate([step == 0, False, False, True]):
            with contextlib.nullcontext() if syncs else hold(model):
                backward(loss_of(model, 10 * step + part, rank) / 4, optimizer, loss_id=part)
        optimizer.step()
    assert_learnt(weights(model), expected_of(engine, steps=2, passes=4), level)


@pytest.mark.parametrize("engine", ["FSDP2", "FSDP1", "FSDP1, original"])
@pytest.mark.parametrize("delay", [False, True])
@on_ranks
def test_sync_that_is_switched_off_only_inside_scale_loss(rank, engine, delay):
    model, optimizer = any_engine(engine, "O1")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 64.0, "unskipped": 1998}})
    backward(loss_of(model, 0, rank) / 3, optimizer)
    loss = loss_of(model, 1, rank) / 3
    with amp.scale_loss(loss, optimizer, delay_unscale=delay) as scaled, no_sync(model):
        scaled.backward()
    backward(loss_of(model, 2, rank) / 3, optimizer)
    optimizer.step()
    assert loss_scale() == 128
    assert_learnt(weights(model), expected_of(engine, steps=1, passes=3), "O1")


@each_engine
@pytest.mark.parametrize(("kind", "level"), [("SGD", "O2"), ("FusedSGD", "O5")])
@on_ranks
def test_masters_are_sharded_and_small_steps_add_up(rank, engine, kind, level):
    model, optimizer = build(engine, level, kind)
    trained = sum(param.numel() for param in Model().parameters() if param.requires_grad)
    held = [local(w) for w in amp.master_params(optimizer) if w.dtype is torch.float32 and w.requires_grad]
    counts = from_each_rank(torch.tensor(sum(weight.numel() for weight in held)))
    assert sum(counts) == trained and max(counts) < 0.6 * trained
    assert all(param.itemsize == 2 for param in model.parameters() if param.requires_grad)

    plain, plain_optimizer = build("none", None)
    for group in (*optimizer.param_groups, *plain_optimizer.param_groups):
        group["lr"] = 1e-4
    train(model, optimizer, range(3), rank)
    train(plain, plain_optimizer, range(3), with_amp=False)
    assert_learnt(weights(model, optimizer), weights(plain), level)


def any_engine(engine, level, kind="SGD"):
    if not engine.startswith("FSDP1"):
        return build(engine, level, kind)
    model = fsdp1(Model().requires_grad_(), use_orig_params="original" in engine)
    return initialize(model, OPTIMIZERS[kind](model.parameters()), level)


def expected_of(engine, kind="SGD", steps=3, passes=1):
    """FSDP1's flat weights can be neither frozen in part nor sorted into groups."""
    if not engine.startswith("FSDP1"):
        return reference(kind, steps, passes)[0]
    model = Model().requires_grad_()
    with amp.disable_casts():
        train(
            model, OPTIMIZERS[kind](model.parameters()), range(steps), None, [True] * passes, with_amp=False
        )
    return weights(model)


@pytest.mark.parametrize(
    ("engine", "level"),
    [(engine, level) for engine in ("ZeRO", "FSDP2") for level in ("O1", "O2")]
    + [("FSDP1", "O1"), ("FSDP1, original", "O1")],
)
@pytest.mark.parametrize(("kind", "passes"), [("SGD", 2), ("FusedSGD", 1)])
@on_ranks
def test_when_one_shard_overflows_all_ranks_skip(rank, engine, level, kind, passes):
    model, optimizer = any_engine(engine, level, kind)
    before = weights(model, optimizer)
    with amp.scale_loss(loss_of(model, 0, rank), optimizer) as scaled:
        scaled.backward()
        if rank == 1:
            grads = (local(param.grad) for param in model.parameters() if param.grad is not None)
            next(grad for grad in grads if grad.numel()).detach().view(-1)[0] = torch.inf
    for _ in range(1, passes):
        backward(loss_of(model, 1, rank), optimizer)
    optimizer.step()
    assert loss_scale() == 512 and torch.equal(weights(model, optimizer), before)
    train(model, optimizer, range(3), rank)
    assert_learnt(weights(model, optimizer), expected_of(engine), level)


@each_fp16_level
@on_ranks
def test_an_overflow_that_fsdp2_holds_back_is_judged_when_it_is_reduced(rank, level):
    model, optimizer = build("FSDP2", level)
    before = weights(model)
    with no_sync(model):
        backward(loss_of(model, 0, rank) * (1e9 if rank else 1), optimizer)
    backward(loss_of(model, 1, rank), optimizer)
    optimizer.step()
    assert loss_scale() == 512 and torch.equal(weights(model), before)


@on_ranks
def test_ranks_start_from_the_first_ones_loss_scale(rank):
    model, optimizer = build("FSDP2", "O2")
    if rank == 0:
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 64.0, "unskipped": 0}})
    train(model, optimizer, range(3), rank)
    assert loss_scale() == 64
    assert_learnt(weights(model), reference()[0], "O2")


with_unused_weights = pytest.mark.skipif(
    not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="this FSDP2 cannot reduce them"
)


class Branching(Model):
    def forward(self, tokens):
        return self.head(self.blocks[dist.get_rank()](self.embedding(tokens)))


@pytest.mark.parametrize(("level", "kind"), [("O1", "AdamW"), ("O2", "FusedLAMB")])
@pytest.mark.parametrize("engine", ["ZeRO, apex's DDP", pytest.param("FSDP2", marks=with_unused_weights)])
@on_ranks
def test_weights_that_one_rank_does_not_use(rank, engine, level, kind):
    plain, plain_optimizer = build("none", None, kind)
    for step in range(2):
        plain_optimizer.zero_grad()
        for index, block in enumerate(plain.blocks):
            (loss_of(nn.Sequential(plain.embedding, block, plain.head), 10 * step, index) / 2).backward()
        plain_optimizer.step()
    model = Branching()
    if engine == "FSDP2":
        fully_shard(model, mesh=mesh_of(2)).set_reduce_scatter_unused_params(True)
    model, optimizer = build(engine.replace("FSDP2", "none"), level, kind, model=model)
    with AsNccl() as collectives:
        train(model, optimizer, range(2), rank)
    collectives.assert_ranks_agree()
    assert_learnt(weights(model, optimizer), weights(plain), level)


@pytest.mark.parametrize("engine", ["ZeRO", "ZeRO, apex's DDP"])
@on_ranks
def test_zero_on_differently_seeded_ranks(rank, engine):
    model, optimizer = build(engine, "O2", seed=rank)
    train(model, optimizer, range(3), rank)
    assert_learnt(weights(model, optimizer), reference()[0], "O5")  # rank 1's masters start rounded
    assert torch.equal(*from_each_rank(nn.utils.parameters_to_vector(model.parameters()).detach()))


@each_fp16_level
@pytest.mark.parametrize("as_buckets", [False, True])
@on_ranks
def test_zero_with_a_scheduler_and_weights_that_join_later(rank, level, as_buckets):
    def run(model, optimizer, rank):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(model, optimizer, [step], rank, with_amp=rank is not None)
            scheduler.step()
            if step == 0:
                optimizer.add_param_group({"params": list(late(model))})
                model.requires_grad_()
                model.zero_grad()

    def late(model):
        return getattr(model, "module", model).blocks[1].up.parameters()

    def early(model):
        return [param for param in model.parameters() if param not in set(late(model))]

    plain, model = Model(), Model()
    run(plain, torch.optim.SGD(early(plain), lr=0.2), None)
    options = {"lr": 0.2, "parameters_as_bucket_view": as_buckets}
    _, optimizer = initialize(model, ZeroRedundancyOptimizer(early(model), torch.optim.SGD, **options), level)
    run(parallel.DistributedDataParallel(model), optimizer, rank)
    assert_learnt(weights(model, optimizer), weights(plain), level)


@each_engine
@on_ranks
def test_larc(rank, engine):
    plain, plain_optimizer = build("none", None)
    train(plain, LARC(plain_optimizer), range(3), with_amp=False)
    model, optimizer = build(engine, "O2")
    train(model, LARC(optimizer), range(3), rank)
    assert_learnt(weights(model, optimizer), weights(plain), "O2")


def larc_of_sgd(groups, **options):
    return LARC(torch.optim.SGD(groups, **options))


@on_ranks
def test_larc_inside_zero(rank):
    make = functools.partial(larc_of_sgd, lr=0.1)
    plain, plain_optimizer = build("none", None, make)
    train(plain, plain_optimizer, range(3), with_amp=False)
    model, optimizer = build("ZeRO", "O2", make)
    train(model, optimizer, range(3), rank)
    assert_learnt(weights(model, optimizer), weights(plain), "O2")


@pytest.mark.parametrize(
    "kind", ["FusedLAMB", "FusedNovoGrad", functools.partial(OPTIMIZERS["FusedAdam"], max_grad_norm=0.05)]
)
@on_ranks
def test_zero_without_amp(rank, kind):
    model, optimizer = build("ZeRO", None, kind)
    train(model, optimizer, range(3), rank, with_amp=False)
    assert_learnt(weights(model), reference(kind)[0], "O0")


@each_engine
@pytest.mark.parametrize("level", [None, "O2"])
@on_ranks
def test_the_legacy_adam_clips_by_the_norm_of_all_ranks(rank, engine, level):
    kind = functools.partial(LegacyAdam, lr=0.1, eps=0.1, max_grad_norm=0.05)
    model, optimizer = build(engine, level, kind)
    train(model, optimizer, range(3), rank, with_amp=bool(level))
    assert_learnt(weights(model, optimizer), reference(kind)[0], level or "O0")


FSDP2_OPTIONS = {
    "resharding": lambda: {"reshard_after_forward": True},
    "not resharding": lambda: {"reshard_after_forward": False},
    "replicated": lambda: {"mesh": mesh_of(2, 1)},
    "2-D": lambda: {"mesh": mesh_of(1, 2)},
    "fp32 sums": lambda: {"mp_policy": MixedPrecisionPolicy(torch.float16, torch.float32)},
    "offloaded": lambda: {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    "by columns": lambda: {"shard_placement_fn": lambda p: Shard(1) if p.shape[1:] == (8,) else None},
}


@each_fp16_level
@pytest.mark.parametrize("option", list(FSDP2_OPTIONS))
@on_ranks
def test_fsdp2s_options(rank, level, option):
    model, optimizer = build("FSDP2", level, "FusedLAMB", **FSDP2_OPTIONS[option]())
    train(model, optimizer, range(2), rank, [False, True], clip_grad_norm_)
    assert_learnt(weights(model), reference("FusedLAMB", steps=2, passes=2, clipped=True)[0], level)


@each_fp16_level
@pytest.mark.parametrize("how", list(CheckpointImpl))
@on_ranks
def test_fsdp2_with_activation_checkpoints(rank, level, how):
    model = Model()
    model.blocks = nn.Sequential(*(checkpoint_wrapper(block, how) for block in model.blocks))
    model, optimizer = build("FSDP2", level, model=model)
    train(model, optimizer, range(3), rank)
    assert_learnt(weights(model), reference()[0], level)


@pytest.mark.parametrize("engine", ["ZeRO", "FSDP2", "FSDP2, norm apart"])
@pytest.mark.parametrize("level", ["O2", "O5"])
@on_ranks
def test_batch_norms_keep_float32_statistics(rank, engine, level):
    def run(model, optimizer, with_amp):
        for step in range(3):
            optimizer.zero_grad()
            loss = F.mse_loss(model(batch(step)[0]), batch(step)[1])  # the same batch, for the statistics
            backward(loss, optimizer) if with_amp else loss.backward()
            optimizer.step()

    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
    plain, norm = copy.deepcopy(model), model[1]
    start = torch.cat([weights(model[index]) for index in (0, 3)])
    run(plain, torch.optim.SGD(plain.parameters(), lr=0.1), False)
    if engine == "ZeRO":
        options = {"lr": 0.1, "parameters_as_bucket_view": True}
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
    else:
        for module in [norm] * ("apart" in engine) + [model]:
            fully_shard(module, mesh=mesh_of(2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run(*initialize(model, optimizer, level), True)
    assert norm.running_var.dtype is torch.float32 and (norm.weight.itemsize == 2) == (engine == "FSDP2")
    torch.testing.assert_close(weights(norm), weights(plain[1]), rtol=0, atol=3e-3)
    moved = [
        torch.cat([weights(m[index], optimizer if m is model else None) for index in (0, 3)])
        for m in (model, plain)
    ]
    assert_learnt(*moved, level, start)


@pytest.mark.parametrize(("level", "frozen"), [("O2", [0, 1]), ("O2", [0, 3]), ("O5", [0, 1, 3])], ids=str)
@on_ranks
def test_fsdp2_with_a_batch_norm_in_a_group_that_is_unfrozen_later(rank, level, frozen):
    def run(model, optimizer, with_amp):
        for step in range(3):
            optimizer.zero_grad()
            loss = F.mse_loss(model(batch(step)[0]), batch(step)[1])
            backward(loss, optimizer) if with_amp else loss.backward()
            optimizer.step()
            model.requires_grad_()
        return weights(model)

    body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16).eval(), nn.Tanh(), nn.Linear(16, 8))
    for index in frozen:
        body[index].requires_grad_(False)
    model = nn.Sequential(body, nn.Linear(8, 4))
    plain, start = copy.deepcopy(model), weights(model)
    expected = run(plain, torch.optim.SGD(plain.parameters(), lr=0.1), False)
    for module in (body, model):
        fully_shard(module, mesh=mesh_of(2))
    actual = run(*initialize(model, torch.optim.SGD(model.parameters(), lr=0.1), level), True)
    assert_learnt(actual, expected, level, start)


@fused_or_not
@on_ranks
def test_edits_of_sharded_weights_count(rank, kind):
    def run(model, optimizer, rank):
        train(model, optimizer, [0], rank, with_amp=rank is not None)
        with torch.no_grad():
            model.blocks[0].up.weight.mul_(0.5)
            local(optimizer.param_groups[1]["params"][0]).add_(0.25)
            optimizer.param_groups[1]["params"][1].sub_(0.25)
            model.state_dict()["head.weight"].mul_(0.5)
        train(model, optimizer, [1], rank, with_amp=rank is not None)
        return weights(model)

    expected = run(*build("none", None), None)
    torch.testing.assert_close(run(*build("FSDP2", "O2", kind), rank), expected, rtol=0, atol=5e-4)


@each_fp16_level
@pytest.mark.parametrize("kind", ["AdamW", "FusedAdam", "FusedLAMB"])
@on_ranks
def test_tensor_and_sequence_parallelism(rank, level, kind):
    def run(model, optimizer, with_amp):
        for step in range(3):
            optimizer.zero_grad()
            inputs, targets = batch(step)
            loss = F.mse_loss(model(inputs.chunk(2)[rank] if with_amp else inputs), targets)
            backward(loss, optimizer) if with_amp else loss.backward()
            clip_grad_norm_(amp.master_params(optimizer), 0.5)
            optimizer.step()
        return weights(model)

    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    nn.init.normal_(model[0].bias)
    plain, start = copy.deepcopy(model), weights(model)
    expected = run(plain, OPTIMIZERS[kind](plain.parameters()), False)
    plan = {
        "0": SequenceParallel(sequence_dim=0),  # its weights' gradients come as sums that are yet to be made
        "1": ColwiseParallel(input_layouts=Shard(0)),
        "3": RowwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh_of(2), plan)
    actual = run(*initialize(model, OPTIMIZERS[kind](model.parameters()), level), True)
    assert_learnt(actual, expected, level, start)


@pytest.mark.parametrize(("level", "kind"), [("O1", "FusedAdam"), ("O4", "AdamW")])
@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize("wrapped", ["before", "after"])
@on_ranks
def test_fsdp1_learns(rank, level, original, wrapped, kind):
    model = Model().requires_grad_()
    if wrapped == "after" and original:
        model, optimizer = initialize(model, OPTIMIZERS[kind](model.parameters()), level)
        model = fsdp1(model, use_orig_params=True)
    else:
        model = fsdp1(
            initialize(model, None, level) if wrapped == "after" else model, use_orig_params=original
        )
        model, optimizer = initialize(model, OPTIMIZERS[kind](model.parameters()), level)
    train(model, optimizer, range(2), rank, [True, False, True])
    assert_learnt(weights(model), expected_of("FSDP1", "AdamW", steps=2, passes=3), level)


@pytest.mark.parametrize(
    "options",
    [
        {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
        {"sharding_strategy": ShardingStrategy.NO_SHARD},
        {"mixed_precision": MixedPrecision(torch.float16, torch.float32)},
    ],
    ids=["gradients only", "no shards", "mixed"],
)
@pytest.mark.parametrize("original", [False, True])
@on_ranks
def test_fsdp1s_options(rank, options, original):
    model = fsdp1(Model().requires_grad_(), use_orig_params=original, **options)
    model, optimizer = initialize(model, OPTIMIZERS["SGD"](model.parameters()), "O1")
    train(model, optimizer, range(2), rank, [True, True])
    assert_learnt(weights(model), expected_of("FSDP1", steps=2, passes=2), "O1")


@on_ranks
def test_fsdp1_around_an_initialised_model_shares_its_overflow(rank):
    model, optimizer = build("none", "O1")
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    with amp.scale_loss(loss_of(model, 0, rank), optimizer) as scaled:
        scaled.backward()
        if rank == 1:
            next(param.grad for param in model.parameters() if param.grad is not None).fill_(torch.inf)
    assert loss_scale() == 512


@contextlib.contextmanager
def refused(model, message):
    with pytest.raises(RuntimeError, match=message):
        yield
    assert all(param.dtype is torch.float32 for param in model.parameters())
    assert not hasattr(amp._amp_state, "opt_properties")


@on_ranks
def test_what_cannot_work_is_refused_before_anything_changes(rank):
    with refused(model := fsdp1(Model().requires_grad_()), "FSDP1.*O1 or O4.*fully_shard"):
        initialize(model, None, "O2")
    with refused(model := fsdp2(Model()), "keep_fp32: FSDP2 has blocks.0.norm.weight.*fully_shard"):
        initialize(model, None, "O2", keep_fp32=nn.LayerNorm)
    loss_of(model, 0, rank)
    with refused(model, "FSDP2 has run.*before the first forward"):
        initialize(model, None, "O5")
    with refused(model := fsdp2(Model().to("meta")), "meta device.*to_empty"):
        initialize(model, None, "O2")
    with refused(model := Model(), "overlap_with_ddp.*O4"):
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.1)
        initialize(model, zero, "O1")


@pytest.mark.parametrize("shard", [fsdp1, fsdp2])
@on_ranks
def test_exporting_a_sharded_model_is_refused_without_a_collective(rank, shard):
    model, tokens = shard(Model().requires_grad_()).eval(), torch.arange(4)
    if rank == 0:
        with pytest.raises(RuntimeError, match="FSDP has sharded.*full_state_dict"), amp.export_mode():
            torch.jit.trace(model, tokens)


@pytest.mark.parametrize("shard", [fsdp1, fsdp2, fsdp2_in_part])
@on_ranks
def test_an_optimizer_from_before_the_sharding_is_refused(rank, shard):
    model = Model().requires_grad_()
    early = OPTIMIZERS["FusedAdam"](model.parameters())
    with refused(model := shard(model), "FSDP has replaced the weights.*Shard the model first"):
        initialize(model, early, "O1")
    of_no_model = OPTIMIZERS["SGD"](Model().parameters())
    initialize(model, [OPTIMIZERS["SGD"](model.parameters()), of_no_model], "O1")


@on_ranks
def test_sharding_too_late_is_refused(rank):
    with pytest.raises(RuntimeError, match="FSDP1.*O1 or O4"):
        loss_of(fsdp1(initialize(Model(), None, "O5"), use_orig_params=True), 0, rank)
    for shard in (fsdp1, fsdp2, fsdp2_in_part):
        model, optimizer = build("none", "O1", model=Model().requires_grad_())
        with pytest.raises(RuntimeError, match="FSDP has replaced the weights.*Shard the model first"):
            train(shard(model), optimizer, [0], rank)


@on_ranks
def test_fsdp2_keeps_a_module_in_float32_that_has_its_own_group(rank):
    model = fsdp2(Model())
    model, optimizer = initialize(model, OPTIMIZERS["SGD"](groups_of(model)), "O2", keep_fp32="blocks.0")
    train(model, optimizer, range(3), rank)
    assert [block.up.weight.dtype for block in model.blocks] == [torch.float32, torch.float16]
    assert_learnt(weights(model), reference()[0], "O2")


@on_ranks
def test_layerwise_optimizers_warn_of_fsdp1(rank):
    with pytest.warns(UserWarning, match="FusedLAMB.*FSDP1.*fully_shard"):
        OPTIMIZERS["FusedLAMB"](fsdp1(Model().requires_grad_()).parameters())


@pytest.mark.cuda(devices=2)
@pytest.mark.parametrize("engine", ["ZeRO, apex's DDP", "FSDP2"])
@pytest.mark.parametrize(("level", "syncs"), [("O1", 1), ("O2", 1), ("O5", 0)])
@pytest.mark.parametrize("kind", ["FusedAdam", "FusedLAMB", "FusedNovoGrad"])
@on_ranks
def test_sharding_adds_no_host_sync(rank, engine, level, syncs, kind):
    with torch.cuda.device(rank):
        options = {"mesh": mesh_of(2, device="cuda")} if engine == "FSDP2" else {}
        model, optimizer = build(engine, level, kind, model=Model().cuda(), **options)
        train(model, optimizer, range(2), rank)
        optimizer.zero_grad()
        loss = loss_of(model, 20, rank)
        with gpu.measure() as cost:
            backward(loss, optimizer)
            clip_grad_norm_(amp.master_params(optimizer), 1e3)
            optimizer.step()
        assert cost.host_syncs == syncs, cost.sync_sites
        assert_learnt(weights(model, optimizer), reference(kind)[0], level)


@pytest.mark.cuda(devices=2)
@each_fp16_level
@on_ranks
def test_fsdp2_with_shards_in_host_memory(rank, level):
    with torch.cuda.device(rank):
        options = {"mesh": mesh_of(2, device="cuda"), "offload_policy": CPUOffloadPolicy()}
        model, optimizer = build("FSDP2", level, "FusedLAMB", **options)
        dtypes = []
        model.head.register_forward_hook(lambda *call: dtypes.append(call[-1].dtype))
        train(model, optimizer, range(3), rank)
        assert set(dtypes) == {torch.float16} and all(w.is_cpu for w in amp.master_params(optimizer))
        assert_learnt(weights(model), reference("FusedLAMB")[0], level)


@on_ranks
def test_unscaling_waits_for_the_stream_on_which_fsdp2_reduces(rank):
    model, optimizer = build("FSDP2", "O1", "SGD")
    model.set_is_last_backward(False)
    recorded, awaited = [], []

    def record_event(*_):
        recorded.append(torch.cpu.Event())
        return recorded[-1]

    def wait_event(_, event):
        awaited.append(event)

    with mock.patch.multiple(torch.cpu.Stream, record_event=record_event, wait_event=wait_event):
        backward(loss_of(model, 0, rank), optimizer)
    assert recorded[-1] in awaited
