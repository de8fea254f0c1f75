"""A training step of a small Llama in bfloat16: apex's norms, loss and FusedAdam at O5, against autocast."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from bandwidth import parse_options, peak_bytes
from timing import median_seconds, size_factor
from torch import Tensor, nn

from apex import amp
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import FusedRMSNorm
from apex.optimizers import FusedAdam

VOCABULARY, HEAD_WIDTH, SMOOTHING = 32000, 32, 0.1
SIDES = ("autocast, eager", "autocast, compiled", "apex, eager", "apex, compiled")


class Size(NamedTuple):
    width: int = 256
    layers: int = 4
    batch: int = 4
    length: int = 256


def rotated(x: Tensor) -> Tensor:
    rates = 10000.0 ** -(torch.arange(0, HEAD_WIDTH, 2, device=x.device) / HEAD_WIDTH)
    angles = torch.arange(x.shape[2], device=x.device).unsqueeze(1) * rates
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int, norm: type[nn.Module]) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = norm(width, eps=1e-5), norm(width, eps=1e-5)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 6 * width, bias=False), nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.before_mlp(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Llama(nn.Module):
    """It returns the loss, since amp would widen logits that left the model."""

    def __init__(self, size: Size, fused: bool) -> None:
        super().__init__()
        self.fused, norm = fused, FusedRMSNorm if fused else nn.RMSNorm
        self.layers = nn.Sequential(
            nn.Embedding(VOCABULARY, size.width),
            *(Block(size.width, norm) for _ in range(size.layers)),
            norm(size.width, eps=1e-5),
            nn.Linear(size.width, VOCABULARY, bias=False),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits, labels = self.layers(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        if self.fused:
            return SoftmaxCrossEntropyLoss.apply(logits, labels, SMOOTHING, -100).mean()
        return F.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


def make_step(side: str, size: Size, device: str, lr: float = 1e-3) -> Callable[[], Tensor]:
    """Every side starts from the same weights, and sees the same batches of tokens that count upwards."""
    torch.manual_seed(0)
    fused, batches = side.startswith("apex"), torch.Generator().manual_seed(0)
    model = Llama(size, fused).to(device)
    optimizer: torch.optim.Optimizer
    if fused:
        optimizer = FusedAdam(model.parameters(), lr, weight_decay=0.01)
        amp.initialize(model, optimizer, opt_level="O5", verbosity=0)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01, fused=True)
    forward = torch.compile(model, fullgraph=True) if side.endswith("compiled") else model

    def step() -> Tensor:
        starts = torch.randint(64, (size.batch, 1), generator=batches)
        tokens = ((starts + torch.arange(size.length + 1)) * 7919 % VOCABULARY).to(device)
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=not fused):
            loss = forward(tokens)
        if fused:
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
        else:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def megabytes(side: str, size: Size, device: str) -> float:
    """With the weights and the optimizer's state."""

    def two_steps() -> None:
        step = make_step(side, size, device)
        step(), step()

    amp.reset()
    make_step(side, size, device)()  # compiles
    amp.reset()
    return peak_bytes(two_steps, device) / 1e6


if __name__ == "__main__":
    options = parse_options(__doc__, plots=False)
    size = Size() if options.device == "cpu" else Size(1024, 8, size_factor(options.device), 2048)
    steps = {side: make_step(side, size, options.device) for side in SIDES}
    seconds = median_seconds(steps, rounds=options.rounds, device=options.device)
    print(f"{size}\n\n| Side | ms | Against apex, eager | Peak MB | Last loss |\n" + "|---" * 5 + "|")
    losses = {side: steps.pop(side)() for side in SIDES}
    for side in SIDES:
        ratio, peak = seconds[side] / seconds["apex, eager"], megabytes(side, size, options.device)
        print(f"| {side} | {seconds[side] * 1e3:.0f} | {ratio:.2f} | {peak:.0f} | {losses[side]:.3f} |")
