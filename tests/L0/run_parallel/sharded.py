"""A problem with all that sharding trips over, each engine's way to train it, and the reference."""

import contextlib
import functools

import gpu
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from L0.run_parallel.training import backward, flat
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from apex import amp, optimizers, parallel

# Adam's kin get a large eps, or they would hide a gradient of the wrong size.
ADAM = {"lr": 0.03, "eps": 0.03, "weight_decay": 0.1}
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "AdamW": functools.partial(torch.optim.AdamW, **ADAM),
    "FusedAdam": functools.partial(optimizers.FusedAdam, **ADAM),
    "capturable": functools.partial(optimizers.FusedAdam, capturable=True, **ADAM),
    "FusedSGD": functools.partial(optimizers.FusedSGD, lr=0.1, momentum=0.9),
    "FusedAdagrad": functools.partial(optimizers.FusedAdagrad, **ADAM),
    "FusedLAMB": functools.partial(optimizers.FusedLAMB, max_grad_norm=0.1, use_nvlamb=True, **ADAM),
    "MixedLamb": functools.partial(optimizers.FusedMixedPrecisionLamb, max_grad_norm=0.1, **ADAM),
    "FusedNovoGrad": functools.partial(optimizers.FusedNovoGrad, **ADAM),
}
TORCHS_OWN = {"FusedAdam": "AdamW", "capturable": "AdamW", "FusedSGD": "SGD"}
TOLERANCES = {"O0": 1e-5, "O1": 4e-3, "O2": 4e-3, "O4": 3e-2, "O5": 3e-2}

each_optimizer = pytest.mark.parametrize("kind", list(OPTIMIZERS))
each_level = pytest.mark.parametrize("level", ["O1", "O2", "O4", "O5"])
each_fp16_level = pytest.mark.parametrize("level", ["O1", "O2"])


class Block(nn.Module):
    """On two ranks `up` has uneven shards, and `gate` an empty one."""

    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(8), nn.Linear(8, 1)
        self.up, self.down = nn.Linear(8, 7), nn.Linear(7, 8)
        nn.init.normal_(self.norm.bias, std=0.1)
        self.down.bias.requires_grad_(False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) * self.gate(x).sigmoid()


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.blocks = nn.Sequential(Block(), Block())
        self.embedding.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def loss_of(model, step, rank=None):
    tokens = torch.randint(11, (8,), generator=torch.Generator().manual_seed(step))
    tokens = tokens if rank is None else tokens.chunk(2)[rank]
    tokens = tokens.to(next(model.parameters()).device)
    logits = model(tokens).float()
    return F.cross_entropy(logits, ((3 * tokens + 1) % 11).to(logits.device))


def groups_of(model):
    params = list(model.parameters())
    vectors = [param for param in params if param.dim() == 1]
    return [{"params": [param for param in params if param.dim() > 1]}, {"params": vectors, "lr": 0.02}]


@functools.cache
def mesh_of(*shape, device="cpu"):
    names = ("outer", "inner")[-len(shape) :]
    backends = dict.fromkeys(names, "gloo") if gpu.SIMULATED else None  # older torch would ask for NCCL
    return init_device_mesh(device, shape, mesh_dim_names=names, backend_override=backends)


def fsdp2(model, mesh=None, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh or mesh_of(2), **options)
    return model


def fsdp2_in_part(model):
    fully_shard(model.blocks[0], mesh=mesh_of(2))
    return model


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def initialize(model, optimizer, level, **options):
    options = {"max_loss_scale": 1024.0, "verbosity": 0, **options}
    return amp.initialize(model, optimizer, opt_level=level, **options)


def build(engine, level, kind="SGD", seed=0, model=None, **options):
    """The model as the loop calls it, and its optimizer. The options are the engine's."""
    model, make = model or Model(seed), OPTIMIZERS.get(kind, kind)
    if engine == "FSDP2":
        fsdp2(model, **options)
    if engine.startswith("ZeRO"):
        optimizer = ZeroRedundancyOptimizer(groups_of(model), make.func, **make.keywords, **options)
    else:
        optimizer = make(groups_of(model))
    if level is not None:
        initialize(model, optimizer, level)
    if engine in ("ZeRO", "DDP"):
        model = DistributedDataParallel(model)
    return (parallel.DistributedDataParallel(model) if engine == "ZeRO, apex's DDP" else model), optimizer


@contextlib.contextmanager
def no_sync(model):
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with model.no_sync():
            yield


def train(model, optimizer, steps, rank=None, syncs=(True,), clip=None, with_amp=True, delay=False):
    """A pass for each of `syncs`. Returns the norms that `clip` found."""
    norms = []
    for step in steps:
        optimizer.zero_grad()
        for part, sync in enumerate(syncs):
            with contextlib.nullcontext() if sync else no_sync(model):
                loss = loss_of(model, 10 * step + part, rank) / len(syncs)
                backward(loss, optimizer, delay_unscale=delay and not sync) if with_amp else loss.backward()
        if clip is not None:
            norms.append(float(whole(clip(amp.master_params(optimizer), 0.1))))
        optimizer.step()
    return norms


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def weights(model, optimizer=None):
    """All of them in float32, masters where there are any."""
    saved = sorted(model.state_dict().items())
    if not isinstance(optimizer, ZeroRedundancyOptimizer):
        return flat(whole(tensor).cpu() for _, tensor in saved)
    held = {weight for group in optimizer.optim.param_groups for weight in group["params"]}
    named = model.state_dict(keep_vars=True)
    total = flat(t.cpu() * (named[name] in held) for name, t in saved)
    dist.all_reduce(total)
    return total


@functools.cache
def reference(kind="SGD", steps=3, passes=1, clipped=False):
    """Plain float32 on the joined batch: the weights, and the gradients' norms."""
    model, optimizer = build("none", None, TORCHS_OWN.get(kind, kind))
    clip = nn.utils.clip_grad_norm_ if clipped else None
    with amp.disable_casts():
        norms = train(model, optimizer, range(steps), None, [True] * passes, clip, with_amp=False)
    return weights(model), norms


def assert_learnt(actual, expected, level, start=None):
    start = weights(Model()) if start is None else start
    assert (error := (actual - expected).norm() / (expected - start).norm()) < TOLERANCES[level], error


def loss_scale():
    return amp.state_dict()["loss_scaler0"]["loss_scale"]
