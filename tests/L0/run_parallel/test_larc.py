import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.run_parallel.training import (
    OPTIMIZERS,
    assert_same_training,
    backward,
    flat,
    loss_of,
    network,
    weights,
)
from torch import nn

from apex import amp
from apex.optimizers import FusedAdam
from apex.parallel.LARC import LARC


def by_formula(param, grad, lr, decay, trust, clip):
    param, grad = param.detach().double(), grad.double()
    if param.norm() == 0 or grad.norm() == 0:
        return param - lr * grad
    rate = trust * param.norm() / (grad.norm() + decay * param.norm() + 1e-8)
    return param - (min(rate, lr) if clip else rate * lr) * (grad + decay * param)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.tuples(st.sampled_from([0, 0.01, 30]), st.sampled_from([0, 0.01, 30])), min_size=1),
    lr=st.sampled_from([0.0, 0.01, 1.0]),
    decay=st.sampled_from([0.0, 0.1]),
    clip=st.booleans(),
)
def test_the_update_follows_the_formula(device, sizes, lr, decay, clip):
    params = [nn.Parameter(torch.randn(3, 2, device=device) * size) for size, _ in sizes]
    for param, (_, size) in zip(params, sizes, strict=True):
        param.grad = torch.randn_like(param) * size
    expected = [by_formula(param, param.grad, lr, decay, 0.05, clip) for param in params]
    optimizer = LARC(torch.optim.SGD(params, lr=lr, weight_decay=decay), trust_coefficient=0.05, clip=clip)
    optimizer.step()
    torch.testing.assert_close(flat(params), flat(expected), atol=1e-5, rtol=1e-5)
    assert optimizer.param_groups[0]["weight_decay"] == decay


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", list(OPTIMIZERS))
@pytest.mark.parametrize("delay_unscale", [False, True])
def test_under_amp_with_an_overflow_and_edited_weights(level, kind, delay_unscale):
    def run(level):
        model = network()
        larc = LARC(OPTIMIZERS[kind](model.parameters(), lr=0.5, momentum=0.9, weight_decay=0.1), clip=False)
        model, optimizer = amp.initialize(model, larc, opt_level=level, verbosity=0, max_loss_scale=1024.0)
        assert optimizer is larc
        assert optimizer._amp_stash.lazy_init_called
        for step in [0, 2] if level == "O0" else [0, 1, 2]:
            optimizer.zero_grad()
            if step == 2:
                model[0].weight.data.copy_(torch.linspace(-4, 4, 128).view(16, 8).half())
            loss = loss_of(model, step) * (1e6 if step == 1 else 1)
            backward(loss, optimizer, delay_unscale=delay_unscale)
            optimizer.step()
        return weights(optimizer)

    start = flat(network().parameters())
    start[:128] = torch.linspace(-4, 4, 128).half()
    assert_same_training(run(level), run("O0"), start)


def test_it_stands_for_the_inner_optimizer():
    model = nn.Embedding(4, 2, sparse=True)
    optimizer = LARC(inner := torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    assert optimizer.step(lambda: model(torch.tensor([1])).sum().backward() or "loss") == "loss"
    assert optimizer.optim is inner
    assert optimizer.state is inner.state
    assert len(inner.param_groups) == 2
    torch.testing.assert_close(copy.deepcopy(optimizer).state_dict()["state"], inner.state_dict()["state"])
    optimizer.zero_grad()
    assert model.weight.grad is None


def test_a_failed_step_restores_the_weight_decay():
    optimizer = LARC(torch.optim.SGD(network().parameters(), lr=0.1, weight_decay=0.5))
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert optimizer.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize(("kind", "option"), [(torch.optim.SGD, "fused"), (FusedAdam, "capturable")])
def test_grad_scaler_with_an_inner_optimizer_that_could_unscale(kind, option):
    def run(scaler, factors):
        model = network()
        optimizer = LARC(kind(model.parameters(), lr=0.1, weight_decay=0.1, **{option: True}))
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(loss_of(model, 0) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return flat(model.parameters())

    expected = run(torch.amp.GradScaler("cpu", enabled=False), [1, 1])
    torch.testing.assert_close(run(torch.amp.GradScaler("cpu"), [1, torch.inf, 1]), expected)
