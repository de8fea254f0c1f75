"""The policy for tensor methods: that of the torch function of the same name, and the operators."""

import torch

from apex.amp.lists import torch_overrides

MODULE = torch.Tensor


def _methods(names: list[str]) -> list[str]:
    return [name for name in names if hasattr(MODULE, name)]


FP16_FUNCS = [*_methods(torch_overrides.FP16_FUNCS), "__matmul__", "__rmatmul__"]

FP32_FUNCS = [*_methods(torch_overrides.FP32_FUNCS), "__pow__", "__ipow__", "__rpow__", "sum_to_size", "cpu"]

CASTS = [
    *_methods(torch_overrides.CASTS),
    "__add__", "__sub__", "__mul__", "__div__", "__truediv__",
    "__radd__", "__rsub__", "__rmul__", "__rdiv__", "__rtruediv__",
    "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__",
    "__eq__", "__ne__", "__ge__", "__gt__", "__le__", "__lt__",
    "__setitem__",
]  # fmt: skip

SEQUENCE_CASTS: list[str] = []
