"""Three reports of the constant error, with the libraries that they came from."""

import io
import types

import pytest
import torch
from L0.amp_export.graphs import TRACERS, assert_matches
from L0.amp_helpers import assert_identical, backward, batch, set_up, snapshot
from torch import nn

from apex import amp


def over_two_devices(module):
    parallel = nn.DataParallel(module)
    parallel.device_ids, parallel.output_device = [0, 1], 0
    parallel.src_device_obj = torch.device("cuda", 0)
    return parallel


class Classifier:
    def __init__(self, encoder):
        self.encoder = encoder

    def predict(self, image):
        return self.encoder(image)


@pytest.mark.torchvision
@pytest.mark.parametrize("bound", [False, True])
def test_a_function_over_mobilenet(bound):
    import torchvision

    encoder = torchvision.models.mobilenet_v3_large()
    for module in encoder.modules():
        module.momentum = 1.0  # real statistics, or the outputs vanish
    encoder(torch.randn(4, 3, 64, 64))
    config = types.SimpleNamespace(encoder=encoder.eval())

    def predict(image):
        return config.encoder(image)

    with pytest.warns(UserWarning, match="cannot see") as caught, amp.export_mode() as export:
        traced = torch.jit.trace(Classifier(encoder).predict if bound else predict, torch.randn(1, 3, 64, 64))
    new = torch.randn(1, 3, 64, 64)
    assert_matches(traced(new), encoder(new))
    first = export.captured[0]
    assert first.path == f"{'self' if bound else 'config'}.encoder.features.0.0.weight"
    assert (first.cause, first.filename) == ("function", __file__)
    assert len(export.captured) == len(list(encoder.parameters()))
    assert len(str(caught[-1].message).splitlines()) == 2


class Segmenter(nn.Module):
    def __init__(self):
        import torchvision

        super().__init__()
        self.net = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None, num_classes=2)
        self.net.requires_grad_(False).classifier[-1].requires_grad_(True)  # 16-bit backward is slow on a CPU
        self.net.backbone.bn1.requires_grad_(True)

    def forward(self, image):
        return self.net(image)["out"]


@pytest.mark.torchvision
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_tensorboard_in_the_middle_of_training(level, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    model = Segmenter()
    model.net.backbone.bn1.requires_grad_(False).eval()
    model, optimizer = set_up(level, model, max_loss_scale=8)
    image = torch.randn(2, 3, 8, 8)
    backward(model(image).mean(), optimizer)
    optimizer.step()
    parallel = over_two_devices(model)

    def training_state():
        flags = [module.training for module in parallel.modules()]
        return snapshot(model), flags, dict(amp.state_dict()), torch.get_rng_state(), parallel.device_ids

    before = training_state()
    with SummaryWriter(tmp_path) as writer, amp.export_mode(strict=True):
        writer.add_graph(parallel, image[:1])
    assert_identical(training_state(), before)
    nodes = EventAccumulator(str(tmp_path)).Reload().Graph().node
    assert sum("convolution" in node.op for node in nodes) == sum(
        type(m) is nn.Conv2d for m in model.modules()
    )


@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_data_parallel_runs_its_module_alone(tracer):
    model, _ = set_up("O1", nn.Linear(8, 4))
    parallel = over_two_devices(model).eval()
    with amp.export_mode(strict=True):
        result = tracer(nn.Sequential(parallel).eval(), batch(0))
    assert parallel.device_ids == [0, 1]
    assert_matches(result(batch(1)), model(batch(1)), torch.float16)


@pytest.fixture
def pyro():
    import pyro.ops.jit

    pyro.clear_param_store()
    yield pyro
    pyro.clear_param_store()


def test_pyro_learns_the_same_with_jit(pyro):
    from pyro import distributions, infer

    data = torch.tensor([1.0] * 6 + [0.0] * 4)

    def model(data):
        fairness = pyro.sample("fairness", distributions.Dirichlet(torch.tensor([10.0, 10.0])))[..., 0]
        with pyro.plate("tosses", 10):
            pyro.sample("heads", distributions.Bernoulli(fairness), obs=data)

    def guide(data):
        counts = pyro.param("counts", torch.tensor([15.0, 15.0]), distributions.constraints.positive)
        pyro.sample("fairness", distributions.Dirichlet(counts))

    def learn(elbo):
        pyro.clear_param_store()
        svi = infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), elbo(max_plate_nesting=1))
        svi.loss_and_grads(model, guide, data)  # compiles, and draws other numbers in doing so
        pyro.param("counts").unconstrained().grad = None
        for step in range(40):
            pyro.set_rng_seed(step)
            svi.step(data)
        return pyro.param("counts").detach()

    amp.initialize(nn.Linear(1, 1), opt_level="O1")
    with amp.export_mode(strict=True):
        with_jit = learn(infer.JitTraceEnum_ELBO)
    assert (with_jit - 15).abs().max() > 0.5
    torch.testing.assert_close(with_jit, learn(infer.TraceEnum_ELBO), rtol=1e-4, atol=0)


def test_a_pyro_parameter_that_was_not_declared(pyro):
    gain = pyro.param("undeclared", torch.tensor([2.0, 3.0])).detach()

    def scaled(x):
        return x * pyro.param("undeclared")

    with pytest.raises(RuntimeError, match="'undeclared'"), amp.export_mode(strict=True):
        torch.jit.trace(scaled, torch.ones(2))

    class Scaled(nn.Module):
        def forward(self, x):
            return scaled(x)

    with amp.export_mode():
        traced = torch.jit.trace(Scaled().eval(), torch.ones(2))
    graph = traced.inlined_graph
    constants = [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
    assert [constant.requires_grad for constant in constants] == [False]
    file = io.BytesIO()
    torch.jit.save(torch.jit.freeze(traced), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    for x in torch.randn(4, 2):
        assert_identical(loaded(x), x * gain)
