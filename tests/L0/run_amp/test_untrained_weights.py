"""Only the weights that are trained become 16-bit, so averages and merges keep their digits."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from L0.amp_helpers import LEVELS, assert_identical, backward, batch, linear, loss_of, mlp, set_up, sgd, train
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close

from apex import amp

f16 = torch.float16
f32 = torch.float32
ROUNDING = {"rtol": 1e-2, "atol": 1e-2, "check_dtype": False}
pytestmark = pytest.mark.filterwarnings("error::UserWarning:L0")


def test_frozen_weights_keep_their_float32_values(device):
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 4)).to(device)
    pretrained = model[0].weight.clone()
    _, optimizer = set_up("O5", model, device=device)
    train(model, optimizer, range(2))
    assert model[0].weight.dtype is f32 and model[0](batch(0, device)).dtype is torch.bfloat16
    assert_identical(model.state_dict()["0.weight"], pretrained)
    with amp.export_mode("fp32"):
        assert_identical(torch.export.export(model, (batch(0, device),)).state_dict["0.weight"], pretrained)
    model[0].requires_grad_(True)
    backward(loss_of(model, 0), optimizer)
    assert_identical(next(amp.master_params(optimizer)), pretrained)
    optimizer.step()
    assert model[0].weight.dtype is torch.bfloat16


@pytest.mark.parametrize("base", [f16, torch.bfloat16])
@pytest.mark.parametrize("level", ["O1", "O2", "O4", "O5"])
def test_a_frozen_base_that_is_16_bit_already(level, base):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.update = nn.Linear(8, 4).to(base).requires_grad_(False), nn.Linear(8, 4)

        def forward(self, x):
            return self.base(x) + self.update(x)

    model, optimizer = set_up(level, Adapted())
    before = loss_of(model, 0)
    train(model, optimizer, [0] * 5)
    assert loss_of(model, 0) < before / 2


def test_a_base_that_arrives_in_16_bits_is_saved_as_it_is():
    model, _ = set_up("O5", nn.Sequential(nn.Linear(8, 8).bfloat16().requires_grad_(False), nn.Linear(8, 4)))
    assert model.state_dict()["0.weight"].data_ptr() == model[0].weight.data_ptr()


def test_an_untrained_module_computes_with_autocasts_switch_on():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 4), nn.Tanh()))
    amp.initialize(model, sgd(model[0].parameters()), opt_level="O5", verbosity=0)
    seen = []
    model[1][1].register_forward_hook(
        lambda _, x, y: seen.extend(
            [torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), y.dtype]
        )
    )
    model(batch(0))
    assert seen == [True, torch.bfloat16, torch.bfloat16] and model[1][0].weight.dtype is f32


def test_a_momentum_encoder_follows():
    query, key = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
    expected = torch.lerp(key.weight, query.weight, 1 - 0.9999**200).detach()
    set_up("O5", nn.ModuleList([query, key]))
    for _ in range(200):
        key.weight.data = key.weight.data * 0.9999 + query.weight.data.float() * 0.0001
    assert_close(key.state_dict()["weight"], expected, rtol=0, atol=2e-4)


def test_an_adapter_merged_into_a_frozen_weight():
    model = nn.Sequential(nn.Linear(8, 64).requires_grad_(False), nn.Linear(64, 2))
    expected = model[0].weight + (update := 1e-3 * torch.randn(64, 8))
    set_up("O5", model)
    model[0].weight.data += update.to(model[0].weight.dtype)
    assert_identical(model.state_dict()["0.weight"], expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.999)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.999)},
    ],
    ids=["mean", "ema", "batched ema"],
)
def test_torchs_averaged_model_follows_the_masters(options, device):
    model = nn.Linear(8, 4, device=device)
    plain = copy.deepcopy(model)
    _, optimizer = set_up("O5", model, device=device)
    average, expected = (swa_utils.AveragedModel(m, **options) for m in (model, plain))
    for seed in range(20):
        train(model, optimizer, [seed])
        plain.load_state_dict(model.state_dict())
        average.update_parameters(model), expected.update_parameters(plain)
    assert_identical(average.state_dict(), expected.state_dict())
    assert_close(average(batch(0, device)), expected(batch(0, device)), atol=2e-2, rtol=0)


class Decaying(swa_utils.AveragedModel):
    def update_parameters(self, model, decay):
        self.multi_avg_fn = swa_utils.get_ema_multi_avg_fn(decay)
        super().update_parameters(model)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_subclass_of_it_made_before_or_after_initialize(is_early):
    model = nn.Linear(8, 4)
    early, start = is_early and Decaying(model), model.bias.detach().clone()
    _, optimizer = set_up("O2", model)
    average = early or Decaying(model)
    average.update_parameters(model, 0.5)
    train(model, optimizer, [0])
    average.update_parameters(model, 0.5)
    assert_close(average.module.bias.detach(), (start + model.state_dict()["bias"]) / 2)


@pytest.mark.parametrize(
    "make", [copy.deepcopy, lambda _: amp.initialize(nn.Linear(8, 4).to(_.bias.device), opt_level="O5")]
)
@pytest.mark.parametrize("handle", [lambda tensor: tensor, lambda tensor: tensor.data])
def test_an_average_through_state_dict_after_a_load(make, handle, device):
    average = make(linear(level="O5", device=device)[0])
    average.load_state_dict({"weight": torch.zeros(4, 8), "bias": torch.ones(4)})
    for _ in range(200):
        handle(average.state_dict()["bias"]).lerp_(torch.tensor(2.0, device=device), 1e-3)
        output = average(batch(0, device))
    assert_close(average.state_dict()["bias"].cpu(), torch.full((4,), 2 - 0.999**200))
    assert_close(output[0].cpu(), torch.full((4,), 2 - 0.999**200), **ROUNDING)


@pytest.mark.parametrize("use", [nn.Module.state_dict, lambda model: model(batch(0))])
def test_an_average_in_a_model_without_an_optimizer_is_warned_of(use):
    average = amp.initialize(nn.Linear(8, 4), opt_level="O5", verbosity=0)
    assert average.weight.dtype is torch.bfloat16
    for _ in range(20):
        average.weight.detach().lerp_(torch.full_like(average.weight, 2.0), 0.01)
    with pytest.warns(UserWarning, match="EMA"):
        use(average)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_dropped_copy_is_freed_at_once(level, duplicate):
    model, _ = set_up(level)
    gc.disable()
    try:
        (twin := duplicate(model))(batch(0))
        references = [weakref.ref(twin), weakref.ref(twin[0].weight.untyped_storage())]
        del twin
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_child_is_a_plain_module(level, duplicate):
    model = mlp()
    expected = model[0](batch(0))
    twin = duplicate(set_up(level, model)[0][0])
    assert_identical(twin(batch(0)), expected)
    assert b"apex" not in pickle.dumps(twin)
