"""FusedAdam and FusedLAMB in float32 against PyTorch's best, on 25M weights in 160 tensors."""

import functools

import torch
from bandwidth import Contest, parse_options, report
from torch import Tensor, nn

from apex.optimizers import FusedAdam, FusedLAMB

# Twenty blocks of four matrices and four vectors.
SHAPES = [(1536, 512), (512, 512), (256, 512), (128, 512), (1536,), (512,), (256,), (128,)] * 20


def make_params(device: str, multiple: float) -> list[nn.Parameter]:
    params = [nn.Parameter(torch.rand(int(rows * multiple), *rest, device=device)) for rows, *rest in SHAPES]
    for param in params:
        param.grad = param.detach() - 0.5
    return params


class ForeachLamb:
    """FusedLAMB's default update in as few foreach passes as it takes."""

    def __init__(self, params: list[nn.Parameter]) -> None:
        self.params: list[Tensor] = [param.detach() for param in params]
        self.grads = [param.grad for param in params if param.grad is not None]
        self.m: list[Tensor] = []
        self.v: list[Tensor] = []
        self.count = 0

    def step(
        self,
        lr: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        decay: float = 0.01,
    ) -> None:
        self.count += 1
        if not self.m:
            self.m, self.v = ([torch.zeros_like(param) for param in self.params] for _ in range(2))
        total = torch.stack(torch._foreach_norm(self.grads)).norm()
        grads = torch._foreach_div(self.grads, total.clamp(min=1.0))
        torch._foreach_lerp_(self.m, grads, 1 - beta1)
        torch._foreach_mul_(self.v, beta2)
        torch._foreach_addcmul_(self.v, grads, grads, 1 - beta2)
        del grads
        root = (1 - beta2**self.count) ** 0.5
        divisors = torch._foreach_sqrt(self.v)
        torch._foreach_add_(divisors, eps * root)
        steps = torch._foreach_mul(self.params, decay)
        torch._foreach_addcdiv_(steps, self.m, divisors, root / (1 - beta1**self.count))
        rates = lr * torch.stack(torch._foreach_norm(self.params)) / torch.stack(torch._foreach_norm(steps))
        torch._foreach_addcmul_(self.params, steps, rates.unbind(), -1)


def adam(device: str, multiple: float) -> Contest:
    params = make_params(device, multiple)
    peers = {"fused AdamW": torch.optim.AdamW(params, fused=True).step}
    if device != "cpu":
        torch.compiler.reset()
        peers["Triton"] = torch.compile(torch.optim.AdamW(params, capturable=True).step, dynamic=False)
    return Contest(
        FusedAdam(params, weight_decay=0.01).step, peers, 7 * sum(param.nbytes for param in params)
    )


def lamb(device: str, multiple: float) -> Contest:
    params = make_params(device, multiple)
    # Passes over memory: 1 for the gradients' norm, 6 for the moments, 4 for the step.
    return Contest(
        FusedLAMB(params).step,
        {"foreach": ForeachLamb(params).step},
        11 * sum(param.nbytes for param in params),
    )


if __name__ == "__main__":
    options = parse_options(__doc__)
    contests = {"FusedAdam, float32": adam, "FusedLAMB, float32": lamb}
    report({name: functools.partial(make, options.device) for name, make in contests.items()}, options)
