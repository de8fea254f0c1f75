"""At O2 and O5 a script sees one set of weights, as it does in float32."""

import concurrent.futures
import copy
import io
import math
import warnings

import pytest
import torch
from L0.amp_helpers import assert_identical, backward, batch, loss_of, set_up, sgd, snapshot, train
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils
from torch.testing import assert_close

import amp_C
from apex import amp, fp16_utils, optimizers
from apex.optimizers import FusedAdam, FusedMixedPrecisionLamb, FusedSGD

f16, f32 = torch.float16, torch.float32
ROUNDING = {"rtol": 1e-2, "atol": 1e-2, "check_dtype": False}
pytestmark = pytest.mark.filterwarnings("error::UserWarning:L0")
plain_and_fused = pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD])


def linear(kind=torch.optim.SGD, level="O2", device="cpu", lr=0.1, **options):
    return set_up(level, nn.Linear(8, 4), lambda params: kind(params, lr=lr), device, **options)


def flag_on(tensor):
    return torch.zeros(1, dtype=torch.int32, device=tensor.device)


MASTER_EDITS = {
    "in place": lambda m: m.detach().fill_(0.3),
    "data": lambda m: m.data.fill_(0.3),
    "data assigned": lambda m: setattr(m, "data", torch.full_like(m, 0.3)),
    "views": lambda m: [row.data.fill_(0.3) for row in m.detach().t().unbind()],
    "init": lambda m: nn.init.constant_(m, 0.3),
    "out": lambda m: torch.mul(torch.ones_like(m), 0.3, out=m.data),
    "foreach": lambda m: torch._foreach_copy_([m.data], [torch.full_like(m, 0.3)]),
    "amp_C": lambda m: amp_C.multi_tensor_scale(64, flag_on(m), [[torch.ones_like(m)], [m]], 0.3),
}


@pytest.mark.parametrize("edit", MASTER_EDITS.values(), ids=MASTER_EDITS)
def test_an_edit_of_a_master_is_in_the_model_at_once(edit, device):
    model, optimizer = linear(device=device)
    edit(next(amp.master_params(optimizer)))
    assert_identical(model.weight.data, torch.full((4, 8), 0.3, device=device).half())
    assert_identical(model.state_dict()["weight"], torch.full((4, 8), 0.3, device=device))


def test_a_compiled_model_computes_with_an_edited_master():
    model, optimizer = linear()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(batch(0))
    for master in amp.master_params(optimizer):
        master.data.zero_()
    assert not compiled(batch(0)).any()


def test_a_master_shows_an_edit_of_the_model_and_stands_for_it_as_a_key():
    model, optimizer = set_up("O2", nn.Linear(8, 4))
    train(model, optimizer, [0])
    master = next(amp.master_params(optimizer))
    assert optimizer.state[model.weight] is optimizer.state[master] and len(optimizer.state) == 2
    assert not (master == model.weight).all()
    model.weight.data.fill_(2)
    assert master.sum() == 64


