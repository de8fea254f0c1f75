"""Megatron-Core, unedited: a tiny GPT under its own DDP, optimizer wrapper and clipping."""

import contextlib
import pkgutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from clients.without_apex import without_apex

pytestmark = pytest.mark.cuda

LENGTH, WORDS = 32, 64
FUSIONS = ["gradient_accumulation_fusion", "masked_softmax_fusion", "persist_layer_norm"]
NORM = "apex.normalization.fused_layer_norm.FusedLayerNormAffineFunction.apply"
WEIGHT_GRADIENT = "fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_"
CAUSAL_SOFTMAX = "scaled_upper_triang_masked_softmax_cuda.backward"
# name: (options, what Megatron must call of ours)
SETTINGS = {
    "adam": ({}, [NORM, "apex.optimizers.FusedAdam.step"]),
    "sgd": ({"optimizer": "sgd"}, ["apex.optimizers.FusedSGD.step"]),
    "fused fp32": ({"fused": True}, [WEIGHT_GRADIENT + "fp32"]),
    "fused bf16": (
        {"fused": True, "dtype": torch.bfloat16, "width": 1024},  # the least for the persistent norm
        [
            WEIGHT_GRADIENT + "fp32",
            CAUSAL_SOFTMAX,
            "apex.contrib.layer_norm.layer_norm.FastLayerNormFN.apply",
        ],
    ),
    "fused fp16": (
        {"fused": True, "dtype": torch.float16, "mask": "padding", "fp32_gradients": False},
        [WEIGHT_GRADIENT + "fp16", "scaled_masked_softmax_cuda.backward"],
    ),
    "sharded optimizer": ({"fused": True, "dtype": torch.bfloat16, "sharded": True}, [NORM, CAUSAL_SOFTMAX]),
}


@contextlib.contextmanager
def one_rank():
    from megatron.core import parallel_state

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    try:
        with torch.compiler.set_stance("force_eager"):  # Megatron compiles its activations, with Triton
            yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def build(
    fused=False,
    dtype=torch.float32,
    width=32,
    mask="causal",
    fp32_gradients=True,
    sharded=False,
    optimizer="adam",
):
    from megatron.core import distributed, tensor_parallel, transformer
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    tensor_parallel.model_parallel_cuda_manual_seed(0)
    precision = {"params_dtype": dtype, "fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}
    sizes = {"num_layers": 1, "hidden_size": width, "ffn_hidden_size": 32, "num_attention_heads": 4}
    settings = {"kv_channels": 8, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    config = transformer.TransformerConfig(**sizes, **settings, **precision, **dict.fromkeys(FUSIONS, fused))
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    spec.submodules.self_attention.params["attn_mask_type"] = transformer.enums.AttnMaskType[mask]
    model = GPTModel(config, spec, WORDS, LENGTH).cuda()
    if dtype != torch.float32:
        model = transformer.module.Float16Module(config, model)
    buckets = distributed.DistributedDataParallelConfig(fp32_gradients, use_distributed_optimizer=sharded)
    model = distributed.DistributedDataParallel(config, buckets, model)
    stepping = {"optimizer": optimizer, "lr": 1e-3, "clip_grad": 0.5, "initial_loss_scale": 1024}
    stepping = OptimizerConfig(use_distributed_optimizer=sharded, **stepping, **precision)
    return model, get_megatron_optimizer(stepping, [model])


def train(**options):
    """The first step's gradients, and each step's loss and gradient norm."""
    torch.manual_seed(0)
    model, optimizer = build(**options)
    tokens = torch.randint(WORDS, (2, LENGTH + 1)).cuda()
    positions = torch.arange(LENGTH).expand(2, -1).cuda()
    hidden = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
    gradients, history = {}, []
    for _ in range(3):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        for _ in range(2):
            loss = model(tokens[:, :-1], positions, hidden, labels=tokens[:, 1:]).mean()
            optimizer.scale_loss(loss / 2).backward()
        model.finish_grad_sync()
        gradients = gradients or {name: p.main_grad.double() for name, p in model.named_parameters()}
        stepped, norm, _ = optimizer.step()
        assert stepped and norm > 0.5, "the step is clipped"
        history.append([loss.item(), float(norm)])
    return gradients, torch.tensor(history)


def train_each_unfused():
    with one_rank():
        return {name: train(**options | {"fused": False}) for name, (options, _) in SETTINGS.items()}


@pytest.fixture(scope="module")
def expected():
    return without_apex(train_each_unfused)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_gpt_trains_as_it_does_without_apex(name, expected):
    options, routes = SETTINGS[name]
    with one_rank(), contextlib.ExitStack() as stack:
        called = [stack.enter_context(spy(route)) for route in routes]
        gradients, history = train(**options)
    assert [route for route, calls in zip(routes, called, strict=True) if not calls] == []
    dtype = options.get("dtype", torch.float32)
    tolerance = (32 if dtype == torch.float32 else 2) * torch.finfo(dtype).eps
    assert gradients.keys() == expected[name][0].keys()
    for key, wanted in expected[name][0].items():
        assert (gradients[key] - wanted).norm() <= tolerance * wanted.norm(), key
    torch.testing.assert_close(history, expected[name][1], rtol=tolerance, atol=0)
    assert history[-1, 0] < history[0, 0]


@contextlib.contextmanager
def spy(target):
    original, calls = pkgutil.resolve_name(target), []

    def noted(*args, **kwargs):
        calls.append(target)
        return original(*args, **kwargs)

    with mock.patch(target, noted):
        yield calls
