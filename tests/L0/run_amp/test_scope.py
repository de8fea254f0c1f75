"""Where the policy holds: opt-outs, threads, backward passes and checkpoints."""

import contextlib
import subprocess
import sys

import pytest
import torch
from L0.amp_helpers import LEVELS, OpLog, assert_identical, backward, batch, in_thread, set_up
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex.optimizers import FusedAdam

f16, f32 = torch.float16, torch.float32


def product_dtype(device="cpu"):
    x = torch.ones(2, 2, device=device)
    return (x @ x).dtype


@pytest.mark.parametrize("level", [None, *LEVELS])
def test_disable_casts_nests_and_restores(level):
    if level:
        set_up(level)
    outside = product_dtype()
    with pytest.raises(KeyError), amp.disable_casts():
        with amp.disable_casts():
            pass
        assert product_dtype() is f32
        raise KeyError
    assert product_dtype() is outside


def test_the_latest_initialize_sets_the_policy_and_reset_ends_it():
    for level, dtype in (("O1", f16), ("O4", torch.bfloat16), ("O2", f32), ("O1", f16)):
        set_up(level)
        assert product_dtype() is dtype
    amp.reset()
    assert product_dtype() is f32
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_other_modes_cannot_pop_ours():
    with torch.device("cpu"):
        set_up("O1")
    assert product_dtype() is f16
    torch.set_default_device("cpu")
    try:
        amp.reset()
        set_up("O1")
    finally:
        torch.set_default_device(None)
    assert product_dtype() is f16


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
        assert product_dtype(device) is f16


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


def test_a_thread_is_covered_from_its_first_call_of_the_model():
    model, _ = set_up("O1", nn.Sequential(nn.Linear(8, 4)))
    x = batch(0)
    dtypes = in_thread(lambda: [model[0](x).dtype, model(x).dtype, model[0](x).dtype, model(x).sum().dtype])
    assert dtypes == [f32, f16, f16, f32]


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
        return torch.ones(2, 2) @ torch.ones(2, 2)


def test_data_loader_workers_are_left_alone():
    set_up("O1")
    loader = torch.utils.data.DataLoader(Products(), num_workers=1, multiprocessing_context="fork")
    assert next(iter(loader)).dtype is f32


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


CHECKPOINTS = {
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "non-reentrant": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "library": LibraryCheckpoint.apply,
}
BLOCKS = {
    "on": contextlib.nullcontext,
    "disabled": amp.disable_casts,
    "opt-out": lambda: torch.autocast("cpu", enabled=False),
}


@pytest.mark.parametrize("around_backward", ["on", "disabled"])
@pytest.mark.parametrize("inside", BLOCKS)
@pytest.mark.parametrize("around", BLOCKS)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_recomputation_uses_the_policy_of_its_forward(kind, around, inside, around_backward, device):
    layers, _ = set_up("O1", nn.ModuleList(nn.Linear(8, 8) for _ in range(4)), device=device)

    def gradients(run):
        def block(x):
            with BLOCKS[inside]():
                x = layers[0](x)
            x = run(layers[1], x.tanh())
            with BLOCKS[inside]():
                return layers[3](layers[2](x.float()).tanh())

        layers.zero_grad()
        x = batch(0, device).requires_grad_()
        with BLOCKS[around]():
            loss = run(block, x).float().square().mean()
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
    set_up("O1")
    x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    loss = Product.apply(x, weight).sum()
    with OpLog() as log:
        torch.autograd.grad(loss, [x, weight], create_graph=create_graph)
    assert log.dtypes_of("mm") == {f32}


def test_optimizer_steps_run_outside_the_mode():
    class Probe(torch.optim.SGD):
        def step(self, closure):
            return torch.overrides.has_torch_function((torch.ones(1),)), product_dtype(), closure()

    _, optimizer = set_up("O1", make_optimizer=Probe)
    assert optimizer.step(product_dtype) == (False, f32, f16)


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
            return product_dtype(), closure(), product_dtype()

    set_up("O1")
    optimizer = Probe([torch.ones(1)])
    assert optimizer.step(product_dtype) == (f32, f16, f32)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(closure=lambda: 1 / 0)
    assert product_dtype() is f16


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
