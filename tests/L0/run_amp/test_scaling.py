"""`scale_loss`, the scaler, and the optimizer's contract."""

import copy
import math
import warnings

import pytest
import torch
from L0.amp_helpers import assert_identical, backward, batch, loss_of, set_up, sgd, snapshot, train
from torch import nn

from apex import amp
from apex.amp.scaler import LossScaler
from apex.optimizers import FusedAdam

both_levels = pytest.mark.parametrize("level", ["O1", "O2"])


def scale(loss_id=0):
    return amp._amp_state.loss_scalers[loss_id].loss_scale()


def grads(optimizer):
    return [param.grad for param in amp.master_params(optimizer)]


def float32_grads(model, seeds):
    with amp.disable_casts():
        return list(
            torch.autograd.grad(sum(loss_of(model, seed) for seed in seeds), list(model.parameters()))
        )


@pytest.mark.parametrize("delays", [(0, 0, 0), (1, 1, 0), (0, 1, 0)])
@pytest.mark.parametrize("make_optimizer", [sgd, FusedAdam])
@both_levels
def test_accumulation(level, make_optimizer, delays, device):
    model = nn.Linear(8, 4, device=device)
    expected = float32_grads(model, range(3))
    _, optimizer = set_up(level, model, make_optimizer, device)
    for seed, delay in enumerate(delays):
        backward(loss_of(model, seed), optimizer, delay_unscale=delay)
    torch.testing.assert_close(grads(optimizer), expected, atol=3e-3, rtol=0)


@both_levels
def test_losses_with_scales_of_their_own(level):
    model = nn.Linear(8, 4)
    expected = float32_grads(model, range(2))
    _, optimizer = set_up(level, model, num_losses=2)
    amp._amp_state.loss_scalers[1]._loss_scale = 4.0
    backward(loss_of(model, 0), optimizer, delay_unscale=True)
    backward(loss_of(model, 1), optimizer, loss_id=1)
    torch.testing.assert_close(grads(optimizer), expected, atol=3e-3, rtol=0)
    backward(loss_of(model, 1) * 1e9, optimizer, loss_id=1)
    assert (scale(0), scale(1)) == (1024, 2)
    with pytest.raises(IndexError, match="num_losses=3"):
        backward(loss_of(model, 1), optimizer, loss_id=2)


@both_levels
def test_two_optimizers_that_share_a_weight(level):
    def run(level):
        torch.manual_seed(0)
        model = nn.Linear(8, 4)
        optimizers = [sgd(model.parameters()), sgd([model.weight])]
        amp.initialize(model, optimizers, opt_level=level, max_loss_scale=64, verbosity=0)
        backward(loss_of(model, 0), optimizers)
        for optimizer in optimizers:
            optimizer.step()
        return snapshot(model)

    torch.testing.assert_close(run(level), run("O0"), atol=1e-4, rtol=0)


@both_levels
def test_an_overflow_skips_one_step(level, device, capsys):
    model, optimizer = set_up(level, nn.Linear(8, 4), device=device, verbosity=1)
    before = snapshot(model)
    backward(loss_of(model, 0) * 1e9, optimizer)
    backward(loss_of(model, 0), optimizer)
    assert optimizer.step() is None
    assert_identical(snapshot(model), before)
    assert scale() == 512
    assert (
        "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 512"
        in capsys.readouterr().out
    )
    train(model, optimizer, [0])
    assert not torch.equal(model.state_dict()["weight"], before["weight"])


@both_levels
def test_a_step_finishes_a_delayed_unscale(level):
    def run(delay):
        torch.manual_seed(0)
        model, optimizer = set_up(level)
        backward(loss_of(model, 0), optimizer, delay_unscale=delay)
        optimizer.step()
        return snapshot(model)

    assert_identical(run(True), run(False))


def test_a_delayed_overflow_check_is_the_callers():
    model, optimizer = set_up("O2")
    backward(loss_of(model, 0) * 1e9, optimizer, delay_overflow_check=True)
    assert scale() == 1024 and not optimizer._amp_stash.already_patched
    assert amp._amp_state.loss_scalers[0].update_scale() and scale() == 512


def test_growth_and_limits():
    scaler = LossScaler("dynamic", 4, 4, scale_window=2, min_loss_scale=2, max_loss_scale=32)
    scales = []
    for overflow in (0, 0, 0, 0, 1, 1, 0):
        scaler.clear_overflow_state()
        scaler.unscale([torch.tensor([math.inf if overflow else 1.0])], [torch.zeros(1)], None)
        assert scaler.update_scale() == overflow
        scales.append(scaler.loss_scale())
    assert scales == [4, 16, 16, 32, 8, 2, 2]


@both_levels
def test_a_nan_loss_stops_at_the_floor_with_one_message(level):
    model, optimizer = set_up(level, nn.Linear(8, 4))
    with pytest.warns(UserWarning, match="cannot help") as caught:
        for _ in range(30):
            optimizer.zero_grad()
            backward(loss_of(model, 0) * math.nan, optimizer)
            optimizer.step()
    assert len(caught) == 1 and scale() == 1
    before = loss_of(model, 0)
    train(model, optimizer, [0])
    assert loss_of(model, 0) < before


