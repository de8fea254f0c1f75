"""The host's time to issue a step under amp, against torch.autocast.

At small batch sizes that is what a GPU waits for. The CPU shows it on models too narrow for arithmetic to
matter: 12 layers of width 16, on 4 tokens in bfloat16, with one thread and oneDNN off. Each side has its
own process; they take turns, and the best time of the calling thread counts.
"""

import argparse
import contextlib
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

WORKS = {"inference": "O4", "training": "O4", "training with masters": "O5"}
CALLS_IN_A_TURN = 5


def narrow_model(name: str) -> Any:
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 16}
    sizes |= {"num_hidden_layers": 12, "num_attention_heads": 2}
    if name == "BERT":
        return transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))


def make_step(side: str, name: str, work: str, device: str) -> Callable[[], None]:
    import torch

    from apex import amp
    from apex.optimizers import FusedAdam

    torch.manual_seed(0)
    model = narrow_model(name).to(device).train(work != "inference")
    tokens, has_masters = torch.arange(4, device=device)[None], work == "training with masters"
    if has_masters and side == "amp":
        optimizer = FusedAdam(model.parameters())
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device, enabled=has_masters)
    if side == "amp":
        scale = "dynamic" if has_masters else None
        amp.initialize(model, optimizer, opt_level=WORKS[work], loss_scale=scale, verbosity=0)

    def casting() -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if side == "amp" else torch.autocast(device, torch.bfloat16)

    def infer() -> None:
        with torch.no_grad(), casting():
            model(tokens)

    def train() -> None:
        optimizer.zero_grad()
        with casting():
            loss = model(tokens, labels=tokens).loss
        if side == "amp":
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return infer if work == "inference" else train


def serve(side: str, device: str, requests: Connection) -> None:
    import torch

    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False
    # Backward runs in another thread on a GPU, and there the wall clock shows the same thing.
    clock = time.thread_time if device == "cpu" else time.perf_counter
    case, step = None, None
    while wanted := requests.recv():
        if wanted != case:
            case, step = wanted, make_step(side, *wanted, device)
        times = []
        for _ in range(CALLS_IN_A_TURN):
            start = clock()
            step()
            times.append(clock() - start)
        requests.send(min(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=30)
    options = parser.parse_args()
    context, sides = multiprocessing.get_context("spawn"), {}
    for side in ("amp", "autocast"):
        sides[side], theirs = context.Pipe()
        context.Process(target=serve, args=(side, options.device, theirs), daemon=True).start()
        theirs.close()

    def take_turn(side: str, case: tuple[str, str]) -> float:
        sides[side].send(case)
        return sides[side].recv()

    print("| Model | Work | amp, ms | autocast, ms | Speed of amp |\n|---|---|---|---|---|")
    for case in ((name, work) for name in ("BERT", "Llama") for work in WORKS):
        turns = [[take_turn(side, case) for side in sides] for _ in range(options.turns)]
        ours, peer = map(min, zip(*turns, strict=True))
        print(
            f"| {' | '.join(case)} | {ours * 1e3:.2f} | {peer * 1e3:.2f} | {peer / ours:.2f}x |", flush=True
        )
    for pipe in sides.values():
        pipe.send(None)


if __name__ == "__main__":
    main()
