"""What only a GPU shows: memory, launches, host syncs, graphs, and the threads that torch starts."""

import contextlib
import copy
import functools
import gc

import gpu
import pytest
import torch
import torch.nn.functional as F
from L0.amp_helpers import HALF, assert_identical, backward, batch, loss_of, set_up, snapshot, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp, optimizers
from apex.kernels.backends import reference_only

pytestmark = pytest.mark.cuda
two_devices = pytest.mark.cuda(devices=2)
f16, f32 = torch.float16, torch.float32


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def cost_of(function, warm_ups=1):
    for _ in range(warm_ups):
        function()
    with gpu.measure() as cost:
        function()
    return cost


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return x + super().forward(x, x, x)[0]


class Vocabulary(nn.Linear):
    def forward(self, x):
        logits = super().forward(x).flatten(0, 1)
        return x + F.cross_entropy(logits, logits.argmax(1))


BLOCKS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(64, 64, 1), nn.BatchNorm1d(64), nn.ReLU()),
    "encoder": lambda: nn.TransformerEncoderLayer(16, 2, 64, 0.0, "gelu", batch_first=True, norm_first=True),
    "mlp": lambda: nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)),
    "attention": lambda: Attention(16, 2, batch_first=True),
    "vocabulary": lambda: Vocabulary(16, 256),
}


class Stack(nn.ModuleList):
    def forward(self, x, recompute=False):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        return x.float().mean()


@pytest.mark.parametrize("work", ["inference", "training", "checkpointing"])
@pytest.mark.parametrize("block", BLOCKS)
def test_peak_memory_is_autocasts(block, work, no_collector):
    model, x = Stack(BLOCKS[block]() for _ in range(4)).cuda(), torch.randn(8, 64, 16).cuda()

    def run(casting):
        with torch.set_grad_enabled(work != "inference"), casting():
            loss = model(x, work == "checkpointing")
        if loss.requires_grad:
            loss.backward()

    peer = cost_of(lambda: run(functools.partial(torch.autocast, "cuda")))
    amp.initialize(model, verbosity=0)
    ours = cost_of(lambda: run(contextlib.nullcontext))
    assert ours.kept_bytes == 0
    assert ours.peak_bytes <= 1.15 * peer.peak_bytes


@two_devices
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_replicas_are_freed_when_the_call_returns(level, no_collector):
    model = nn.Sequential(nn.Linear(8, 8), nn.GRU(8, 8))
    parallel, x = nn.DataParallel(set_up(level, model, device="cuda")[0]), batch(0, "cuda", (4, 2, 8))
    assert cost_of(lambda: parallel(x)).kept_bytes == 0


@pytest.mark.parametrize("kind", [torch.optim.AdamW, optimizers.FusedAdam])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_step_makes_no_reference_cycle(level, kind, no_collector):
    model, optimizer = set_up(level, make_optimizer=kind, device="cuda")
    train(model, optimizer, range(2))
    gc.collect()
    train(model, optimizer, range(2))
    assert gc.collect() == 0


def deep(layers=100):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))).cuda()


def stepper(model, optimizer, clear=None):
    x = batch(0, "cuda")

    def step():
        (clear or optimizer.zero_grad)()
        backward(model(x).float().square().mean(), optimizer)
        optimizer.step()

    return step


@pytest.mark.parametrize("kind", [torch.optim.AdamW, optimizers.FusedAdam])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_launches_without_built_kernels(level, kind):
    model, x, scaler = deep(), batch(0, "cuda"), torch.amp.GradScaler(init_scale=64)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def peer_step():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    peer = cost_of(peer_step)
    with reference_only():
        assert cost_of(stepper(*set_up(level, deep(), kind, "cuda"))).launches <= 1.1 * peer.launches


@pytest.mark.parametrize("scale", ["dynamic", 64.0])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, optimizers.FusedAdam, optimizers.FusedLAMB])
@pytest.mark.parametrize("level", ["O1", "O2", "O5"])
def test_host_syncs(level, kind, scale):
    model = nn.Sequential(deep(3).requires_grad_(False), deep(6), nn.BatchNorm1d(8))
    model, optimizer = set_up(level, model, kind, "cuda", loss_scale=scale)
    for clear in (optimizer.zero_grad, functools.partial(model.zero_grad, set_to_none=False)):
        cost = cost_of(stepper(model, optimizer, clear), warm_ups=3)
        assert cost.host_syncs == (scale == "dynamic"), cost.sync_sites
    with gpu.measure() as cost:
        model.state_dict(), optimizer.state_dict(), amp.state_dict()
    assert cost.host_syncs <= 1, cost.sync_sites
    backward(loss_of(model, 0), optimizer)
    with gpu.measure() as cost:
        model.zero_grad(set_to_none=False)
        optimizer.step()
    assert cost.host_syncs <= 1, cost.sync_sites


