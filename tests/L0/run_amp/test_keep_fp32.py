"""`initialize(keep_fp32=...)`."""

import copy

import pytest
import torch
from L0.amp_export.graphs import TRACERS, assert_matches
from L0.amp_helpers import HALF, LEVELS, OpLog, assert_identical, batch, set_up, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp


class Loud(nn.Sequential):
    """Its hidden values overflow in float16."""

    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Linear(8, 8))
        self[0].weight.data *= 1e6
        self[1].weight.data *= 1e-6


def network():
    return nn.Sequential(nn.Linear(8, 8), Loud(), nn.LayerNorm(8), nn.Linear(8, 4))


@pytest.mark.parametrize("select", [lambda model: [model[1]], lambda _: Loud, lambda _: ["1*"]])
@pytest.mark.parametrize("level", LEVELS)
def test_kept_modules_compute_in_float32(level, select, device):
    model = network().to(device)
    expected, weight = model(batch(0, device)), model[1][0].weight.clone()
    _, optimizer = set_up(level, model, lambda p: torch.optim.SGD(p, 1e-14), device, keep_fp32=select(model))
    half = HALF.get(level, torch.float32)
    with OpLog() as log:
        assert_matches(copy.deepcopy(model)(batch(0, device)), expected, half)
    assert [operands[0][0] for name, operands in log.ops if name == "addmm"] == [
        half,
        *[torch.float32] * 2,
        half,
    ]
    assert_identical(model[1][0].weight, weight)
    if level != "O3":
        train(model, optimizer, [0])
        assert model[1][0].weight.grad.isfinite().all()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_kept_first_layer_gets_the_input_whole_in_a_checkpoint_too(level):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    model[0].weight.data *= 1e-6
    x = batch(0) * 1e6
    expected = model(x)
    set_up(level, model, keep_fp32="0")
    output = checkpoint(model, x, use_reentrant=False)
    output.sum().backward()
    assert_matches(output, expected, torch.float16)


@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize(("level", "precision"), [("O1", None), ("O2", None), ("O0", "fp16"), ("O5", "fp16")])
def test_an_export_honours_it(level, precision, tracer):
    model = network().eval()
    expected = model(batch(1))
    set_up(level, model, keep_fp32=Loud)
    with amp.export_mode(precision):
        assert_matches(tracer(model, batch(0))(batch(1)), expected, torch.float16)


def test_compiled():
    model, _ = set_up("O2", network(), keep_fp32=Loud)
    assert_identical(torch.compile(model, backend="aot_eager", fullgraph=True)(batch(0)), model(batch(0)))


@pytest.mark.parametrize(
    ("selector", "error", "message"),
    [
        ("head", ValueError, "named like 'head'"),
        (nn.ReLU(), ValueError, "not part"),
        (3, TypeError, "patterns"),
    ],
)
def test_a_bad_selector_changes_nothing(selector, error, message):
    model = network()
    with pytest.raises(error, match=message):
        set_up("O2", model, keep_fp32=selector)
    assert model[0].weight.dtype is torch.float32
