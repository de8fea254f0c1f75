"""Dense layers under apex's names and state dict keys, on plain torch ops: nothing here is fused."""

import torch.nn.functional as F
from torch import Tensor, nn


class FusedDense(nn.Linear):
    """nn.Linear."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)


class FusedDenseGeluDense(nn.Module):
    """Linear, GELU in its tanh form, linear. Both layers start as nn.Linear does."""

    def __init__(
        self, in_features: int, intermediate_features: int, out_features: int, bias: bool = True
    ) -> None:
        if not bias:
            raise AssertionError("FusedDenseGeluDense always has biases. Use nn.Linear for layers without.")
        super().__init__()
        self.in_features = in_features
        self.intermediate_features = intermediate_features
        self.out_features = out_features
        first, second = (
            nn.Linear(in_features, intermediate_features),
            nn.Linear(intermediate_features, out_features),
        )
        self.weight1, self.bias1 = first.weight, first.bias
        self.weight2, self.bias2 = second.weight, second.bias

    def forward(self, input: Tensor) -> Tensor:
        hidden = F.gelu(F.linear(input, self.weight1, self.bias1), approximate="tanh")
        return F.linear(hidden, self.weight2, self.bias2)