def test_frozen_weights_take_no_device_memory(no_collector):
    with gpu.measure() as cost:
        model = amp.initialize(nn.Linear(512, 512, bias=False).cuda(), opt_level="O2", verbosity=0)
        model.state_dict()
        model(batch(0, "cuda", (1, 512)))
    assert cost.kept_bytes == model.weight.nbytes


def test_a_step_at_o2_peaks_at_18_bytes_a_parameter(no_collector):
    with gpu.measure() as cost:
        layers = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
        model, optimizer = set_up("O2", layers, optimizers.FusedAdam, "cuda")
        for _ in range(3):
            optimizer.zero_grad()
            for layer in model:  # no product, for which a card would allocate a workspace
                backward(layer.weight[0].float().sum(), optimizer, delay_unscale=layer is not model[-1])
            optimizer.step()
    assert optimizer.state
    assert cost.peak_bytes <= (18 * 16 + 4) * 256 * 256


def test_the_state_dict_of_a_frozen_base_takes_no_memory():
    model = nn.Sequential(nn.Linear(512, 512).half().requires_grad_(False), nn.Linear(512, 1))
    model, _ = set_up("O2", model, lambda _: torch.optim.SGD(model[1].parameters(), 0.1), "cuda")
    assert cost_of(model.state_dict, warm_ups=0).peak_bytes < model[0].weight.nbytes / 10


CAPTURABLE = {
    "SGD": lambda params: torch.optim.SGD(params, 0.05, momentum=0.9),
    "AdamW": lambda params: torch.optim.AdamW(params, capturable=True),
    "FusedSGD": lambda params: optimizers.FusedSGD(params, 0.05, momentum=0.9),
    "FusedAdagrad": optimizers.FusedAdagrad,
    "FusedAdam": lambda params: optimizers.FusedAdam(params, capturable=True),
    "FusedMixedPrecisionLamb": optimizers.FusedMixedPrecisionLamb,
}


