"""The O2 update of 25M weights in 160 tensors: from leaving `scale_loss` through `FusedAdam.step()`.

The peer: a foreach copy to float32, unscaling with its check, AdamW(fused=True), and a copy back.
"""

import contextlib
import functools
import time

import torch
from bandwidth import Contest, parse_options, peak_bytes, report
from fused_optimizers import make_params
from torch import nn

from apex import amp
from apex.amp import wrap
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
    # For each weight, unscaling reads 2 bytes and writes 4, and the step reads 18 and writes 14.
    return Contest(
        ours.leave_and_step,
        {"foreach and fused AdamW": wrap.installed(False)(lambda: peer()())},
        38 * sum(map(torch.numel, params)),
        ours.enter,
    )


def print_host_time(device: str) -> None:
    """On tensors so small that only the host's time counts. It decides on a GPU, where the bytes are fast."""
    amp.reset()
    params, masters = ([nn.Parameter(torch.rand(4, device=device)) for _ in range(160)] for _ in range(2))
    grads = [torch.rand(4, device=device).half() for _ in params]
    for master in masters:
        master.grad = torch.zeros_like(master)
    ours, peer = ApexUpdate(params, grads, "O2"), TorchUpdate(masters, grads)
    runs = {
        "apex": ours.leave_and_step,
        "torch": wrap.installed(False)(peer),
        "torch in a thread that uses amp": peer,
    }
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(200):
        ours.enter()
        for name, run in runs.items():
            start = time.thread_time()
            run()
            best[name] = min(best[name], time.thread_time() - start)
    print("\nThe host's time:", ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in best.items()))


def print_peak_memory(device: str) -> None:
    width, layers = 512, 64

    def train() -> None:
        model = nn.Sequential(*(nn.Linear(width, width, bias=False, device=device) for _ in range(layers)))
        optimizer = FusedAdam(model.parameters())
        amp.initialize(model, optimizer, opt_level="O2", loss_scale=1.0, verbosity=0)
        for _ in range(3):
            optimizer.zero_grad()
            with amp.scale_loss(model(torch.ones(1, width, device=device)).sum(), optimizer) as scaled_loss:
                scaled_loss.backward()
            optimizer.step()

    amp.reset()
    per_weight = peak_bytes(train, device) / (layers * width**2)
    print(f"Peak memory of whole steps, with {layers} equal tensors: {per_weight:.2f} bytes a parameter")


if __name__ == "__main__":
    options = parse_options(__doc__)
    contests = {
        "O2 update, float16": functools.partial(contest, "O2", torch.float16, options.device),
        "O5 update, bfloat16": functools.partial(contest, "O5", torch.bfloat16, options.device),
    }
    report(contests, options)
    if not options.plot:
        print_host_time(options.device)
        print_peak_memory(options.device)
