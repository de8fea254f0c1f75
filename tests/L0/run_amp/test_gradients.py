"""After `scale_loss` each weight that the pass has reached has one gradient, unscaled."""

import contextlib
import math

import pytest
import torch
from L0.amp_helpers import (
    HALF,
    assert_identical,
    backward,
    batch,
    linear,
    loss_of,
    set_up,
    sgd,
    snapshot,
    train,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex.optimizers import FusedSGD

f32 = torch.float32
plain_and_fused = pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD])
pytestmark = pytest.mark.filterwarnings("error::UserWarning:L0")


@pytest.mark.parametrize("level", ["O2", "O5"])
def test_a_weight_and_its_master_share_one_gradient(level, device):
    model, optimizer = linear(level=level, device=device)
    during = []
    model.weight.register_post_accumulate_grad_hook(lambda weight: during.append(weight.grad.dtype))
    for passes in (1, 2):
        backward(model(torch.ones(1, 8, device=device)).sum(), optimizer)
        assert model.weight.grad is next(amp.master_params(optimizer)).grad
        assert_identical(model.weight.grad, torch.full((4, 8), float(passes), device=device))
    assert during == [HALF[level]] * 2


GRADIENT_EDITS = {
    "mask": lambda model: model.bias.grad[:2].zero_(),
    "data": lambda model: model.bias.grad.data.mul_(0.5),
    "assigned": lambda model: setattr(model.bias, "grad", model.bias.grad * 0.5),
    "clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "decay": lambda model: model.weight.grad.add_(model.weight.detach(), alpha=0.5),
    "plain backward": lambda model: model.weight.float().square().sum().backward(),
    "zero_grad": lambda model: model.zero_grad(set_to_none=False),
}


@pytest.mark.parametrize("edit", GRADIENT_EDITS.values(), ids=GRADIENT_EDITS)
@plain_and_fused
def test_edits_through_the_model_count(kind, edit, device):
    def run(level):
        torch.manual_seed(0)
        model, optimizer = linear(kind, level, device)
        for seed in range(3):
            model.zero_grad()
            backward(loss_of(model, seed), optimizer)
            edit(model)
            optimizer.step()
        return snapshot(model)

    assert_close(run("O2"), run("O0"), atol=3e-4, rtol=0)


def test_clipping_where_the_scaled_norm_would_overflow():
    model, optimizer = set_up("O2", nn.Linear(16, 16, bias=False), max_loss_scale=2.0**16)
    backward(model(torch.ones(1, 16)).sum() / 4, optimizer)
    assert nn.utils.clip_grad_norm_(model.parameters(), 2.0) == 4
    assert_close(model.weight.grad, torch.full((16, 16), 1 / 8))


@plain_and_fused
def test_a_weight_whose_gradient_is_dropped_stays(kind):
    model, optimizer = linear(kind)
    before = snapshot(model)
    backward(loss_of(model, 0), optimizer)
    assert model.weight.grad.data.norm() > 0
    model.bias.grad = None
    optimizer.step()
    assert [torch.equal(value, before[name]) for name, value in model.state_dict().items()] == [False, True]


@plain_and_fused
def test_clipping_leaves_out_a_gradient_that_the_script_dropped(kind):
    model, optimizer = linear(kind)
    backward(loss_of(model, 0), optimizer)
    model.weight.grad = None
    assert [weight.grad is None for weight in amp.master_params(optimizer)] == [True, False]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_update_by_hand_after_an_overflow_changes_nothing(level):
    model, optimizer = linear(level=level)
    before = snapshot(model)
    backward(loss_of(model, 0) * 1e9, optimizer)
    model.weight.data -= model.weight.grad
    assert_identical(snapshot(model), before)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_script_that_skips_a_batch_itself_loses_no_other(level):
    model, optimizer = linear(level=level)
    before = snapshot(model)
    backward(loss_of(model, 0) * math.nan, optimizer)
    train(model, optimizer, [0])
    assert not torch.equal(model.state_dict()["bias"], before["bias"])


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base = torch.optim.SGD(self.param_groups, lr=lr)

    @torch.no_grad()
    def first_step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["old"] = p.data.clone()
            p.add_(p.grad / (p.grad.norm() + 1e-12), alpha=0.5)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["old"]
        self.base.step()
        self.zero_grad()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