def captured(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("make", CAPTURABLE.values(), ids=CAPTURABLE)
@pytest.mark.parametrize("level", ["O1", "O2", "O4", "O5"])
def test_replays_of_a_whole_step_give_the_weights_of_eager_steps(level, make, in_place):
    def run(by_graph):
        torch.manual_seed(0)
        model, optimizer = set_up(level, deep(2), make, "cuda", loss_scale=64.0)
        step = stepper(model, optimizer, functools.partial(optimizer.zero_grad, set_to_none=not in_place))
        step()
        advance, results = captured(step).replay if by_graph else step, []
        for index in range(4):
            advance()
            with torch.no_grad():
                results += [model(batch(1, "cuda")), snapshot(model)]
            next(model.parameters() if index % 2 else amp.master_params(optimizer)).data[0] = 0.25
        return results

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("kind", [torch.optim.SGD, optimizers.FusedSGD])
def test_a_captured_backward_pass_with_eager_steps(kind):
    def run(by_graph):
        torch.manual_seed(0)
        model, optimizer = set_up("O2", deep(2), lambda params: kind(params, 0.1), "cuda", loss_scale=64.0)
        x = batch(0, "cuda")

        def forward_and_backward():
            optimizer.zero_grad()
            backward(model(x).square().mean(), optimizer)

        advance = captured(forward_and_backward).replay if by_graph else forward_and_backward
        for _ in range(3):
            advance()
            optimizer.step()
        return snapshot(model)

    assert_identical(run(True), run(False))


def test_evaluation_sees_what_a_replayed_average_wrote():
    model, x = set_up("O1", deep(1), device="cuda")[0], batch(0, "cuda")
    with torch.no_grad():
        graph = captured(lambda: torch._foreach_mul_(list(model.parameters()), 0.5))
        before = model(x)
        graph.replay()
        assert_identical(model(x), before / 2)


@pytest.mark.parametrize("kind", [optimizers.FusedAdam, optimizers.FusedLAMB, optimizers.FusedNovoGrad])
def test_an_optimizer_that_counts_on_the_host_refuses_capture(kind):
    step = stepper(*set_up("O5", deep(1), kind, "cuda"))
    step()
    with pytest.raises(RuntimeError, match="capturable=True"):
        captured(step)


def test_a_dynamic_scale_refuses_capture():
    with pytest.raises(RuntimeError, match="loss_scale="):
        captured(stepper(*set_up("O1", deep(1), device="cuda")))


@pytest.mark.parametrize("kind", [torch.optim.SGD, optimizers.FusedSGD])
@pytest.mark.parametrize("level", ["O1", "O2", "O4"])
def test_a_model_that_is_moved_after_initialize(level, kind):
    def run(device):
        torch.manual_seed(0)
        model, optimizer = set_up(level, make_optimizer=lambda params: kind(params, 0.1), device=device)
        train(model.cuda(), optimizer, range(2))
        assert model[0](batch(0, "cuda").to(model[0].weight.dtype)).dtype is HALF[level]
        return snapshot(model)

    assert_identical(run("cpu"), run("cuda"))


class Spreading(nn.Linear):
    def forward(self, x):
        return nn.parallel.data_parallel(self.part, x)


@two_devices
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize(
    ("block", "dtype"),
    [(contextlib.nullcontext, f16), (amp.disable_casts, f32), (lambda: torch.autocast("cuda", f16), f16)],
)
def test_replicas_have_the_policy_of_their_caller(block, dtype, context):
    spreading = Spreading(1, 1)
    spreading.part = nn.Linear(8, 4)
    inner, outer = nn.Sequential(nn.DataParallel(deep(1))), deep(1)
    amp.initialize([spreading.cuda(), inner, outer], verbosity=0)
    for model in (spreading, inner, nn.DataParallel(outer)):
        with block(), context():
            assert model(batch(0, "cuda")).dtype is dtype
    assert nn.DataParallel(deep(1))(batch(0, "cuda")).dtype is f32  # which amp was not given


@two_devices
def test_a_16_bit_model_with_a_buffer_in_replicas():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x + self.shift)

    model = Shifted(8, 4)
    model.register_buffer("shift", torch.randn(8))
    model, x = set_up("O2", model, device="cuda")[0], batch(0, "cuda")
    assert_identical(nn.DataParallel(model)(x), model(x))


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize(
    ("level", "precision"), [("O1", "fp32"), ("O1", "bf16"), ("O2", "fp32"), ("O2", "fp16")]
)
def test_a_checkpoint_inside_export_mode_is_recomputed_alike(level, precision, use_reentrant):
    model, _ = set_up(level, nn.Sequential(deep(1), nn.LayerNorm(8), deep(1)), device="cuda")

    def gradients(run):
        model.zero_grad()
        with amp.export_mode(precision):
            run(model, batch(0, "cuda").requires_grad_()).float().square().sum().backward()
        return copy.deepcopy([param.grad for param in model.parameters()])

    expected = gradients(lambda function, x: function(x))
    assert_identical(gradients(functools.partial(checkpoint, use_reentrant=use_reentrant)), expected)


def test_disable_casts_reaches_a_gradient_hook():
    set_up("O1", device="cuda")
    x = torch.ones(2, 2, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: grad @ grad.half())
    x.sum().backward()
    with amp.disable_casts(), pytest.raises(RuntimeError):
        x.sum().backward()


@two_devices
def test_replicas_have_what_was_written_to_a_state_dict():
    model, _ = set_up("O2", deep(2), device="cuda")
    for value in model.state_dict().values():
        value.fill_(0.5)
    assert_identical(nn.DataParallel(model)(batch(0, "cuda")), model(batch(0, "cuda")))


def test_resuming_a_model_that_is_moved_after_initialize():
    first = set_up("O2", device="cuda")
    train(*first, [0])
    model, optimizer = set_up("O2")
    model.cuda().load_state_dict(first[0].state_dict())
    optimizer.load_state_dict(copy.deepcopy(first[1].state_dict()))
    for pair in (first, (model, optimizer)):
        torch.manual_seed(0)
        train(*pair, [1])
    assert_identical(snapshot(model), snapshot(first[0]))
