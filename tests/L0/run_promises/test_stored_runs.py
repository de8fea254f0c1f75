"""Every form in which a release stored a run opens whole, and the run goes on as it did then."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from L0.run_promises import make_runs
from L0.run_promises.make_runs import AFTER, CASES, Network, outcome, prepare, quarters, train
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.testing import assert_close

from apex import amp

STORED = [(format, case) for format in (1, 2) for case in CASES if make_runs.archive(format, case).exists()]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=STORED, ids=str)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(make_runs.archive(*request.param))
    return request.param


def unpickled(name):
    return torch.load(name, weights_only=False)


def assert_outcome(model, expected, rounded=False):
    """Losing the masters' low bits would cost about 1e-4."""
    actual = outcome(model)
    assert_close(actual["weights"], expected["weights"], atol=1e-3 if rounded else 3e-7, rtol=0)
    assert_close(actual["output"], expected["output"], atol=3e-2, rtol=0, check_dtype=False)


def from_state_dicts(case):
    model, optimizer = prepare(case, Network(seed=1))
    for target, state in zip([model, optimizer, amp], torch.load("state_dicts.pt"), strict=True):
        target.load_state_dict(state)
    return model, optimizer


def from_a_distributed_checkpoint(case):
    model, optimizer = prepare(case, Network(seed=1))
    dcp.load(
        state := make_runs.distributed_state(model, optimizer), checkpoint_id="distributed", no_dist=True
    )
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    amp.load_state_dict(state["amp"])
    return model, optimizer


def from_a_pickled_model(case):
    model, optimizer = prepare(case, unpickled("model.pt"))
    optimizer.load_state_dict(torch.load("state_dicts.pt")[1])
    return model, optimizer


def from_a_pickle_of_both(case):
    return prepare(case, *unpickled("both.pt"))


@pytest.mark.parametrize(
    "resume", [from_state_dicts, from_a_distributed_checkpoint, from_a_pickled_model, from_a_pickle_of_both]
)
def test_a_run_continues(stored, resume):
    format, case = stored
    model, optimizer = resume(case)
    expected = torch.load("expected.pt")
    assert_outcome(model, expected["saved"])
    train(case, model, optimizer, AFTER)
    has_lost_masters = format == 1 and "own masters" in case and resume is not from_a_pickle_of_both
    assert_outcome(model, expected["later"], rounded=has_lost_masters)


def test_pickled_models_run_without_initialize(stored):
    expected = torch.load("expected.pt")["saved"]
    assert_outcome(unpickled("model.pt"), expected)
    part = unpickled("part.pt")
    assert_close(part.state_dict()["0.weight"], expected["weights"]["frozen.0.weight"], atol=0, rtol=0)
    assert part(quarters(0, 2, 4).to(part[0].weight.dtype)).isfinite().all()
    if CASES[stored[1]][0]:
        assert_outcome(*unpickled("without_optimizer.pt"))
