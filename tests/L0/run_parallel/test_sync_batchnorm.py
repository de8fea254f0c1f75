import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from L0.run_parallel.ranks import on_ranks
from L0.run_parallel.training import (
    WRAPPERS,
    assert_ranks_agree,
    assert_same_training,
    flat,
    from_each_rank,
    initialized,
    train,
    weights,
)
from torch import nn

from apex import amp
from apex.parallel import SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group

NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def compare_with_joined_batch(rank, sizes, spatial, options, dtype=torch.float32, offset=0.0, tolerance=1e-5):
    """Against torch's batch norm in float64, on both ranks' samples."""
    options = dict(options)
    channel_last, relu = options.pop("channel_last", False), options.pop("fuse_relu", False)
    reference = NORMS[2 + len(spatial)](3, **options).double()
    for param in reference.parameters():
        nn.init.normal_(param)
    norm = SyncBatchNorm(3, **options, channel_last=channel_last, fuse_relu=relu)
    norm.load_state_dict(reference.state_dict())
    norm.to(torch.promote_types(dtype, torch.float32))

    def own(tensor):
        part = tensor.detach().split(sizes)[rank]
        return part.movedim(1, -1) if channel_last else part

    def check(actual, expected):
        torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)

    for _ in range(2):
        x, z, grad = (torch.randn(sum(sizes), 3, *spatial).to(dtype).double() for _ in range(3))
        x = (x + offset).to(dtype).double().requires_grad_()
        expected = (reference(x) + z).relu() if relu else reference(x)
        expected.backward(grad)
        local = own(x).to(dtype).requires_grad_()
        output = norm(local, own(z).to(dtype) if relu else None)
        output.backward(own(grad).to(dtype))
        assert output.dtype is dtype
        check(output, own(expected))
        check(local.grad, own(x.grad))
    for actual, expected in zip(norm.buffers(), reference.buffers(), strict=True):
        check(actual, expected)
    for actual, expected in zip(norm.parameters(), reference.parameters(), strict=True):
        check(sum(from_each_rank(actual.grad)), expected.grad)  # they stay local, for DDP to reduce
    check(norm.eval()(own(x).to(dtype)), own(reference.eval()(x).relu() if relu else reference.eval()(x)))


@pytest.mark.parametrize("sizes", [(4, 4), (7, 1), (0, 5)])
@pytest.mark.parametrize("spatial", [(), (3,), (2, 3), (2, 1, 2)])
@on_ranks
def test_unequal_batches_match_the_joined_one(rank, sizes, spatial):
    for options in (
        {},
        {"affine": False, "momentum": None},
        {"channel_last": True, "fuse_relu": True, "eps": 0.1},
        {"fuse_relu": True, "momentum": 0.5},
    ):
        compare_with_joined_batch(rank, sizes, spatial, options)


@pytest.mark.parametrize(
    ("dtype", "offset", "tolerance"),
    [
        (torch.float16, 300.0, 2e-3),
        (torch.bfloat16, 0.0, 2e-2),
        (torch.float32, 1e3, 1e-3),
        (torch.float64, 0.0, 1e-6),
    ],
)
@on_ranks
def test_dtypes_and_large_means(rank, dtype, offset, tolerance):
    compare_with_joined_batch(rank, (5, 3), (4,), {}, dtype, offset, tolerance)


@on_ranks
def test_a_float16_layer_counts_beyond_its_range(rank):
    x, norm = torch.randn(80000, 2).half(), SyncBatchNorm(2, momentum=1.0).half()
    output = norm(x.chunk(2)[rank])
    output.mean().backward()
    expected = nn.BatchNorm1d(2)(x.float()).chunk(2)[rank]
    torch.testing.assert_close(output, expected.half(), atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(norm.running_var, x.float().var(0).half())
    assert norm.bias.grad.dtype is torch.float16


@on_ranks
def test_without_running_statistics(rank):
    x, norm = torch.randn(6, 3), SyncBatchNorm(3, track_running_stats=False)
    reference = nn.BatchNorm1d(3, track_running_stats=False)
    torch.testing.assert_close(norm(x.chunk(2)[rank]), reference(x).chunk(2)[rank])
    if rank == 0:
        torch.testing.assert_close(norm.eval()(x), reference(x))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("wrapper", list(WRAPPERS))
@on_ranks
def test_training_matches_one_process(rank, level, wrapper):
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))

    reference, optimizer = initialized(level, model=network())
    train(reference, optimizer, range(3))
    expected = weights(optimizer)
    model, optimizer = initialized(level, model=convert_syncbn_model(network()))
    train(WRAPPERS[wrapper](model), optimizer, range(3), rank)
    assert_ranks_agree(model, optimizer)
    assert_same_training(weights(optimizer), expected, flat(network().parameters()))
    assert model[1].running_var.dtype is torch.float32
    assert torch.equal(*from_each_rank(flat(model.buffers())))
    torch.testing.assert_close(flat(model.buffers()), flat(reference.buffers()), atol=1e-3, rtol=0)


