"""They are ordinary torch optimizers, with upstream's saved format."""

import copy
import io
import warnings

import pytest
import torch
from L0.run_kernels.backends import DTYPES
from L0.run_optimizers.training import (
    MAKERS,
    assert_near,
    assert_same,
    each_optimizer,
    make_params,
    params_of,
    step_together,
    twins,
)
from torch import nn

from apex.kernels import backends
from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers import FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD


@each_optimizer
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_checkpoint_or_a_copy_continues_bit_for_bit(device, make, dtype):
    original = make(make_params(device, dtype))
    step_together(original, idle=[0], scale=1e-3)
    step_together(original, scale=1e-3)
    torch.save(original.state_dict(), file := io.BytesIO())
    resumed, copied = make(twins(params_of(original))), copy.deepcopy(original)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    step_together(original, resumed, copied, steps=2, scale=1e-3)
    assert_same(params_of(resumed), params_of(original))
    assert_same(params_of(copied), params_of(original))


@pytest.mark.parametrize(
    ("name", "group_keys", "state_keys"),
    [
        ("adam", "lr bias_correction betas eps weight_decay step", "exp_avg exp_avg_sq"),
        ("capturable adam", "lr bias_correction betas eps weight_decay step", "exp_avg exp_avg_sq"),
        ("sgd", "lr momentum dampening weight_decay nesterov", "momentum_buffer"),
        (
            "lamb",
            "lr bias_correction betas eps weight_decay grad_averaging max_grad_norm step",
            "exp_avg exp_avg_sq",
        ),
        (
            "novograd",
            "lr bias_correction betas eps weight_decay grad_averaging norm_type init_zero step exp_avg_sq",
            "exp_avg",
        ),
        ("adagrad", "lr eps weight_decay", "sum"),
    ],
)
def test_saved_format(device, name, group_keys, state_keys):
    optimizer = MAKERS[name](make_params(device))
    step_together(optimizer, steps=2)
    saved = optimizer.state_dict()
    assert set(saved["param_groups"][0]) == {"params", *group_keys.split()}
    assert saved["param_groups"][0].get("step", 2) == 2
    assert [set(state) for state in saved["state"].values()] == [set(state_keys.split())] * 6


@each_optimizer
def test_closure_scheduler_hooks_and_late_groups(device, make):
    first, late = (nn.Parameter(torch.ones(5, device=device)) for _ in range(2))
    optimizer, calls = make([first]), []
    optimizer.add_param_group({"params": [late]})
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.0)

    def closure():
        optimizer.zero_grad()
        (loss := (first + late).sum()).backward()
        return loss

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*lr_scheduler.*")
        assert optimizer.step(closure) == 10
        scheduler.step()
    assert first[0] == late[0] < 1
    before = twins([first, late])
    optimizer.step(closure)
    assert_same([first, late], before)
    assert calls == [1, 1]
    optimizer.zero_grad(set_to_none=False)
    assert not first.grad.any()


def spoil_with_sparse_grad(optimizer, param):
    param.grad = param.grad.to_sparse()


def spoil_with_resize(optimizer, param):
    param.data = param.data[:1]
    param.grad = torch.ones_like(param)


def spoil_with_complex(optimizer, param):
    param.data = param.data.to(torch.complex64)
    param.grad = torch.ones_like(param)


@each_optimizer
@pytest.mark.parametrize(
    ("spoil", "message"),
    [(spoil_with_sparse_grad, "sparse"), (spoil_with_resize, "shape"), (spoil_with_complex, "dtype")],
)
def test_an_error_in_the_last_group_changes_nothing(device, make, spoil, message):
    params = make_params(device)
    optimizer = make([{"params": params[:3]}, {"params": params[3:]}])
    step_together(optimizer)
    spoil(optimizer, params[-1])
    before, saved = twins(params), copy.deepcopy(optimizer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_same(params, before)
    torch.testing.assert_close(optimizer.state_dict(), saved, rtol=0, atol=0)


def test_bad_settings(device):
    params = make_params(device)
    for error, kind, options in [
        (RuntimeError, FusedAdam, {"amsgrad": True}),
        (RuntimeError, FusedLAMB, {"amsgrad": True}),
        (RuntimeError, FusedAdam, {"master_weights": True}),
        (ValueError, FusedAdam, {"betas": (0.9, 1.0)}),
        (ValueError, FusedSGD, {}),
        (ValueError, FusedSGD, {"lr": -1}),
        (ValueError, FusedSGD, {"lr": 1, "nesterov": True}),
    ]:
        with pytest.raises(error):
            kind(params, **options)
    with pytest.raises(RuntimeError, match="norm_type"):
        step_together(FusedNovoGrad(params, norm_type=1, init_zero=True))
    with pytest.raises(RuntimeError, match="no longer takes"):
        FusedAdam(params).step(scale=2.0)


def test_unfit_checkpoints_are_refused(device):
    params = make_params(device)
    optimizer = FusedAdam(params)
    for other, message in [
        (torch.optim.Adam(params, amsgrad=True), "amsgrad"),
        (torch.optim.SGD(params, momentum=0.9), "is missing"),
        (torch.optim.Adam(params[::-1]), "has shape"),
        (torch.optim.Adam(params[:2]), "doesn't match the size"),
    ]:
        step_together(other)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(other.state_dict())
        assert not optimizer.state


@pytest.mark.parametrize("adam_w_mode", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_a_checkpoint_of_torchs_keeps_its_kind_of_decay(kind, adam_w_mode, device):
    theirs = kind(make_params(device), lr=0.1, weight_decay=0.5)
    step_together(theirs)
    state = theirs.state_dict()
    for _ in range(2):  # the second time from FusedAdam's own checkpoint
        ours = FusedAdam(twins(params_of(theirs)), adam_w_mode=adam_w_mode)
        ours.load_state_dict(state)
        step_together(ours, theirs)
        torch.testing.assert_close(params_of(ours), params_of(theirs))
        state = ours.state_dict()


def test_a_compiled_step_gives_the_same_numbers(device):
    ours = make_params(device)
    compiled, eager = FusedAdam(ours), FusedAdam(twins(ours))
    compiled.step = torch.compile(compiled.step, backend="eager")
    step_together(compiled, eager, steps=3)
    assert_same(ours, params_of(eager))


def test_a_subclass_may_bring_its_own_step(device):
    class OwnStep(FusedAdam):
        def step(self):
            params = self.param_groups[0]["params"]
            lists = [
                [p.grad for p in params],
                [p.data for p in params],
                *([torch.zeros_like(p) for p in params] for _ in "mv"),
            ]
            arguments = 1e-3, 0.9, 0.999, 1e-8, 1, self.adam_w_mode, 1, 0.0
            multi_tensor_applier(self.multi_tensor_adam, self._dummy_overflow_buf, lists, *arguments)

    ours = make_params(device)
    step_together(OwnStep(ours), torch.optim.Adam(theirs := twins(ours)))
    assert_near(ours, theirs)


def test_adam_allocates_nothing_weight_sized_after_its_first_step(device):
    if backends.backend(device).ops is None:
        pytest.skip("the reference needs temporaries")
    optimizer = FusedAdam([nn.Parameter(torch.ones(100_000, device=device))])
    step_together(optimizer)
    with torch.profiler.profile(profile_memory=True) as recording:
        optimizer.step()
        torch.empty(1000, device=device)  # shows that allocations are seen
    sizes = [max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in recording.events()]
    assert 4000 <= max(sizes) < 5000