@both_levels
def test_an_exception_leaves_the_earlier_gradients(level):
    model, optimizer = set_up(level, nn.Linear(8, 4))
    backward(loss_of(model, 0), optimizer)
    earlier = copy.deepcopy(grads(optimizer))
    with pytest.raises(MemoryError), amp.scale_loss(loss_of(model, 1), optimizer) as scaled_loss:
        scaled_loss.backward()
        raise MemoryError
    assert_identical(grads(optimizer), earlier)


def test_plain_backward_with_masters_says_what_to_do():
    model, optimizer = set_up("O2")
    train(model, optimizer, [0])
    optimizer.step()  # nothing new to apply
    loss_of(model, 0).backward()
    with pytest.raises(RuntimeError, match="amp.scale_loss"):
        optimizer.step()


def test_an_optimizer_that_amp_does_not_know():
    model, _ = set_up("O1")
    with pytest.raises(RuntimeError, match="has not been through amp.initialize"):
        backward(loss_of(model, 0), sgd(model.parameters()))


@pytest.mark.parametrize("scheduler_first", [True, False])
@both_levels
def test_schedulers_do_not_warn(level, scheduler_first):
    model = nn.Linear(8, 4)
    optimizer = sgd(model.parameters())
    scheduler = scheduler_first and torch.optim.lr_scheduler.StepLR(optimizer, 1)
    amp.initialize(model, optimizer, opt_level=level)
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = snapshot(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        backward(loss_of(model, 0) * 1e9, optimizer)
        optimizer.step()
        scheduler.step()
    assert type(optimizer) is torch.optim.SGD
    assert_identical(snapshot(model), before)


@both_levels
def test_closures(level):
    model, optimizer = set_up(level, nn.Linear(8, 4), lambda params: torch.optim.LBFGS(params, max_iter=5))
    factors = iter([1e9, 1, 1e9])  # an overflow at the start of one step, and midway through the next

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, 0)
        backward(loss * next(factors, 1), optimizer)
        return loss

    before = snapshot(model)
    first_loss = optimizer.step(closure)
    assert_identical(snapshot(model), before)
    optimizer.step(closure=closure)
    assert loss_of(model, 0) < first_loss / 10


@both_levels
def test_sparse_gradients(level):
    def run(level):
        torch.manual_seed(0)
        model, optimizer = set_up(level, nn.Embedding(9, 4, sparse=True), torch.optim.SparseAdam)
        for factor in (1, 1, math.inf)[: 2 if level == "O0" else 3]:
            optimizer.zero_grad()
            for ids in ([1, 1, 2], [2, 5]):
                backward(model(torch.tensor(ids)).square().mean() * factor, optimizer)
            optimizer.step()
        return snapshot(model)

    torch.testing.assert_close(run(level), run("O0"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
@both_levels
def test_zero_grad_discards(level, owner, set_to_none):
    model, optimizer = set_up(level, nn.Linear(8, 4))
    backward(loss_of(model, 0), optimizer)
    expected = copy.deepcopy(grads(optimizer))
    (model if owner == "model" else optimizer).zero_grad(set_to_none=set_to_none)
    assert model.weight.grad is None if set_to_none else not model.weight.grad.any()
    backward(loss_of(model, 0), optimizer)
    assert_identical(grads(optimizer), expected)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda model, optimizer: None,
        lambda model, optimizer: nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.01),
        lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
        lambda model, optimizer: model.weight.grad.data.zero_(),
        lambda model, optimizer: model(batch(9).to(model.weight.device)).sum().backward(),
    ],
)
def test_a_fused_step_sees_the_gradients_that_any_other_would(meddle, device):
    def run(make_optimizer):
        torch.manual_seed(0)
        model, optimizer = set_up("O2", nn.Linear(8, 4), lambda p: make_optimizer(p, 0.1, eps=0.1), device)
        backward(loss_of(model, 0), optimizer)
        meddle(model, optimizer)
        optimizer.step()
        assert type(model.weight.grad) is torch.Tensor
        assert_identical(model.weight, model.state_dict()["weight"].half())
        return snapshot(model)

    torch.testing.assert_close(run(FusedAdam), run(torch.optim.Adam))


@pytest.mark.parametrize("delays", [[False], [False, True]])
@pytest.mark.parametrize("make_optimizer", [sgd, FusedAdam])
@both_levels
def test_the_models_zero_grad_drops_a_batch(level, make_optimizer, delays):
    model, optimizer = set_up(level, nn.Linear(8, 4), make_optimizer)
    before = snapshot(model)
    for delay in delays:
        backward(loss_of(model, 0), optimizer, delay_unscale=delay)
    model.zero_grad()
    optimizer.step()
    assert_identical(snapshot(model), before)
