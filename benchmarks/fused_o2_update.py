"""The O2 update of 25M weights in 160 tensors: from leaving `scale_loss` through `FusedAdam.step()`.

The peer: a foreach copy to float32, unscaling with its check, AdamW(fused=True), and a copy back.
"""

import contextlib
import functools

import torch
from bandwidth import Contest, parse_options, report
from fused_optimizers import make_params
from torch import nn

from apex import amp
from apex.optimizers import FusedAdam


class ApexUpdate:
    def __init__(self, params: list[nn.Parameter], grads: list[torch.Tensor], level: str) -> None:
        self.params, self.grads = params, grads
        self.optimizer = FusedAdam(params, weight_decay=0.01)
        amp.initialize(
            nn.ParameterList(params), self.optimizer, opt_level=level, loss_scale="dynamic", verbosity=0
        )
        self.loss = torch.zeros((), device=grads[0].device, requires_grad=True)
        self.scope = contextlib.ExitStack()

    def enter(self) -> None:
        self.optimizer.zero_grad()
        self.scope.enter_context(amp.scale_loss(self.loss, self.optimizer))
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad  # in place of a backward pass

    def leave_and_step(self) -> None:
        self.scope.close()
        self.optimizer.step()


class TorchUpdate:
    def __init__(self, masters: list[nn.Parameter], grads: list[torch.Tensor]) -> None:
        self.masters, self.grads = [master.detach() for master in masters], grads
        self.master_grads = [master.grad for master in masters if master.grad is not None]
        self.weights = [torch.empty_like(grad) for grad in grads]
        self.optimizer = torch.optim.AdamW(masters, fused=True)
        self.found_inf = torch.zeros(1, device=grads[0].device)
        self.inv_scale = torch.full((1,), 2.0**-16, device=grads[0].device)

    def __call__(self) -> None:
        torch._foreach_copy_(self.master_grads, self.grads)
        torch._amp_foreach_non_finite_check_and_unscale_(self.master_grads, self.found_inf, self.inv_scale)
        if not self.found_inf.item():
            self.optimizer.step()
            torch._foreach_copy_(self.weights, self.masters)


def contest(level: str, dtype: torch.dtype, device: str, multiple: float) -> Contest:
    amp.reset()
    params = make_params(device, multiple)
    grads = [(param.detach() - 0.5).to(dtype) for param in params]
    for param in params:
        param.grad = None
    peer = functools.cache(lambda: TorchUpdate(make_params(device, multiple), grads))
    ours = ApexUpdate(params, grads, level)
    # For each weight: 2 bytes for the overflow check, 16 read and 14 written by the step.
    return Contest(
        ours.leave_and_step,
        {"foreach and fused AdamW": lambda: peer()()},
        32 * sum(map(torch.numel, params)),
        ours.enter,
    )


if __name__ == "__main__":
    options = parse_options(__doc__)
    contests = {
        "O2 update, float16": functools.partial(contest, "O2", torch.float16, options.device),
        "O5 update, bfloat16": functools.partial(contest, "O5", torch.bfloat16, options.device),
    }
    report(contests, options)
