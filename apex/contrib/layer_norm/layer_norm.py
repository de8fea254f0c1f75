"""FusedLayerNorm over the last dimension, with the weight's dtype for the result."""

import torch
from torch import Tensor, nn

from apex.kernels.autograd import TraceableFunction
from apex.normalization.routing import normalize


class FastLayerNormFN(TraceableFunction):
    @staticmethod
    def apply(
        x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        return normalize(x, gamma.shape, gamma, beta, epsilon, True, True, memory_efficient)


def _fast_layer_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
) -> Tensor:
    """The operands go down to CUDA autocast's dtype."""
    return normalize(x, gamma.shape, gamma, beta, epsilon, True, True, memory_efficient, x.is_cuda)


class FastLayerNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon = float(eps)
        self.memory_efficient = memory_efficient
        self.weight = nn.Parameter(torch.empty(hidden_size))
        self.bias = nn.Parameter(torch.empty(hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return _fast_layer_norm(x, self.weight, self.bias, self.epsilon, self.memory_efficient)
