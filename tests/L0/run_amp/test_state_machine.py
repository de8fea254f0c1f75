"""Any mix of training, edits, checkpoints and exports matches a reference that casts by hand."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from L0.amp_helpers import assert_identical, backward, batch
from torch import nn

from apex import amp

SCALE, LR = 64.0, 2.0**-5
seeds = st.integers(0, 9)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


class Training(RuleBasedStateMachine):
    def __init__(self, level):
        super().__init__()
        torch.manual_seed(0)
        self.level, self.model = level, network()
        self.weights = [param.detach().clone() for param in self.model.parameters()]
        self.grads = self.saved = None
        self.edits = 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), LR)
        amp.initialize(self.model, self.optimizer, opt_level=level, loss_scale=SCALE, verbosity=0)

    def reference(self, x, dtype=torch.float16):
        leaves = [weight.to(dtype, copy=True).requires_grad_() for weight in self.weights]
        with amp.disable_casts():
            return F.linear(F.linear(x.to(dtype), *leaves[:2]).tanh(), *leaves[2:]).float(), leaves

    @rule(seed=seeds, context=st.sampled_from([torch.no_grad, torch.enable_grad, torch.inference_mode]))
    def forward(self, seed, context):
        with context():
            output = self.model(batch(seed))
        assert_identical(output.float(), self.reference(batch(seed))[0])

    @rule(seed=seeds)
    def backward(self, seed):
        backward(self.model(batch(seed)).float().mean(), self.optimizer)
        output, leaves = self.reference(batch(seed))
        new = [grad.float() / SCALE for grad in torch.autograd.grad(output.mean() * SCALE, leaves)]
        self.grads = new if self.grads is None else [a + b for a, b in zip(self.grads, new, strict=True)]
        assert_identical([param.grad for param in amp.master_params(self.optimizer)], self.grads)

    @precondition(lambda self: self.grads is not None)
    @rule()
    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.weights = [weight - LR * grad for weight, grad in zip(self.weights, self.grads, strict=True)]
        self.grads = None
        assert_identical(list(self.model.state_dict().values()), self.weights)

    @rule(index=st.integers(0, 3), how=st.sampled_from(["detach", "data", "numpy"]))
    def edit(self, index, how):
        self.edits += 1  # always a new value: writing the same 16 bits again is no edit
        param = list(self.model.parameters())[index]
        alias = param.data if how == "data" else param.detach()
        (alias.numpy() if how == "numpy" else alias)[1] = 1 + self.edits / 8
        self.weights[index][1] = 1 + self.edits / 8

    @rule()
    def save(self):
        self.saved = copy.deepcopy((self.model.state_dict(), self.weights))
        assert_identical(list(self.saved[0].values()), self.weights)

    @precondition(lambda self: self.saved is not None)
    @rule()
    def load(self):
        self.model.load_state_dict(self.saved[0])
        self.weights = copy.deepcopy(self.saved[1])

    @rule(seed=seeds, precision=st.sampled_from([None, "fp32", "fp16"]), onnx=st.booleans())
    def export(self, seed, precision, onnx):
        with amp.export_mode(precision, strict=True):
            traced = torch.jit.trace(self.model, batch(10))
            if onnx:
                torch.onnx.export(self.model, (batch(10),), io.BytesIO(), dynamo=False)
        expected = self.reference(batch(seed), torch.float32 if precision == "fp32" else torch.float16)[0]
        assert_identical(traced(batch(seed)).float(), expected)

    def teardown(self):
        amp.reset()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_against_an_uncached_reference(level):
    run_state_machine_as_test(
        lambda: Training(level), settings=settings(max_examples=25, stateful_step_count=25)
    )
