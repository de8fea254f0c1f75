import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.run_kernels.backends import DTYPES, each_backend, laid_out  # noqa: F401
from L0.run_optimizers import formulas
from L0.run_optimizers.training import (
    assert_near,
    assert_same,
    each_optimizer,
    make_params,
    step_together,
    twins,
)
from torch import nn, optim

from apex.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedMixedPrecisionLamb,
    FusedNovoGrad,
    FusedSGD,
)

COUNTERPARTS = {
    "AdamW": (FusedAdam, {}, optim.AdamW, {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.95)}),
    "Adam": (FusedAdam, {"adam_w_mode": False}, optim.Adam, {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}),
    "capturable": (FusedAdam, {"capturable": True}, optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
    "SGD": (FusedSGD, {}, optim.SGD, {"lr": 0.1, "weight_decay": 0.1}),
    "momentum": (FusedSGD, {}, optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    "Nesterov": (
        FusedSGD,
        {},
        optim.SGD,
        {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    ),
    "Adagrad": (FusedAdagrad, {}, optim.Adagrad, {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-3}),
}
each_counterpart = pytest.mark.parametrize("pair", COUNTERPARTS.values(), ids=COUNTERPARTS)


def make_pair(pair, ours, theirs):
    fused, own_options, plain, options = pair
    return fused(ours, **own_options, **options), plain(theirs, **options)


@each_counterpart
@settings(max_examples=6)
@given(idle_by_step=st.lists(st.sets(st.integers(0, 5)), min_size=3, max_size=6))
def test_same_as_torch_whichever_parameters_have_gradients(device, pair, idle_by_step):
    torch.manual_seed(0)
    ours = make_params(device)
    theirs = twins(ours, torch.float64)
    both = make_pair(pair, *([{"params": ps[:4]}, {"params": ps[4:], "lr": 0.02}] for ps in (ours, theirs)))
    for idle in idle_by_step:
        step_together(*both, idle=idle)
    assert_near(ours, theirs)


@each_counterpart
def test_resumes_torchs_checkpoint(device, pair):
    theirs = make_params(device)
    _, plain = make_pair(pair, theirs, theirs)
    step_together(plain, steps=2, idle=[0, 3])
    step_together(plain, idle=[3])
    ours = twins(theirs)
    fused, _ = make_pair(pair, ours, ours)
    fused.load_state_dict(plain.state_dict())
    step_together(fused, plain, steps=2)
    assert_near(ours, theirs)


@each_optimizer
@pytest.mark.parametrize(
    ("weights", "grads"), [("transposed", "contiguous"), ("gapped", "gapped"), ("misaligned", "transposed")]
)
def test_layout_makes_no_difference(device, make, weights, grads):
    plain = make_params(device)
    odd = [nn.Parameter(laid_out(param.detach(), weights)) for param in plain]
    optimizers = make(plain), make(odd)
    for _ in range(2):
        for param, grad in zip(odd, step_together(optimizers[0]), strict=True):
            param.grad = laid_out(grad, grads)
        optimizers[1].step()
    assert_near(odd, plain)


@each_optimizer
@pytest.mark.parametrize("dtype", [*DTYPES[1:], torch.float64])
def test_other_dtypes_are_rounded_once_a_step(device, make, dtype):
    ours = make_params(device, dtype)
    wide = twins(ours, torch.float32)
    both = make(ours), make(wide)
    for _ in range(3):
        step_together(*both, scale=1e-3)  # whose squares underflow in float16
        eps = max(torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close([param.float() for param in ours], wide, rtol=eps, atol=1e-5)
        for param, twin in zip(ours, wide, strict=True):
            twin.data.copy_(param)


@pytest.mark.parametrize("kind", [FusedLAMB, FusedMixedPrecisionLamb])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.0, "max_grad_norm": 0},
        {"weight_decay": 0.0, "use_nvlamb": True, "max_grad_norm": None},
        {
            "adam_w_mode": False,
            "grad_averaging": False,
            "bias_correction": False,
            "max_grad_norm": 1e4,
            "eps": 1e-2,
        },
    ],
)
def test_lamb(device, kind, options):
    params = make_params(device)
    params[3].data.zero_()
    fused = kind([{"params": params[:2]}, {"params": params[2:]}], lr=0.01, **options)
    formula = formulas.Lamb(params, lr=0.01, **options)
    for _ in range(4):
        formula.step(grads := step_together(fused))
    assert_near(params, formula.params)
    assert_same([param.grad for param in params], grads)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 0.1},
        {"weight_decay": 0.1, "reg_inside_moment": True, "norm_type": 0},
        {"init_zero": True, "grad_averaging": False, "bias_correction": False, "betas": (0.5, 0.9)},
    ],
)
def test_novograd(device, options):
    params = make_params(device)
    fused, formula = FusedNovoGrad(params, lr=0.01, **options), formulas.NovoGrad(params, lr=0.01, **options)
    for _ in range(4):
        formula.step(step_together(fused))
    assert_near(params, formula.params)
    narrow, wide = fused.param_groups[0]["exp_avg_sq"]
    assert (narrow.tolist(), wide.tolist()) == ([], pytest.approx(formula.n, rel=1e-5))


def test_novograd_keeps_each_norm_with_its_parameter(device):
    params = [
        nn.Parameter(torch.ones(4, device=device, dtype=dtype)) for dtype in (torch.float32, torch.half) * 2
    ]
    optimizer = FusedNovoGrad(params)
    for active in ([2, 3], [0], [1, 2]):
        for index, param in enumerate(params):
            param.grad = torch.full_like(param, index + 1) if index in active else None
        optimizer.step()
    narrow, wide = optimizer.param_groups[0]["exp_avg_sq"]
    assert [*narrow.tolist(), *wide.tolist()] == pytest.approx([4, 8, 2, 6])


def test_decoupled_decay_of_sgd_and_adagrad(device):
    param = nn.Parameter(torch.full((3,), 2.0, device=device))
    param.grad = torch.full_like(param, 3.0)
    optimizer = FusedSGD([param], lr=0.1, momentum=0.5, weight_decay=0.5, wd_after_momentum=True)
    optimizer.step()
    assert (param[0].item(), optimizer.state[param]["momentum_buffer"][0].item()) == pytest.approx((1.6, 3))
    FusedAdagrad([param], lr=0.1, weight_decay=0.5, adagrad_w_mode=True).step()
    assert param[0].item() == pytest.approx(1.6 - 0.1 * (1 + 0.8))
