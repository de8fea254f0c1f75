"""Any mix of training, edits, checkpoints and exports matches a reference that casts by hand."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from L0.amp_helpers import assert_identical, backward, batch
from torch import nn

from apex import amp
from apex.optimizers import FusedSGD

SCALE, LR = 64.0, 2.0**-5
seeds = st.integers(0, 9)
copies = st.sampled_from(["model", "master", "state_dict"])
ways = st.sampled_from(["detach", "data", "numpy", "replace"])


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


class Training(RuleBasedStateMachine):
    def __init__(self, level, optimizer_type):
        super().__init__()
        torch.manual_seed(0)
        self.level, self.model = level, network()
        self.weights = [param.detach().clone() for param in self.model.parameters()]
        self.grads = self.saved = self.held = None
        self.edits = 0
        self.compiled = torch.compile(self.model, backend="eager")
        self.optimizer = optimizer_type(self.model.parameters(), LR)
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

    @rule(seed=seeds, route=st.sampled_from(["children", "compiled", "copy", "pickle"]))
    def forward_by_another_route(self, seed, route):
        call = {
            "children": lambda: lambda x: self.model[2](self.model[0](x).tanh()),
            "compiled": lambda: self.compiled,
            "copy": lambda: copy.deepcopy(self.model),
            "pickle": lambda: pickle.loads(pickle.dumps(self.model)),
        }[route]()
        with torch.no_grad():
            assert_identical(call(batch(seed)).float(), self.reference(batch(seed))[0])

    @rule()
    def take_a_float32_copy(self):
        assert_identical(list(copy.deepcopy(self.model).parameters()), self.weights)

    @rule()
    def to_float32_and_back(self):
        dtype = self.model[0].weight.dtype
        assert_identical(list(self.model.float().parameters()), self.weights)
        self.model.to(dtype)
        self.zero_grad("optimizer")

    @precondition(lambda self: self.grads is not None)
    @rule(through=st.sampled_from(["model", "master"]))
    def clip(self, through):
        weights = self.model.parameters() if through == "model" else amp.master_params(self.optimizer)
        nn.utils.clip_grad_value_(weights, 2**-6)
        self.grads = [grad.clamp(-(2**-6), 2**-6) for grad in self.grads]

    @rule(owner=st.sampled_from(["model", "optimizer"]), set_to_none=st.booleans())
    def zero_grad(self, owner, set_to_none=True):
        getattr(self, owner).zero_grad(set_to_none)
        self.grads = None

    @rule(seed=seeds)
    def backward(self, seed):
        backward(self.model(batch(seed)).float().mean(), self.optimizer)
        output, leaves = self.reference(batch(seed))
        new = [grad.float() / SCALE for grad in torch.autograd.grad(output.mean() * SCALE, leaves)]
        self.grads = new if self.grads is None else [a + b for a, b in zip(self.grads, new, strict=True)]
        for weights in (amp.master_params(self.optimizer), self.model.parameters()):
            assert_identical([weight.grad for weight in weights], self.grads)

    @precondition(lambda self: self.grads is not None)
    @rule()
    def step(self, hook=None, before=False):
        def edit_in_hook(*_):
            None if before else self.follow_step()
            hook()

        register = self.optimizer.register_step_pre_hook if before else self.optimizer.register_step_post_hook
        with register(edit_in_hook) if hook else contextlib.nullcontext():
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self.grads is not None:
            self.follow_step()
        assert_identical(list(self.model.state_dict().values()), self.weights)

    def follow_step(self):
        self.weights = [weight - LR * grad for weight, grad in zip(self.weights, self.grads, strict=True)]
        self.grads = None

    def write(self, index, through, how):
        self.edits += 1  # always a new value: writing the same 16 bits again is no edit
        value = 1 + self.edits / 8 + (0 if through == "model" else 2**-16)
        if through == "state_dict":
            tensor = list(self.model.state_dict().values())[index]
        else:
            tensors = self.model.parameters() if through == "model" else amp.master_params(self.optimizer)
            tensor = list(tensors)[index]
        if how == "replace" and through != "state_dict":
            tensor.data = tensor.data.index_fill(0, torch.tensor(1), value)
        else:
            alias = tensor.data if how == "data" else tensor.detach()
            (alias.numpy() if how == "numpy" else alias)[1] = value
        self.weights[index][1] = value

    @rule(index=st.integers(0, 3), through=copies, how=ways)
    def edit(self, index, through, how):
        self.write(index, through, how)
        self.forward(0, torch.no_grad)

    @precondition(lambda self: self.grads is not None)
    @rule(index=st.integers(0, 3), through=copies, how=ways, before=st.booleans())
    def step_with_an_edit_in_a_hook(self, index, through, how, before):
        self.step(lambda: self.write(index, through, how), before)

    @rule()
    def hold_a_state_dict(self):
        self.held = None if self.held else self.model.state_dict()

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


@pytest.mark.parametrize(
    ("level", "optimizer_type"), [("O1", torch.optim.SGD), ("O2", torch.optim.SGD), ("O2", FusedSGD)]
)
def test_against_an_uncached_reference(level, optimizer_type):
    run_state_machine_as_test(
        lambda: Training(level, optimizer_type), settings=settings(max_examples=25, stateful_step_count=25)
    )
