import copy

import pytest
import torch
from torch import nn

from apex import fp16_utils


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.BatchNorm2d(3, affine=False))


@pytest.mark.parametrize(
    ("convert", "prefix"), [(fp16_utils.network_to_half, "1."), (fp16_utils.FP16Model, "network.")]
)
def test_casting_a_network(device, convert, prefix):
    reference, x = network().to(device), torch.randn(4, 2, 3, 3, device=device)
    model = convert(copy.deepcopy(reference))
    in_float32 = {key for key, value in model.state_dict().items() if value.dtype is torch.float32}
    assert in_float32 == {f"{prefix}1.{name}" for name in ("weight", "bias", "running_mean", "running_var")}
    torch.testing.assert_close(model(x), reference(x).half(), atol=1e-2, rtol=0)
    assert convert(nn.Embedding(5000, 2))(torch.tensor([4097])).dtype is torch.float16


def test_batch_norms_go_back_to_float32():
    model = fp16_utils.BN_convert_float(network().half())
    assert [layer.running_var.dtype for layer in model[1:]] == [torch.float32, torch.float16]
    assert model[0].weight.dtype is torch.float16


@pytest.mark.parametrize("tracer", [torch.jit.script, torch.fx.symbolic_trace])
def test_a_halved_network_can_be_traced(tracer):
    model, x = fp16_utils.network_to_half(network()).eval(), torch.randn(1, 2, 3, 3)
    assert torch.equal(tracer(model)(x), model(x))


@pytest.mark.parametrize("flat", [False, True])
def test_a_step_through_masters(device, flat):
    model = fp16_utils.convert_network(network().to(device, memory_format=torch.channels_last), torch.float16)
    model[0].bias.requires_grad_(False)
    params, masters = fp16_utils.prep_param_lists(model, flat)
    assert (len(params), len(masters)) == (3, 1 if flat else 3)
    optimizer = torch.optim.SGD(masters, lr=0.5)
    for unused in (1, 2):
        for index, param in enumerate(params):
            param.grad = None if index == unused else torch.randn_like(param)
        expected = [p.detach().clone() if p.grad is None else p.detach() - p.grad / 2 for p in params]
        optimizer.zero_grad()
        fp16_utils.model_grads_to_master_grads(params, masters, flat)
        optimizer.step()
        fp16_utils.master_params_to_model_params(params, masters, flat)
        torch.testing.assert_close([param.detach() for param in params], expected, atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="flat_master"):
        fp16_utils.master_params_to_model_params(params, masters, not flat)


def test_the_dynamic_scale():
    scaler, scales = fp16_utils.DynamicLossScaler(init_scale=4, scale_window=2), []
    for overflow in (False, False, True, False, False, True, True, True, True):
        scaler.update_scale(overflow)
        scales.append(scaler.loss_scale)
    assert scales == [4, 8, 4, 4, 8, 4, 2, 1, 1]


def test_scalers_scale_and_see_overflow(device):
    weight = nn.Parameter(torch.ones(4, dtype=torch.float16, device=device))
    static, dynamic = fp16_utils.LossScaler(60000), fp16_utils.DynamicLossScaler()
    assert not dynamic.has_overflow([weight])
    static.backward(weight.sum())
    assert weight.grad.tolist() == [60000] * 4
    assert not dynamic.has_overflow([weight])
    dynamic.backward(weight.sum())
    assert (dynamic.has_overflow([weight]), static.has_overflow([weight])) == (True, False)
    assert static.scale_gradient(None, (torch.tensor(2.0), None), None) == (120000, None)
    assert (fp16_utils.to_python_float(torch.tensor([2.5])), fp16_utils.to_python_float([3.0])) == (2.5, 3)
