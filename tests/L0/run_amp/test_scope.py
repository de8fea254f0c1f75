"""Where the policy holds: opt-outs, threads, backward passes and checkpoints."""

import contextlib
import subprocess
import sys

import pytest
import torch
from L0.amp_helpers import HALF, LEVELS, OpLog, assert_identical, backward, batch, in_thread, scope_of, set_up
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex.amp.casting.policies import default_device_type
from apex.optimizers import FusedAdam

f16, f32 = torch.float16, torch.float32


def product_dtype(device="cpu"):
    x = torch.ones(2, 2, device=device)
    return (x @ x).dtype


def sum_dtype():
    return torch.ones(2, dtype=f16).sum().dtype


def switch(device="cpu"):
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


@pytest.mark.parametrize("level", LEVELS)
def test_disable_casts_nests_and_restores(level):
    def body():
        before = product_dtype(), switch()
        with pytest.raises(KeyError), amp.disable_casts():
            with amp.disable_casts():
                pass
            assert (product_dtype(), sum_dtype(), switch()) == (f32, f16, None)
            raise KeyError
        assert (product_dtype(), switch()) == before

    body()
    scope_of(level)(body)


def test_each_model_keeps_its_own_dtype_until_reset(device):
    models = {level: scope_of(level, device) for level in ("O1", "O4", "O2", "O0")}

    def probe():
        return product_dtype(device), switch(device)

    for level in ("O1", "O4"):
        assert models[level](probe) == models["O4"](models[level], probe) == (HALF[level],) * 2
    assert probe() == models["O2"](probe) == models["O0"](probe) == (f32, None)
    amp.reset()
    assert models["O1"](probe) == (f32, None)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_ends_the_scope(error):
    def fail():
        raise error

    with pytest.raises(error):
        scope_of("O1")(fail)
    assert (product_dtype(), switch(), torch.get_autocast_dtype("cpu")) == (f32, None, torch.bfloat16)


def test_outside_a_model_nothing_is_narrowed(device):
    discriminator, x = nn.Linear(8, 8, device=device), batch(0, device)
    generator, _ = set_up("O1", nn.Linear(8, 8), device=device)
    fake = generator(x)
    assert fake.dtype is f16
    assert_identical(discriminator(fake), discriminator(fake.float()))
    assert discriminator(x).dtype is fake.exp().dtype is f32


@pytest.mark.torchvision
def test_an_image_is_rotated_as_without_amp():
    from torchvision.transforms.functional import rotate

    image = torch.rand(1, 3, 64, 64)
    expected = rotate(image, 30)
    set_up("O4")
    with amp.export_mode("bf16"):
        assert_identical(rotate(image, 30), expected)


def test_autocasts_own_lists_have_no_say():
    def pooled():
        return nn.functional.adaptive_avg_pool3d(torch.ones(1, 2, 2, 2, dtype=f16), 1).dtype

    model = scope_of("O1")
    assert model(pooled) is torch.compile(model, backend="aot_eager")(pooled) is f16
    assert model(torch.compile(pooled, backend="aot_eager")) is f16


def test_other_modes_cannot_pop_ours():
    with torch.device("cpu"):
        set_up("O1")
    assert sum_dtype() is f32
    torch.set_default_device("cpu")
    try:
        amp.reset()
        set_up("O1")
    finally:
        torch.set_default_device(None)
    assert sum_dtype() is f32


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            angles = x.float() @ x.float().t()
        return angles, self.linear(x)


@pytest.mark.parametrize("outer", [contextlib.nullcontext, lambda: torch.autocast("cpu", enabled=False)])
def test_a_disabled_autocast_block_opts_out_only_inside_the_model(outer, device):
    model, _ = set_up("O1", Rotary(), device=device)
    assert [t.dtype for t in Rotary.forward(model, batch(0, device))] == [f32, f16]
    with outer():
        assert [t.dtype for t in model(batch(0, device))] == [f32, f16]
        assert model(batch(0, device))[1].sum().dtype is f32


def test_an_opt_out_around_a_child_in_another_method():
    model, _ = set_up("O1", Rotary())
    with torch.autocast("cpu", enabled=False):
        assert model.linear(batch(0)).dtype is f32