@on_ranks
def test_groups(rank):
    assert create_syncbn_process_group(0) is None
    with pytest.raises(AssertionError, match="divide"):
        create_syncbn_process_group(3)
    x = torch.randn(6, 3)
    for size, samples in ((1, x.chunk(2)[rank]), (2, x)):
        group = create_syncbn_process_group(size)
        assert rank in dist.get_process_group_ranks(group)
        norm = copy.deepcopy(convert_syncbn_model(nn.BatchNorm1d(3, momentum=1.0), group))
        norm(x.chunk(2)[rank])
        torch.testing.assert_close(norm.running_mean, samples.mean(0))


@on_ranks
def test_refusals_when_training(rank):
    norm = SyncBatchNorm(3)
    with pytest.raises(ValueError, match="more than 1 value"):
        norm(torch.randn(rank, 3))
    with pytest.raises(ValueError, match="3 channels"):
        norm(torch.randn(4, 5))
    if rank == 0:
        with pytest.raises(RuntimeError, match="eval"):
            torch.jit.trace(norm, torch.randn(4, 3))
    assert norm.num_batches_tracked == 0


def through_onnx(model, example):
    import onnxruntime

    torch.onnx.export(model, (example,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return lambda x: torch.tensor(
        onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})[0]
    )


TRACERS = {
    "trace": torch.jit.trace,
    "script": lambda model, _: torch.jit.script(model),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "export": lambda model, example: torch.export.export(model, (example,)).module(),
    "compile": lambda model, _: torch.compile(model, backend="eager", fullgraph=True),
    "onnx": through_onnx,
}


@pytest.mark.parametrize("tracer", list(TRACERS))
@on_ranks
def test_rank_0_exports_in_eval_mode(rank, tracer):
    group = create_syncbn_process_group(2)
    last = SyncBatchNorm(5, process_group=group, channel_last=True, fuse_relu=True)
    model = nn.Sequential(nn.Conv2d(2, 3, 1), SyncBatchNorm(3), last)
    model(torch.randn(4, 2, 4, 5) + 3)
    if rank == 0:
        example, other = torch.randn(2, 2, 2, 4, 5)
        torch.testing.assert_close(TRACERS[tracer](model.eval(), example)(other), model(other))


def test_it_is_a_batch_norm_without_a_process_group(device):
    norm, reference = SyncBatchNorm(3).to(device), nn.BatchNorm2d(3).to(device)
    x = torch.randn(4, 3, 2, 2, device=device)
    assert torch.equal(norm(x), reference(x))
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())
    with pytest.raises(ValueError, match="more than 1 value"):
        norm(x[:1, :, 0, 0])


def test_conversion_keeps_tensors_modes_and_sharing():
    shared, frozen = nn.BatchNorm1d(3, eps=0.1), nn.SyncBatchNorm(3).requires_grad_(False).eval()
    model = nn.Sequential(shared, nn.Sequential(frozen, shared), shared, nn.InstanceNorm1d(3))
    x, params = torch.randn(4, 3, 5), list(model.parameters())
    expected = copy.deepcopy(model)(x)
    assert convert_syncbn_model(model) is model
    assert [type(layer) for layer in (model[0], model[1][0], model[3])] == [SyncBatchNorm] * 2 + [
        nn.InstanceNorm1d
    ]
    assert model[0] is model[1][1] is model[2]
    assert all(new is old for new, old in zip(model.parameters(), params, strict=True))
    assert not model[1][0].training
    assert torch.equal(model(x), expected)


def test_conversion_after_initialize_keeps_the_masters():
    model, optimizer = initialized("O2", model=nn.Sequential(nn.BatchNorm1d(3)), keep_batchnorm_fp32=False)
    convert_syncbn_model(model).load_state_dict({"0.weight": torch.full((3,), 1.0001)}, strict=False)
    assert torch.equal(next(amp.master_params(optimizer)), torch.full((3,), 1.0001))


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class Functional(nn.BatchNorm1d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(x, *statistics, self.weight, self.bias, self.training, 0.3).tanh()


@pytest.mark.parametrize("kind", ["WithActivation", "Functional"])
@on_ranks
def test_a_subclass_is_synchronised_and_keeps_its_forward(rank, kind):
    whole, x = nn.Sequential(globals()[kind](3)), torch.randn(8, 3)
    model = pickle.loads(pickle.dumps(convert_syncbn_model(copy.deepcopy(whole))))
    assert isinstance(model[0], globals()[kind])
    torch.testing.assert_close(model(x.chunk(2)[rank]), whole(x).chunk(2)[rank])
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    torch.testing.assert_close(model.eval()(x), whole.eval()(x))


@on_ranks
def test_a_subclass_that_cannot_be_synchronised_is_refused(rank):
    class ByHand(nn.BatchNorm1d):
        def forward(self, x):
            return x - x.mean(0)

    with pytest.raises(RuntimeError, match="ByHand computes its statistics by itself"):
        convert_syncbn_model(ByHand(3))(torch.randn(4, 3))


def test_a_lazy_norm_is_refused():
    with pytest.raises(RuntimeError, match="lazy model"):
        convert_syncbn_model(nn.Sequential(nn.LazyBatchNorm1d()))


def test_conversion_keeps_a_parametrization():
    model, x = nn.Sequential(nn.BatchNorm1d(4)), torch.randn(6, 4)
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    expected = model(x)
    assert isinstance(convert_syncbn_model(model)[0], SyncBatchNorm)
    torch.testing.assert_close(copy.deepcopy(model)(x), expected)
    nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    assert type(model[0]) is SyncBatchNorm
