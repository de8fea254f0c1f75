"""`export_mode`'s precisions, and what it leaves as it found it."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from L0.amp_export.graphs import TRACERS, OnnxFile, assert_matches
from L0.amp_helpers import (
    LEVELS,
    OpLog,
    assert_identical,
    backward,
    batch,
    loss_of,
    mlp,
    set_up,
    snapshot,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex.optimizers import FusedAdam

f16, f32 = torch.float16, torch.float32
any_tracer = pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)


def float32_twin(model):
    twin = mlp().eval()
    twin.load_state_dict(model.state_dict())
    return twin


def half_dtypes(result, x):
    if isinstance(result, OnnxFile):
        return result.half_dtypes
    with OpLog() as log:
        result(x)
    return {dtype for _, operands in log.ops for dtype, _ in operands} & {f16, torch.bfloat16}


@any_tracer
@pytest.mark.parametrize("level", ["O1", "O2", "O3", "O5"])
def test_fp32_comes_from_the_masters(level, tracer):
    model, optimizer = set_up(level)
    train(model, optimizer, range(2))
    with amp.export_mode("fp32"):
        result = tracer(model.eval(), batch(0))
    amp.reset()
    assert not half_dtypes(result, batch(1))
    assert_matches(result(batch(1)), float32_twin(model)(batch(1)))


class InsistsOnHalf(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ self.weight.t()
        return y.half() + super().forward(x).to(f16).type(torch.HalfTensor)


@any_tracer
def test_fp32_overrules_the_models_own_casts(tracer):
    model = InsistsOnHalf(8, 4)
    with amp.export_mode("fp32"):
        result = tracer(model, batch(0))
        assert torch.ones(1).half().dtype is f16
    assert not half_dtypes(result, batch(1))
    assert_matches(result(batch(1)), 2 * batch(1) @ model.weight.t() + model.bias)


class PackedWeight(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("packed", weight.half().view(torch.uint8))

    def forward(self, x):
        return x @ self.packed.view(f16).to(x.dtype)


def test_fp32_leaves_a_view_of_the_same_bits_alone():
    weight = torch.randn(8, 4)
    with amp.export_mode("fp32"):
        program = torch.export.export(PackedWeight(weight), (batch(0),))
    assert_matches(program.module()(batch(1)), batch(1) @ weight.half().float())


@pytest.mark.parametrize(("precision", "dtype"), [(None, f16), ("fp32", f32)])
def test_a_write_to_a_state_dict_is_exported(precision, dtype):
    model, _ = set_up("O2", nn.Linear(8, 4))
    state = model.state_dict()
    state["bias"].fill_(0.1)
    with amp.export_mode(precision):
        program = torch.export.export(model, (batch(0),))
    assert_matches(program.module()(batch(1)), batch(1) @ state["weight"].t() + 0.1, dtype)
    assert_identical(model.bias, torch.full((4,), 0.1).half())


@any_tracer
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", f16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("level", [None, "O2", "O4"])
def test_half_precisions_apply_the_o1_policy(level, precision, dtype, tracer):
    model = (set_up(level)[0] if level else mlp()).eval()
    with amp.export_mode(precision):
        result = tracer(model, batch(0))
    twin, _ = set_up("O1" if precision == "fp16" else "O4", float32_twin(model))
    assert half_dtypes(result, batch(1)) == {dtype}
    assert_matches(result(batch(1)), twin(batch(1)), dtype)


def test_fp16_on_a_plain_model_with_recurrent_and_scripted_parts():
    model = nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.Linear(8, 8)), nn.Linear(8, 8), nn.GRU(8, 8))
    with amp.export_mode("fp16"):
        traced = torch.jit.trace(model, batch(0))
    assert traced(batch(1))[0].dtype is f16
    assert_matches(traced(batch(1))[0], model(batch(1))[0], f16)


@any_tracer
@pytest.mark.parametrize("by_class", [True, False])
@pytest.mark.parametrize(("level", "precision"), [("O1", None), ("O2", None), (None, "fp16")])
def test_keep_fp32_saves_a_layer_that_overflows(level, precision, by_class, tracer):
    class Head(nn.Sequential):
        pass

    model = nn.Sequential(nn.Linear(8, 8), Head(nn.Linear(8, 8), nn.Linear(8, 8)), nn.Linear(8, 4))
    model[1][0].weight.data *= 1e6
    model[1][1].weight.data *= 1e-6
    expected = model(batch(1))
    if level:
        set_up(level, model)
    with amp.export_mode(precision):
        assert not model(batch(1)).isfinite().all()
        with amp.export_mode(keep_fp32=[Head if by_class else model[1]]):
            result = tracer(model, batch(0))
    assert half_dtypes(result, batch(1)) == {f16}
    assert_matches(result(batch(1)), expected, f16)


class Checkpointed(nn.Sequential):
    use_reentrant = False

    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x.tanh(), use_reentrant=self.use_reentrant)
        return x


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(("level", "use_reentrant"), [("O1", False), ("O2", True)])
def test_a_model_that_calls_checkpoint(level, use_reentrant, dynamo):
    model = Checkpointed(nn.Linear(8, 8), nn.Linear(8, 4))
    model.use_reentrant, expected = use_reentrant, model(batch(1))
    with amp.export_mode():
        exported = OnnxFile.of(set_up(level, model)[0].eval(), batch(0), dynamo=dynamo)
    assert set(exported.product_dtypes.values()) == {f16}
    assert_matches(exported(batch(1)), expected, f16)


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_file_from_o2_is_half_the_size_with_its_frozen_layers(dynamo):
    model = nn.Sequential(nn.Embedding(512, 256), nn.Linear(256, 256), nn.Linear(256, 64)).eval()
    model[:2].requires_grad_(False)
    example, unseen = torch.randint(512, (2, 6))
    expected, size = model(unseen), sum(weight.nbytes for weight in model.parameters())
    set_up("O2", model, lambda _: torch.optim.SGD(model[2].parameters(), 0.1))
    with amp.export_mode():
        exported = OnnxFile.of(model, example, dynamo=dynamo)
    assert exported.proto.ByteSize() < 0.52 * size and model[1].weight.dtype is f32
    assert_matches(exported(unseen), expected, f16)


def test_a_strict_export():
    model, _ = set_up("O1", nn.Sequential(nn.Linear(8, 4)))
    with amp.export_mode():
        program = torch.export.export(model, (batch(0),), strict=True)
    assert_identical(program.module()(batch(1)), model(batch(1)))
    with pytest.raises(Exception, match="Pass strict=False"), amp.export_mode(keep_fp32=nn.Linear):
        torch.export.export(model, (batch(0),), strict=True)


def test_it_nests():
    model, _ = set_up("O1", nn.Linear(8, 4))
    with amp.export_mode("bf16"):
        with amp.export_mode("fp32"):
            assert model(batch(0)).dtype is f32
        with amp.export_mode():
            assert model(batch(0)).dtype is torch.bfloat16
    assert model(batch(0)).dtype is f16


def test_initialize_and_reset_inside():
    with amp.export_mode("bf16"):
        model, _ = set_up("O1", nn.Linear(8, 4))
    assert model(batch(0)).dtype is f16
    with amp.export_mode("bf16"):
        amp.reset()
        assert model(batch(0)).dtype is torch.bfloat16
    assert not torch.overrides.has_torch_function((batch(0),))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "half"}, ValueError, "None, 'fp32', 'fp16' or 'bf16'"),
        ({"precision": f16}, ValueError, "'fp16'"),
        ({"keep_fp32": [int]}, TypeError, "module classes"),
        ({"strict": "yes"}, TypeError, "True or False"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        amp.export_mode(**options)


class Restless(nn.Module):
    """Changes every kind of state in each forward pass."""

    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.frozen = nn.BatchNorm1d(4)
        self.table = nn.Embedding(2, 4, max_norm=0.1)
        self.register_buffer("average", torch.zeros(4))
        self.calls, self.fail = 0, False

    def forward(self, x):
        self.calls += 1
        y = self.frozen(self.body(x)) + self.table(torch.tensor(self.calls % 2))
        self.average = 0.9 * self.average + 0.1 * y.detach()[0]
        y = y + 1e-2 * (self.average + torch.rand_like(y) + random.random() + np.random.rand())
        if self.fail:
            raise KeyboardInterrupt
        return y


def failing_trace(model, x):
    model.fail = True
    try:
        torch.jit.trace(model, x)
    finally:
        model.fail = False


@pytest.mark.parametrize("precision", [None, "fp32"])
@pytest.mark.parametrize(
    "export", [partial(torch.jit.trace, check_trace=False), TRACERS["onnx torchscript"], failing_trace]
)
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_a_run_that_exports_midway_continues_bit_for_bit(level, export, precision):
    def run(exports):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, optimizer = set_up(level, Restless())
        model.frozen.eval()
        train(model, optimizer, range(2))
        optimizer.zero_grad()
        backward(loss_of(model, 2), optimizer)
        loss = loss_of(model, 3)
        if exports:
            try:
                with amp.export_mode(precision):
                    export(model, torch.randn(6, 8))
            except KeyboardInterrupt:
                model.fail = False
        backward(loss, optimizer)
        optimizer.step()
        train(model, optimizer, range(4, 6))
        return snapshot(model), dict(amp.state_dict())

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("level", LEVELS)
def test_training_inside_persists_and_tracing_does_not(level):
    def run(context, trace):
        torch.manual_seed(0)
        model, optimizer = set_up(level)
        with context:
            train(model, optimizer, range(2))
            trace(model, batch(9))
            train(model, optimizer, range(2))
            trace(model, batch(9))
            torch.manual_seed(0)
            train(model, optimizer, range(2))
        return snapshot(model), torch.rand(1)

    assert_identical(run(amp.export_mode(), torch.jit.trace), run(torch.enable_grad(), lambda *_: None))


@pytest.mark.parametrize(
    ("level", "optimizer_type"), [("O2", torch.optim.Adam), ("O2", FusedAdam), ("O3", torch.optim.SGD)]
)
def test_training_and_loading_inside_fp32_reach_the_real_weights(level, optimizer_type):
    model, optimizer = set_up(level, nn.Linear(8, 4), lambda params: optimizer_type(params, lr=0.01))
    twin = copy.deepcopy(model).float()
    twin.load_state_dict(model.state_dict())
    twin_optimizer = optimizer_type(twin.parameters(), lr=0.01)
    for seed in range(3):
        twin_optimizer.zero_grad()
        loss_of(twin, seed).backward()
        twin_optimizer.step()
    with amp.export_mode("fp32"):
        train(model, optimizer, range(3))
    assert_matches(model.state_dict()["weight"], twin.weight, f32 if level == "O2" else f16)
    assert_identical(model.weight, model.state_dict()["weight"].half())
    with amp.export_mode("fp32"):
        model.load_state_dict({"bias": torch.full((4,), 0.5)}, strict=False)
    assert_identical(model.bias, torch.full((4,), 0.5).half())


def test_what_was_exported_stays_valid_after_exit(tmp_path):
    import onnx

    model, _ = set_up(
        "O2", nn.Sequential(nn.Linear(8, 300), torch.jit.trace(nn.Linear(300, 8), torch.ones(300)))
    )
    with amp.export_mode("fp32"):
        expected = model(batch(1))
        traced = torch.jit.trace(model, batch(0))
        program = torch.export.export(model[:1], (batch(0),))
        onnx_program = torch.onnx.export(model[:1], (batch(0),), verbose=False)
        first_layer = model[0](batch(1))
    onnx_program.save(tmp_path / "later.onnx")
    assert model[0].weight.dtype is model[1].weight.dtype is f16
    assert_identical(traced(batch(1)), expected)
    assert_identical(program.module()(batch(1)), first_layer)
    assert_matches(OnnxFile(onnx.load(tmp_path / "later.onnx"))(batch(1)), first_layer)


def test_what_the_user_sets_between_two_traces_stays():
    class Gain(nn.Dropout):
        def forward(self, x):
            self.last = x * self.gain
            return super().forward(self.last)

    model = nn.Sequential(Gain(0.5)).eval()
    model[0].train().gain = 1.0
    with amp.export_mode():
        model.eval()
        first = torch.jit.trace(model, batch(0))
        model[0].gain, model[0].note = 10.0, "new"
        second = torch.jit.trace(model, batch(0))
    assert_identical((first(batch(1)), second(batch(1))), (batch(1), 10 * batch(1)))
    assert model[0].note == "new" and not hasattr(model[0], "last")


def test_fp32_of_a_copy_comes_from_its_masters():
    twin = copy.deepcopy(set_up("O2")[0]).eval()
    with amp.export_mode("fp32"):
        traced = torch.jit.trace(twin, batch(0))
    assert not half_dtypes(traced, batch(1))
    assert_matches(traced(batch(1)), float32_twin(twin)(batch(1)))


def test_weights_swapped_in_for_an_export_leave_the_masters_alone():
    model, _ = set_up("O2", nn.Linear(8, 4))
    before, own = snapshot(model), model.weight.data.clone()
    model.weight.data.fill_(0.5)
    assert model.state_dict()["weight"].eq(0.5).all()
    with amp.export_mode("fp32"):
        traced = torch.jit.trace(model, batch(0))
    model.weight.data.copy_(own)
    assert traced.weight.eq(0.5).all()
    assert_identical(snapshot(model), before)


@pytest.mark.parametrize("cleared_inside", [True, False])
def test_zero_grad_on_the_other_side_of_the_block_discards(cleared_inside):
    model, optimizer = set_up("O2", nn.Linear(8, 4))
    before = snapshot(model)
    if cleared_inside:
        backward(loss_of(model, 0), optimizer)
    with amp.export_mode("fp32"):
        model.zero_grad() if cleared_inside else backward(loss_of(model, 0), optimizer)
    if not cleared_inside:
        model.zero_grad()
    optimizer.step()
    assert_identical(snapshot(model), before)


def test_keep_fp32_covers_a_module_whose_parent_uses_its_weights():
    attention, x = nn.MultiheadAttention(8, 2), batch(0)
    with amp.export_mode("fp16", keep_fp32=[attention.out_proj]):
        output = attention(x, x, x)[0]
    assert_matches(output, attention(x, x, x)[0])


def test_a_trace_with_a_kept_first_layer_runs_inside_the_block():
    model, _ = set_up("O2", nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)))
    with amp.export_mode(keep_fp32=[model[0]]):
        assert_identical(torch.jit.trace(model, batch(0))(batch(1)), model(batch(1)))


@any_tracer
@pytest.mark.parametrize("order", [1, -1])
def test_keep_fp32_follows_the_dtype_of_the_model_that_runs(order, tracer):
    models = {}
    for level, dtype in [("O2", f16), ("O5", torch.bfloat16)][::order]:
        amp.reset()
        models[dtype] = set_up(level)[0].eval()
    for dtype, model in models.items():
        with amp.export_mode(keep_fp32=model[0]):
            result = tracer(model, batch(0))
        assert half_dtypes(result, batch(1)) == {dtype}
        assert_matches(result(batch(1)), float32_twin(model)(batch(1)), dtype)
