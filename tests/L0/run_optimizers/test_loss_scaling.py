"""With GradScaler, with masters of their own, and under amp."""

import copy
import functools

import pytest
import torch
from L0.run_kernels.backends import DTYPES, each_backend  # noqa: F401
from L0.run_optimizers.training import (
    assert_near,
    assert_same,
    each_optimizer,
    make_params,
    params_of,
    step_together,
    twins,
)
from torch import nn

from apex import amp
from apex.optimizers import FusedAdam, FusedMixedPrecisionLamb


def loss_with_gradients(params, grads):
    return sum((param.float() * grad).sum() for param, grad in zip(params, grads, strict=True))


@each_optimizer
@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_and_skips(device, make, unscale_first):
    ours = make_params(device)
    scaled, plain = make(ours), make(twins(ours))
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    for overflow in (True, False, True, False, False):
        grads = [torch.full_like(param, torch.inf) for param in ours] if overflow else step_together(plain)
        scaled.zero_grad()
        scaler.scale(loss_with_gradients(ours, grads)).backward()
        if unscale_first:
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
        assert_near(ours, params_of(plain))
    assert scaler.get_scale() == 256


@pytest.mark.parametrize("kind", [functools.partial(FusedAdam, capturable=True), FusedMixedPrecisionLamb])
def test_step_may_be_handed_the_scaler(device, kind):
    ours = make_params(device)
    scaled, plain, scaler = kind(ours), kind(twins(ours)), torch.amp.GradScaler(device)
    for factor in (torch.inf, 1.0):
        grads = step_together(plain) if factor == 1 else [torch.full_like(param, factor) for param in ours]
        scaled.zero_grad()
        scaler.scale(loss_with_gradients(ours, grads)).backward()
        scaled.step(grad_scaler=scaler)
        scaler.update()
    assert_near(ours, params_of(plain))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("kind", [FusedAdam, FusedMixedPrecisionLamb])
def test_own_masters_keep_small_steps_and_follow_edits(device, kind, dtype):
    options = (
        {"capturable": True, "master_weights": True}
        if kind is FusedAdam
        else {"reduced_precision_dtype": dtype}
    )
    ours = [*make_params(device, dtype), nn.Parameter(torch.ones(3, device=device))]
    wide = twins(ours, torch.float32)
    narrow, plain = kind(ours, lr=1e-4, **options), kind(wide, lr=1e-4)
    step_together(narrow, plain, steps=3)
    ours[0].data.fill_(0.5), wide[0].data.fill_(0.5)
    step_together(narrow, plain, steps=3)
    [group] = narrow.param_groups_master if kind is FusedAdam else narrow.param_groups_full_precision
    *masters, absent = group["params"]
    assert absent is None
    assert_near([*masters, ours[-1]], wide)
    assert_same(ours[:-1], [master.to(dtype) for master in masters])


@each_optimizer
def test_step_takes_the_unscaled_gradient_and_writes_the_model(device, make):
    plain = make(make_params(device))
    model = nn.ParameterList(twins(params_of(plain)))
    _, mixed = amp.initialize(model, make(model.parameters()), opt_level="O2", loss_scale=64, verbosity=0)
    with amp.scale_loss(loss_with_gradients(model, [torch.randn_like(p) for p in model]), mixed) as loss:
        loss.backward()
        for param, half in zip(params_of(plain), model, strict=True):
            param.grad = half.grad.float() / 64
    plain.step(), mixed.step()
    assert_near(params_of(mixed), params_of(plain))
    assert_same(model, [master.detach().half() for master in params_of(mixed)])


@each_optimizer
@pytest.mark.parametrize(("level", "clip"), [("O1", False), ("O2", False), ("O2", True), ("O5", False)])
def test_under_amp_they_follow_the_float32_run(device, make, level, clip):
    # Eighths are exact in every dtype, so the two runs see the same numbers.
    ours = nn.ParameterList((param.detach() * 8).round() / 8 for param in make_params(device))
    theirs = copy.deepcopy(ours)
    plain = make(theirs.parameters())
    ours, mixed = amp.initialize(
        ours, make(ours.parameters()), opt_level=level, loss_scale="dynamic", max_loss_scale=1024, verbosity=0
    )
    for overflow in (False, True, False, False):
        grads = [(torch.randn_like(param) * 8).round() / 8 for param in theirs]
        mixed.zero_grad()
        with amp.scale_loss(loss_with_gradients(ours, grads) * (torch.inf if overflow else 1), mixed) as loss:
            loss.backward()
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = grad
        if clip:
            nn.utils.clip_grad_value_(amp.master_params(mixed), 0.5)
            nn.utils.clip_grad_value_(theirs, 0.5)
        mixed.step()
        if not overflow:
            plain.step()
    masters = list(amp.master_params(mixed))
    assert_near(masters, theirs)
    assert_same(ours, [master.to(param.dtype) for master, param in zip(masters, ours, strict=True)])


@pytest.mark.parametrize("by_hook", [False, True])
def test_at_o2_an_edit_at_the_end_of_the_step_reaches_the_model(device, by_hook):
    def clamp(optimizer, *_):
        for master in params_of(optimizer):
            master.data.clamp_(-0.125, 0.125)

    class Clamping(FusedAdam):
        def step(self):
            super().step()
            clamp(self)

    model = nn.ParameterList([torch.ones(5, device=device)])
    optimizer = (FusedAdam if by_hook else Clamping)(model.parameters())
    if by_hook:
        optimizer.register_step_post_hook(clamp)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=8.0, verbosity=0)
    with amp.scale_loss(model[0].sum(), optimizer) as loss:
        loss.backward()
    optimizer.step()
    assert model[0].tolist() == [0.125] * 5
