"""`initialize`: its options, its errors, and the model that it returns."""

import collections
import copy
import dataclasses
import gc
import inspect
import io
import types
import weakref

import pytest
import torch
from L0.amp_helpers import HALF, LEVELS, assert_identical, backward, batch, loss_of, mlp, set_up, sgd, train
from torch import nn

from apex import amp

f16, f32 = torch.float16, torch.float32


@pytest.mark.parametrize("level", LEVELS)
def test_levels(level, device):
    model = mlp().to(device)
    params = list(model.parameters())
    returned, optimizer = set_up(level, model, device=device)
    cast = level in ("O2", "O3", "O5")
    assert returned is model
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    assert model[0].weight.dtype is (HALF[level] if cast else f32)
    assert model[1].weight.dtype is (f16 if level == "O3" else f32)
    assert model(batch(0, device)).dtype is (HALF[level] if level in ("O1", "O4") else f32)
    assert {p.dtype for p in amp.master_params(optimizer)} == {f16 if level == "O3" else f32}
    assert {v.dtype for v in model.state_dict().values()} == {f32, torch.int64}
    assert amp._amp_state.opt_properties.loss_scale == ("dynamic" if level in ("O1", "O2") else 1.0)


def test_results_have_the_form_of_the_arguments():
    a, b, c, d = (mlp() for _ in range(4))
    optimizers = [sgd(b.parameters()), sgd(c.parameters())]
    assert amp.initialize(a) is a
    assert amp.initialize([b, c], optimizers) == ([b, c], optimizers)
    assert amp.initialize(d, []) == (d, [])


def test_overrides():
    model, optimizer = set_up(
        "O2", keep_batchnorm_fp32="False", master_weights=False, loss_scale="128.0", cast_model_outputs=f16
    )
    assert model[1].weight.dtype is model(batch(0)).dtype is next(amp.master_params(optimizer)).dtype is f16
    assert amp._amp_state.opt_properties.options["loss_scale"] == 128.0


def test_disabled():
    model, optimizer = set_up("O2", enabled=False)
    loss = loss_of(model, 0)
    with amp.scale_loss(loss, optimizer) as scaled_loss:
        assert scaled_loss is loss
    assert model[0].weight.dtype is f32 and not hasattr(optimizer, "_amp_stash")
    assert amp.state_dict() == {}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opt_level": "01"}, RuntimeError, "'O0', 'O1', 'O2', 'O3', 'O4', 'O5'"),
        ({"opt_level": "O1", "master_weights": True}, RuntimeError, "O2"),
        ({"opt_level": "O1", "cast_model_type": f16}, RuntimeError, "O2"),
        ({"patch_torch_functions": True}, RuntimeError, "O1"),
        ({"keep_batchnorm_fp32": "yes"}, AssertionError, "True, False"),
        ({"loss_scale": "auto"}, ValueError, "dynamic"),
        ({"loss_scale": 0}, ValueError, "positive"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, ValueError, "min_loss_scale <= max_loss_scale"),
        ({"num_losses": 0}, ValueError, "at least 1"),
        ({"cast_model_outputs": "fp16"}, TypeError, "torch.float16"),
        ({"optimizers": "sgd"}, TypeError, "Optimizer"),
        ({"also": nn.DataParallel(mlp())}, RuntimeError, "wrap the model that it returns"),
        ({"also": mlp().half()}, RuntimeError, r"0\.weight is torch.float16"),
        ({"also": nn.LazyLinear(2)}, RuntimeError, "Run the lazy model"),
        ({"also": print}, TypeError, "Module"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(options, error, message):
    set_up("O1")
    model = mlp()
    optimizer = sgd(model.parameters())
    options = {"opt_level": "O2", "optimizers": optimizer} | options
    with pytest.raises(error, match=message):
        amp.initialize([model, options.pop("also", mlp())], **options)
    assert model[0].weight.dtype is f32 and "forward" not in vars(model)
    assert not hasattr(optimizer, "_amp_stash")
    assert batch(0).half().sum().dtype is f32


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_same_objects_again(level):
    def run(again):
        torch.manual_seed(0)
        model, optimizer = set_up(level)
        train(model, optimizer, range(2))
        if again:
            amp.initialize(model, optimizer, opt_level=level, max_loss_scale=1024.0)
            with pytest.raises(RuntimeError, match="other settings"):
                amp.initialize(model, optimizer, opt_level="O5")
        train(model, optimizer, range(2))
        return model.state_dict(), dict(amp.state_dict())

    assert_identical(run(True), run(False))


def test_reset_releases_a_float32_model():
    model, optimizer = set_up("O1", nn.Sequential(nn.Linear(8, 8), nn.GRU(8, 8)))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    amp.reset()
    assert not any("forward" in vars(module) for module in model.modules())
    with pytest.raises(RuntimeError, match="amp.initialize"):
        backward(model(batch(0))[0].sum(), optimizer)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=8)
    before = model[0].weight.clone()
    backward(model(batch(0))[0].sum(), optimizer)
    optimizer.step()
    scheduler.step()
    assert not torch.equal(model[0].weight, before)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_models_of_earlier_folds_are_freed(level):
    gc.disable()
    try:
        folds = []
        for _ in range(3):
            model, optimizer = nn.Linear(8, 40_000), None
            model, optimizer = set_up(level, model)
            train(model, optimizer, [0])
            folds.append(weakref.ref(model.weight))
        assert [fold() is None for fold in folds] == [True, True, False]
    finally:
        gc.enable()


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_copies_are_whole_and_independent(level, duplicate):
    model, optimizer = set_up(level, nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)))
    train(model, optimizer, range(2))
    twin, twin_optimizer = duplicate((model, optimizer))
    before = model(batch(0))
    assert_identical(twin.state_dict(), model.state_dict())
    train(model, optimizer, range(2))
    assert_identical(twin(batch(0)), before)
    amp.initialize(twin, twin_optimizer, opt_level=level, max_loss_scale=1024.0)
    train(twin, twin_optimizer, range(2))
    assert_identical(twin.state_dict(), model.state_dict())


