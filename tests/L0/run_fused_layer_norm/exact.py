import pytest
import torch
import torch.nn.functional as F

from apex.normalization import FusedLayerNorm, FusedRMSNorm

each_kind = pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm])


def randomized(norm, device, dtype=torch.float32):
    for parameter, mean in zip(norm.parameters(), (1.5, 0.0), strict=False):
        torch.nn.init.uniform_(parameter, mean - 0.7, mean + 0.7)
    return norm.to(device, dtype)


def torchs_norm(norm, x, *parameters):
    function = F.layer_norm if isinstance(norm, FusedLayerNorm) else F.rms_norm
    return function(x, norm.normalized_shape, *parameters, eps=norm.eps)


def results(norm, x, dy):
    """The output, then the gradients of the input and the parameters."""
    y = norm(x := x.detach().requires_grad_())
    return [y, *torch.autograd.grad(y, [x, *norm.parameters()], dy.to(y.dtype))]


def torchs_results(norm, x, dy, dtype=torch.float64):
    inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in (x, *norm.parameters())]
    y = torchs_norm(norm, *inputs)
    return [y, *torch.autograd.grad(y, inputs, dy.to(dtype))]


def assert_rounded(actual, exact, steps=1):
    """Each tensor is the exact one, but for float32 arithmetic and `steps` roundings to its dtype."""
    for ours, truth in zip(actual, exact, strict=True):
        size = max(truth.abs().max().item(), 1) if truth.numel() else 1
        tolerance = size * (steps * torch.finfo(ours.dtype).eps / 2 + 2e-6)
        torch.testing.assert_close(ours.double(), truth, rtol=0, atol=tolerance)