def test_an_enabled_autocast_block_decides(device):
    set_up("O1", device=device)
    with torch.autocast(device, torch.bfloat16):
        assert product_dtype(device) is torch.bfloat16


@pytest.mark.parametrize("entry", ["call", "forward", "compiled"])
def test_a_thread_that_calls_the_model_is_cast(entry, device):
    model, _ = set_up("O1", nn.Sequential(nn.Linear(8, 4)), device=device)
    x = batch(0, device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    run = {"call": model, "forward": model.forward, "compiled": compiled}[entry]
    assert_identical(in_thread(lambda: run(x)), model(x))


def test_a_thread_is_covered_from_its_first_call_of_a_module():
    model, _ = set_up("O1", nn.Sequential(nn.Linear(8, 4)))
    assert in_thread(lambda: [sum_dtype(), model[0](batch(0)).dtype, sum_dtype()]) == [f16, f16, f32]


def test_a_process_exits_cleanly_right_after_such_a_thread():
    program = (
        "import threading, torch; from apex import amp\n"
        "model = amp.initialize(torch.nn.Linear(2, 2), verbosity=0)\n"
        "thread = threading.Thread(target=model, args=(torch.ones(2),)); thread.start(); thread.join()"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


class Products(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.ones(2, dtype=f16).sum()


def test_data_loader_workers_are_left_alone():
    set_up("O1")
    loader = torch.utils.data.DataLoader(Products(), num_workers=1, multiprocessing_context="fork")
    assert next(iter(loader)).dtype is f16


class LibraryCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.function(x)
        torch.autograd.backward(output, grad)
        return None, x.grad


class AutocastCheckpoint(LibraryCheckpoint):
    forward = staticmethod(torch.amp.custom_fwd(LibraryCheckpoint.forward, device_type="cpu"))
    backward = staticmethod(torch.amp.custom_bwd(LibraryCheckpoint.backward, device_type="cpu"))


CHECKPOINTS = {
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "non-reentrant": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "library": LibraryCheckpoint.apply,
    "custom_bwd": AutocastCheckpoint.apply,
}
BLOCKS = {
    "on": contextlib.nullcontext,
    "disabled": amp.disable_casts,
    "opt-out": lambda: torch.autocast(default_device_type(), enabled=False),
}


@pytest.mark.parametrize("around_backward", ["on", "disabled"])
@pytest.mark.parametrize("inside", BLOCKS)
@pytest.mark.parametrize("around", BLOCKS)
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("in_a_model", [False, True])
def test_recomputation_uses_the_policy_of_its_forward(
    in_a_model, kind, around, inside, around_backward, device
):
    model = scope_of("O1", device)
    layers = model.layers = nn.ModuleList(nn.Linear(8, 8, device=device) for _ in range(4))

    def gradients(run):
        def block(x):
            with BLOCKS[inside]():
                x = layers[0](x)
            x = run(layers[1], x.tanh())
            x = x.half().softmax(1).float() @ layers[0].weight
            with BLOCKS[inside]():
                return layers[3](layers[2](x.float()).tanh())

        def forward(x):
            with BLOCKS[around]():
                return run(block, x).float().square().mean()

        layers.zero_grad()
        x = batch(0, device).requires_grad_()
        loss = model(forward, x) if in_a_model else forward(x)
        with BLOCKS[around_backward]():
            loss.backward()
        return [x.grad, *(param.grad for param in layers.parameters())]

    assert_identical(gradients(CHECKPOINTS[kind]), gradients(lambda function, x: function(x)))


def test_recomputation_under_autograd_grad_and_twice(device):
    model, _ = set_up("O1", nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), device=device)
    x, params = batch(0, device), list(model.parameters())
    expected = torch.autograd.grad(model(x).sum(), params)
    loss = checkpoint(model, x, use_reentrant=False).sum()
    for _ in range(2):
        assert_identical(torch.autograd.grad(loss, params, retain_graph=True), expected)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad.float() @ weight.t(), x.t() @ grad  # the second mixes float32 and 16 bits


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_custom_backward_is_not_cast_down(create_graph):
    model = scope_of("O1")
    x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    loss = model(Product.apply, x, weight).sum()
    with OpLog() as log:
        torch.autograd.grad(loss, [x, weight], create_graph=create_graph)
    assert log.dtypes_of("mm") == {f32}


def test_optimizer_steps_run_outside_the_mode():
    class Probe(torch.optim.SGD):
        def step(self, closure):
            return torch.overrides.has_torch_function((torch.ones(1),)), sum_dtype(), closure()

    _, optimizer = set_up("O1", make_optimizer=Probe)
    assert optimizer.step(sum_dtype) == (False, f16, f32)


class OptOuts(Rotary):
    def forward(self, x):
        with amp.disable_casts():
            exact = self.linear(x)
        return exact, *super().forward(x), x @ x.t(), self.linear(x).softmax(1)


@pytest.mark.parametrize(
    "tracer",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="eager"),
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        torch.jit.trace,
    ],
)
def test_tracers_honour_the_opt_outs(tracer):
    torch.compiler.reset()
    model, _ = set_up("O1", OptOuts())
    assert_identical(tracer(model, batch(0))(batch(1)), model(batch(1)))


