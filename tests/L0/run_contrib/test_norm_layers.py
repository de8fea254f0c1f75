"""The layers that Megatron and NeMo import: their signatures, their values, and their traces."""

import inspect

import pytest
import torch
from L0.run_fused_layer_norm.exact import assert_rounded, randomized
from L0.run_fused_layer_norm.test_tracers import TRACERS
from L0.run_kernels.backends import DTYPES
from torch import nn

import scaled_masked_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda
from apex.contrib.group_norm import GroupNorm
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import fused_layer_norm

FUNCTIONS = [
    getattr(fused_layer_norm, name) for name in fused_layer_norm.__all__ if name.endswith("Function")
]


def standardized(x, groups, eps):
    rows = x.double().reshape(len(x), groups, -1)
    return ((rows - rows.mean(2, True)) / (rows.var(2, correction=0, keepdim=True) + eps).sqrt()).view(
        x.shape
    )


@pytest.mark.parametrize("function", [*FUNCTIONS, FastLayerNormFN])
def test_forward_names_ctx_and_then_the_arguments_of_apply(function):
    names = inspect.getfullargspec(function.forward).args
    assert names == ["ctx", *inspect.signature(function.apply).parameters]
    assert names[-1] == "memory_efficient"


@pytest.mark.parametrize("input_dtype", DTYPES)
@pytest.mark.parametrize("weight_dtype", DTYPES)
def test_fast_layer_norm_gives_the_weights_dtype(device, input_dtype, weight_dtype):
    norm = randomized(FastLayerNorm(24, eps=0.1), device, weight_dtype)
    x = torch.randn(5, 24, device=device, dtype=input_dtype)
    outputs = [norm(x), FastLayerNormFN.apply(x, norm.weight, norm.bias, norm.epsilon, True)]
    assert [y.dtype for y in outputs] == [weight_dtype] * 2
    assert_rounded(outputs, [standardized(x, 1, 0.1) * norm.weight + norm.bias] * 2)
    with torch.autocast(device, torch.bfloat16):
        assert norm(x).dtype == (torch.bfloat16 if device == "cuda" else weight_dtype)


def test_fast_layer_norm_lets_a_subclass_initialize_it():
    class Centered(FastLayerNorm):
        def reset_parameters(self):
            nn.init.constant_(self.weight, 7)

    assert Centered(2).weight.tolist() == [7, 7]
    assert [p.tolist() for p in FastLayerNorm(2).parameters()] == [[1, 1], [0, 0]]


@pytest.mark.parametrize("act", [None, "", "SiLU", "swish"])
@pytest.mark.parametrize(("input_dtype", "weight_dtype"), zip(DTYPES, DTYPES[1:] + DTYPES[:1], strict=True))
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_group_norm(device, act, input_dtype, weight_dtype, layout):
    norm = GroupNorm(2, 6, act=act, device=device, dtype=weight_dtype)
    norm.load_state_dict(randomized(nn.GroupNorm(2, 6), device).state_dict())
    x = torch.randn(3, 6, 4, 5, device=device).to(input_dtype, memory_format=layout)
    y, expected = norm(x), standardized(x, 2, 1e-5) * norm.weight.view(6, 1, 1) + norm.bias.view(6, 1, 1)
    assert (y.dtype, y.stride()) == (x.dtype, x.stride())
    assert_rounded([y], [expected * expected.sigmoid() if act else expected])


def test_group_norm_refuses_another_activation():
    with pytest.raises(ValueError, match="silu"):
        GroupNorm(2, 6, act="relu")


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [FastLayerNorm(5), GroupNorm(2, 4, act="silu"), GroupNorm(2, 4, affine=False)]
        )

    def forward(self, x):
        return [layer(x) for layer in self.layers]


class Loss(nn.Module):
    def forward(self, x):
        logits = x.flatten(0, 2)
        return [SoftmaxCrossEntropyLoss.apply(logits, logits.argmin(1), 0.1)]


class Softmaxes(nn.Module):
    def forward(self, x):
        masked, causal = scaled_masked_softmax_cuda, scaled_upper_triang_masked_softmax_cuda
        y, z = masked.forward(x, x[:, :1] > 0, 0.5), causal.forward(x[0], 0.5)
        return [y, masked.backward(x, y, 0.5), z, causal.backward(x[1], z, 0.5)]


# TorchScript cannot call a class's `apply`, and Megatron's modules run inside its own autograd.Functions.
CASES = [(Norms, tracer) for tracer in TRACERS]
CASES += [(Loss, tracer) for tracer in TRACERS if tracer != "script"]
CASES += [(Softmaxes, tracer) for tracer in TRACERS if tracer not in ("script", "fx")]


@pytest.mark.parametrize(("kind", "tracer"), CASES)
def test_tracers_see_standard_ops(kind, tracer):
    model, (example, x) = randomized(kind(), "cpu"), torch.randn(2, 2, 4, 5, 5)
    graph = TRACERS[tracer](model, example)
    assert "apex_cpu" not in str(getattr(graph, "inlined_graph", getattr(graph, "graph", "")))
    torch.testing.assert_close(graph(x), model(x))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_file_needs_nothing_of_ours(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Everything(Norms):
        def forward(self, x):
            return [*super().forward(x), *Softmaxes.forward(self, x), *Loss.forward(self, x)]

    model, (example, x) = Everything().eval(), torch.randn(2, 2, 4, 5, 5)
    torch.onnx.export(model, (example,), path := tmp_path / "all.onnx", input_names=["x"], dynamo=dynamo)
    outputs = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close([torch.from_numpy(y) for y in outputs], model(x))