def test_what_is_saved_or_copied_is_plain():
    model, optimizer = linear()
    backward(loss_of(model, 0), optimizer)
    master, file = next(amp.master_params(optimizer)), io.BytesIO()
    torch.save([master, master.data, model.weight.grad, model.state_dict()["bias"]], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list(map(type, loaded)) == [nn.Parameter, torch.Tensor, torch.Tensor, torch.Tensor]
    assert type(copy.deepcopy(master)) is nn.Parameter and type(master * 2) is torch.Tensor


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base = torch.optim.SGD(self.param_groups, lr=lr)

    @torch.no_grad()
    def first_step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["old"] = p.data.clone()
            p.add_(p.grad / (p.grad.norm() + 1e-12), alpha=0.5)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["old"]
        self.base.step()
        self.zero_grad()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


@pytest.mark.parametrize("by_closure", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_sharpness_aware_training(level, by_closure):
    def run(level, spikes=()):
        torch.manual_seed(0)
        model, optimizer = linear(SharpnessAware, level)
        factors = (1e9 if index in spikes else 1 for index in range(99))
        for seed in range(4):

            def closure(seed=seed):
                backward(loss_of(model, seed) * next(factors), optimizer)

            closure()
            if by_closure:
                optimizer.step(closure)
            else:
                optimizer.first_step(), closure(), optimizer.second_step()
        return snapshot(model)

    assert_close(run(level), expected := run("O0"), atol=2e-3, rtol=0)
    assert_close(run(level, spikes=(0, 5)), expected, atol=0.3, rtol=0)


def test_an_update_that_amp_cannot_skip_is_told():
    model, optimizer = linear(level="O1")
    with pytest.warns(UserWarning, match=r"optimizer\.step\(\)"):
        for _ in range(2):
            backward(loss_of(model, 0) * 1e9, optimizer)
            model.weight.data -= model.weight.grad


@pytest.mark.parametrize("first", [True, False])
@plain_and_fused
def test_a_step_that_edits_the_model_itself(kind, first, device):
    def run(level):
        torch.manual_seed(0)
        model = nn.Linear(8, 4, device=device)

        class Decaying(kind):
            def step(self):
                None if first else super().step()
                model.weight.data.mul_(0.5)
                super().step() if first else None

        _, optimizer = set_up(level, model, lambda params: Decaying(params, lr=0.3), device)
        train(model, optimizer, range(3))
        return snapshot(model)

    assert_close(run("O2"), run("O0"), atol=2e-3, rtol=0)


@plain_and_fused
def test_weights_pointed_at_float32_tensors(kind):
    model, optimizer = set_up(
        "O2", nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)), lambda p: kind(p, lr=0.0)
    )
    model[1].weight.data = values = torch.randn(4, 8)
    expected = values.clone()
    train(model, optimizer, [0])
    assert_identical(model.state_dict()["1.weight"], expected)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.bias.grad[:2].zero_(),
        lambda model: model.bias.grad.data.mul_(0.5),
        lambda model: setattr(model.bias, "grad", model.bias.grad * 0.5),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    ],
)
@plain_and_fused
def test_an_edit_of_the_models_gradient_gets_one_message(kind, edit):
    model, optimizer = linear(kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(3):
            optimizer.zero_grad()
            backward(loss_of(model, seed), optimizer)
            edit(model)
            optimizer.step()
    assert ["master_params" in str(warning.message) for warning in caught] == [True]


@plain_and_fused
def test_reading_or_dropping_the_models_gradient_gets_none(kind):
    model, optimizer = linear(kind)
    before = snapshot(model)
    backward(loss_of(model, 0), optimizer)
    assert model.weight.grad.data.norm() > 0
    model.bias.grad = None
    optimizer.step()
    assert [torch.equal(value, before[name]) for name, value in model.state_dict().items()] == [False, True]


@plain_and_fused
def test_a_step_that_raised_can_be_retried(kind):
    def run(fails):
        torch.manual_seed(0)
        model, optimizer = linear(kind)
        backward(loss_of(model, 0), optimizer)
        if fails:
            with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
                optimizer.step()
        optimizer.step()
        return snapshot(model)

    assert_identical(run(True), run(False))


def by_averaged_model(model):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    return average.module, lambda: average.update_parameters(model)


def by_data(model):
    average = copy.deepcopy(model)
    return average, lambda: average.weight.data.lerp_(model.weight.data, 0.01)


@pytest.mark.parametrize("use", [nn.Module.state_dict, lambda model: model(batch(0))])
@pytest.mark.parametrize("make", [by_averaged_model, by_data])
def test_an_average_in_16_bits_is_told(make, use):
    model, _ = linear(level="O5")
    average, update = make(model)
    nn.init.constant_(model.weight, 2.0)
    for _ in range(20):
        update()
    with pytest.warns(UserWarning, match="EMA"):
        use(average)


@pytest.mark.parametrize(
    "make", [copy.deepcopy, lambda _: amp.initialize(nn.Linear(8, 4).to(_.bias.device), opt_level="O5")]
)
@pytest.mark.parametrize("handle", [lambda tensor: tensor, lambda tensor: tensor.data])
def test_an_average_through_state_dict_after_a_load(make, handle, device):
    average = make(linear(level="O5", device=device)[0])
    average.load_state_dict({"weight": torch.zeros(4, 8), "bias": torch.ones(4)})
    for _ in range(200):
        handle(average.state_dict()["bias"]).lerp_(torch.tensor(2.0, device=device), 1e-3)
        output = average(batch(0, device))
    assert_close(average.state_dict()["bias"].cpu(), torch.full((4,), 2 - 0.999**200))
    assert_close(output[0].cpu(), torch.full((4,), 2 - 0.999**200), **ROUNDING)


def test_frozen_weights_keep_their_float32_values(device):
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 4)).to(device)
    pretrained = model[0].weight.clone()
    _, optimizer = set_up("O5", model, device=device)
    train(model, optimizer, range(2))
    assert model[0].weight.dtype is torch.bfloat16
    assert_identical(model.state_dict()["0.weight"], pretrained)
    with amp.export_mode("fp32"):
        assert_identical(torch.export.export(model, (batch(0, device),)).state_dict["0.weight"], pretrained)
    model[0].requires_grad_(True)
    backward(loss_of(model, 0), optimizer)
    assert_identical(next(amp.master_params(optimizer)), pretrained)


