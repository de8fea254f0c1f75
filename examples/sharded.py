"""Trains with FSDP2, saves a distributed checkpoint, resumes from it and exports the model.

    torchrun --standalone --nproc-per-node 2 examples/sharded.py --checkpoint checkpoint --onnx model.onnx

It uses NCCL and one GPU for each process if there are enough of them, and otherwise gloo on the CPU.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from apex import amp
from apex.optimizers import FusedAdam


def network() -> nn.Sequential:
    torch.manual_seed(0)  # FSDP2 takes each shard from the rank that holds it, so all must start alike
    hidden = (nn.Sequential(nn.Linear(width, 64), nn.LayerNorm(64), nn.ReLU()) for width in (4, 64))
    return nn.Sequential(*hidden, nn.Linear(64, 2))


def batch(size: int, seed: int) -> tuple[Tensor, Tensor]:
    """Points, labelled by whether their first two coordinates have the same sign."""
    points = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return points, (points[:, 0] * points[:, 1] > 0).long()


def set_up(mesh: DeviceMesh, opt_level: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    """In this order: shard, make the optimizer, initialize."""
    model = network()
    for module in (model[0], model[1], model):
        fully_shard(module, mesh=mesh)
    return amp.initialize(model, FusedAdam(model.parameters(), lr=0.01), opt_level=opt_level, verbosity=0)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> float:
    for step in steps:
        points, labels = batch(64, seed=step * dist.get_world_size() + dist.get_rank())
        logits = model(points)  # FSDP2 moves the input to its device
        loss = F.cross_entropy(logits, labels.to(logits.device))
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
    return loss.item()


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "amp": amp.state_dict()}


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, folder: str) -> None:
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    amp.load_state_dict(state["amp"])


def export(weights: dict[str, Any], path: str) -> None:
    """From a model that is not sharded, so that one rank can do it alone."""
    model = network().eval()
    model.load_state_dict(weights)
    points, labels = batch(1000, seed=-1)
    print(f"accuracy: {(model(points).argmax(1) == labels).float().mean():.3f}")
    print(amp.export_onnx(model, (points,), path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--steps", type=int, default=50, help="before the checkpoint, and after it")
    parser.add_argument("--checkpoint", default="checkpoint", help="a folder that all ranks can reach")
    parser.add_argument("--onnx", default="model.onnx", help="where rank 0 writes the trained model")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = init_device_mesh("cuda" if has_gpus else "cpu", (dist.get_world_size(),))

    model, optimizer = set_up(mesh, args.opt_level)
    first_loss = train(model, optimizer, range(args.steps))
    dcp.save(state_of(model, optimizer), checkpoint_id=args.checkpoint)

    model, optimizer = set_up(mesh, args.opt_level)  # as a new process would
    resume(model, optimizer, args.checkpoint)
    last_loss = train(model, optimizer, range(args.steps, 2 * args.steps))

    # Every rank takes part in the gathering, and rank 0 gets the float32 weights.
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        print(f"loss: {first_loss:.3f} at the checkpoint, {last_loss:.3f} at the end")
        export(weights, args.onnx)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
