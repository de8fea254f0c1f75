"""The training loops of MMEngine and Ignite, unedited, against plain float32."""

import pytest
import torch
import torch.nn.functional as F
from L0.run_parallel.training import assert_same_training, batch, loss_of, network, weights

from apex import amp

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("level", ["O1", "O2"])]
STEPS = range(4)


def set_up():
    model = network().cuda()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def assert_learnt_as_in_float32(optimizer, max_norm=float("inf")):
    model = network()
    plain = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    start = weights(plain)
    for step in STEPS:
        plain.zero_grad()
        loss_of(model, step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        plain.step()
    assert_same_training(weights(optimizer).cpu(), weights(plain), start)


def test_mmengine_clips_and_resumes(level):
    import mmengine.model  # noqa: F401  (the wrapper takes it for granted)
    from mmengine.optim import ApexOptimWrapper

    def run(steps, checkpoint=None):
        model, optimizer = set_up()
        wrapper = ApexOptimWrapper(
            level, optimizer=optimizer, max_loss_scale=256, clip_grad={"max_norm": 0.5}
        )
        if checkpoint:  # before amp.initialize, which the wrapper calls in its first step
            model.load_state_dict(checkpoint[0])
            wrapper.load_state_dict(checkpoint[1])
        for inputs, targets in map(batch, steps):
            with wrapper.optim_context(model):
                wrapper.update_params(F.mse_loss(model(inputs.cuda()), targets.cuda()))
        return optimizer, (model.state_dict(), wrapper.state_dict())

    _, checkpoint = run(STEPS[:2])
    amp.reset()
    assert_learnt_as_in_float32(run(STEPS[2:], checkpoint)[0], max_norm=0.5)


def test_ignite(level):
    from ignite.engine import create_supervised_trainer

    model, optimizer = amp.initialize(*set_up(), opt_level=level, max_loss_scale=256)
    trainer = create_supervised_trainer(model, optimizer, F.mse_loss, device="cuda", amp_mode="apex")
    trainer.run(list(map(batch, STEPS)))
    assert_learnt_as_in_float32(optimizer)