@pytest.mark.parametrize("base", [f16, torch.bfloat16])
@pytest.mark.parametrize("level", ["O1", "O2", "O4", "O5"])
def test_a_frozen_base_that_is_16_bit_already(level, base):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.update = nn.Linear(8, 4).to(base).requires_grad_(False), nn.Linear(8, 4)

        def forward(self, x):
            return self.base(x) + self.update(x)

    model, optimizer = set_up(level, Adapted())
    before = loss_of(model, 0)
    train(model, optimizer, [0] * 5)
    assert loss_of(model, 0) < before / 2


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offsets", torch.randn(8))
        self.register_buffer("frequencies", torch.tensor([0.7, 0.3]))
        self.register_buffer("total", torch.tensor([4096.0, 70000.0]))
        self.first, self.norm = nn.Linear(8, 8), nn.InstanceNorm1d(6, affine=True, track_running_stats=True)
        self.block = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.GRU(8, 4))
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0, 2.0, 1.0]))

    def forward(self, x):
        self.total += 1
        logits = self.block(self.norm(self.first(x)) + self.offsets)[0]
        loss = self.criterion(logits, torch.arange(6, device=x.device) % 4)
        return logits, loss, (8000 * self.frequencies).cos()


def pickled(model):
    torch.save(model, file := io.BytesIO())
    amp.reset()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "route", [lambda model: model, pickled, lambda model: torch.compile(model, backend="eager")]
)
@pytest.mark.parametrize("level", ["O2", "O5"])
def test_buffers_keep_their_digits(level, route, device):
    model = Buffered().to(device)
    reference = copy.deepcopy(model)
    expected = reference(batch(0, device))
    model = route(set_up(level, model, device=device)[0])
    outputs = model(batch(0, device))
    outputs[1].backward()
    assert_close(outputs, expected, atol=3e-2, rtol=0)
    assert_identical((outputs[2], model.total), (expected[2], reference.total))
    assert_close(model.norm.running_var, reference.norm.running_var, atol=1e-3, rtol=0)
    assert model.criterion(outputs[0], torch.zeros(6, dtype=torch.long, device=device)).isfinite()


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(8))
        self.linear = nn.Linear(8, 4)

    def forward(self, x):
        return self.linear(x + self.table)


