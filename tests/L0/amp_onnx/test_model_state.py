"""Models in the middle of training, wrapped or in 16 bits: exported right, and left as they were."""

import copy

import pytest
import torch
from L0.amp_onnx.checks import (
    Net,
    assert_matches,
    mlp,
    quick_export,
    run_reference,
    stored,
)
from torch import nn

from apex import amp
from apex.amp.export.onnx import VerificationError, export_onnx


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.ReLU(), nn.Linear(32, 4))


def train(level, device, interlude):
    torch.manual_seed(1)
    model = network().to(device)
    model, optimizer = amp.initialize(
        model, torch.optim.SGD(model.parameters(), 0.1, 0.9), opt_level=level, verbosity=0
    )
    for step in range(4):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 16, device=device)).square().mean()
        if step == 2:
            interlude(model)
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("level", "dynamo"),
    [("O1", True), ("O2", True), ("O1", False), ("O2", False), ("O3", False), ("O5", False)],
)
def test_an_export_between_forward_and_backward_changes_nothing(path, device, level, dynamo):
    example, reference = torch.randn(8, 16, device=device), network().eval()

    def export(model):
        reference.load_state_dict(model.state_dict())
        report = export_onnx(model, example, path, dynamo=dynamo)
        assert report.precision == "fp16" and report.half_product_share == 1

    interrupted = train(level, device, export)
    amp.reset()
    torch.testing.assert_close(interrupted, train(level, device, lambda model: None), rtol=0, atol=0)
    amp.reset()
    assert {"0.weight", "1.running_var", "4.bias"} <= stored(path).keys()
    assert_matches(path, reference, torch.randn(8, 16), tolerance=2e-2, runners=[run_reference])


@pytest.mark.parametrize("form", ["dynamo", "torchscript", "scripted"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_model_gets_fp32_inputs_and_outputs(path, dtype, form):
    model = mlp().to(dtype)
    given = torch.jit.script(model) if form == "scripted" else model
    report = export_onnx(given, torch.randn(2, 64).to(dtype), path, dynamo=form == "dynamo")
    assert report.precision == "fp16"
    assert {parameter.dtype for parameter in given.parameters()} == {dtype}
    assert_matches(path, model.float(), torch.randn(2, 64), tolerance=2e-2, runners=[run_reference])


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("wrapper", [nn.DataParallel, nn.parallel.DistributedDataParallel])
def test_wrappers_are_unwrapped(path, process_group, dynamo, wrapper):
    model = mlp()
    wrapped = torch.compile(wrapper(copy.deepcopy(model)))
    report = export_onnx(wrapped, torch.randn(2, 64), path, dynamo=dynamo, keep_fp32=["2"])
    assert list(report.kept_fp32) == ["2"] and stored(path).keys() == model.state_dict().keys()
    assert_matches(path, model, torch.randn(2, 64))


def test_compiled_children(path, dynamo):
    model = nn.Sequential(torch.compile(mlp()), mlp())
    model[1].compile()
    export_onnx(model, torch.randn(2, 64), path, dynamo=dynamo)
    with torch.compiler.set_stance("force_eager"):
        assert_matches(path, model, torch.randn(2, 64))


@pytest.mark.parametrize("tolerance", [2e-2, 1e-7])
def test_flags_buffers_attributes_and_random_state_are_as_they_were(path, tolerance):
    def counting(m, x):
        m.calls += 1
        m.last_noise = torch.rand(1)
        return m.body(x) * m.calls

    model = Net(counting, body=network())
    model.register_buffer("calls", torch.zeros(()))
    model.body[1].eval()
    flags, x = [module.training for module in model.modules()], torch.randn(8, 16)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    try:
        quick_export(model, x, path, tolerance=tolerance)
    except VerificationError:
        assert tolerance < 1e-6
    assert [module.training for module in model.modules()] == flags and not hasattr(model, "last_noise")
    assert torch.equal(torch.get_rng_state(), random_state) and torch.backends.mha.get_fastpath_enabled()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("context", [lambda: torch.autocast("cpu"), torch.inference_mode, torch.no_grad])
def test_the_callers_context_does_not_reach_the_file(path, dynamo, context):
    model = mlp()
    with context():
        export_onnx(model, torch.randn(2, 64), path, dynamo=dynamo, precision="fp32", tolerance=1e-5)
    assert_matches(path, model, torch.randn(2, 64), tolerance=1e-5)


def test_captured_tensors_are_reported_and_shrunk(path, dynamo):
    model = Net(lambda m, x: m.hidden[0](x), hidden=[nn.Linear(64, 64)])
    with pytest.warns(UserWarning):
        report = export_onnx(model, torch.randn(2, 64), path, dynamo=dynamo)
    assert "hidden[0].weight" in str(report) and report.size_ratio < 0.55
    assert any("hidden[0].weight" in entry["path"] for entry in report.to_dict()["captured"])
    assert_matches(path, model, torch.randn(2, 64))