def test_a_replica_uses_its_own_weights():
    model, _ = set_up("O2", nn.Linear(8, 4))
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros_like(model.weight), torch.ones_like(model.bias)
    assert_identical(replica(batch(0)), torch.ones(6, 4))


def test_forward_looks_and_works_like_the_method():
    model, _ = set_up("O2", nn.Linear(8, 4))
    assert inspect.signature(model.forward) == inspect.signature(nn.Linear(1, 1).forward)
    assert_identical(model.forward(input=batch(0)), model(batch(0)))
    assert_identical(model.float()(batch(0)), nn.functional.linear(batch(0), model.weight, model.bias))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Attributes(dict):
    __getattr__ = dict.get
    __copy__ = lambda self: Attributes(self)  # noqa: E731


class Echo(nn.Linear):
    def forward(self, value):
        self.received = [value]
        return value


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda t: Pair(t, "text"), lambda c: c.first),
        (lambda t: [(t,)], lambda c: c[0][0]),
        (lambda t: collections.OrderedDict(a=t), lambda c: c["a"]),
        (lambda t: collections.defaultdict(list, a=t), lambda c: c["a"]),
        (lambda t: collections.UserDict(a=t), lambda c: c["a"]),
        (lambda t: Attributes(a=t), lambda c: c.a),
        (Record, lambda c: c.value),
        (lambda t: nn.utils.rnn.pack_sequence([t]), lambda c: c.data),
    ],
)
def test_containers_keep_their_type_and_if_untouched_their_identity(wrap, unwrap):
    model, _ = set_up("O3", Echo(1, 1))
    given = wrap(torch.ones(2))
    returned = model(given)
    assert type(returned) is type(model.received[0]) is type(given)
    assert [unwrap(c).dtype for c in (given, model.received[0], returned)] == [f32, f16, f32]
    integers = wrap(torch.arange(2))
    assert model(integers) is integers


def test_private_names():
    import apex.amp._amp_state

    assert not hasattr(amp._amp_state, "opt_properties")
    model, optimizer = set_up("O2")
    assert inspect.ismodule(amp._initialize) and not inspect.ismodule(apex.amp._amp_state)
    assert amp._initialize.applier({"a": [torch.ones(1)]}, torch.Tensor.half)["a"][0].dtype is f16
    stash = optimizer._amp_stash
    assert stash.all_fp16_params == stash.fp16_groups[0] == [*model[0].parameters(), *model[4].parameters()]
    assert [p.shape for p in stash.all_fp32_from_fp16_params] == [p.shape for p in stash.all_fp16_params]
    assert stash.all_fp32_from_fp32_params == list(model[1].parameters())


@pytest.mark.parametrize("device", ["cuda" if torch.cuda.is_available() else "cpu"])
def test_the_2018_handle(device, capsys):
    handle = amp.init()
    model = nn.Linear(8, 4, device=device)
    optimizer = handle.wrap_optimizer(sgd(model.parameters()))
    assert handle.is_active() and model(batch(0, device)).dtype is f16
    for factor, moves in ((1e9, False), (1e-3, True)):
        before = model.weight.clone()
        optimizer.zero_grad()
        with optimizer.scale_loss(factor * loss_of(model, 0)) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
        assert torch.equal(model.weight, before) != moves
    with pytest.raises(RuntimeError, match="wrap_optimizer"):
        handle.scale_loss(scaled_loss, optimizer)
    handle._deactivate()
    assert model(batch(0, device)).dtype is f32
    with amp.init(enabled=False).scale_loss(scaled_loss, optimizer) as same:
        assert same is scaled_loss


@pytest.mark.parametrize("level", ["O0", "O3"])
def test_a_batch_whose_to_method_takes_a_device(level):
    class Batch(types.SimpleNamespace):
        def to(self, device):
            return Batch(**{name: value.to(device=device) for name, value in vars(self).items()})

    model, _ = set_up(level, Echo(1, 1))
    given = Batch(features=torch.ones(2), rows=torch.arange(2))
    model(given)
    received = model.received[0]
    assert [t.dtype for t in (received.features, received.rows, given.features)] == [
        model.bias.dtype,
        torch.int64,
        f32,
    ]
