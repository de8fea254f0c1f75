"""At O2 and O5 a master stands in for its weight, so a script sees one set of weights."""

import concurrent.futures
import copy
import io

import pytest
import torch
from L0.amp_helpers import (
    assert_identical,
    backward,
    batch,
    linear,
    loss_of,
    set_up,
    snapshot,
    train,
)
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import amp_C
from apex import amp
from apex.optimizers import FusedAdam, FusedSGD

f16 = torch.float16
plain_and_fused = pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD])
pytestmark = pytest.mark.filterwarnings("error::UserWarning:L0")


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


class Marked(nn.Parameter):
    pass


def test_a_master_has_its_parameters_class_and_attributes():
    model = nn.Linear(8, 4)
    model.weight = Marked(model.weight.data)
    model.weight.rate = 1.0
    _, optimizer = set_up("O2", model)
    model.bias.rate = 2.0
    masters = list(amp.master_params(optimizer))
    assert [(isinstance(master, Marked), master.rate) for master in masters] == [(True, 1.0), (False, 2.0)]
    classes = list(map(type, [*masters, *model.parameters()]))
    with optimizer.register_step_pre_hook(
        lambda *_: classes.extend(map(type, [*masters, *model.parameters()]))
    ):
        train(model, optimizer, [0])
    assert classes[:4] == classes[4:]


@pytest.mark.parametrize("route", [lambda part: part, lambda part: torch.compile(part, backend="eager")])
def test_a_write_into_the_state_dict_is_seen_by_a_child(route):
    model, _ = set_up("O2", nn.ModuleDict({"words": nn.Embedding(6, 8)}))
    (words := route(model["words"]))(torch.arange(6))
    model.state_dict()["words.weight"].copy_(batch(0))
    assert_identical(words(torch.arange(6)), batch(0).half())


@pytest.mark.parametrize("was_saved", [False, True])
def test_float_gives_the_masters_values(was_saved, device):
    model, optimizer = linear(level="O5", device=device)
    train(model, optimizer, [0])
    trained = next(amp.master_params(optimizer)).detach().clone()
    _ = was_saved and model.state_dict()
    assert_identical(model.float().weight, trained)
    assert_close(model(batch(0, device)), batch(0, device) @ trained.T + model.bias)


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


def with_two_weights_pointed_at_one_tensor(model, optimizer):
    model[1].bias.data = model[0].bias.data.clone()[:4]
    model.append(nn.Linear(4, 4)).append(nn.Linear(4, 4))
    optimizer.add_param_group({"params": model[2:].parameters()})
    model[3].weight.data = model[2].weight.data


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
