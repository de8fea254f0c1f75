"""fused_weight_gradient_mlp_cuda against the sum of outer products in float64."""

import contextlib

import gpu
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from apex import amp
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32

HALVES = [torch.float16, torch.bfloat16]


def expected(x, dy, before):
    return before.double() + (dy.double()[..., :, None] * x.double()[..., None, :]).reshape(-1, 3, 5).sum(0)


def operands(dtype, device, leading=(4, 2)):
    return (torch.randn(*leading, width, device=device).to(dtype).requires_grad_() for width in (5, 3))


@pytest.mark.parametrize("leading", [(), (0,), (7,), (4, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_a_view_of_a_bucket_gains_the_unrounded_product(device, dtype, leading):
    x, dy = operands(dtype, device, leading)
    bucket = torch.randn(17, device=device)
    wanted = bucket.double()
    wanted[1:16] = expected(x, dy, bucket[1:16].view(3, 5)).flatten()
    assert wgrad_gemm_accum_fp32(x, dy, bucket[1:16].view(3, 5)) is None
    torch.testing.assert_close(bucket, wanted.float())
    assert not bucket.requires_grad


@pytest.mark.parametrize("dtype", HALVES)
def test_in_16_bits(device, dtype):
    x, dy = operands(dtype, device)
    total = torch.randn(3, 5, device=device).to(dtype)
    wanted = expected(x, dy, total).to(dtype)
    wgrad_gemm_accum_fp16(x, dy, total)
    torch.testing.assert_close(total, wanted)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("caster", ["autocast", "O1"])
def test_mixed_precision_rounds_nothing(device, caster, dtype):
    (x, dy), total = operands(dtype, device), torch.randn(3, 5, device=device)
    wanted = expected(x, dy, total).float()
    if caster == "O1":
        amp.initialize(torch.nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    with torch.autocast(device) if caster == "autocast" else contextlib.nullcontext():
        wgrad_gemm_accum_fp32(x, dy, total)
    torch.testing.assert_close(total, wanted)


@pytest.mark.cuda
def test_a_gpu_makes_no_float32_copy_of_the_operands():
    (x, dy), total = operands(torch.float16, "cuda", (4096,)), torch.zeros(3, 5, device="cuda")
    wgrad_gemm_accum_fp32(x, dy, total)
    with gpu.measure() as cost:
        wgrad_gemm_accum_fp32(x, dy, total)
    assert (cost.peak_bytes, cost.host_syncs) == (0, 0)


@pytest.mark.parametrize("tracer", ["make_fx", "dynamo"])
def test_under_a_tracer(device, tracer):
    total = torch.randn(3, 5, device=device)
    if tracer == "make_fx":
        traced = make_fx(wgrad_gemm_accum_fp32)(*operands(torch.float16, device), total.clone())
    else:
        traced = torch.compile(wgrad_gemm_accum_fp32, backend="aot_eager", fullgraph=True)
    x, dy = operands(torch.float16, device)
    wanted = expected(x, dy, total).float()
    traced(x, dy, total)
    torch.testing.assert_close(total, wanted)


def test_refusals():
    x, dy = operands(torch.float16, "cpu")
    for function, total, message in (
        (wgrad_gemm_accum_fp32, torch.zeros(3, 5).half(), "Use wgrad_gemm_accum_fp16"),
        (wgrad_gemm_accum_fp16, torch.zeros(3, 5).bfloat16(), "all bfloat16"),
        (wgrad_gemm_accum_fp32, torch.zeros(5, 3), r"d_weight \[out, in\]"),
    ):
        with pytest.raises(RuntimeError, match=message):
            function(x, dy, total)
