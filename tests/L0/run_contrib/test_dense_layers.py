import copy
import functools
import itertools
import math

import pytest
import torch
from L0.amp_helpers import scope_of
from torch import nn

from apex import amp
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from apex.mlp import MLP, MlpFunction

ACTIVATIONS = {"none": nn.Identity, "relu": nn.ReLU, "sigmoid": nn.Sigmoid}


class Rebound(torch.autograd.Function):
    """As DLRM does, to add its own autocast decorators."""

    forward = staticmethod(MlpFunction.forward)
    backward = staticmethod(MlpFunction.backward)


def rebound(mlp, x):
    return Rebound.apply(mlp.bias, mlp.activation, x, *mlp.weights, *mlp.biases)


def output_and_grads(call, model, x):
    output = call(model, x)
    return output, torch.autograd.grad(output.float().square().sum(), [x, *model.parameters()])


def assert_like(model, reference, x, call=nn.Module.__call__):
    for source, target in zip(model.parameters(), reference.parameters(), strict=True):
        target.data = source.detach().clone()
    torch.testing.assert_close(
        output_and_grads(call, model, x), output_and_grads(nn.Module.__call__, reference, x)
    )


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("call", [nn.Module.__call__, rebound])
def test_mlp_matches_linear_layers(device, activation, bias, call):
    sizes, reference = [5, 9, 7, 3], nn.Sequential()
    for pair in itertools.pairwise(sizes):
        reference.extend([nn.Linear(*pair, bias=bias), ACTIVATIONS[activation]()])
    x = torch.randn(2, 4, 5, device=device, requires_grad=True)
    assert_like(MLP(sizes, bias, activation).to(device), reference, x, call)


def test_mlp_keys_and_initial_values():
    mlp = MLP([300, 1000, 2])
    assert list(mlp.state_dict()) == ["weight_0", "bias_0", "weight_1", "bias_1"]
    assert mlp.weight_0.std().item() == pytest.approx(math.sqrt(2 / 1300), rel=0.02)
    assert mlp.bias_0.std().item() == pytest.approx(math.sqrt(1 / 1000), rel=0.1)


def test_dense_layers_match_linear_layers(device):
    x = torch.randn(2, 4, 5, device=device, requires_grad=True)
    assert_like(FusedDense(5, 3, bias=False).to(device), nn.Linear(5, 3, bias=False), x)
    layer = FusedDenseGeluDense(5, 7, 3).to(device)
    assert_like(layer, nn.Sequential(nn.Linear(5, 7), nn.GELU("tanh"), nn.Linear(7, 3)), x)
    assert list(layer.state_dict()) == ["weight1", "bias1", "weight2", "bias2"]


@pytest.mark.parametrize(
    "make", [lambda: MLP([5, 7, 3], True, "sigmoid"), lambda: FusedDenseGeluDense(5, 7, 3)]
)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_under_amp_and_traced(make, level):
    reference, (example, other) = make(), torch.randn(2, 4, 5)
    expected = reference(other)
    model = amp.initialize(copy.deepcopy(reference), opt_level=level, verbosity=0)
    torch.testing.assert_close(model(other).float(), expected, atol=3e-3, rtol=0)
    assert torch.equal(torch.jit.trace(model, example)(other), model(other))


def test_the_function_under_o1():
    mlp, x = MLP([5, 7, 3], activation="sigmoid"), torch.randn(4, 5, requires_grad=True)
    _, expected = output_and_grads(nn.Module.__call__, mlp, x)
    output, grads = output_and_grads(functools.partial(scope_of("O1"), rebound), mlp, x)
    assert output.dtype is torch.float16
    torch.testing.assert_close(grads, expected, atol=2e-3, rtol=0)


def test_refusals():
    with pytest.raises(TypeError, match="activation"):
        MLP([2, 2], activation="gelu")
    with pytest.raises(ValueError, match="mlp_sizes"):
        MLP([2])
    with pytest.raises(AssertionError, match="biases"):
        FusedDenseGeluDense(2, 2, 2, bias=False)
