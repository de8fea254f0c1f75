"""torch.distributed.checkpoint, and ZeRO's consolidated state."""

import copy
import functools
import io
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from L0.run_parallel.ranks import on_ranks
from L0.run_parallel.sharded import (
    ADAM,
    OPTIMIZERS,
    Model,
    assert_learnt,
    build,
    each_fp16_level,
    each_optimizer,
    fsdp1,
    initialize,
    loss_of,
    reference,
    train,
    weights,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from apex import amp, optimizers

FOLDER = "checkpoint"


def state_of(model, optimizer, **options):
    saved = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return {"model": saved[0], "optimizer": saved[1], "amp": amp.state_dict()}


def restore(model, optimizer, state, **options):
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **parts, options=StateDictOptions(**options))
    amp.load_state_dict(state["amp"])


def save(model, optimizer, **options):
    if dist.get_rank() == 0:
        shutil.rmtree(FOLDER, ignore_errors=True)
    dist.barrier()
    dcp.save(state_of(model, optimizer, **options), checkpoint_id=FOLDER)


def load(model, optimizer, **options):
    dcp.load(state := state_of(model, optimizer, **options), checkpoint_id=FOLDER)
    restore(model, optimizer, state, **options)


def finish(model, optimizer, rank):
    train(model, optimizer, [2], rank)
    return weights(model, optimizer), copy.deepcopy(amp.state_dict())


def assert_same(resumed, unbroken):
    assert torch.equal(resumed[0], unbroken[0]) and resumed[1] == unbroken[1]


def assert_resumes(make, rank, before=lambda *run: train(*run, range(2), dist.get_rank()), **options):
    first = make(seed=0)
    before(*first)
    save(*first, **options)
    unbroken = finish(*first, rank)
    amp.reset()
    second = make(seed=1)
    load(*second, **options)
    assert_same(finish(*second, rank), unbroken)


@pytest.mark.parametrize("engine", ["DDP", "FSDP2"])
@each_fp16_level
@each_optimizer
@on_ranks
def test_a_distributed_checkpoint_resumes_exactly(rank, engine, level, kind):
    assert_resumes(functools.partial(build, engine, level, kind), rank)


@pytest.mark.parametrize("kind", ["AdamW", "FusedNovoGrad"])
@pytest.mark.parametrize("option", ["flatten_optimizer_state_dict", "cpu_offload"])
@on_ranks
def test_options_of_a_sharded_checkpoint(rank, kind, option):
    assert_resumes(functools.partial(build, "FSDP2", "O5", kind), rank, **{option: True})


@pytest.mark.parametrize("original", [False, True])
@on_ranks
def test_fsdp1_resumes_exactly(rank, original):
    def make(seed):
        model = fsdp1(Model(seed).requires_grad_(), use_orig_params=original)
        return initialize(model, OPTIMIZERS["FusedAdam"](model.parameters()), "O1")

    assert_resumes(make, rank, full_state_dict=True)  # torch cannot load FSDP1's empty shards


@pytest.mark.parametrize("engine", ["DDP", "FSDP2"])
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(optimizers.FusedAdam, capturable=True, master_weights=True, **ADAM),
        functools.partial(optimizers.FusedMixedPrecisionLamb, reduced_precision_dtype=torch.bfloat16, **ADAM),
    ],
    ids=["adam", "lamb"],
)
@on_ranks
def test_an_optimizers_own_masters_resume_exactly(rank, engine, make):
    def build_in_bfloat16(seed):
        amp.initialize([], enabled=False)
        return build(engine, None, make, model=Model(seed).bfloat16())

    assert_resumes(build_in_bfloat16, rank)


def with_a_pause(model, optimizer):
    train(model, optimizer, [0], dist.get_rank())
    model.head.bias.requires_grad_(False)
    train(model, optimizer, [1], dist.get_rank())
    model.head.bias.requires_grad_()


@pytest.mark.parametrize("kind", ["FusedAdam", "capturable"])
@on_ranks
def test_a_weight_that_missed_steps_keeps_its_count(rank, kind):
    assert_resumes(functools.partial(build, "FSDP2", "O2", kind), rank, with_a_pause)


