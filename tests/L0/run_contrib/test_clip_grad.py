import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from apex import amp
from apex.contrib.clip_grad import clip_grad_norm_


def with_grad(grad):
    param = nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device))
    param.grad = grad
    return param


@settings(max_examples=60)
@given(
    layouts=st.lists(
        st.tuples(
            st.sampled_from([(), (1,), (7, 3), (2, 33, 2)]),
            st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
        ),
        min_size=1,
        max_size=4,
    ),
    max_norm=st.sampled_from([0.5, 1e3, math.inf]),
    order=st.sampled_from([1, 2, 3.5, "inf"]),
    under_o1=st.booleans(),
)
def test_against_torch_in_float64(device, layouts, max_norm, order, under_o1):
    amp.reset()
    params = [with_grad(torch.randn(shape, device=device).to(dtype)) for shape, dtype in layouts]
    wide = [with_grad(param.grad.to(torch.float64, copy=True)) for param in params]
    expected = nn.utils.clip_grad_norm_(wide, max_norm, order)
    if under_o1:
        amp.initialize(nn.Linear(1, 1).to(device), verbosity=0)
    norm = clip_grad_norm_(iter([*params, nn.Parameter(torch.ones(1))]), max_norm, order)
    assert norm.shape == ()
    assert norm.item() == pytest.approx(expected.item(), rel=1e-5)
    for param, reference in zip(params, wide, strict=True):
        tolerance = max(torch.finfo(param.dtype).eps, 1e-5)
        torch.testing.assert_close(param.grad.double(), reference.grad, rtol=tolerance, atol=1e-7)


def test_a_norm_beyond_float16(device):
    param = with_grad(torch.full((16,), 60000.0, dtype=torch.float16, device=device))
    assert clip_grad_norm_(param, 2.0).item() == pytest.approx(240000)
    assert param.grad.tolist() == [0.5] * 16


def test_sparse_complex_and_empty_gradients():
    sparse = with_grad(torch.sparse_coo_tensor([[1, 1]], [1.0, 11.0], (3,), check_invariants=True))
    params = [sparse, with_grad(torch.tensor([3 + 4j])), with_grad(torch.zeros(0))]
    assert clip_grad_norm_(params, 6.5).item() == 13
    torch.testing.assert_close(sparse.grad.to_dense(), torch.tensor([0, 6.0, 0]))
    torch.testing.assert_close(params[1].grad, torch.tensor([1.5 + 2j]))
    assert clip_grad_norm_([], 1.0).item() == 0


def test_a_non_finite_norm():
    params = [with_grad(torch.tensor([math.inf])), with_grad(torch.ones(1))]
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    assert params[1].grad.item() == 1
    assert clip_grad_norm_(params, 1.0).isinf()
