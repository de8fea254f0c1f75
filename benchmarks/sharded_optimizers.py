"""The fused optimizers on DTensors, against torch's fused AdamW on the same ones.

Under torchrun the tensors are sharded over its processes, and rank 0 reports.
"""

import argparse
import os

import torch
import torch.distributed as dist
from bandwidth import peak_bytes
from timing import median_seconds
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from apex.optimizers import FusedAdam, FusedLAMB, FusedNovoGrad

CASES = {"40 of 64 x 64": (40, 64), "400 of 64 x 64": (400, 64), "40 of 1024 x 1024": (40, 1024)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu (default) or cuda")
    device = parser.parse_args().device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device == "cuda" else "gloo", **alone)  # type: ignore[arg-type]
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    lines = [
        f"torch {torch.__version__}, {device}, {mesh.size()} ranks, {torch.get_num_threads()} threads\n",
        "| Tensors | Optimizer | ms | Time / fused AdamW's | Peak MB |\n|---|---|---|---|---|",
    ]
    for case, (count, width) in CASES.items():
        params = [
            nn.Parameter(distribute_tensor(torch.rand(width, width), mesh, [Shard(0)])) for _ in range(count)
        ]
        for param in params:
            param.grad = param.detach() - 0.5
        steps = {"fused AdamW": torch.optim.AdamW(params, fused=True).step}
        for kind in (FusedAdam, FusedLAMB, FusedNovoGrad):
            steps[kind.__name__] = kind(params, weight_decay=0.01).step
        seconds = median_seconds(steps, device=device)
        for name, step in steps.items():
            ratio, megabytes = seconds[name] / seconds["fused AdamW"], peak_bytes(step, device) / 1e6
            lines.append(f"| {case} | {name} | {seconds[name] * 1e3:.2f} | {ratio:.2f} | {megabytes:.1f} |")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
