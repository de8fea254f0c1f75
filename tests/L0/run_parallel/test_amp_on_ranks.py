"""amp under apex's DistributedDataParallel and under torch's."""

import contextlib
import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from L0.run_parallel.ranks import on_ranks
from L0.run_parallel.training import (
    WRAPPERS,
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

from apex import amp, fp16_utils, parallel
from apex.parallel.distributed import flat_dist_call

each_level = pytest.mark.parametrize("level", ["O1", "O2"])
each_wrapper = pytest.mark.parametrize("wrapper", list(WRAPPERS))
each_optimizer = pytest.mark.parametrize("kind", ["sgd", "fused"])
START = flat(network().parameters())


def one_process(level, steps):
    model, optimizer = initialized(level)
    train(model, optimizer, steps)
    return weights(optimizer)


def scale():
    return amp.state_dict()["loss_scaler0"]["loss_scale"]


@each_level
@each_wrapper
@each_optimizer
@on_ranks
def test_differently_seeded_ranks_match_one_process(rank, level, wrapper, kind):
    expected = one_process(level, range(4))
    model, optimizer = initialized(level, seed=rank, optimizer=kind)
    ddp = WRAPPERS[wrapper](model)
    for step in range(4):
        train(ddp, optimizer, [step], rank)
        assert_ranks_agree(model, optimizer)
    assert_same_training(weights(optimizer), expected, START)


@each_wrapper
@pytest.mark.parametrize("outermost", [False, True])
@on_ranks
def test_a_compiled_model_is_followed_too(rank, wrapper, outermost):
    expected = one_process("O2", range(2))
    model, optimizer = initialized("O2", seed=rank)
    compiled = functools.partial(torch.compile, backend="eager")
    ddp = compiled(WRAPPERS[wrapper](model)) if outermost else WRAPPERS[wrapper](compiled(model))
    train(ddp, optimizer, range(2), rank)
    assert_ranks_agree(model, optimizer)
    assert_same_training(weights(optimizer), expected, START)


@each_wrapper
@on_ranks
def test_fp16_optimizer_on_differently_seeded_ranks(rank, wrapper):
    model = fp16_utils.FP16Model(network(rank))
    optimizer = fp16_utils.FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=0.1), static_loss_scale=8)
    ddp = WRAPPERS[wrapper](model)
    optimizer.backward(ddp(batch(0, rank)[0]).mean())
    optimizer.step()
    assert torch.equal(*from_each_rank(weights(optimizer)))


@each_level
@each_wrapper
@each_optimizer
@on_ranks
def test_only_rank_0_loads_a_checkpoint(rank, level, wrapper, kind):
    model, optimizer = initialized(level, optimizer=kind)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 256.0, "unskipped": 7}})
    train(model, optimizer, range(2))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict(), amp.state_dict()))
    train(model, optimizer, range(2, 4))
    expected = weights(optimizer)

    model, optimizer = initialized(level, seed=5, optimizer=kind)
    if rank == 0:
        for owner, state in zip((model, optimizer, amp), saved, strict=True):
            owner.load_state_dict(state)
    train(WRAPPERS[wrapper](model), optimizer, range(2, 4), rank)
    assert_ranks_agree(model, optimizer)
    assert_same_training(weights(optimizer), expected, START)
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 256.0, "unskipped": 11}


@each_level
@each_wrapper
@on_ranks
def test_rank_0_loads_after_the_wrapping(rank, level, wrapper):
    model, optimizer = initialized(level)
    ddp = WRAPPERS[wrapper](model)
    if rank == 0:
        model.load_state_dict(network(3).state_dict())
    with pytest.warns(UserWarning, match="before wrapping") if rank else contextlib.nullcontext():
        train(ddp, optimizer, range(2), rank)
    assert_ranks_agree(model, optimizer)


@each_level
@each_wrapper
@each_optimizer
@on_ranks
def test_only_one_rank_overflows(rank, level, wrapper, kind):
    expected = one_process(level, [0, 2])
    model, optimizer = initialized(level, optimizer=kind)
    ddp = WRAPPERS[wrapper](model)
    for step in range(3):
        optimizer.zero_grad()
        backward(loss_of(ddp, step, rank) * (1e6 if (step, rank) == (1, 1) else 1), optimizer)
        optimizer.step()
        assert_ranks_agree(model, optimizer)
    assert scale() == 512
    assert_same_training(weights(optimizer), expected, START)


@each_wrapper
@on_ranks
def test_scales_stay_together_while_one_ranks_loss_is_nan(rank, wrapper):
    model, optimizer = initialized("O1")
    ddp = WRAPPERS[wrapper](model)
    for step in range(13):
        optimizer.zero_grad()
        backward(loss_of(ddp, step, rank) * (torch.nan if rank else 1), optimizer)
        optimizer.step()
    train(ddp, optimizer, [0], rank)
    assert_ranks_agree(model, optimizer)