@pytest.mark.parametrize("by_closure", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_sharpness_aware_training(level, by_closure):
    def run(level, spikes=()):
        torch.manual_seed(0)
        model, optimizer = linear(SharpnessAware, level)
        factors = (1e9 if index in spikes else 1 for index in range(99))
        for seed in range(4):

            def closure(seed=seed):
                backward(loss_of(model, seed) * next(factors), optimizer)

            closure()
            if by_closure:
                optimizer.step(closure)
            else:
                optimizer.first_step(), closure(), optimizer.second_step()
        return snapshot(model)

    assert_close(run(level), expected := run("O0"), atol=2e-3, rtol=0)
    assert_close(run(level, spikes=(0, 5)), expected, atol=0.3, rtol=0)


def scaled_or_plain(level, loss, optimizer):
    backward(loss, optimizer) if level else loss.backward()


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=True)])
@pytest.mark.parametrize("has_both", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_pass_through_a_discriminator_leaves_it_true_gradients(level, has_both, wrap, device):
    def run(level):
        torch.manual_seed(0)
        models = [nn.Linear(8, 8, device=device), nn.Linear(8, 1, device=device)]
        optimizers = [sgd(model.parameters()) for model in models]
        if level:
            count = 1 + has_both
            amp.initialize(models[:count], optimizers[:count], opt_level=level, loss_scale=64.0, verbosity=0)
        optimizers[1].step()
        for seed in range(2):  # it never clears the discriminator's gradients
            optimizers[0].zero_grad()
            loss = wrap(models[1], models[0](batch(seed, device))).float().square().mean()
            scaled_or_plain(level, loss, optimizers[0])
            optimizers[0].step(), optimizers[1].step()
            optimizers[1].zero_grad()
        return list(map(snapshot, models))

    expected = run(None)
    assert_close(run(level), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("factor", [1.0, 1e9])
def test_an_optimizer_for_the_weights_of_a_loss(factor):
    model, optimizer = linear(level="O1")
    centre = nn.Parameter(torch.zeros(4))
    backward((model(batch(0)).float() - centre).mean() * factor, optimizer)
    torch.optim.SGD([centre], lr=1.0).step()
    assert_close(centre.detach(), torch.full((4,), 0.25 if factor == 1 else 0.0))


def test_a_step_on_an_inputs_scaled_gradient_is_refused():
    model, optimizer = linear(level="O1")
    x = batch(0).requires_grad_()
    backward(model(x).float().mean(), optimizer)
    with pytest.raises(RuntimeError, match=r"Give it to amp\.initialize"):
        torch.optim.SGD([x], lr=1.0).step()
    assert_identical(x.detach(), batch(0))


@pytest.mark.parametrize("foreach", [True, False])
def test_an_inputs_gradient_that_was_cleared_is_not_refused(foreach):
    model, optimizer = linear(level="O1")
    x = batch(0).requires_grad_()
    backward(model(x).float().mean(), optimizer)
    (other := torch.optim.SGD([x], lr=1.0, foreach=foreach)).zero_grad(set_to_none=False)
    x.sum().backward()
    other.step()
    assert_identical(x.detach(), batch(0) - 1)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("delay", [False, True])
def test_weights_that_reentrant_checkpoints_hide(level, delay, device):
    def hidden(function):
        return lambda x: checkpoint(function, x, use_reentrant=True)

    model, optimizer = linear(level=level, device=device)
    head = nn.Linear(4, 1, device=device)
    for index in range(3):
        loss = hidden(hidden(head))(model(batch(index, device)).float()).mean()
        backward(loss, optimizer, delay_unscale=delay and index < 2)
    assert_close(head.bias.grad, torch.full_like(head.bias, 3.0))


def test_a_master_as_the_input_of_a_backward_pass_and_with_a_hook():
    model, optimizer = linear()
    master, seen = optimizer.param_groups[0]["params"][1], []
    master.register_hook(seen.append)
    with amp.scale_loss(model(batch(0)).sum(), optimizer) as scaled_loss:
        scaled_loss.backward(inputs=[master])
    assert model.weight.grad is None and len(seen) == 1
    assert_identical(master.grad, torch.full((4,), 6.0))


def test_a_model_keeps_the_limits_of_its_scale():
    model, optimizer = linear(level="O1", max_loss_scale=128.0)
    linear(level="O1", max_loss_scale=2.0**20)
    with amp.scale_loss(loss := loss_of(model, 0), optimizer) as scaled_loss:
        assert scaled_loss == loss * 128


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_optimizer_of_one_flat_buffer(level):
    def run(level):
        torch.manual_seed(0)
        model = nn.Linear(8, 4)
        flat = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
        flat.grad = torch.zeros_like(flat)
        for param, values, grad in zip(
            model.parameters(), flat.data.split(32), flat.grad.split(32), strict=True
        ):
            param.data, param.grad = values.view_as(param), grad.view_as(param)
        _, optimizer = amp.initialize(model, sgd([flat]), opt_level=level, loss_scale=64.0, verbosity=0)
        backward(loss_of(model, 0), optimizer)
        optimizer.step()
        return snapshot(model)

    assert_close(run(level), run("O0"), atol=1e-4, rtol=0)


def test_a_weight_that_the_script_casts_at_o1_gets_a_master():
    model, optimizer = linear(torch.optim.Adam, "O1", lr=0.01)
    model.bias.data = model.bias.data.half()
    before = loss_of(model, 0)
    train(model, optimizer, [0] * 5)
    assert loss_of(model, 0) < before and optimizer.state[model.bias]["exp_avg_sq"].dtype is f32


@pytest.mark.parametrize("later", ["O0", "O5"])
def test_a_model_keeps_its_loss_scale_after_another_initialize(later):
    model, optimizer = linear()
    linear(level=later)
    backward(model(batch(0)).sum() * 1e-8 * 2**6, optimizer)
    assert_close(model.bias.grad, torch.full((4,), 6e-8 * 2**6), rtol=1e-3, atol=0)


def test_a_teacher_that_is_initialised_later_leaves_the_loss_scale_alone():
    student = linear()
    amp.initialize(nn.Linear(8, 4), opt_level="O3", verbosity=0)
    train(*student, [0])
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 1024, "unskipped": 1}


@pytest.mark.parametrize("scale", [math.nan, math.inf, -4.0])
def test_a_loaded_scale_at_which_nothing_is_learnt(scale):
    set_up("O2")
    with pytest.warns(UserWarning, match="loss scale"):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": scale, "unskipped": 0}})
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 1024


@pytest.mark.parametrize("route", ["compile", "export", "trace"])
def test_tracers_take_weights_that_have_float32_gradients(route):
    model, optimizer = linear()
    backward(loss_of(model, 0), optimizer)
    grad, expected = model.weight.grad, model(batch(1))
    with contextlib.nullcontext() if route == "compile" else amp.export_mode():
        traced = {
            "compile": lambda: torch.compile(model, backend="aot_eager", fullgraph=True),
            "export": lambda: torch.export.export(model, (batch(0),)).module(),
            "trace": lambda: torch.jit.trace(model, batch(0)),
        }[route]()
    assert_identical(traced(batch(1)), expected)
    assert model.weight.grad is grad
