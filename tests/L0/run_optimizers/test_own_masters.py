"""Optimizers and wrappers that keep float32 masters without amp."""

import copy

import pytest
import torch
from L0.amp_helpers import assert_identical, batch, loss_of, sgd
from torch import nn
from torch.testing import assert_close

from apex import fp16_utils, optimizers
from apex.contrib.optimizers import FP16_Optimizer
from apex.optimizers import FusedAdam, FusedMixedPrecisionLamb

f16 = torch.float16
pytestmark = pytest.mark.filterwarnings("error::UserWarning:L0")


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


def test_fp16_optimizer_around_a_fused_adam_that_clips():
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


def test_contribs_wrapper_takes_an_edit_of_the_model():
    model = nn.Linear(8, 8).half()
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=0.0))
    nn.init.eye_(model.weight)
    optimizer.backward(model(batch(0).half()).sum())
    optimizer.step()
    assert torch.equal(model.weight, torch.eye(8).half())