def test_a_part_with_a_buffer_runs_alone_and_scripts():
    model = nn.Sequential(Positional())
    expected, half = model(batch(0)), batch(0).half()
    set_up("O2", model)
    assert_close(model[0](half), expected, **ROUNDING)
    assert_close(torch.jit.script(model)(half), expected, **ROUNDING)
    assert model[0].table.dtype is f32


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_leaves_the_running_statistics_as_they_were(level, device):
    model, optimizer = set_up(level, device=device)
    train(model, optimizer, range(2))
    before = model[1].running_var.clone()
    backward(model(batch(0, device) * 1e6).float().square().mean(), optimizer)
    optimizer.step()
    assert_identical(model[1].running_var, before)
    assert model.eval()(batch(0, device)).isfinite().all()


@pytest.mark.parametrize("scale", [math.nan, math.inf, -4.0])
def test_a_loaded_scale_at_which_nothing_is_learnt(scale):
    set_up("O2")
    with pytest.warns(UserWarning, match="loss scale"):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": scale, "unskipped": 0}})
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 1024


OWN_MASTERS = {
    "adam": lambda params: FusedAdam(params, lr=1e-4, capturable=True, master_weights=True),
    "lamb": lambda params: FusedMixedPrecisionLamb(params, lr=1e-4, reduced_precision_dtype=f16),
}


@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize("make", OWN_MASTERS.values(), ids=OWN_MASTERS)
def test_an_optimizers_own_masters_resume_exactly_and_survive_an_edit(make, optimizer_first, device):
    def start():
        model = nn.Linear(8, 4, device=device).half()
        return model, make(model.parameters())

    def run(model, optimizer, edit=False):
        for seed in range(5):
            optimizer.zero_grad()
            model(batch(seed, device).half()).sum().backward()
            if edit:
                model.weight.data[0, 0] = seed
            optimizer.step()
        return optimizer.state_dict()["state"][0]["master_weight"].clone()

    run(*(first := start()))
    saved = copy.deepcopy([part.state_dict() for part in first])
    expected = run(*first)
    # LAMB's step follows the norm of the whole tensor, and so the edit.
    for edit in (False, True) if make is OWN_MASTERS["adam"] else (False,):
        resumed = start()
        for part, state in list(zip(resumed, saved, strict=True))[:: -1 if optimizer_first else 1]:
            part.load_state_dict(state)
        assert_identical(run(*resumed, edit)[1:], expected[1:])


def test_update_master_grads_twice():
    model = fp16_utils.network_to_half(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)))
    optimizer = fp16_utils.FP16_Optimizer(
        sgd(model.parameters()), 1.0, True, {"init_scale": 8, "scale_window": 1}
    )
    optimizer.backward(loss_of(model, 0))
    expected = copy.deepcopy((optimizer.inspect_master_grad_data(), optimizer.loss_scale))
    optimizer.update_master_grads()
    assert_identical((optimizer.inspect_master_grad_data(), optimizer.loss_scale), expected)


def test_the_first_releases_recipe():
    model = nn.Linear(8, 4)
    reference = copy.deepcopy(model)
    plain = torch.optim.Adam(reference.parameters(), lr=0.01, eps=0.1)
    inner = FusedAdam(model.half().parameters(), lr=0.01, eps=0.1, max_grad_norm=0.1)
    optimizer = optimizers.FP16_Optimizer(inner, static_loss_scale=64)
    for seed in range(3):
        optimizer.zero_grad(), plain.zero_grad()
        optimizer.backward(model(batch(seed).half()).float().square().mean())
        reference(batch(seed)).square().mean().backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        optimizer.step(), plain.step()
    assert_close(model.weight.float(), reference.weight, atol=4e-4, rtol=0)


