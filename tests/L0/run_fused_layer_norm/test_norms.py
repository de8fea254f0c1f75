import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.run_fused_layer_norm.exact import (
    assert_rounded,
    each_kind,
    randomized,
    results,
    torchs_norm,
    torchs_results,
)
from L0.run_kernels.backends import DTYPES, LAYOUTS, each_backend, laid_out  # noqa: F401

import fused_layer_norm_cuda
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization import fused_layer_norm as functions

dtypes = st.sampled_from([*DTYPES, torch.float64])


def eighths(*shape, device):
    return (torch.randn(shape, device=device) * 8).round() / 8  # exact in every dtype


@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm])
@settings(max_examples=40)
@given(
    batch=st.sampled_from([(), (0,), (3,), (2, 5), (600,)]),
    shape=st.sampled_from([(7,), (32,), (3, 15), (257,)]),
    input_dtype=dtypes,
    weight_dtype=dtypes,
    layout=st.sampled_from(LAYOUTS),
)
def test_any_shape_layout_and_pairing(device, kind, batch, shape, input_dtype, weight_dtype, layout):
    torch.manual_seed(0)
    norm = randomized(kind(shape), device, weight_dtype)
    x = laid_out(torch.randn(*batch, *shape, device=device).to(input_dtype), layout)
    dy = laid_out(eighths(*x.shape, device=device), layout)
    actual = results(norm, x, dy)
    follows_weight = "Mixed" in kind.__name__ or (kind is FusedRMSNorm and weight_dtype.itemsize == 2)
    assert actual[0].dtype == (weight_dtype if follows_weight else input_dtype)
    if "NativeLayerNorm" in actual[0].grad_fn.name() and input_dtype == weight_dtype:
        # No kernel ran, so these are torch's own numbers, which in 16 bits are coarser.
        torch.testing.assert_close(actual, torchs_results(norm, x, dy, input_dtype))
    else:
        assert_rounded(actual, torchs_results(norm, x, dy))


@each_kind
@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize(
    ("shape", "offset", "spread", "weight", "bias"),
    [
        ((16, 768), 1e4, 1, 1, 0),
        ((16, 768), 0, 1e-6, 1, 0),
        ((16, 768), 3, 0, 1, 0),
        ((16, 768), 0, 1e15, 1, 0),
        ((16, 768), 0, 1, 0, 1),
        ((16, 768), 0, 1, 1e-6, 10),
        ((2, 300_001), 5, 1, 1, 0),
        ((40_000, 8), 0, 1, 1, 0),
    ],
)
def test_as_accurate_as_torch(device, kind, memory_efficient, shape, offset, spread, weight, bias):
    norm = randomized(kind(shape[1], memory_efficient=memory_efficient), device)
    norm.weight.data[::2] *= weight
    if kind is FusedLayerNorm:
        norm.bias.data += bias
    x, dy = offset + spread * torch.randn(shape, device=device), torch.randn(shape, device=device)
    everyones = results(norm, x, dy), torchs_results(norm, x, dy, torch.float32), torchs_results(norm, x, dy)
    for ours, torchs, truth in zip(*everyones, strict=True):
        assert (ours - truth).norm() <= 2 * (torchs - truth).norm() + 1e-6 * truth.norm()


@each_kind
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_memory_efficient_keeps_the_output_in_place_of_the_input(device, kind, affine, dtype):
    norm = randomized(kind(96, elementwise_affine=affine, memory_efficient=True), device, dtype)
    x, dy, saved = torch.randn(9, 96, device=device, dtype=dtype), eighths(9, 96, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        actual = results(norm, x, dy)
    assert_rounded(actual, torchs_results(norm, x, dy), steps=3)
    if "Fused" in actual[0].grad_fn.name():
        assert actual[0].data_ptr() in saved and x.data_ptr() not in saved


@each_kind
def test_a_bad_row_spoils_only_itself(device, kind):
    x = torch.randn(3, 40, device=device)
    x[1, 7] = torch.nan
    assert kind(40).to(device)(x).isnan().all(dim=1).tolist() == [False, True, False]


@each_kind
def test_higher_and_batched_derivatives(device, kind):
    norm, x = randomized(kind(6), device), torch.randn(3, 6, device=device, requires_grad=True)

    def derivatives(function):
        [slope] = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, x.detach().cos())
            tangent = torch.autograd.forward_ad.unpack_dual(function(dual)).tangent
        return [
            *torch.autograd.grad(slope.square().sum(), [x, *norm.parameters()]),
            tangent,
            torch.autograd.functional.jacobian(function, x, vectorize=True),
            torch.func.vmap(torch.func.grad(lambda row: function(row).sin().sum()))(x),
        ]

    expected = derivatives(lambda x: torchs_norm(norm, x, *norm.parameters()))
    torch.testing.assert_close(derivatives(norm), expected, rtol=1e-4, atol=1e-4)


