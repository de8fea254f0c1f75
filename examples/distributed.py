"""Mixed precision on several processes, with an ONNX export from rank 0.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py --opt-level O2 --onnx model.onnx

It uses NCCL and one GPU for each process if there are enough of them, and otherwise gloo on the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from apex import amp
from apex.optimizers import FusedSGD
from apex.parallel import DistributedDataParallel, convert_syncbn_model


def batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Points, labelled by whether their first two coordinates have the same sign."""
    points = torch.randn(size, 4, device=device)
    return points, (points[:, 0] * points[:, 1] > 0).long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--onnx", help="where rank 0 writes the trained model")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())  # each rank draws its own data; the weights come from rank 0

    # In this order: convert, move, make the optimizer, initialize, wrap.
    model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 2))
    model = convert_syncbn_model(model).to(device)
    optimizer = FusedSGD(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level)
    ddp = DistributedDataParallel(model)

    for _ in range(args.steps):
        points, labels = batch(64, device)
        optimizer.zero_grad()
        with amp.scale_loss(F.cross_entropy(ddp(points), labels), optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    if dist.get_rank() == 0:
        points, labels = batch(1000, device)
        with torch.no_grad():
            print(f"accuracy: {(model.eval()(points).argmax(1) == labels).float().mean():.3f}")
        if args.onnx:
            print(amp.export_onnx(model, (points,), args.onnx))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
