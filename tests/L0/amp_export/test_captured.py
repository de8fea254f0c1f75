"""Tensors that the tracer cannot see: detached, named and explained."""

import types
import warnings

import pytest
import torch
from L0.amp_export.graphs import TRACERS, assert_matches
from L0.amp_helpers import assert_identical, batch, snapshot
from torch import nn

from apex import amp

any_tracer = pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
STORE = {"gain": torch.full((8,), 2.0, requires_grad=True)}


class PlainList(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.decoders = [nn.Linear(8, 8) for _ in range(layers)]

    def forward(self, x):
        for decoder in self.decoders:
            x = decoder(x)  # used here
        return x


class ReadsGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(x) * STORE["gain"]


class KeepsValue(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.memory = types.SimpleNamespace(state=self.bias * 2)

    def forward(self, x):
        return super().forward(x) + self.memory.state


class Unregistered(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.options = types.SimpleNamespace(gain=nn.Parameter(torch.randn(8)))

    def forward(self, x):
        return torch.stack([super().forward(x)[0], self.options.gain])


CASES = {
    "container": (PlainList, "self.decoders[0].weight", "nn.ModuleList"),
    "global": (lambda: ReadsGlobal(8, 8), "STORE['gain']", "argument"),
    "stale": (KeepsValue, "self.memory.state", ".detach()"),
    "attribute": (Unregistered, "self.options.gain", "nn.Parameter"),
}


@any_tracer
@pytest.mark.parametrize("cause", CASES)
def test_each_cause(cause, tracer):
    make, path, fix = CASES[cause]
    model = make().eval()
    with pytest.warns(UserWarning, match="cannot see") as caught, amp.export_mode() as export:
        result = tracer(model, batch(0))
    assert_matches(result(batch(1)), model(batch(1)))
    entry = export.captured[0]
    assert (entry.path, entry.cause, entry.filename, entry.dtype) == (path, cause, __file__, torch.float32)
    assert fix in entry.fix
    tensor = eval(path, {"self": model, "STORE": STORE})
    assert tensor.requires_grad and tensor.shape == entry.shape
    (warning,) = (w for w in caught if "cannot see" in str(w.message))
    assert path in str(warning.message) and warning.filename == __file__


def test_the_line_that_used_it():
    with amp.export_mode() as export:
        torch.jit.trace(PlainList(), batch(0))
    with open(__file__) as source:
        assert "used here" in source.readlines()[export.captured[0].lineno - 1]
    assert len(export.captured) == 4


def test_nothing_is_detached_outside():
    with amp.export_mode():
        torch.jit.trace(PlainList(), batch(0))
    with pytest.raises(RuntimeError, match="Cannot insert a Tensor that requires grad"):
        torch.jit.trace(PlainList(), batch(0))


def test_eager_code_inside_keeps_its_gradients():
    model = PlainList()
    with amp.export_mode():
        traced = torch.jit.trace(model, batch(0))
        model(batch(0)).sum().backward()
    assert model.decoders[0].weight.grad.any()
    before = model(batch(1))
    model.decoders[0].weight.data.zero_()
    assert_identical(traced(batch(1)), before)


@any_tracer
def test_a_sound_model_captures_nothing_and_stays_trainable(tracer):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval()
    with amp.export_mode(strict=True) as export:
        result = tracer(model, batch(0).requires_grad_())
    assert export.captured == []
    assert_matches(result(batch(1)), model(batch(1)))
    assert result(batch(1)).requires_grad == (tracer is TRACERS["jit.trace"])


def test_strict_raises_the_text_of_the_warning_and_many_weights_are_one_line():
    def trace(strict):
        with amp.export_mode(strict=strict):
            torch.jit.trace(PlainList(150), batch(0), check_trace=False)

    with pytest.warns(UserWarning, match="cannot see") as caught:
        trace(False)
    with pytest.raises(RuntimeError) as raised:
        trace(True)
    assert str(raised.value) == str(caught[-1].message)
    assert len(str(raised.value).splitlines()) == 2 and "299 more in self.decoders" in str(raised.value)


def test_nested_blocks_warn_once_and_all_learn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with amp.export_mode() as outer, amp.export_mode() as inner:
            torch.jit.trace(PlainList(), batch(0))
    assert outer.captured == inner.captured != []
    assert sum("cannot see" in str(w.message) for w in caught) == 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return 2 * x * weight


class UsesFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unused = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return Doubled.apply(x, self.weight)


@pytest.mark.parametrize("make", [UsesFunction, lambda: torch.jit.script(nn.Linear(8, 8, bias=False).eval())])
def test_uses_that_show_no_op(make):
    model = make()
    with amp.export_mode() as export:
        traced = torch.jit.trace(lambda x: model(x), batch(0))
    assert [(entry.path, entry.cause) for entry in export.captured] == [("model.weight", "function")]
    assert_identical(traced(batch(1)), model(batch(1)))


def test_the_search_for_names_is_bounded_and_runs_no_user_code():
    class Hostile:
        def __getattribute__(self, name):
            raise AssertionError(name)

    chain = []
    for _ in range(100_000):
        chain = [chain]
    cycle = {"hostile": Hostile(), "chain": chain, "wide": [[[]] * 1000 for _ in range(1000)]}
    cycle["self"] = cycle
    model = PlainList()
    model.clutter = cycle
    hidden = iter([torch.ones(8, requires_grad=True)] * 9)
    model.decoders.append(lambda x: x * next(hidden))
    with amp.export_mode() as export:
        torch.jit.trace(model, batch(0))
    assert [export.captured[i].path for i in (0, -1)] == ["self.decoders[0].weight", "<unnamed>"]


class CopiesItsState(nn.Linear):
    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        state.update({name: value.detach().clone() for name, value in state.items()})
        return state


@any_tracer
@pytest.mark.parametrize("by_hook", [True, False])
def test_state_dicts_that_return_other_tensors(by_hook, tracer):
    model = (nn.Linear if by_hook else CopiesItsState)(8, 8).eval()
    if by_hook:
        model.register_state_dict_post_hook(
            lambda module, state, *_: state.update(
                {name: value.detach().clone() for name, value in state.items()}
            )
        )
    with amp.export_mode() as export:
        result = tracer(model, batch(0))
    assert {entry.cause for entry in export.captured} <= {"state_dict"}
    assert_matches(result(batch(1)), model(batch(1)))


@any_tracer
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize(
    "reparametrise",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        *(getattr(nn.utils.parametrizations, n) for n in ("weight_norm", "spectral_norm")),
    ],
)
def test_reparametrisations(reparametrise, level, tracer):
    model = amp.initialize(nn.Sequential(reparametrise(nn.Linear(8, 8))), opt_level=level)
    model(batch(0))
    before = snapshot(model)
    with amp.export_mode(strict=True):
        torch.jit.trace(model, batch(0), check_trace=False)
        result = tracer(model.eval(), batch(0))
    assert_identical(snapshot(model), before)
    assert_matches(result(batch(1)), model(batch(1)), torch.float32 if level == "O0" else torch.float16)


class WithOptions(nn.Linear):
    def forward(self, x, gain: float = 2.0):
        return gain * nn.functional.linear(x, self.weight, self.bias)


@any_tracer
@pytest.mark.parametrize(
    "compile_child",
    [
        torch.jit.script,
        lambda m: torch.jit.freeze(torch.jit.script(m)),
        lambda m: torch.jit.trace(m, batch(0)),
    ],
    ids=["scripted", "frozen", "traced"],
)
def test_torchscript_children(compile_child, tracer):
    model = nn.Sequential(nn.Linear(8, 8), compile_child(WithOptions(8, 4).eval()))
    with amp.export_mode(strict=True):
        result = tracer(model, batch(0))
    assert_matches(result(batch(1)), model(batch(1)))


@pytest.mark.parametrize("cache_enabled", [None, True])
def test_the_warm_cache_of_autocast(cache_enabled):
    model = nn.Linear(8, 8)
    with torch.autocast("cpu"):
        model(batch(0))
        with amp.export_mode(strict=True), torch.autocast("cpu", cache_enabled=cache_enabled):
            traced = torch.jit.trace(model, batch(0))
        assert torch.is_autocast_cache_enabled()
    nn.init.normal_(model.weight)
    with torch.autocast("cpu"):
        expected = model(batch(1))
    assert_matches(traced(batch(1)), expected, torch.bfloat16)


def test_tensors_that_are_returned_or_written_as_they_are():
    class Direct(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain = torch.ones(2, requires_grad=True)
            self.listed = [torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)]

        def forward(self, x):
            with torch.no_grad():
                self.listed[1].add_(1)
            return x * 2, self.plain, self.listed[0]

    model = Direct()
    with amp.export_mode() as export:
        traced = torch.jit.trace(model, batch(0), check_trace=False)
    assert {entry.path for entry in export.captured} == {"self.plain", "self.listed[0]", "self.listed[1]"}
    assert model.listed[1].tolist() == [1, 1]
    assert_identical(traced(batch(1)), model(batch(1)))
