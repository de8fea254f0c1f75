"""timm, unedited: it picks up apex's scaler and norms because apex is installed."""

import copy

import pytest
import torch
from L0.run_parallel.training import OPTIMIZERS, weights

from apex import amp
from apex.parallel import convert_syncbn_model

pytest.importorskip("timm")
import timm.optim

fast_norm = timm.layers.fast_norm


@pytest.fixture(autouse=True)
def fast_norms(monkeypatch):
    assert fast_norm.has_apex and fast_norm.has_apex_rmsnorm
    monkeypatch.setattr(fast_norm, "_USE_FAST_NORM", True)


def vit():
    torch.manual_seed(0)
    return timm.models.VisionTransformer(8, 4, num_classes=5, embed_dim=16, depth=1, num_heads=2)


@pytest.mark.parametrize("name", ["LayerNorm", "LayerNorm2d", "RmsNorm", "RmsNorm2d"])
@pytest.mark.parametrize("affine", [False, True])
def test_fast_norms_match_the_plain_ones(device, monkeypatch, name, affine):
    norm = getattr(timm.layers, name)(6, affine=affine).to(device)
    for param in norm.parameters():
        torch.nn.init.normal_(param)
    x, grad = torch.randn(2, 2, 6, 3, 6, device=device)

    def run():
        output = norm(x.requires_grad_())
        return output, torch.autograd.grad(output, [x, *norm.parameters()], grad)

    with_apex = run()
    monkeypatch.setattr(fast_norm, "has_apex", False)
    monkeypatch.setattr(fast_norm, "has_apex_rmsnorm", False)
    torch.testing.assert_close(with_apex, run())


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("optimizer", list(OPTIMIZERS))
def test_apex_scaler_accumulates_and_clips(level, optimizer):
    def run(level, name):
        model = vit()
        optimizer = OPTIMIZERS[name](
            timm.optim.param_groups_weight_decay(model, 0.01), lr=0.1, momentum=0.9, nesterov=True
        )
        start, scaler = weights(optimizer), timm.utils.ApexScaler()
        model, optimizer = amp.initialize(model, optimizer, opt_level=level, verbosity=0)
        scaler.load_state_dict({"loss_scaler0": {"loss_scale": 64.0, "unskipped": 0}})
        for step in range(4):
            loss = torch.nn.functional.cross_entropy(model(torch.randn(5, 3, 8, 8)), torch.arange(5))
            scaler(loss, optimizer, clip_grad=0.5, parameters=model.parameters(), need_update=step % 2 == 1)
            if step % 2:
                optimizer.zero_grad()
        assert scaler.state_dict()["loss_scaler0"] == {"loss_scale": 64.0, "unskipped": 4}
        return weights(optimizer) - start

    expected = run("O0", "sgd")
    assert (run(level, optimizer) - expected).norm() < 1e-2 * expected.norm()


def test_converting_keeps_the_activation_inside_timms_batch_norm():
    model, x = torch.nn.Sequential(timm.layers.BatchNormAct2d(3)), torch.randn(2, 3, 2, 2)
    converted = convert_syncbn_model(copy.deepcopy(model))
    assert torch.equal(converted(x), model(x))