@pytest.mark.parametrize("kind", ["FusedAdam", "capturable"])
@pytest.mark.parametrize("broadcast", [False, True])
@on_ranks
def test_a_full_state_dict_keeps_that_count(rank, kind, broadcast):
    with_a_pause(*(first := build("FSDP2", "O1", kind)))
    state = copy.deepcopy(state_of(*first, full_state_dict=True, cpu_offload=broadcast))
    unbroken = finish(*first, rank)
    amp.reset()
    second = build("FSDP2", "O1", kind, seed=1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    set_model_state_dict(second[0], state["model"], options=options)
    set_optimizer_state_dict(*second, state["optimizer"], options=options)
    amp.load_state_dict(state["amp"])
    assert_same(finish(*second, rank), unbroken)


@on_ranks
def test_zero_keeps_that_count(rank):
    amp.initialize([], enabled=False)
    with_a_pause(*(first := build("ZeRO, unwrapped", None, "FusedAdam")))
    states = consolidated(*first)["optimizer"]["state"].values()
    assert [state["step"] for state in states if "step" in state] == [1]


@pytest.mark.parametrize("options", [{}, {"init_zero": True, "reg_inside_moment": True}], ids=str)
@on_ranks
def test_a_checkpoint_before_novograds_first_step_changes_nothing(rank, options):
    make = functools.partial(build, "FSDP2", "O2", functools.partial(OPTIMIZERS["FusedNovoGrad"], **options))
    unsaved = finish(*make(), rank)
    save(*(first := make()))
    assert_same(finish(*first, rank), unsaved)
    load(*(second := make(seed=1)))
    assert_same(finish(*second, rank), unsaved)


@on_ranks
def test_loading_while_the_weights_are_gathered(rank):
    model, optimizer = build("FSDP2", "O2", "FusedAdam")
    train(model, optimizer, range(2), rank)
    state, saved = copy.deepcopy(model.state_dict()), weights(model)
    train(model, optimizer, [2], rank)
    with torch.no_grad():
        loss_of(model, 0, rank)  # leaves the root's weights gathered
    model.load_state_dict(state)
    assert torch.equal(weights(model), saved)


@pytest.mark.parametrize(
    ("kind", "level"), [("AdamW", "O0"), ("FusedAdam", "O2"), ("MixedLamb", "O2"), ("FusedNovoGrad", "O0")]
)
@on_ranks
def test_a_sharded_checkpoint_opens_unsharded(rank, kind, level):
    model, optimizer = build("FSDP2", "O2", kind)
    train(model, optimizer, range(2), rank)
    save(model, optimizer)
    saved = weights(model)
    amp.reset()
    model, optimizer = build("none", level, kind, seed=1)
    dcp.load(state := state_of(model, optimizer), checkpoint_id=FOLDER, no_dist=True)
    restore(model, optimizer, state)
    assert torch.equal(weights(model), saved)
    assert_learnt(finish(model, optimizer, None)[0], reference(kind)[0], "O2")


@pytest.mark.parametrize("engine", ["DDP", "FSDP2"])
@pytest.mark.parametrize("kind", ["capturable", "FusedNovoGrad"])
@pytest.mark.parametrize("broadcast", [False, True])
@on_ranks
def test_full_state_dicts(rank, engine, kind, broadcast):
    model, optimizer = build(engine, "O2", kind)
    train(model, optimizer, range(2), rank)
    state = copy.deepcopy(state_of(model, optimizer, full_state_dict=True, cpu_offload=broadcast))
    assert bool(state["model"]) == (rank == 0 or not broadcast)
    unbroken = finish(model, optimizer, rank)
    amp.reset()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    loads_first = broadcast and engine == "FSDP2"
    model, optimizer = build(engine, None if loads_first else "O2", kind, seed=1)
    set_model_state_dict(model, state["model"], options=options)
    if loads_first:
        initialize(model, optimizer, "O2")
    set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
    amp.load_state_dict(state["amp"])
    assert_same(finish(model, optimizer, rank), unbroken)


@on_ranks
def test_a_broadcast_into_16_bit_shards_warns(rank):
    model, _ = build("FSDP2", "O2", seed=1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with pytest.warns(UserWarning, match="broadcast_from_rank0.*before amp.initialize"):
        set_model_state_dict(model, {} if rank else Model().state_dict(), options=options)
    assert torch.equal(weights(model), weights(Model().half()))


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    dist.broadcast_object_list(message := [file.getvalue()])
    return torch.load(io.BytesIO(message[0]))


def consolidated(model, optimizer):
    optimizer.consolidate_state_dict()
    is_first = dist.get_rank() == 0
    state = is_first and {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "amp": amp.state_dict(),
    }
    return through_a_file(state)


@each_fp16_level
@each_optimizer
@on_ranks
def test_zero_resumes_exactly_in_either_order(rank, level, kind):
    model, optimizer = build("ZeRO", level, kind)
    train(model, optimizer, range(2), rank)
    state = consolidated(model, optimizer)
    unbroken = finish(model, optimizer, rank)
    for order in (["model", "optimizer"], ["optimizer", "model"]):
        amp.reset()
        model, optimizer = build("ZeRO", level, kind, seed=1)
        for name in (*order, "amp"):
            {"model": model, "optimizer": optimizer, "amp": amp}[name].load_state_dict(
                copy.deepcopy(state[name])
            )
        assert_same(finish(model, optimizer, rank), unbroken)


@on_ranks
def test_zero_loaded_before_initialize_and_without_state_of_its_own(rank):
    plain_sgd = functools.partial(torch.optim.SGD, lr=0.1)
    model, optimizer = build("ZeRO", "O2", plain_sgd)
    train(model, optimizer, range(2), rank)
    state, saved = consolidated(model, optimizer), weights(model, optimizer)
    model, optimizer = build("ZeRO, unwrapped", None, plain_sgd, seed=1)
    model.load_state_dict({name.removeprefix("module."): value for name, value in state["model"].items()})
    optimizer.load_state_dict(state["optimizer"])
    assert torch.equal(weights(*initialize(model, optimizer, "O2")), saved)


@pytest.mark.parametrize("kind", ["AdamW", "FusedNovoGrad"])
@on_ranks
def test_zeros_state_opens_in_a_plain_optimizer(rank, kind):
    model, optimizer = build("ZeRO", "O2", kind)
    train(model, optimizer, range(2), rank)
    state, saved = consolidated(model, optimizer), weights(model, optimizer)
    model, optimizer = build("DDP", "O2", kind, seed=1)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert torch.equal(weights(model), saved)
    assert_learnt(finish(model, optimizer, rank)[0], reference(kind)[0], "O2")
