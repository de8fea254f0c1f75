"""Models and loops that the amp suites share."""

import concurrent.futures

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from apex import amp

LEVELS = ["O0", "O1", "O2", "O3", "O4", "O5"]
HALF = {"O1": torch.float16, "O2": torch.float16, "O3": torch.float16}
HALF |= {"O4": torch.bfloat16, "O5": torch.bfloat16}


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4))


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9)


def adam(params):
    return torch.optim.Adam(params, lr=0.01, eps=1e-4)


def set_up(level, model=None, make_optimizer=sgd, device="cpu", **options):
    """An initialised model and optimizer. A dynamic scale starts low enough for the first step to count."""
    model = (mlp() if model is None else model).to(device)
    options = {"verbosity": 0, "max_loss_scale": 1024.0} | options
    return amp.initialize(model, make_optimizer(model.parameters()), opt_level=level, **options)


def linear(kind=torch.optim.SGD, level="O2", device="cpu", lr=0.1, **options):
    return set_up(level, nn.Linear(8, 4), lambda params: kind(params, lr=lr), device, **options)


class Caller(nn.Linear):
    def forward(self, function, *args):
        return function(*args)


def scope_of(level, device="cpu"):
    """`scope_of(level)(function, *args)` makes that call inside an initialised model."""
    return set_up(level, Caller(1, 1), device=device)[0]


def batch(seed, device="cpu", shape=(6, 8)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def loss_of(model, seed):
    return (model(batch(seed, next(model.parameters()).device)).float() - 0.5).square().mean()


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled_loss:
        scaled_loss.backward()


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        backward(loss_of(model, seed), optimizer)
        optimizer.step()


def snapshot(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def in_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class OpLog(TorchDispatchMode):
    """The ATen ops that really ran, each with its tensor arguments' dtypes and shapes."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], int):
            return args[0]  # a mode is handed TorchScript's wrapped numbers bare
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        self.ops.append((func.overloadpacket.__name__, [(t.dtype, tuple(t.shape)) for t in tensors]))
        return func(*args, **(kwargs or {}))

    def dtypes_of(self, *names):
        return {operands[0][0] for name, operands in self.ops if name in names}

    def casts_of(self, weight):
        return self.ops.count(("_to_copy", [(torch.float32, tuple(weight.shape))]))
