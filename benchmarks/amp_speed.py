"""O4 against torch.autocast in bfloat16 at real sizes: time and peak memory."""

import argparse
import copy
import resource

import torch
from bandwidth import peak_bytes
from timing import Run, median_seconds, size_factor
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from apex import amp
from apex.amp import wrap


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def mlp_blocks() -> nn.Module:
    blocks = ([nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)] for _ in range(4))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def training(ours: nn.Module, x: torch.Tensor) -> tuple[Run, Run]:
    peer = copy.deepcopy(ours)
    optimizer, peer_optimizer = (torch.optim.AdamW(model.parameters()) for model in (ours, peer))
    amp.initialize(ours, optimizer, opt_level="O4", verbosity=0)

    def train() -> None:
        optimizer.zero_grad()
        with amp.scale_loss(ours(x).square().mean(), optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    def train_peer() -> None:
        peer_optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = peer(x).square().mean()
        loss.backward()
        peer_optimizer.step()

    return train, train_peer


def inference(ours: nn.Module, x: torch.Tensor) -> tuple[Run, Run]:
    peer = torch.autocast(x.device.type, torch.bfloat16)(copy.deepcopy(ours).eval().forward)
    amp.initialize(ours.eval(), opt_level="O4", verbosity=0)
    return torch.no_grad()(lambda: ours(x)), torch.no_grad()(lambda: peer(x))


def compare(name: str, ours: Run, peer: Run, device: str) -> None:
    peer = wrap.installed(False)(peer)  # it must not pay for our mode
    times = median_seconds({"amp": ours, "autocast": peer}, rounds=61, device=device)
    megabytes = " / ".join(f"{peak_bytes(run, device) / 1e6:.1f}" for run in (ours, peer))
    ours_ms, peer_ms = times["amp"] * 1e3, times["autocast"] * 1e3
    print(f"| {name} | {ours_ms:.2f} | {peer_ms:.2f} | {peer_ms / ours_ms:.2f}x | {megabytes} |", flush=True)


def cost_of_an_uncast_op(device: str) -> None:
    x, calls = torch.ones(1, device=device), 2000

    def negate() -> None:
        for _ in range(calls):
            x.neg()

    def in_idle_mode() -> None:
        with wrap.installed(False), BaseTorchFunctionMode():
            negate()

    contenders = {"no mode": wrap.installed(False)(negate), "do-nothing mode": in_idle_mode, "amp": negate}
    times = median_seconds(contenders, device=device)
    print(
        "Uncast op:", ", ".join(f"{name} {seconds / calls * 1e6:.2f} µs" for name, seconds in times.items())
    )


def memory_over_steps(device: str) -> None:
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).to(device)
    model, optimizer = amp.initialize(
        model, torch.optim.AdamW(model.parameters()), opt_level="O4", verbosity=0
    )
    sizes = []
    for step in range(1101):
        optimizer.zero_grad()
        with amp.scale_loss(model(torch.randn(4, 128, device=device)).sum(), optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
        if step in (100, 1100):
            with open("/proc/self/statm") as statm:
                sizes.append(int(statm.read().split()[1]) * resource.getpagesize())
    print(f"Resident memory over 1,000 steps: {(sizes[1] - sizes[0]) / 1e6:+.2f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, help="in a training batch; by default 128 on the CPU")
    options = parser.parse_args()
    torch.backends.mha.set_fastpath_enabled(False)
    device = options.device
    tokens = options.tokens or (128 if device == "cpu" else 2048 * size_factor(device))
    print("| Case | amp, ms | autocast, ms | Speed of amp | Peak MB, amp / autocast |\n|---|---|---|---|---|")
    batch = torch.randn(4, tokens // 4, 512, device=device)
    compare(
        f"Transformer, training on {tokens} tokens",
        *training(transformer().to(device), batch),
        device,
    )
    # After training, since a new process also charges autocast for the page faults of its copies.
    for name, model, width in (("MLP blocks", mlp_blocks(), 768), ("Transformer", transformer(), 512)):
        prompt = torch.randn(1, 16, width, device=device)
        compare(f"{name}, inference on 16 tokens", *inference(model.to(device), prompt), device)
    cost_of_an_uncast_op(options.device)
    memory_over_steps(options.device)


if __name__ == "__main__":
    main()
