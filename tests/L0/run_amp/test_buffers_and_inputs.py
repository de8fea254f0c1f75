"""Buffers and inputs keep their digits, and an overflow leaves no trace in a buffer."""

import copy
import io

import pytest
import torch
from L0.amp_helpers import assert_identical, backward, batch, set_up, train
from torch import nn
from torch.testing import assert_close

from apex import amp

f32 = torch.float32
ROUNDING = {"rtol": 1e-2, "atol": 1e-2, "check_dtype": False}
pytestmark = pytest.mark.filterwarnings("error::UserWarning:L0")


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offsets", torch.randn(8))
        self.register_buffer("frequencies", torch.tensor([0.7, 0.3]))
        self.register_buffer("total", torch.tensor([4096.0, 70000.0]))
        self.first, self.norm = nn.Linear(8, 8), nn.InstanceNorm1d(6, affine=True, track_running_stats=True)
        self.block = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.GRU(8, 4))
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0, 2.0, 1.0]))

    def forward(self, x):
        self.total += 1
        logits = self.block(self.norm(self.first(x)) + self.offsets)[0]
        loss = self.criterion(logits, torch.arange(6, device=x.device) % 4)
        return logits, loss, (8000 * self.frequencies).cos()


def pickled(model):
    torch.save(model, file := io.BytesIO())
    amp.reset()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "route", [lambda model: model, pickled, lambda model: torch.compile(model, backend="eager")]
)
@pytest.mark.parametrize("level", ["O2", "O5"])
def test_buffers_keep_their_digits(level, route, device):
    model = Buffered().to(device)
    reference = copy.deepcopy(model)
    expected = reference(batch(0, device))
    model = route(set_up(level, model, device=device)[0])
    outputs = model(batch(0, device))
    outputs[1].backward()
    assert_close(outputs, expected, atol=3e-2, rtol=0)
    assert_identical((outputs[2], model.total), (expected[2], reference.total))
    assert_close(model.norm.running_var, reference.norm.running_var, atol=1e-3, rtol=0)
    assert model.criterion(outputs[0], torch.zeros(6, dtype=torch.long, device=device)).isfinite()


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(8))
        self.linear = nn.Linear(8, 4)

    def forward(self, x):
        return self.linear(x + self.table)


def test_a_part_with_a_buffer_runs_alone_and_scripts():
    model = nn.Sequential(Positional())
    expected, half = model(batch(0)), batch(0).half()
    set_up("O2", model)
    assert_close(model[0](half), expected, **ROUNDING)
    assert_close(torch.jit.script(model)(half), expected, **ROUNDING)
    assert model[0].table.dtype is f32


class Located(nn.Module):
    """Takes latitudes within one town."""

    def __init__(self, town):
        super().__init__()
        self.linear = nn.Linear(8, 4)
        self.town = town

    def forward(self, degrees):
        return self.linear((degrees - self.town) * 50)


@pytest.mark.parametrize("kind", ["number", "buffer", "scripted", "compiled", "float64"])
@pytest.mark.parametrize("level", ["O2", "O5"])
def test_an_input_is_normalised_before_it_is_rounded(level, kind, device):
    model = Located(48.8 if kind == "number" else nn.Buffer(torch.full((8,), 48.8))).to(device)
    degrees = 48.8 + batch(0, device) / 50
    expected = model(degrees)
    model, _ = set_up(level, torch.jit.script(model) if kind == "scripted" else model, device=device)
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if kind == "compiled" else model
    assert_close(model(degrees.double() if kind == "float64" else degrees), expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_leaves_the_running_statistics_as_they_were(level, device):
    model, optimizer = set_up(level, device=device)
    train(model, optimizer, range(2))
    before = model[1].running_var.clone()
    backward(model(batch(0, device) * 1e6).float().square().mean(), optimizer)
    optimizer.step()
    assert_identical(model[1].running_var, before)
    assert model.eval()(batch(0, device)).isfinite().all()


class Levelled(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.loudness = nn.Buffer(torch.ones(()))

    def forward(self, x):
        y = super().forward(x)
        self.loudness = 0.9 * self.loudness + 0.1 * y.detach().float().abs().mean()
        return y / self.loudness


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_leaves_any_running_buffer_as_it_was(level, device):
    model, optimizer = set_up(level, Levelled(), device=device)
    train(model, optimizer, [0])
    before = model.loudness.clone()
    backward(model(batch(0, device) * 3e5).mean(), optimizer)
    assert_identical(model.loudness, before)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("has_optimizer", [True, False], ids=["discriminator", "teacher"])
def test_the_statistics_of_a_frozen_model_outlast_an_overflow(level, has_optimizer):
    trained, frozen = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (trained, frozen)[: 1 + has_optimizer]]
    amp.initialize([trained, frozen], optimizers, opt_level=level, max_loss_scale=64.0, verbosity=0)
    frozen.requires_grad_(False)
    backward(frozen(trained(batch(0))).float().square().mean(), optimizers[0])
    before = frozen[1].running_var.clone()
    backward(frozen(trained(batch(1) * 1e6)).float().square().mean(), optimizers[0])
    assert_identical(frozen[1].running_var, before)


def test_an_overflow_beside_buffers_that_cannot_be_written():
    model = nn.Linear(8, 4)
    model.register_buffer("grid", torch.arange(3.0).expand(2, 3))
    with torch.inference_mode():
        model.register_buffer("table", torch.ones(3))
    model, optimizer = set_up("O1", model)
    backward(model(batch(0)).float().sum() * 1e9, optimizer)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 512
