"""The private names and import probes that programs written for NVIDIA's apex use, in the way they do."""

import importlib

import pytest
import torch
from L0.run_parallel.training import backward, batch, flat, initialized, loss_of, network, train, weights

import amp_C
import apex
import apex_C
from apex import amp
from apex.multi_tensor_apply import multi_tensor_applier

each_optimizer = pytest.mark.parametrize("kind", ["sgd", "fused"])


@pytest.mark.parametrize(
    "name",
    [
        "apex.transformer",
        "apex.RNN",
        "apex.pyprof",
        "apex.reparameterization",
        *(f"apex.contrib.{name}" for name in ("sparsity", "groupbn")),
        *("fused_adam_cuda", "xentropy_cuda", "fast_layer_norm", "syncbn", "mlp_cuda", "fused_dense_cuda"),
    ],
)
def test_what_libraries_probe_for_is_absent(name):
    with pytest.raises(ImportError):
        importlib.import_module(name)


def test_names_that_are_modules():
    for module in (amp._initialize, apex.parallel.LARC, apex.normalization.fused_layer_norm):
        assert importlib.import_module(module.__name__) is module
    assert not hasattr(apex, "transformer")
    assert amp.__path__[0].endswith("amp")


def test_flatten_and_unflatten(device):
    tensors = [torch.randn(shape, device=device) for shape in ((), (0, 2), (3, 2))]
    tensors.append(tensors[-1].T)
    packed = apex_C.flatten(tensors)
    views = apex_C.unflatten(packed, tensors)
    packed *= 2
    torch.testing.assert_close(views, [2 * tensor for tensor in tensors])
    with pytest.raises(RuntimeError, match="13 elements"):
        apex_C.unflatten(packed[1:], tensors)


def test_assigning_the_scale_and_its_window():
    model, optimizer = initialized("O1")
    scaler = amp._amp_state.loss_scalers[0]
    scaler._loss_scale, scaler._scale_seq_len = 2**4, 3
    train(model, optimizer, range(2))
    assert (scaler.loss_scale(), scaler._unskipped) == (16, 2)
    train(model, optimizer, [2])
    assert (scaler.loss_scale(), scaler._unskipped) == (32, 0)


@each_optimizer
def test_resuming_masters_through_the_stash(kind):
    model, optimizer = initialized("O2", optimizer=kind)
    train(model, optimizer, range(2))
    halves = {key: value.half() for key, value in model.state_dict().items()}
    model, resumed = initialized("O2", seed=1, optimizer=kind)
    model.load_state_dict(halves)
    resumed._lazy_init_maybe_master_weights()
    resumed._amp_stash.lazy_init_called = True
    resumed.load_state_dict(optimizer.state_dict())
    for master, saved in zip(amp.master_params(resumed), amp.master_params(optimizer), strict=True):
        master.data.copy_(saved.data)
    resumed.param_groups[0]["lr"] = 0
    train(model, resumed, [2])
    assert torch.equal(flat(resumed._amp_stash.all_fp32_from_fp16_params), weights(optimizer))


@each_optimizer
def test_an_overflow_check_after_a_flat_buffer_of_ones_own(kind):
    model, optimizer = initialized("O2", optimizer=kind)
    train(model, optimizer, [1])
    expected = weights(optimizer)

    model, optimizer = initialized("O2", optimizer=kind)
    assert amp._amp_state.opt_properties.master_weights
    scaler, flag = amp._amp_state.loss_scalers[0], torch.zeros(1, dtype=torch.int32)
    for step, factor in enumerate([1e6, 1]):
        backward(loss_of(model, step) * factor, optimizer, delay_overflow_check=True)
        grads = [master.grad for master in amp.master_params(optimizer)]
        views = apex_C.unflatten(torch.empty(sum(grad.numel() for grad in grads)), grads)
        multi_tensor_applier(amp_C.multi_tensor_scale, flag.zero_(), [grads, views], 4.0)
        multi_tensor_applier(amp_C.multi_tensor_scale, flag, [views, grads], 0.25)
        own, scaler._overflow_buf = scaler._overflow_buf, flag
        skipped = scaler.update_scale()
        scaler._overflow_buf = own
        assert skipped == (step == 0)
        if skipped:
            for master in optimizer._amp_stash.all_fp32_from_fp16_params:
                master.grad = None
        else:
            optimizer.step()
        for param in model.parameters():
            param.grad = None
    torch.testing.assert_close(weights(optimizer), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_scale_loss_by_hand(level):
    model, optimizer = initialized(level)
    train(model, optimizer, [0])
    expected = weights(optimizer)
    model, optimizer = initialized(level)
    scaler = amp._amp_state.loss_scalers[0]
    optimizer._prepare_amp_backward()
    (loss_of(model, 0) * scaler.loss_scale()).backward()
    scaler.clear_overflow_state()
    optimizer._post_amp_backward(scaler)
    assert not scaler.update_scale()
    optimizer.step()
    assert torch.equal(weights(optimizer), expected)


def test_copying_masters_to_the_model():
    model, optimizer = initialized("O2")
    next(amp.master_params(optimizer)).data.fill_(3)
    optimizer._master_params_to_model_params()
    assert (model[0].weight == 3).all()


def test_casting_inputs_with_the_applier():
    initialized("O2")
    dtype = amp._amp_state.opt_properties.options["cast_model_type"]
    result = amp._initialize.applier({"x": [torch.ones(1)], "name": "a"}, lambda tensor: tensor.to(dtype))
    assert (result["x"][0].dtype, result["name"]) == (torch.float16, "a")


def test_moving_softmax_between_the_lists(monkeypatch):
    lists = amp.lists.functional_overrides
    monkeypatch.setattr(lists, "FP32_FUNCS", [name for name in lists.FP32_FUNCS if name != "softmax"])
    monkeypatch.setattr(lists, "FP16_FUNCS", [*lists.FP16_FUNCS, "softmax"])
    assert amp.initialize(torch.nn.Softmax(0), verbosity=0)(torch.ones(2)).dtype is torch.float16


@pytest.mark.parametrize("device", ["cuda" if torch.cuda.is_available() else "cpu"])  # where a handle casts
def test_the_handle_of_2018(device):
    handle, model, x = amp.init(), network().to(device), batch(0)[0].to(device)
    optimizer = handle.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    assert model(x).dtype is torch.float16
    with optimizer.scale_loss(model(x).float().mean()) as scaled:
        scaled.backward()
    assert model[-1].bias.grad.tolist() == [0.25] * 4
    amp._amp_state.handle._deactivate()
    assert model(x).dtype is torch.float32
