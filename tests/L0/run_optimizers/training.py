import functools

import pytest
import torch
from torch import nn

from apex import optimizers

SHAPES = [(7, 5), (), (0, 3), (33,), (2, 3, 4, 5), (130, 131)]

MAKERS = {
    "adam": functools.partial(optimizers.FusedAdam, lr=0.01, weight_decay=0.1, adam_w_mode=False),
    "capturable adam": functools.partial(optimizers.FusedAdam, lr=0.01, capturable=True),
    "sgd": functools.partial(
        optimizers.FusedSGD, lr=0.01, momentum=0.9, weight_decay=0.1, wd_after_momentum=True
    ),
    "lamb": functools.partial(optimizers.FusedLAMB, lr=0.01),
    "mixed lamb": functools.partial(optimizers.FusedMixedPrecisionLamb, lr=0.01),
    "novograd": functools.partial(optimizers.FusedNovoGrad, lr=0.01, reg_inside_moment=True),
    "adagrad": functools.partial(optimizers.FusedAdagrad, weight_decay=0.1, adagrad_w_mode=True),
}
each_optimizer = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def make_params(device, dtype=torch.float32):
    return [nn.Parameter(torch.randn(shape, device=device).to(dtype)) for shape in SHAPES]


def twins(params, dtype=None):
    return [nn.Parameter(param.detach().to(dtype, copy=True)) for param in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step_together(*together, steps=1, scale=1.0, idle=()):
    """Step the optimizers on the same random gradients, which the first one's dtype can hold."""
    for _ in range(steps):
        grads = [torch.randn_like(param) * scale for param in params_of(together[0])]
        for optimizer in together:
            for index, (param, grad) in enumerate(zip(params_of(optimizer), grads, strict=True)):
                param.grad = None if index in idle else grad.to(param.dtype, copy=True)
            optimizer.step()
    return grads


def assert_same(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)


def assert_near(actual, expected):
    expected = [torch.as_tensor(values).to(like) for values, like in zip(expected, actual, strict=True)]
    torch.testing.assert_close(list(actual), expected, rtol=1e-5, atol=2e-6)
