"""Master weights, checkpoints and resuming."""

import copy

import pytest
import torch
from L0.amp_helpers import (
    LEVELS,
    adam,
    assert_identical,
    backward,
    loss_of,
    mlp,
    set_up,
    sgd,
    snapshot,
    train,
)
from torch import nn

from apex import amp
from apex.optimizers import FusedAdam


@pytest.mark.parametrize("load_model_first", [True, False])
@pytest.mark.parametrize("make_optimizer", [adam, FusedAdam])
@pytest.mark.parametrize("level", [level for level in LEVELS if level != "O3"])
def test_resume_is_bit_for_bit(level, make_optimizer, load_model_first, device):
    model, optimizer = set_up(level, make_optimizer=make_optimizer, device=device)
    train(model, optimizer, range(3))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict(), amp.state_dict()))
    torch.manual_seed(1)
    train(model, optimizer, range(3, 6))
    expected = snapshot(model), dict(amp.state_dict())

    model = mlp()
    if load_model_first:
        model.load_state_dict(saved[0])
    model, optimizer = set_up(level, model, make_optimizer, device)
    if not load_model_first:
        model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    amp.load_state_dict(saved[2])
    torch.manual_seed(1)
    train(model, optimizer, range(3, 6))
    assert_identical((snapshot(model), dict(amp.state_dict())), expected)


def test_amp_state_dicts_load_by_order_and_are_checked_first(capsys):
    set_up("O1", num_losses=2)
    amp.load_state_dict({"loss_scaler7": {"loss_scale": 8.0, "unskipped": 3}})
    assert "Warning" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="'epoch'"):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}, "epoch": 1})
    assert amp.state_dict() == {
        "loss_scaler0": {"loss_scale": 8.0, "unskipped": 3},
        "loss_scaler1": {"loss_scale": 1024.0, "unskipped": 0},
    }


def test_updates_too_small_for_16_bits_add_up(device):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    model, optimizer = set_up("O2", model, lambda params: torch.optim.SGD(params, 1e-4), device)
    for _ in range(10):
        optimizer.zero_grad()
        backward(model(torch.ones(1, device=device)).sum(), optimizer)
        optimizer.step()
    assert model.state_dict()["weight"].item() == pytest.approx(0.999, abs=1e-6)
    assert model.weight.item() == torch.tensor(0.999).half().item()
    assert model.state_dict(keep_vars=True)["weight"] is model.weight


@pytest.mark.parametrize("before_backward", [True, False])
@pytest.mark.parametrize("edited", ["model", "master", "both"])
@pytest.mark.parametrize("handle", [torch.Tensor.detach, lambda tensor: tensor.data])
@pytest.mark.parametrize("optimizer_type", [torch.optim.SGD, FusedAdam])
def test_edits_survive_the_step(optimizer_type, handle, edited, before_backward, device):
    model, optimizer = set_up("O2", nn.Linear(8, 4), lambda params: optimizer_type(params, lr=0.0), device)
    master = next(amp.master_params(optimizer))
    expected = master.detach().clone()
    expected[0, 0] = 0.3 if edited == "master" else 0.25
    if not before_backward:
        backward(loss_of(model, 0), optimizer)
    if edited != "model":
        handle(master)[0, 0] = 0.3
    if edited != "master":
        handle(model.weight)[0, 0] = 0.25
    if before_backward:
        backward(loss_of(model, 0), optimizer)
    optimizer.step()
    assert_identical((master, model.weight), (expected, expected.half()))


def test_state_dict_shows_an_edit_at_once_and_survives_a_swap():
    model, _ = set_up("O2", nn.Linear(8, 4))
    model.weight.data.fill_(2)
    assert_identical(model.state_dict()["weight"], torch.full((4, 8), 2.0))


def test_groups_added_and_weights_unfrozen_later_get_masters():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    model[1].requires_grad_(False)
    optimizer = sgd(model[:2].parameters())
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=8)
    optimizer.add_param_group({"params": model[2].parameters()})
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": model[0].parameters()})
    model[1].requires_grad_(True)
    before = snapshot(model)
    train(model, optimizer, [0])
    assert_identical(list(model.state_dict().values()), list(amp.master_params(optimizer)))
    assert not any(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_existing_optimizer_state_is_carried_over(level):
    model = nn.Linear(8, 4)
    optimizer = sgd(model.parameters())
    loss_of(model, 0).backward()
    optimizer.step()
    momentum = optimizer.state[model.weight]["momentum_buffer"].clone()
    amp.initialize(model, optimizer, opt_level=level)
    weight = next(amp.master_params(optimizer))
    assert_identical(optimizer.state[weight]["momentum_buffer"], momentum.to(weight.dtype))


def test_a_second_optimizer_continues_from_the_same_masters():
    model, optimizer = set_up("O2")
    train(model, optimizer, range(2))
    expected = snapshot(model)
    _, second = set_up("O2", model, adam)
    assert_identical(next(amp.master_params(second)), expected["0.weight"])


def test_a_hand_made_scale_loss():
    def run(by_hand):
        torch.manual_seed(0)
        model, optimizer = set_up("O2")
        scaler = amp._amp_state.loss_scalers[0]
        if by_hand:
            optimizer._lazy_init_maybe_master_weights()
            optimizer._amp_stash.lazy_init_called = True
            optimizer._prepare_amp_backward()
            (loss_of(model, 0) * scaler.loss_scale()).backward()
            optimizer._post_amp_backward(scaler)
        else:
            backward(loss_of(model, 0), optimizer)
        optimizer.step()
        optimizer._master_params_to_model_params()
        return snapshot(model)

    assert_identical(run(True), run(False))


def test_an_average_kept_through_state_dict_reaches_the_forward_pass():
    model, _ = set_up("O2", nn.Linear(8, 4))
    average = copy.deepcopy(model)
    state = average.state_dict()
    for value in (1.0, 2.0):
        state["bias"].fill_(value)
        assert average(torch.zeros(8)).tolist() == [value] * 4


def test_a_weight_that_is_resized_later():
    model, optimizer = set_up("O2", nn.Linear(8, 4, bias=False))
    model.weight.data = torch.ones(5, 8).half()
    train(model, optimizer, [0])
    assert model.weight.shape == (5, 8) and model.weight.ne(1).any()
    assert_identical(model.weight, model.state_dict()["weight"].half())


def test_a_scripted_child_has_masters():
    model = nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.Linear(8, 4)))
    before = snapshot(model)
    model, optimizer = set_up("O2", model)
    train(model, optimizer, [0])
    assert not torch.equal(model.state_dict()["1.weight"], before["1.weight"])
    model.load_state_dict(before)
    assert_identical(snapshot(model), before)


def test_a_fused_step_that_the_user_has_wrapped():
    model = nn.Linear(8, 4)
    optimizer = FusedAdam(model.parameters())
    plain_step = optimizer.step
    optimizer.step = lambda: [
        plain_step(),
        *(p.data.clamp_(-0.125, 0.125) for p in amp.master_params(optimizer)),
    ]
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=8)
    train(model, optimizer, [0])
    assert model.weight.abs().max() == 0.125


def test_a_run_that_has_unfrozen_a_layer_resumes_bit_for_bit():
    def start():
        model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.LayerNorm(8).requires_grad_(False))
        model, optimizer = set_up("O2", model.append(nn.Linear(8, 4)), adam)
        return model.requires_grad_(True), optimizer

    first, second = start(), start()
    train(*first, range(2))
    for target, source in zip(second, first, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    train(*first, range(2, 4))
    train(*second, range(2, 4))
    assert_identical(snapshot(second[0]), snapshot(first[0]))
