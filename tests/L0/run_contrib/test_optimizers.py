"""fused_adam_cuda and apex.contrib.optimizers against their formula in float64."""

import copy
import importlib
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from apex.contrib.optimizers import FP16_Optimizer, FusedAdam

LR, BETAS, EPS, DECAY = 0.1, (0.8, 0.9), 1e-2, 0.3
OPTIONS = {"lr": LR, "betas": BETAS, "eps": EPS, "weight_decay": DECAY}


class Formula:
    def __init__(self, p, inside=False, corrected=True):
        self.p, self.m, self.v, self.t = p.detach().double(), 0, 0, 0
        self.inside, self.corrected = inside, corrected

    def step(self, g, divisor=1.0):
        g, (b1, b2), self.t = g.double() / divisor, BETAS, self.t + 1
        self.m, self.v = b1 * self.m + (1 - b1) * g, b2 * self.v + (1 - b2) * g * g
        d = (self.v + EPS).sqrt() if self.inside else self.v.sqrt() + EPS
        rate = LR * (1 - b2**self.t) ** 0.5 / (1 - b1**self.t) if self.corrected else LR
        self.p = self.p - rate * (self.m / d + DECAY * self.p)
        return self.p.float()


@pytest.fixture
def fused_adam_cuda(monkeypatch):
    monkeypatch.setenv("APEX_DEPRECATED_FUSED_ADAM", "1")
    yield importlib.import_module("fused_adam_cuda")
    del sys.modules["fused_adam_cuda"]


def test_the_kernel_imports_on_request_only(monkeypatch):
    monkeypatch.delenv("APEX_DEPRECATED_FUSED_ADAM", raising=False)
    with pytest.raises(ImportError, match="APEX_DEPRECATED_FUSED_ADAM=1"):
        importlib.import_module("fused_adam_cuda")


@pytest.mark.parametrize(("mode", "corrected"), [(1, 1), (0, 1), (1, 0)])
@pytest.mark.parametrize("output", ["half", "itself", "empty"])
def test_the_kernel(fused_adam_cuda, device, mode, corrected, output):
    p = torch.randn(3, 11, device=device)
    p_copy = {"half": p.half(), "itself": p, "empty": torch.tensor([])}[output]
    m, v, formula = torch.zeros_like(p), torch.zeros_like(p), Formula(p, mode == 0, corrected)
    for step, scale in enumerate([8.0, torch.tensor([4.0], device=device), 1], 1):
        g = torch.randn_like(p).to(p_copy.dtype)
        given = g.clone()
        fused_adam_cuda.adam(p, p_copy, m, v, g, LR, *BETAS, EPS, scale, step, mode, corrected, DECAY)
        assert_close(p, formula.step(given, scale))
        assert torch.equal(g, given) and (output == "empty" or torch.equal(p_copy, p.to(p_copy.dtype)))


def test_the_kernel_is_standard_ops_under_a_tracer(fused_adam_cuda):
    def step(p, m, v, g):
        fused_adam_cuda.adam(p, torch.tensor([]), m, v, g, LR, *BETAS, EPS, 2.0, 1, 1, 1, DECAY)

    graph = make_fx(step)(*(torch.rand(5) for _ in range(4)))
    p, g = torch.randn(5), torch.randn(5)
    expected = Formula(p).step(g, 2.0)
    graph(p, torch.zeros(5), torch.zeros(5), g)
    assert_close(p, expected)
    assert "apex" not in graph.code


@pytest.mark.parametrize("inside", [False, True])
def test_each_parameter_counts_its_own_steps(device, inside):
    params = [nn.Parameter(torch.randn(4, device=device)) for _ in range(2)]
    optimizer = copy.deepcopy(FusedAdam(params, eps_inside_sqrt=inside, **OPTIONS))
    params = optimizer.param_groups[0]["params"]
    formulas = [Formula(param, inside) for param in params]
    for used in ([0], [0, 1], [], [1, 0]):
        optimizer.zero_grad()
        for index in used:
            params[index].grad = torch.randn(4, device=device)
            formulas[index].step(params[index].grad)
        assert optimizer.step(lambda: 7) == 7
        assert_close(params, [formula.p.float() for formula in formulas])
    assert [optimizer.state[param]["step"] for param in params] == [3, 2]