def test_save_pretrained_reloads_in_float32(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertModel(BertConfig(vocab_size=9, **sizes))
    expected = snapshot(model)
    copy.deepcopy(set_up("O2", model)[0]).save_pretrained(tmp_path)
    assert_identical(BertModel.from_pretrained(tmp_path).state_dict(), expected)
    assert model.dtype is f16


def with_a_penalty_on_the_masters(model, optimizer):
    for seed in range(2):
        penalty = sum(weight.square().sum() for weight in amp.master_params(optimizer))
        backward(loss_of(model, seed) + 0.1 * penalty, optimizer)
    optimizer.step()


def with_a_frozen_master(model, optimizer):
    next(amp.master_params(optimizer)).requires_grad_(False)


def with_a_hook_that_holds_an_alias(model, optimizer):
    alias = model[0].weight.data
    optimizer.register_step_post_hook(lambda *_: alias.clamp_(-0.1, 0.1))


def with_a_new_head(model, optimizer):
    model[1] = nn.Linear(8, 4).to(model[0].weight.dtype)
    optimizer.add_param_group({"params": model[1].parameters()})


def with_pruning(model, optimizer):
    prune.l1_unstructured(model[0], "weight", 0.5)


def with_a_flat_vector(model, optimizer):
    vector = nn.utils.parameters_to_vector(amp.master_params(optimizer)).detach()
    nn.utils.vector_to_parameters(vector, amp.master_params(optimizer))
    vector.mul_(0.5)


@pytest.mark.parametrize(
    "recipe", [value for name, value in dict(globals()).items() if name.startswith("with_")]
)
@plain_and_fused
def test_recipes_train_as_in_float32(kind, recipe):
    def run(level):
        torch.manual_seed(0)
        model, optimizer = set_up(
            level, nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)), lambda p: kind(p, 0.1)
        )
        recipe(model, optimizer)
        train(model, optimizer, range(3))
        return snapshot(model)

    assert_close(run("O2"), run("O0"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("read", [nn.Module.state_dict, lambda model: [p.norm() for p in model.parameters()]])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, FusedAdam])
def test_a_thread_that_only_reads_changes_nothing(kind, read):
    def run(reads):
        torch.manual_seed(0)
        model, optimizer = set_up("O2", nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256)), kind)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            training = pool.submit(train, model, optimizer, range(40))
            while reads and not training.done():
                read(model)
        training.result()
        return snapshot(model)

    assert_identical(run(True), run(False))


def test_a_momentum_encoder_that_is_updated_through_data_is_told():
    model, _ = set_up("O2", nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)))
    with pytest.warns(UserWarning, match="EMA"):
        for _ in range(20):
            model[1].weight.data = 0.9 * model[1].weight.data + 0.1 * model[0].weight.data
            model(batch(0))


@plain_and_fused
def test_gradients_that_cannot_count_are_told(kind):
    model, optimizer = linear(kind)
    loss_of(model, 0).backward()
    with pytest.warns(UserWarning, match="dropped"):
        backward(loss_of(model, 1), optimizer)
    optimizer.register_step_pre_hook(lambda *_: (model.bias.grad[:2].data.zero_(), None)[1])
    with pytest.warns(UserWarning, match="changed after"):
        optimizer.step()


@plain_and_fused
def test_clipping_leaves_out_a_gradient_that_the_script_dropped(kind):
    model, optimizer = linear(kind)
    backward(loss_of(model, 0), optimizer)
    model.weight.grad = None
    assert [weight.grad is None for weight in amp.master_params(optimizer)] == [True, False]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_script_that_skips_a_batch_itself_loses_no_other(level):
    model, optimizer = linear(level=level)
    before = snapshot(model)
    backward(loss_of(model, 0) * math.nan, optimizer)
    train(model, optimizer, [0])
    assert not torch.equal(model.state_dict()["bias"], before["bias"])


def test_a_teacher_that_is_initialised_later_leaves_the_loss_scale_alone():
    student = linear()
    amp.initialize(nn.Linear(8, 4), opt_level="O3", verbosity=0)
    train(*student, [0])
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 1024, "unskipped": 1}