@each_wrapper
@on_ranks
def test_overflow_in_a_weight_that_is_not_reduced(rank, wrapper):
    model, local = network(), nn.Parameter(torch.ones(()))
    both = [torch.optim.SGD(model.parameters(), lr=0.1), torch.optim.SGD([local], lr=0.1)]
    amp.initialize(model, both, opt_level="O1", verbosity=0, max_loss_scale=1024.0)
    ddp = WRAPPERS[wrapper](model)
    backward(loss_of(ddp, 0, rank) + local * (torch.inf if rank else 1), both)
    both[0].step()
    assert scale() == 512
    assert torch.equal(weights(both[0]), START)


@each_level
@each_wrapper
@each_optimizer
@pytest.mark.parametrize("delay_unscale", [False, True])
@on_ranks
def test_accumulation_under_no_sync(rank, level, wrapper, kind, delay_unscale):
    def run(model, optimizer, rank, no_sync):
        for step in range(3):
            optimizer.zero_grad()
            for part in range(2):
                with no_sync():
                    spike = 1e6 if (step, part) == (1, 0) and rank != 0 else 1
                    loss = loss_of(model, 3 * step + part, rank) * spike
                    backward(loss, optimizer, delay_unscale=delay_unscale)
            backward(loss_of(model, 3 * step + 2, rank), optimizer)
            optimizer.step()
        return weights(optimizer)

    expected = run(*initialized(level), None, contextlib.nullcontext)
    model, optimizer = initialized(level, seed=rank, optimizer=kind)
    ddp = WRAPPERS[wrapper](model)
    assert_same_training(run(ddp, optimizer, rank, ddp.no_sync), expected, START)
    assert_ranks_agree(model, optimizer)
    assert scale() == 512


@each_level
@on_ranks
def test_a_forward_pass_without_gradients_does_not_put_off_the_check(rank, level):
    model, optimizer = initialized(level)
    ddp = WRAPPERS["torch"](model)
    loss = loss_of(ddp, 0, rank) * 1e38
    with torch.no_grad():
        loss_of(ddp, 1, rank)
    backward(loss, optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()
    assert torch.equal(weights(optimizer), START) and scale() == 512


@each_level
@each_wrapper
@on_ranks
def test_accumulation_into_bucket_views(rank, level, wrapper):
    def run(model, optimizer, rank):
        for step in range(3):
            optimizer.zero_grad(set_to_none=False)
            for part in range(2):
                backward(loss_of(model, 2 * step + part, rank), optimizer)
            optimizer.step()
        return weights(optimizer)

    expected = run(*initialized(level), None)
    model, optimizer = initialized(level)
    option = {"apex": "retain_allreduce_buffers", "torch": "gradient_as_bucket_view"}[wrapper]
    assert_same_training(run(WRAPPERS[wrapper](model, **{option: True}), optimizer, rank), expected, START)
    assert_ranks_agree(model, optimizer)


@each_level
@each_wrapper
@on_ranks
def test_rank_0_exports_midway(rank, level, wrapper):
    import onnxruntime

    def run(export):
        model, optimizer = initialized(level)
        ddp = WRAPPERS[wrapper](model)
        train(ddp, optimizer, [0], rank)
        if export and rank == 0:
            example, other = batch(8)[0], batch(9)[0]
            traced = torch.jit.trace(model, example)
            torch.testing.assert_close(traced(other), model(other))
            torch.onnx.export(model, (example,), io.BytesIO(), dynamo=False)
            amp.export_onnx(ddp, (example,), "midway.onnx", dynamo=False)
            session = onnxruntime.InferenceSession("midway.onnx")
            (result,) = session.run(None, {session.get_inputs()[0].name: other.numpy()})
            torch.testing.assert_close(torch.tensor(result).float(), model(other).float(), atol=5e-3, rtol=0)
        train(ddp, optimizer, [1, 2], rank)
        assert_ranks_agree(model, optimizer)
        return weights(optimizer)

    assert torch.equal(run(export=True), run(export=False))


@each_level
@each_optimizer
@pytest.mark.parametrize("inside", [False, True])
@on_ranks
def test_reducer_with_one_rank_overflowing(rank, level, kind, inside):
    expected = one_process(level, [0, 2])
    model, optimizer = initialized(level, seed=rank, optimizer=kind)
    reducer = parallel.Reducer(model)
    for step in range(3):
        optimizer.zero_grad()
        loss = loss_of(model, step, rank) * (1e6 if (step, rank) == (1, 1) else 1)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
            if inside:
                reducer.reduce()
        if not inside:
            reducer.reduce()
        optimizer.step()
        assert_ranks_agree(model, optimizer)
    assert scale() == 512
    assert_same_training(weights(optimizer), expected, START)


@each_level
@on_ranks
def test_a_broadcast_by_hand_reaches_masters_and_cached_casts(rank, level):
    model, optimizer = initialized(level, seed=rank)
    model(batch(0)[0])
    flat_dist_call([param.data for param in model.parameters()], dist.broadcast, (0,))
    assert torch.equal(weights(optimizer), START)
    assert torch.equal(*from_each_rank(model(batch(0)[0]).detach()))


@on_ranks
def test_initialize_refuses_a_wrapped_model(rank):
    with pytest.raises(RuntimeError, match="wrap the model that it returns"):
        amp.initialize(parallel.DistributedDataParallel(network()))
