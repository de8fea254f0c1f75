"""The weight cache: it outlives a forward pass, and is never stale."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from L0.amp_helpers import OpLog, assert_identical, batch, in_thread, set_up, train
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from apex import amp


def linear(device="cpu"):
    return set_up("O1", nn.Linear(8, 40), device=device)[0]


def assert_fresh(model):
    x = batch(0, model.weight.device)
    assert_identical(model(x), F.linear(x.half(), model.weight.half(), model.bias.half()))


def test_a_copy_outlives_the_forward_pass(device):
    model = linear(device)
    with OpLog() as log:
        for context in (torch.inference_mode, torch.no_grad, torch.enable_grad):
            with context():
                output = model(batch(0, device))
        output.sum().backward()
    assert log.casts_of(model.weight) == 1
    assert model.weight.grad.any()


def fused_step(model):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.Adam([model.weight], lr=0.1, fused=True).step()


WRITES = {
    "in place": lambda m: m.weight.detach()[3, 3].add_(1),
    "init": lambda m: nn.init.normal_(m.weight),
    "load": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "data": lambda m: m.weight.data[3, 3].add_(1),
    "data assigned": lambda m: setattr(m.weight, "data", m.weight + 1),
    "data of a view": lambda m: m.weight[3].data[3].add_(1),
    "foreach": lambda m: torch._foreach_mul_([m.weight.data], 2),
    "storage": lambda m: m.weight.untyped_storage().fill_(0),
    "swap": lambda m: torch.utils.swap_tensors(m.weight, nn.Parameter(m.weight + 1)),
    "new parameter": lambda m: setattr(m, "weight", nn.Parameter(m.weight + 1)),
    "fused optimizer": fused_step,
    "dlpack": lambda m: torch.from_dlpack(m.weight.detach())[3, 3].add_(1),
    "casts disabled": amp.disable_casts()(lambda m: m.weight.data[3, 3].add_(1)),
}
CPU_WRITES = {
    "numpy": lambda m: m.weight.detach().numpy().__setitem__((3, 3), 9),
    "array": lambda m: np.asarray(m.weight.detach()).__setitem__((3, 3), 9),
    "apply": lambda m: m.weight.detach().apply_(abs),
    "thread without the mode": lambda m: in_thread(lambda: m.weight.detach().mul_(0.5)),
    "data in such a thread": lambda m: in_thread(lambda: m.weight.data.mul_(0.5)),
    "numpy in such a thread": lambda m: in_thread(lambda: m.weight.detach().numpy().fill(0.5)),
    "compiled code": lambda m: torch.compile(lambda w: w.data.mul_(0.5), backend="eager")(m.weight),
}


@pytest.mark.parametrize("name", WRITES | CPU_WRITES)
def test_writes_are_seen(name, device):
    model = linear(device if name in WRITES else "cpu")
    x = batch(0, model.weight.device)
    with torch.no_grad():
        before = model(x)
        (WRITES | CPU_WRITES)[name](model)
    assert not torch.equal(model(x), before)
    assert_fresh(model)


@pytest.mark.parametrize("alias", [lambda w: w.data, lambda w: w.detach().numpy()])
def test_writes_through_an_alias_that_was_kept(alias):
    model = nn.Linear(8, 40)
    kept = alias(model.weight)
    set_up("O1", model)
    for value in (1, 2):
        model(batch(0))
        kept[3, 3] = value
        assert_fresh(model)


def test_a_cached_weight_can_be_freed_and_refilled_as_fsdp_does(device):
    model = linear(device)
    model(batch(0, device))
    storage, size = model.weight.untyped_storage(), model.weight.nbytes
    storage.resize_(0)
    storage.resize_(size)
    model.weight.data.fill_(0.25)
    assert_fresh(model)


def test_an_alias_through_dlpack():
    model = linear().requires_grad_(False)
    kept = torch.from_dlpack(model.weight)
    model(batch(0))
    kept.data[3, 3] = 5
    assert_fresh(model)


def test_memory_that_numpy_owns():
    array = np.ones((40, 8), dtype=np.float32)
    model = linear()
    model.weight = nn.Parameter(torch.from_numpy(array))
    model(batch(0))
    array[3, 3] = 5
    assert_fresh(model)


def test_clear_cache_covers_raw_pointers():
    model = linear()
    address = model.weight.data_ptr()
    model(batch(0))
    ctypes.c_float.from_address(address + 4).value = 7
    amp.clear_cache()
    assert_fresh(model)


def test_a_write_to_a_leaked_copy_does_not_poison_the_cache():
    model = linear()
    with torch.no_grad():
        torch.einsum("ij->ij", model.weight).zero_()
    assert_fresh(model)


def test_many_uses_sum_their_gradients_in_float32(device):
    model, _ = set_up("O1", nn.Linear(1, 1, bias=False), device=device)
    x = torch.ones(1, 1, device=device)
    torch.stack([model(x) for _ in range(3000)]).sum().backward()
    assert model.weight.grad.item() == 3000


def test_higher_order_and_functional_gradients():
    model = linear()
    x = batch(0).requires_grad_()

    def penalty_grad(forward):
        (slope,) = torch.autograd.grad(forward(x).float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), model.weight)[0]

    expected = penalty_grad(lambda x: F.linear(x.half(), model.weight.half(), model.bias.half()))
    torch.testing.assert_close(penalty_grad(model), expected)
    assert_identical(torch.func.jacfwd(model)(x[0]), model.weight.half())
    assert_identical(torch.func.vmap(model)(x[None])[0].shape, model(x).shape)


@pytest.mark.parametrize(
    "tracer",
    [lambda model, x: torch.jit.trace(model, x, check_trace=False), lambda model, x: make_fx(model)(x)],
)
def test_tracers_neither_read_nor_write_it(tracer):
    model, optimizer = set_up("O1", nn.Linear(8, 4))
    tracer(model, batch(0))
    assert not amp._amp_state.handle.cache
    model(batch(0))
    traced = tracer(model, batch(0))
    train(model, optimizer, range(2))
    assert_identical(traced(batch(1)), model(batch(1)))


def test_it_holds_one_copy_of_each_weight_and_keeps_nothing_alive():
    model, optimizer = set_up("O1", nn.Linear(8, 4))
    train(model, optimizer, range(3))
    for _ in range(3):
        model(batch(0))
    copies = list(amp._amp_state.handle.cache.values())
    assert sorted(copy.shape for copy in copies) == [(4,), (4, 8)]
    assert not any(copy.requires_grad for copy in copies)
    references = [weakref.ref(item) for item in (model, model.weight, optimizer, *copies)]
    del model, optimizer, copies
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_number_of_tensors_is_flat_over_a_thousand_steps(level):
    def tensors():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    model, optimizer = set_up(level, nn.Linear(8, 4))
    train(model, optimizer, range(5))
    before = tensors()
    train(model, optimizer, range(1000))
    assert tensors() <= before
