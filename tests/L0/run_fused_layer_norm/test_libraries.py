"""Libraries switch to these norms as soon as apex imports, so they must not notice."""

import pytest
import torch
from L0.run_fused_layer_norm.exact import assert_rounded, each_kind, randomized, results, torchs_results
from L0.run_kernels.backends import DTYPES

from apex import amp
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.normalization.fused_layer_norm import manual_rms_norm


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("weight_dtype", DTYPES)
@pytest.mark.parametrize("wide_stream", [False, True])
def test_stands_in_for_t5s_norm(device, autocast, weight_dtype, wide_stream):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    theirs = randomized(t5.T5LayerNorm(32, eps=1e-6), device, weight_dtype)
    ours = FusedRMSNorm(32, eps=1e-6).to(device, weight_dtype)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(5, 32, device=device)
    x = x * 1e5 if wide_stream else x.to(weight_dtype)  # T5's float32 residuals pass float16's largest value
    with torch.autocast(device, torch.float16, enabled=autocast):
        torch.testing.assert_close(ours(x), theirs(x))
        torch.testing.assert_close(manual_rms_norm(x, (32,), ours.weight, 1e-6), theirs(x))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("name", ["fast_layer_norm", "fast_rms_norm"])
def test_timms_fast_norms_do_not_change(device, monkeypatch, autocast, affine, name):
    fast_norm = pytest.importorskip("timm.layers.fast_norm")
    assert fast_norm.has_apex and fast_norm.has_apex_rmsnorm
    x, weight = torch.randn(2, 5, 16, device=device), torch.randn(16, device=device) if affine else None
    with torch.autocast(device, enabled=autocast):
        ours = getattr(fast_norm, name)(x, (16,), weight)
        monkeypatch.setattr(fast_norm, "has_apex", False)
        monkeypatch.setattr(fast_norm, "has_apex_rmsnorm", False)
        torch.testing.assert_close(ours, getattr(fast_norm, name)(x, (16,), weight))


@pytest.mark.parametrize(("rows", "node"), [(4, "NativeLayerNorm"), (600, "FusedNorm")])
def test_small_inputs_take_torchs_kernel_with_the_same_values_and_errors(rows, node):
    norm, (x, dy) = randomized(FusedLayerNorm(64), "cpu"), torch.randn(2, rows, 64)
    actual = results(norm, x, dy)
    assert node in actual[0].grad_fn.name()
    assert_rounded(actual, torchs_results(norm, x, dy))
    with pytest.raises(RuntimeError, match="must end in"):
        norm(x.view(-1, 32))


@each_kind
@pytest.mark.parametrize("columns", [1040, 1044])
def test_outputs_large_enough_to_bypass_the_cache(kind, columns):
    norm, (x, dy) = randomized(kind(columns), "cpu"), torch.randn(2, 3100, columns)
    assert_rounded(results(norm, x, dy), torchs_results(norm, x, dy))


@each_kind
@pytest.mark.parametrize("dtype", DTYPES)
def test_under_o1_eager_and_traced_agree(device, kind, dtype):
    norm = randomized(kind(16), device)
    x, dy = torch.randn(2, 5, 16, device=device).to(dtype)
    exact = torchs_results(norm, x, dy)
    amp.initialize(norm, opt_level="O1", verbosity=0)
    for module in (norm, torch.jit.trace(norm, dy)):
        actual = results(module, x, dy)
        assert actual[0].dtype == dtype
        assert_rounded(actual, exact)
