"""O4 against torch.autocast in bfloat16, on a two-layer transformer of width 512."""

import argparse
import copy
import resource

import torch
from timing import median_seconds
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from apex import amp
from apex.amp import wrap


def transformer(device: str) -> nn.Module:
    layer = nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True, device=device)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def compare_with_autocast(device: str, tokens: int) -> None:
    ours = transformer(device)
    peer = copy.deepcopy(ours)
    optimizer, peer_optimizer = (torch.optim.AdamW(model.parameters()) for model in (ours, peer))
    amp.initialize(ours, optimizer, opt_level="O4", verbosity=0)
    batch, prompt = torch.randn(4, tokens // 4, 512, device=device), torch.randn(1, 16, 512, device=device)

    def train() -> None:
        optimizer.zero_grad()
        with amp.scale_loss(ours(batch).square().mean(), optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    @wrap.installed(False)  # the peer must not pay for our mode
    def train_peer() -> None:
        peer_optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = peer(batch).square().mean()
        loss.backward()
        peer_optimizer.step()

    @wrap.installed(False)
    def infer_peer() -> None:
        with torch.autocast(device, torch.bfloat16):
            peer(prompt)

    @torch.no_grad()
    def time_inference(name: str) -> float:
        ours.eval(), peer.eval()
        times = median_seconds(contenders, rounds=201, device=device)
        print_row(f"inference, 16 tokens, {name}", times)
        ours.train(), peer.train()
        return times["autocast"] / times["no casts"]

    cast_once, half_prompt = copy.deepcopy(peer).eval().bfloat16(), prompt.bfloat16()
    contenders = {
        "amp": lambda: ours(prompt),
        "autocast": infer_peer,
        "no casts": wrap.installed(False)(lambda: cast_once(half_prompt)),
    }
    # Until it has freed larger blocks, glibc hands autocast's copies back to the system after every call.
    ceilings = [time_inference("in a new process")]
    times = median_seconds({"amp": train, "autocast": train_peer}, device=device)
    print_row(f"training step, {tokens} tokens", times)
    ceilings.append(time_inference("after training"))
    print("\nThe ceilings for inference, a model with no casts at all: {:.2f}x and {:.2f}x".format(*ceilings))
    cached = sum(copy.nbytes for copy in amp._amp_state.handle.cache.values())
    print(f"Cache: {cached / sum(p.nbytes for p in ours.parameters()):.3f} of the float32 weights")


def print_row(name: str, times: dict[str, float]) -> None:
    ours, peer = times["amp"], times["autocast"]
    print(f"| {name} | {ours * 1e3:.2f} | {peer * 1e3:.2f} | {peer / ours:.2f}x |")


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
    parser.add_argument("--tokens", type=int, default=128, help="in a training batch")
    options = parser.parse_args()
    torch.backends.mha.set_fastpath_enabled(False)
    print("| Case | amp, ms | autocast, ms | Speed of amp |\n|---|---|---|---|")
    compare_with_autocast(options.device, options.tokens)
    cost_of_an_uncast_op(options.device)
    memory_over_steps(options.device)


if __name__ == "__main__":
    main()
