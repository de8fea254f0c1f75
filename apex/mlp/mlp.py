"""A stack of linear layers, on plain torch ops: nothing here is fused."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex.amp import half_function

_ACTIVATIONS = ("none", "relu", "sigmoid")
_NONE, _RELU, _SIGMOID = range(3)


def _layer_outputs(bias: int, activation: int, input: Tensor, params: Sequence[Tensor]) -> Iterator[Tensor]:
    if activation not in (_NONE, _RELU, _SIGMOID):
        raise TypeError(f"activation must be 0 (none), 1 (relu) or 2 (sigmoid), not {activation!r}.")
    if not params or (bias and len(params) % 2):
        raise ValueError("An MLP needs a weight for each layer and then, with bias, a bias for each layer.")
    layers = len(params) // 2 if bias else len(params)
    for index in range(layers):
        input = F.linear(input, params[index], params[layers + index] if bias else None)
        if activation != _NONE:
            input = input.relu() if activation == _RELU else input.sigmoid()
        yield input


@half_function
def mlp_function(bias: int, activation: int, input: Tensor, *weights_and_biases: Tensor) -> Tensor:
    """`MLP` as a function: all the weights, then all the biases if `bias`."""
    *_, output = _layer_outputs(bias, activation, input, weights_and_biases)
    return output


class MlpFunction(torch.autograd.Function):
    """`mlp_function` with a backward of its own, for programs that wrap the two in their own Function."""

    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        input, *params = args
        outputs = list(_layer_outputs(bias, activation, input, params))
        ctx.save_for_backward(*params[: len(outputs)], input, *outputs)
        ctx.bias, ctx.activation = bias, activation
        return outputs[-1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        weights, values = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        weight_grads, bias_grads = [], []
        for weight, input, output in reversed(list(zip(weights, values, values[1:], strict=False))):
            if ctx.activation == _RELU:
                grad = grad.where(output > 0, 0)
            elif ctx.activation == _SIGMOID:
                grad = grad * output * (1 - output)
            # Under amp or autocast the layer ran in its output's dtype.
            rows = grad.reshape(-1, weight.shape[0]).to(output.dtype)
            weight_grads.append(rows.T @ input.reshape(-1, weight.shape[1]).to(output.dtype))
            bias_grads.append(rows.sum(0))
            grad = (rows @ weight.to(output.dtype)).view(input.shape)
        return None, None, grad, *reversed(weight_grads), *reversed(bias_grads if ctx.bias else [])


class MLP(nn.Module):
    """Linear layers between `mlp_sizes`, each followed by the activation, the last one too."""

    def __init__(self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu") -> None:
        if activation not in _ACTIVATIONS:
            raise TypeError(f"activation must be one of {_ACTIVATIONS}, not {activation!r}.")
        if len(mlp_sizes) < 2:
            raise ValueError(f"mlp_sizes needs the input's size and one for each layer, not {mlp_sizes}.")
        super().__init__()
        self.mlp_sizes = list(mlp_sizes)
        self.num_layers = len(mlp_sizes) - 1
        self.bias = int(bool(bias))
        self.activation = _ACTIVATIONS.index(activation)
        for index, (inputs, outputs) in enumerate(itertools.pairwise(mlp_sizes)):
            self.register_parameter(f"weight_{index}", nn.Parameter(torch.empty(outputs, inputs)))
            if bias:
                self.register_parameter(f"bias_{index}", nn.Parameter(torch.empty(outputs)))
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{index}") for index in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{index}") for index in range(self.num_layers if self.bias else 0)]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.xavier_normal_(weight)
        for bias in self.biases:
            nn.init.normal_(bias, std=1 / math.sqrt(len(bias)))

    def forward(self, input: Tensor) -> Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={_ACTIVATIONS[self.activation]!r}"
