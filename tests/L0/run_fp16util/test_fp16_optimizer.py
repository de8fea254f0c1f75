import copy
import io
import pickle

import pytest
import torch
from L0.run_parallel.training import assert_same_training, batch, flat, weights
from torch import nn

from apex import amp
from apex.amp.scaler import LossScaler
from apex.fp16_utils import DynamicLossScaler, FP16_Optimizer, FP16Model
from apex.optimizers import FusedSGD


def network():
    """Its weights are exact in float16, so a float32 run starts from the same ones."""
    torch.manual_seed(0)
    layers = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4)
    return nn.Sequential(*layers).half().float()


def prepared(kind=torch.optim.SGD, device="cpu", **options):
    model = FP16Model(network().to(device))
    options = options or {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 1024.0}}
    return model, FP16_Optimizer(kind(model.parameters(), lr=0.1, momentum=0.9), **options)


def loss_of(model, step):
    inputs, targets = (tensor.to(next(model.parameters()).device) for tensor in batch(step))
    return (model(inputs).float() - targets).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, step))
        optimizer.step()


def in_float32(steps, max_norm=torch.inf):
    """`steps` has the batches that each step accumulates."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for parts in steps:
        optimizer.zero_grad()
        sum(loss_of(model, part) for part in parts).backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return weights(optimizer)


def assert_trained(optimizer, expected):
    assert_same_training(weights(optimizer).cpu(), expected, flat(network().parameters()))


@pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD])
@pytest.mark.parametrize("options", [{}, {"static_loss_scale": 128.0}])
def test_clipped_training_matches_float32(device, kind, options):
    model, optimizer = prepared(kind, device, **options)
    for step in range(3):
        optimizer.zero_grad(set_grads_to_None=step == 1)
        optimizer.backward(loss_of(model, step))
        norm = flat(optimizer.inspect_master_grad_data()[0]).norm()
        assert optimizer.clip_master_grads(0.5).item() == pytest.approx(norm.item())
        optimizer.step()
    assert_trained(optimizer, in_float32([[0], [1], [2]], 0.5))
    assert [len(group) for group in optimizer.fp32_from_fp32_groups] == [2]
    for param, master in zip(optimizer.fp16_groups[0], optimizer.fp32_from_fp16_groups[0], strict=True):
        assert torch.equal(param, master.half())


@pytest.mark.parametrize("update_each_time", [False, True])
def test_accumulation_while_the_scale_grows(update_each_time):
    model, optimizer = prepared(
        dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 16, "scale_window": 1}
    )
    for parts in ([0, 1, 2], [3, 4]):
        model.zero_grad()
        for part in parts:
            optimizer.backward(loss_of(model, part), update_master_grads=update_each_time)
        optimizer.step()
    assert optimizer.loss_scale == (512 if update_each_time else 64)
    assert_trained(optimizer, in_float32([[0, 1, 2], [3, 4]]))


def test_an_overflow_skips_the_step(capsys):
    model, optimizer = prepared()
    optimizer.backward(loss_of(model, 0) * 1e6)
    assert optimizer.overflow
    assert (optimizer.clip_master_grads(1.0), optimizer.inspect_master_grad_data()) == (-1, None)
    optimizer.step()
    assert capsys.readouterr().out.startswith("Gradient overflow.")
    train(model, optimizer, [1])
    assert (optimizer.overflow, optimizer.loss_scale) == (False, 512)
    assert_trained(optimizer, in_float32([[1]]))


def test_a_closure_is_repeated_until_it_fits():
    model, optimizer = prepared()
    optimizer.loss_scale = 2.0**24

    def closure(factor=1.0):
        optimizer.zero_grad()
        optimizer.backward(loss := loss_of(model, 0) * factor)
        return loss

    assert optimizer.step(closure).item() == pytest.approx(loss_of(network(), 0).item(), rel=1e-2)
    assert optimizer.loss_scale < 2.0**24
    assert_trained(optimizer, in_float32([[0]]))
    with pytest.raises(RuntimeError, match="every loss scale"), pytest.warns(UserWarning, match="floor"):
        optimizer.step(lambda: closure(torch.nan))


def test_sparse_gradients():
    table = nn.Embedding.from_pretrained(torch.ones(3, 1).half(), freeze=False, sparse=True)
    optimizer = FP16_Optimizer(torch.optim.SGD(table.parameters(), lr=0.25), static_loss_scale=8)
    optimizer.backward(table(torch.tensor([0, 0, 2])).sum())
    optimizer.step()
    assert table.weight.flatten().tolist() == [0.5, 1, 0.75]


def test_weights_loaded_later_survive_the_step():
    model, optimizer = prepared()
    model.network[0].weight.data.fill_(0.5)
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, [0])
    assert (model.network[0].weight == 0.5).all()


def test_a_checkpoint_continues_bit_for_bit():
    model, optimizer = prepared()
    optimizer.loss_scale = 64.0
    train(model, optimizer, range(2))
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    train(model, optimizer, range(2, 4))
    file.seek(0)
    resumed = prepared(static_loss_scale=2.0)
    for owner, state in zip(resumed, torch.load(file), strict=True):
        owner.load_state_dict(state)
    train(*resumed, range(2, 4))
    assert torch.equal(weights(resumed[1]), weights(optimizer))
    assert (resumed[1].dynamic_loss_scale, resumed[1].loss_scale) == (True, 64)


def scaler_of_2019():
    scaler = object.__new__(LossScaler)
    vars(scaler).update(
        dynamic=True,
        _loss_scale=64.0,
        _max_loss_scale=2.0**24,
        _min_loss_scale=None,
        _scale_seq_len=5,
        _unskipped=4,
        _has_overflow=False,
        _overflow_buf=torch.zeros(1, dtype=torch.int32),
    )
    return scaler


def scaler_of_2018():
    scaler = DynamicLossScaler(64, scale_window=5)
    scaler.cur_iter, scaler.last_overflow_iter = 12, 2
    return scaler


@pytest.mark.parametrize("scaler", [scaler_of_2019, scaler_of_2018])
def test_scalers_as_nvidia_pickled_them(scaler):
    model, optimizer = prepared()
    torch.save({**optimizer.state_dict(), "loss_scaler": scaler()}, file := io.BytesIO())
    file.seek(0)
    optimizer.load_state_dict(torch.load(file))
    train(model, optimizer, [0])
    assert optimizer.loss_scale == 128
    optimizer.backward(loss_of(model, 0) * 1e6)
    assert optimizer.loss_scale == 64


def test_refusals():
    model, optimizer = prepared()
    loss_of(model, 0).backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.backward\(loss\)"):
        optimizer.step()
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(RuntimeError, match="state_dict"):
            duplicate(optimizer)
    with pytest.raises(ValueError, match="do not fit"):
        optimizer.load_state_dict({**optimizer.state_dict(), "fp32_from_fp16": [[]]})
    with pytest.raises(ValueError, match="not the state dict"):
        optimizer.load_state_dict(optimizer.optimizer.state_dict())
    with pytest.raises(TypeError, match="float64"):
        FP16_Optimizer(torch.optim.SGD(network().double().parameters(), lr=1))
    with pytest.raises(RuntimeError, match="plain optimizer"):
        amp.initialize(network(), optimizer)
    _, initialized = amp.initialize(
        model := network(), torch.optim.SGD(model.parameters(), lr=1), verbosity=0
    )
    with pytest.raises(RuntimeError, match="not both"):
        FP16_Optimizer(initialized)