def test_compiled_code_follows_the_scope_and_casts_inside_checkpoints():
    model, _ = set_up("O1", nn.Linear(8, 8))
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    x = batch(0)
    assert_identical(compiled(x), model(x))
    with amp.disable_casts():
        assert compiled(x).dtype is f32
    amp.reset()
    assert compiled(x).dtype is f32


def test_an_optimizer_that_amp_was_not_given_steps_without_casts():
    class Probe(torch.optim.SGD):
        def step(self, closure):
            return sum_dtype(), closure(), sum_dtype()

    set_up("O1")
    optimizer = Probe([torch.ones(1)])
    assert optimizer.step(sum_dtype) == (f16, f32, f16)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(closure=lambda: 1 / 0)
    assert sum_dtype() is f32


def test_muon_steps_as_without_amp():
    def stepped():
        weight = nn.Parameter(batch(0))
        weight.grad = batch(1)
        torch.optim.Muon([weight]).step()
        return weight

    expected = stepped()
    set_up("O4")
    assert_identical(stepped(), expected)


class Scores(nn.Module):
    """As in libraries, it opts out only if autocast is on."""

    def forward(self, x):
        is_on = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False) if is_on else contextlib.nullcontext():
            return (x.float() + 200) @ (x.float() + 200).T


class Breaking(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        torch._dynamo.graph_break()
        return self[1](x) + (x @ x.T).softmax(0)


ASKING = {
    "eager": lambda model, x: model,
    "compiled": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "trace": torch.jit.trace,
    "trace of a function": lambda model, x: torch.jit.trace(lambda x: model[1].forward(model[0](x)), x),
}


@pytest.mark.filterwarnings("ignore:The tracer cannot see")
@pytest.mark.parametrize(("level", "precision"), [("O1", None), (None, "fp16")])
@pytest.mark.parametrize("tracer", ASKING)
def test_code_that_asks_autocast_keeps_its_float32(tracer, level, precision):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8), Scores())
    expected = model(batch(1))
    if level:
        set_up(level, model)
    with amp.export_mode(precision):
        actual = ASKING[tracer](model, batch(0))(batch(1))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert switch() is None and not torch.equal(actual, expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_scope_outlasts_a_graph_break(level, backend):
    torch.compiler.reset()
    model, _ = set_up(level, Breaking(nn.Linear(8, 8), Scores()))
    assert_identical(torch.compile(model, backend=backend)(batch(0)), model(batch(0)))
    assert switch() is None


@pytest.mark.parametrize("kind", [torch.optim.Adam, FusedAdam])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_compiled_training_step(level, kind):
    def run(compile_step):
        torch.manual_seed(0)
        model, optimizer = set_up(level, nn.Linear(8, 4), kind)

        @compile_step
        def step(x):
            optimizer.zero_grad()
            backward(model(x).float().square().mean(), optimizer)
            optimizer.step()

        for seed in range(3):
            step(batch(seed))
        return model.state_dict()

    torch.compiler.reset()
    assert_identical(run(torch.compile(backend="eager")), run(lambda step: step))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_compiled_child_is_one_graph(level):
    torch.compiler.reset()
    block, graphs = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), []
    model, _ = set_up(level, nn.Sequential(nn.Linear(8, 8), block))
    expected = model(batch(1))
    block.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    model(batch(0))
    assert_identical(model(batch(1)), expected)
    assert len(graphs) == 1
