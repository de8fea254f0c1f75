"""Megatron's three softmax modules, against the formula in float64."""

import gpu
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.run_fused_layer_norm.exact import assert_rounded
from L0.run_kernels.backends import DTYPES, LAYOUTS, each_backend, laid_out  # noqa: F401

import scaled_masked_softmax_cuda as masked
import scaled_softmax_cuda as plain
import scaled_upper_triang_masked_softmax_cuda as causal


def exact(x, scale, hidden=None, fill=-10000):
    scores = x.double() * scale
    if hidden is not None:
        scores = torch.where(hidden, fill, scores)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    y = weights / weights.sum(-1, keepdim=True)
    return y if hidden is None else y * (~hidden).any(-1, keepdim=True)


def exact_gradient(dy, y, scale):
    dy, y = dy.double(), y.double()
    return scale * y * (dy - (dy * y).sum(-1, keepdim=True))


def assert_close(actual, expected, dtype):
    """Element by element, since most probabilities are tiny."""
    assert actual.dtype == dtype
    limits = torch.finfo(dtype)
    torch.testing.assert_close(
        actual.double(), expected, rtol=limits.eps / 2 + 1e-5, atol=limits.tiny, equal_nan=True
    )


def future(length, device):
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


@pytest.mark.parametrize("module", [plain, masked, causal], ids=["plain", "masked", "causal"])
@settings(max_examples=20)
@given(
    batch=st.integers(0, 2),
    keys=st.sampled_from([1, 7, 16, 33, 72, 131]),
    dtype=st.sampled_from([*DTYPES, torch.float64]),
    layout=st.sampled_from(LAYOUTS),
    scale=st.sampled_from([0.125, 3.0, -1.0, torch.tensor(0.7)]),
    shared_mask=st.booleans(),
)
def test_any_shape_dtype_and_layout(device, module, batch, keys, dtype, layout, scale, shared_mask):
    torch.manual_seed(0)
    shape = (batch, keys, keys) if module is causal else (batch, 3, 5, keys)
    x, dy = (laid_out(torch.randn(shape, device=device).to(dtype), layout) for _ in range(2))
    before = x.clone(), dy.clone()
    if module is masked:
        hidden = torch.rand(1 if shared_mask else batch, 1, 5, keys, device=device) < 0.4
        hidden[:, :, 2] = True
        y = masked.forward(x, laid_out(hidden if shared_mask else hidden.byte(), layout), scale)
        assert not y[:, :, 2].any()
        assert_close(y, exact(x, float(scale), hidden), dtype)
    else:
        y = module.forward(x.requires_grad_(), scale)
        assert not y.requires_grad
        hidden = future(keys, device) if module is causal else None
        assert_close(y, exact(x, float(scale), hidden, -torch.inf), dtype)
    dx = module.backward(dy, y, scale)
    assert dx.dtype == dtype
    assert_rounded([dx], [exact_gradient(dy, y, float(scale))])
    assert torch.equal(x, before[0]) and torch.equal(dy, before[1])


@pytest.mark.parametrize("keys", [6, 48, 20_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_scores(device, dtype, keys):
    x = torch.randn(1, 1, 7, keys, device=device, dtype=dtype)
    rows = x[0, 0]
    rows[0, :-1] = rows[1] = -torch.inf
    rows[2, 3], rows[3, 1] = torch.nan, torch.inf
    rows[4] *= 1e30
    rows[5] = -1e5  # below what a hidden key scores
    assert_close(plain.forward(x, 0.3), exact(x, 0.3), dtype)
    hidden = (torch.arange(keys, device=device) == 3).expand(1, 1, 7, keys)
    assert_close(masked.forward(x, hidden, 0.3), exact(x, 0.3, hidden), dtype)


def test_the_future_is_never_looked_at(device):
    x, dy = torch.randn(2, 2, 40, 40, device=device)
    hidden = future(40, device)
    y = causal.forward(x.masked_fill(hidden, torch.nan) - 1e5, 1.0)
    assert_close(y, exact(x - 1e5, 1.0, hidden, -torch.inf), torch.float32)
    assert_rounded([causal.backward(dy.masked_fill(hidden, torch.inf), y, 1.0)], [exact_gradient(dy, y, 1.0)])


def test_bad_input(device):
    x, mask = torch.ones(2, 3, 4, 5, device=device), torch.ones(2, 1, 4, 5, dtype=torch.bool, device=device)
    for call, message in [
        (lambda: plain.forward(x[0], 1.0), "must have shape"),
        (lambda: causal.forward(x[0], 1.0), "length, length"),
        (lambda: plain.forward(x.long(), 1.0), "floating"),
        (lambda: masked.forward(x, mask[..., :4], 1.0), "2 or 1, 1, 4, 5"),
        (lambda: masked.forward(x, mask.repeat(2, 1, 1, 1), 1.0), "2 or 1, 1, 4, 5"),
        (lambda: masked.forward(x, mask.float(), 1.0), "bool or uint8"),
        (lambda: masked.forward(x, mask.to("meta"), 1.0), "one device"),
        (lambda: masked.backward(x, x[:1], 1.0), "but the output"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    assert masked.get_batch_per_block(4, 5, 2, 3) == 1


@pytest.mark.cuda
def test_a_scale_on_the_device_is_not_waited_for():
    x, scale = torch.randn(1, 2, 3, 5, device="cuda"), torch.tensor(0.5, device="cuda")
    with gpu.measure() as cost:
        y = plain.forward(x, scale)
        plain.backward(x, y, scale)
    assert cost.host_syncs == 0, cost.sync_sites
    torch.testing.assert_close(y, (x / 2).softmax(-1))


def test_forward_mode_derivative():
    x, tangent = torch.randn(2, 1, 2, 3, 5)
    actual = torch.func.jvp(lambda x: plain.forward(x, 0.5), (x,), (tangent,))
    torch.testing.assert_close(actual, torch.func.jvp(lambda x: (x / 2).softmax(-1), (x,), (tangent,)))
