"""FusedRMSNorm and FusedLayerNorm against torch.nn's, forward and backward on 4096 x 1024 and on 4 x 64."""

import functools
import timeit

import torch
from bandwidth import Contest, Layer, both_passes, layer_contest, parse_options, report
from timing import median_seconds
from torch import nn

from apex.normalization import FusedLayerNorm, FusedRMSNorm

ROWS, COLUMNS = 4096, 1024
KINDS = {FusedRMSNorm: nn.RMSNorm, FusedLayerNorm: nn.LayerNorm}
CALLS = 200


def operands(kind: type[nn.Module], x: torch.Tensor) -> Layer:
    norm = kind(x.shape[1], eps=1e-5).to(x.device, x.dtype)
    return norm, [x.requires_grad_(), *norm.parameters()], torch.randn_like(x)


def contest(kind: type[nn.Module], dtype: torch.dtype, device: str, multiple: float) -> Contest:
    x = torch.randn(int(ROWS * multiple), COLUMNS, dtype=dtype, device=device)
    # It reads x and writes y, then reads x and dy and writes dx.
    return layer_contest(operands(kind, x), operands(KINDS[kind], x), 5 * x.nbytes)


def print_cost_of_a_call(device: str, rounds: int) -> None:
    print("\n| 4 x 64 | eager, µs | apex, µs | eager / apex |\n" + "|---" * 4 + "|")
    for kind, peer in KINDS.items():
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(4, 64, dtype=dtype, device=device)
            loops = {
                name: functools.partial(timeit.timeit, both_passes(*operands(norm, x)), number=CALLS)
                for name, norm in (("peer", peer), ("ours", kind))
            }
            theirs, ours = (
                s / CALLS * 1e6 for s in median_seconds(loops, rounds=rounds, device=device).values()
            )
            print(f"| {case_name(peer, dtype)} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} |")


def case_name(peer: type[nn.Module], dtype: torch.dtype) -> str:
    return f"{peer.__name__}, {str(dtype).removeprefix('torch.')}"


if __name__ == "__main__":
    options = parse_options(__doc__)
    contests = {
        case_name(peer, dtype): functools.partial(contest, kind, dtype, options.device)
        for kind, peer in KINDS.items()
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    }
    report(contests, options)
    if options.only in "4 x 64" and not options.plot:
        print_cost_of_a_call(options.device, options.rounds)
