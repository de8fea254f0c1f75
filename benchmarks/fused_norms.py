"""FusedRMSNorm and FusedLayerNorm against torch.nn's, forward and backward on 4096 x 1024."""

import functools

import torch
from bandwidth import Contest, parse_device, print_table
from torch import nn

from apex.normalization import FusedLayerNorm, FusedRMSNorm

ROWS, COLUMNS = 4096, 1024


def contest(
    ours: type[nn.Module], peer: type[nn.Module], dtype: torch.dtype, device: str, multiple: int
) -> Contest:
    x = torch.randn(ROWS * multiple, COLUMNS, dtype=dtype, device=device, requires_grad=True)
    dy = torch.randn_like(x)

    def both_passes(norm: nn.Module) -> None:
        torch.autograd.grad(norm(x), [x, *norm.parameters()], dy)

    runs = [
        functools.partial(both_passes, kind(COLUMNS, eps=1e-5).to(device, dtype)) for kind in (ours, peer)
    ]
    return Contest(runs[0], runs[1], 5 * x.nbytes)  # reads x, writes y; reads x and dy, writes dx


if __name__ == "__main__":
    device = parse_device(__doc__)
    print_table(
        {
            f"{peer.__name__}, {str(dtype).removeprefix('torch.')}": functools.partial(
                contest, ours, peer, dtype, device
            )
            for ours, peer in ((FusedRMSNorm, nn.RMSNorm), (FusedLayerNorm, nn.LayerNorm))
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
        },
        device,
    )
