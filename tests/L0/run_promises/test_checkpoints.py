"""Checkpoints that an earlier run of make_checkpoints.py wrote still load, and go on as they did then."""

import pytest
import torch
from L0.run_promises import make_pickles
from L0.run_promises.make_checkpoints import AFTER, CASES, FOLDER, network, outcome, prepare, quarters, train

from apex import amp, optimizers


def load(case):
    return torch.load(FOLDER / f"{case}.pt", weights_only="pickled" not in case)


@pytest.mark.parametrize("case", list(CASES))
def test_a_stored_checkpoint_continues_to_the_recorded_values(case):
    saved, expected = load(case), torch.load(FOLDER / f"{case}.expected.pt")
    if "pickled" in case:
        model, optimizer = prepare(case, saved["model"])
    else:
        model, optimizer = prepare(case, network(seed=1))
        model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    if "amp" in saved:
        amp.load_state_dict(saved["amp"])
    train(model, optimizer, AFTER)
    actual = outcome(model, optimizer)
    # Losing the masters' low bits would cost about 1e-4.
    torch.testing.assert_close(actual["weights"], expected["weights"], atol=3e-7, rtol=0)
    torch.testing.assert_close(actual["output"], expected["output"], atol=2e-3, rtol=0)
    assert actual["scale"] == expected["scale"] == 512


def test_the_pickled_model_runs_without_initialize():
    model, x = load("pickled_O2_model")["model"], quarters(0, 2, 4)
    reference = network(seed=1)
    reference.load_state_dict(model.state_dict())
    assert model[1].weight.dtype is torch.float16
    torch.testing.assert_close(model(x), reference(x), atol=2e-3, rtol=0)


def test_every_fused_optimizer_has_a_checkpoint():
    assert set(optimizers.__all__) <= set(CASES)


@pytest.fixture
def objects():
    return torch.load(make_pickles.PATH, weights_only=False)


def test_a_pickled_optimizer_keeps_its_own_masters(objects):
    model, optimizer = objects["own masters"]
    optimizer.load_state_dict(objects["state without masters"])
    make_pickles.step(model, optimizer)
    masters = optimizer.param_groups_master[0]["params"]
    torch.testing.assert_close(masters, objects["own masters, a step later"], atol=1e-7, rtol=0)


def test_a_pickled_model_keeps_the_edits_of_both_copies(objects):
    state = objects["average"].state_dict()
    assert torch.equal(state["bias"], torch.full((3,), 0.1)) and state["weight"].eq(0.5).all()


def test_pickled_recurrent_models(objects):
    amp.initialize(torch.nn.Linear(1, 1), verbosity=0)
    outputs = [model(make_pickles.X.half())[0].float() for model in objects["recurrent"]]
    torch.testing.assert_close(outputs, objects["recurrent outputs"], atol=2e-3, rtol=0)
