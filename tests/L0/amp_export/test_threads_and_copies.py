"""An export belongs to its thread, and finds its model because it runs."""

import concurrent.futures
import contextlib
import copy
import io
import threading

import pytest
import torch
from L0.amp_export.graphs import EVERY_TRACER, TRACERS, assert_matches
from L0.amp_helpers import assert_identical, backward, batch, loss_of, set_up, snapshot, train
from torch import nn

from apex import amp

f16, f32 = torch.float16, torch.float32
any_tracer = pytest.mark.parametrize("tracer", EVERY_TRACER.values(), ids=EVERY_TRACER)


@pytest.fixture(autouse=True, scope="module")
def first_export_on_the_main_thread():
    """Without a GPU, torch 2.10's CUDA build keeps a pointer into the first thread that exports."""
    torch.export.export(nn.Identity(), (torch.ones(1),))


@contextlib.contextmanager
def paused_in_another_thread(job):
    """Runs `job(pause)` in a thread, which waits in `pause` until the block ends."""
    paused, resumed = threading.Event(), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(job, lambda: (paused.set(), resumed.wait(120)))
        future.add_done_callback(lambda _: paused.set())
        paused.wait(120)
        try:
            yield future
        finally:
            resumed.set()
        future.result()


class Pausing(nn.Linear):
    pause = None

    def forward(self, x):
        if self.pause and threading.current_thread() is not threading.main_thread():
            self.pause()
        return super().forward(x)


@pytest.mark.parametrize("precision", [None, "fp32"])
@pytest.mark.parametrize("level", ["O1", "O2"])
@any_tracer
def test_training_goes_on_while_another_thread_exports(tracer, level, precision):
    def export(pause):
        other.pause = pause
        with amp.export_mode(precision):
            return tracer(other, example)

    def run(meanwhile):
        torch.manual_seed(0)
        model, optimizer = set_up(level)
        loss = loss_of(model, 0)
        with meanwhile as future:
            backward(loss, optimizer)
            optimizer.step()
            train(model, optimizer, range(2))
            model(batch(0))
            model[0].weight.data.mul_(0.5)
            saved, loss = snapshot(model), loss_of(model, 3)
        backward(loss, optimizer)
        optimizer.step()
        train(model, optimizer, range(2))
        return future, (saved, snapshot(model))

    other, example = Pausing(8, 4).eval(), batch(0)
    future, results = run(paused_in_another_thread(export))
    assert_identical(results, run(contextlib.nullcontext())[1])
    amp.reset()
    assert_matches(future.result()(batch(1)), other(batch(1)))


def test_the_model_that_is_being_traced_stays_as_it_is_for_other_threads():
    model, _ = set_up("O2", Pausing(8, 4))
    expected, weights = model(batch(1)), snapshot(model)

    def export(pause):
        model.pause = pause
        with amp.export_mode("fp32"):
            return torch.jit.trace(model, batch(0))

    with paused_in_another_thread(export) as future:
        assert model.weight.dtype is f16
        assert_identical((model(batch(1)), snapshot(model)), (expected, weights))
    assert_identical(future.result().weight, weights["weight"])


def test_blocks_that_overlap_leave_the_model_learning():
    model, optimizer = set_up("O2")
    parameters = list(model.parameters())

    def wait_inside(pause):
        with amp.export_mode("fp32"):
            pause()

    with contextlib.ExitStack() as other:
        other.enter_context(paused_in_another_thread(wait_inside))
        with amp.export_mode("fp32"):
            other.close()
            assert torch.jit.trace(model.eval(), batch(0)).get_submodule("0").weight.dtype is f32
    before = loss_of(model, 0)
    train(model, optimizer, [0] * 5)
    assert loss_of(model, 0) < before / 2
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert type(model[0]._parameters) is dict


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_forward_pass_inside_with_its_backward_pass_outside(precision):
    def run(block):
        torch.manual_seed(0)
        model, optimizer = set_up("O2", nn.Linear(8, 4))
        with block:
            loss = loss_of(model, 0)
        backward(loss, optimizer)
        optimizer.step()
        train(model, optimizer, [1])
        assert model.weight.dtype is f16
        return snapshot(model)

    torch.testing.assert_close(
        run(amp.export_mode(precision)), run(contextlib.nullcontext()), atol=1e-4, rtol=0
    )


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("part", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
@pytest.mark.parametrize(
    "tracer",
    [torch.jit.trace, *(lambda m, x, s=s: torch.export.export(m, (x,), strict=s) for s in (False, True))],
)
def test_a_copy_that_is_made_inside_the_block(tracer, duplicate, part):
    model = nn.Sequential(nn.Linear(8, 4))
    expected = model[0].weight.clone()
    set_up("O2", model)
    with amp.export_mode("fp32"):
        result = tracer(duplicate(model[0] if part else model), batch(0))
    assert_identical(next(result.parameters()), expected)


def test_a_plain_model_keeps_its_parts_in_eval_mode_however_it_is_held():
    held = {"deep": [{"inside": [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval())]}]}
    with amp.export_mode():
        TRACERS["onnx torchscript"](held["deep"][0]["inside"][0], batch(0))
    assert [module.training for module in held["deep"][0]["inside"][0]] == [True, False]


@any_tracer
def test_what_was_written_to_a_state_dict_is_exported(tracer):
    model, _ = set_up("O2", nn.Linear(8, 4, bias=False))
    with amp.export_mode():
        model.state_dict()["weight"].fill_(0.5)
        result = tracer(model, batch(0))
    assert_matches(result(batch(1)), batch(1).sum(1, keepdim=True).expand(6, 4) / 2, f16)