@each_kind
def test_frozen_parameters_frozen_input_and_in_place_successors(device, kind):
    norm, x, dy = (
        randomized(kind(8), device),
        torch.randn(4, 8, device=device),
        torch.randn(4, 8, device=device),
    )
    y, dx, dweight, *_ = torchs_results(norm, x, dy)
    norm(x).mul_(1).backward(dy)
    norm.requires_grad_(False)
    norm(x.requires_grad_()).backward(dy)
    with torch.inference_mode():
        assert_rounded([norm(x), x.grad, norm.weight.grad], [y, dx, dweight])


@each_kind
def test_bad_input(device, kind):
    norm = kind(8).to(device)
    for x, message in [
        (torch.ones(8, 4, device=device), "must end in"),
        (torch.ones(2, 8, device=device, dtype=torch.int64), "floating"),
        (torch.ones(2, 8, device="meta"), "one device"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            norm(x)
    with pytest.raises(RuntimeError, match="weight's shape"):
        functions.fused_rms_norm_affine(torch.ones(2, 4, device=device), norm.weight, (4,))


def test_mixed_norms_need_a_weight():
    with (
        pytest.warns(UserWarning, match="elementwise_affine"),
        pytest.raises(RuntimeError, match="FusedRMSNorm"),
    ):
        MixedFusedRMSNorm(4, elementwise_affine=False)


@pytest.mark.parametrize(
    ("kind", "name", "stem"),
    [(FusedLayerNorm, "layer", "FusedLayerNorm"), (FusedRMSNorm, "rms", "FusedRMSNorm")],
)
def test_functions(device, kind, name, stem):
    norm, x = randomized(kind(8, eps=1e-6), device), torch.randn(4, 8, device=device).half()
    parameters = list(norm.parameters())
    bare, affine = (
        torchs_norm(norm, x.double()),
        torchs_norm(norm, x.double(), *(p.double() for p in parameters)),
    )
    for function, class_name, arguments, expected, dtype in [
        (f"fused_{name}_norm", "Function", [], bare, torch.half),
        (f"fused_{name}_norm_affine", "AffineFunction", parameters, affine, torch.half),
        (
            f"mixed_dtype_fused_{name}_norm_affine",
            "AffineMixedDtypesFunction",
            parameters,
            affine,
            torch.float32,
        ),
    ]:
        outputs = [
            getattr(functions, function)(x, *arguments, (8,)),
            getattr(functions, stem + class_name).apply(x, *arguments, (8,), 1e-6, False),
        ]
        assert [y.dtype for y in outputs] == [dtype, dtype]
        assert_rounded(outputs, [expected, expected])


@pytest.mark.parametrize(("kind", "prefix"), [(FusedLayerNorm, ""), (FusedRMSNorm, "rms_")])
@pytest.mark.parametrize("suffix", ["", "_affine"])
@pytest.mark.parametrize("from_output", [False, True])
def test_extension_module(device, kind, prefix, suffix, from_output):
    norm = randomized(kind(24, elementwise_affine=bool(suffix)), device)
    x, dy = torch.randn(2, 2, 3, 24, device=device)
    forward, backward = (
        getattr(fused_layer_norm_cuda, prefix + name + suffix) for name in ("forward", "backward")
    )
    arguments = (24,), *norm.parameters(), norm.eps
    y, *statistics = forward(x, *arguments)
    grads = backward(dy, *statistics, y if from_output else x, *arguments, from_output)
    assert_rounded([y, *(grads if suffix else [grads])], torchs_results(norm, x, dy))
    variance = x.var(-1, correction=0) if kind is FusedLayerNorm else x.square().mean(-1)
    torch.testing.assert_close(statistics[-1], (variance + norm.eps).rsqrt().flatten())
    with pytest.raises(RuntimeError, match="must each hold 6"):
        backward(dy, *(vector[:2] for vector in statistics), x, *arguments, False)


@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm])
def test_a_gradient_of_zeros_that_has_no_memory(device, kind):
    norm, x = kind(4, device=device), torch.randn(3, 4, device=device, requires_grad=True)
    norm(x).sgn().sum().backward()
    assert not any(tensor.grad.any() for tensor in (x, *norm.parameters()))