@pytest.mark.parametrize("limit", [0.5, 100.0])
@pytest.mark.parametrize("nested", [False, True])
def test_scaled_gradients_are_clipped_and_copies_written(device, limit, nested):
    p, g = torch.randn(9, device=device), 64 * torch.randn(9, device=device).half()
    p_copy, norm = torch.empty_like(g), g.double().norm().item()
    expected = Formula(p).step(g, 64 * max(1, (norm / 64 + 1e-6) / limit))
    optimizer = FusedAdam([p], max_grad_norm=limit, **OPTIONS)
    if nested:
        optimizer.step(grads=[[g]], output_params=[[p_copy]], scale=64, grad_norms=[norm])
    else:
        optimizer.step(grads=iter([g]), output_params=[p_copy], scale=64)
    assert_close(p, expected)
    assert torch.equal(p_copy, p.half())


def test_a_refused_step_changes_nothing():
    params = [torch.ones(2), torch.ones(2)]
    optimizer = FusedAdam([{"params": [param]} for param in params])
    for grads, message in (([[torch.ones(2)], [torch.ones(3)]], "shape"), (params, "an entry for each")):
        with pytest.raises((RuntimeError, ValueError), match=message):
            optimizer.step(grads=grads)
    assert not optimizer.state and params[0].tolist() == [1, 1]
    with pytest.raises(TypeError, match="FP16_Optimizer"):
        FusedAdam([torch.ones(2).half()]).step(grads=[torch.ones(2).half()])
    with pytest.raises(RuntimeError, match="AMSGrad"):
        FusedAdam(params, amsgrad=True)


def wrapped(device="cpu", **options):
    params = [nn.Parameter(torch.randn(6, device=device).half()) for _ in range(3)]
    inner = FusedAdam([{"params": params[:1], "max_grad_norm": 0.5}, {"params": params[1:]}], **OPTIONS)
    return params, FP16_Optimizer(inner, **options)


def train(params, optimizer, slope):
    """The last parameter has no gradient, and the others have `slope`."""
    optimizer.zero_grad()
    optimizer.backward(((params[0].float() + params[1].float()) * slope).sum())
    optimizer.step()


def test_the_wrapper_steps_masters_and_skips_an_overflow(device):
    params, optimizer = wrapped(device, dynamic_loss_scale=True, dynamic_loss_args={"scale_window": 2})
    formulas, scales = [Formula(param) for param in params], []
    for size in (0.25, 4.0, 0.25, 0.125, 0.25):
        train(params, optimizer, slope := torch.full((6,), size, device=device))
        if size < 1:
            formulas[0].step(slope, max(1, (slope.norm().item() + 1e-6) / 0.5))
            formulas[1].step(slope)
        masters = [master for group in optimizer.param_groups for master in group["params"]]
        assert_close(masters, [formula.p.float() for formula in formulas])
        assert_close(params, [master.half() for master in masters], atol=0, rtol=0)
        scales.append(optimizer.cur_scale)
    assert scales == [65536, 32768, 32768, 65536, 65536]


@pytest.mark.parametrize(
    ("options", "scale"), [({"static_loss_scale": 8}, 8), ({"dynamic_loss_scale": True}, 1)]
)
def test_the_scale_after_many_overflows(options, scale):
    params, optimizer = wrapped(**options)
    for _ in range(20):
        train(params, optimizer, float("nan"))
    assert optimizer.cur_scale == scale and not optimizer.state


def test_the_wrapper_resumes_exactly(device):
    first, second = wrapped(device, dynamic_loss_scale=True), wrapped(device)
    for slope in (0.1, 9.0):
        train(*first, slope)
    torch.save(first[1].state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert set(saved) == {
        *("dynamic_loss_scale", "cur_scale", "cur_iter", "optimizer_state_dict", "fp32_groups"),
        *("last_overflow_iter", "scale_factor", "scale_window"),
    }
    for wrong, message in (({"cur_scale": float("nan")}, "loss scale"), ({"fp32_groups": [[]]}, "shape")):
        with pytest.raises(ValueError, match=message):
            second[1].load_state_dict(saved | wrong)
    second[1].load_state_dict(saved)
    for each in (first, second):
        train(*each, 0.3)
    assert_close(*((params, each.state_dict()) for params, each in (first, second)), atol=0, rtol=0)


def test_a_bare_import_reaches_the_wrapper_and_it_offers_no_clipping():
    program = "import apex; print(*dir(apex.contrib.optimizers.FP16_Optimizer))"
    names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "step" in names and not {"update_master_grads", "clip_master_grads"} & set(names)
