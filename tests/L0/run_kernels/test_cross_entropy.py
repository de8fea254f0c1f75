"""apex.contrib.xentropy, against torch's own loss in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from L0.run_fused_layer_norm.exact import assert_rounded
from L0.run_kernels.backends import DTYPES, LAYOUTS, each_backend, laid_out, run_python  # noqa: F401
from torch.profiler import profile

from apex import amp
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss

ours = SoftmaxCrossEntropyLoss.apply


def torchs(logits, labels, smoothing=0.0, padding_idx=0):
    return F.cross_entropy(
        logits, labels, reduction="none", ignore_index=padding_idx, label_smoothing=smoothing
    )


def results(loss, logits, dlosses, *arguments):
    losses = loss(logits := logits.detach().requires_grad_(), *arguments)
    return [losses, *torch.autograd.grad(losses, logits, dlosses.to(losses.dtype))]


@settings(max_examples=40)
@given(
    rows=st.sampled_from([0, 1, 6]),
    classes=st.sampled_from([1, 7, 64, 1031, 4104, 50_257]),
    dtype=st.sampled_from([*DTYPES, torch.float64]),
    layout=st.sampled_from(LAYOUTS),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    padding_idx=st.sampled_from([0, -100, 5]),
    offset=st.sampled_from([0, 1e4]),
)
def test_any_shape_dtype_and_layout(device, rows, classes, dtype, layout, smoothing, padding_idx, offset):
    torch.manual_seed(0)
    logits = laid_out((torch.randn(rows, classes, device=device) * 3 + offset).to(dtype), layout)
    labels = laid_out(torch.randint(classes, (rows,), device=device), layout)
    labels[1:2], labels[2:3] = padding_idx, classes - 1
    dlosses = laid_out(torch.randn(rows, device=device), layout)
    before = logits.clone(), dlosses.clone()
    actual = results(ours, logits, dlosses, labels, smoothing, padding_idx)
    assert [t.dtype for t in actual] == [torch.promote_types(dtype, torch.float32), dtype]
    assert_rounded(actual, results(torchs, logits.double(), dlosses, labels, smoothing, padding_idx))
    assert torch.equal(logits, before[0]) and torch.equal(dlosses, before[1])


@pytest.mark.parametrize("classes", [9, 9000])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_logits_that_are_not_finite(device, classes, smoothing):
    logits, labels = torch.randn(6, classes, device=device), torch.full((6,), classes - 1, device=device)
    logits[0, :-2] = logits[1, -1] = logits[2] = -torch.inf
    logits[3, 4], logits[4, 4] = torch.nan, torch.inf
    dlosses = torch.ones(6, device=device)
    torch.testing.assert_close(
        results(ours, logits, dlosses, labels, smoothing),
        results(torchs, logits, dlosses, labels, smoothing),
        equal_nan=True,
    )
    assert not any(t.any() for t in results(ours, logits, dlosses * torch.inf, labels * 0, smoothing))


def test_higher_and_batched_derivatives(device):
    logits, labels = torch.randn(4, 6, device=device, requires_grad=True), torch.arange(4, device=device)

    def derivatives(loss):
        [slope] = torch.autograd.grad(loss(logits).sin().sum(), logits, create_graph=True)
        return [
            torch.autograd.grad(slope.square().sum(), logits),
            torch.autograd.grad(loss(logits).sgn().sum(), logits),
            torch.autograd.functional.jacobian(loss, logits, vectorize=True),
            torch.func.jacfwd(loss)(logits),
        ]

    expected = derivatives(lambda x: torchs(x, labels, 0.2))
    torch.testing.assert_close(derivatives(lambda x: ours(x, labels, smoothing=0.2)), expected)


def test_nothing_of_the_logits_size_but_the_gradient_even_under_amp():
    amp.initialize(torch.nn.Linear(1, 1), opt_level="O4", verbosity=0)
    logits, labels = torch.randn(64, 32000, dtype=torch.bfloat16, requires_grad=True), torch.arange(64)
    with profile(profile_memory=True) as recording, torch.autocast("cpu"):
        ours(logits, labels, 0.1).mean().backward()
    sizes = [event.self_cpu_memory_usage for event in recording.events()]
    assert [size for size in sizes if size >= logits.nbytes] == [logits.nbytes]


@pytest.mark.parametrize("label", [-1, 5, 2**40])
def test_a_label_out_of_range_raises_on_the_cpu(label):
    with pytest.raises(IndexError, match=f"Label {label} is out of bounds for 5"):
        ours(torch.ones(2, 5), torch.tensor([1, label]))


@pytest.mark.cuda
def test_a_label_out_of_range_asserts_on_cuda(each_backend):  # noqa: F811
    """In a process of its own, since nothing runs on the device afterwards."""
    program = f"""
import torch
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.kernels import backends
backends._thread.reference_only = {each_backend == "reference"}
SoftmaxCrossEntropyLoss.apply(torch.ones(2, 5).cuda(), torch.tensor([1, 5]).cuda())
torch.cuda.synchronize()
"""
    assert "device-side assert" in run_python("-c", program).stderr


def test_bad_input(device):
    logits, labels = torch.ones(2, 5, device=device), torch.ones(2, dtype=torch.int64, device=device)
    for arguments, message in [
        ((logits[None], labels), "must have shape"),
        ((logits, labels[:1]), "must have shape"),
        ((logits[:, :0], labels), "must have shape"),
        ((logits.long(), labels), "floating"),
        ((logits, labels.int()), "int64"),
        ((logits, labels.to("meta")), "one device"),
        ((logits, labels, 1.5), "from 0 to 1"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ours(*arguments)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_passes_under_torch_compile(dtype, smoothing):
    logits, labels = (torch.randn(6, 37) * 3 + 100).to(dtype), torch.tensor([3, -100, 0, 36, 5, 5])
    logits[2, 9] = -torch.inf if not smoothing else 0
    arguments = torch.randn(6), labels, smoothing, -100
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    expected = results(torchs, logits.double(), *arguments)
    for actual, exact in zip(results(compiled, logits, *arguments), expected, strict=True):
        torch.testing.assert_close(actual, exact.to(actual.dtype))


@pytest.mark.parametrize("count", [1, 3])
def test_a_trace_refuses_too_few_labels(count):
    logits, labels = torch.randn(4, 7), torch.tensor([1, 2, 6, 3])
    traced = torch.jit.trace(lambda x, y: ours(x, y, 0.1), (logits, labels))
    torch.testing.assert_close(traced(logits[1:], labels[1:]), torchs(logits[1:], labels[1:], 0.1))
    with pytest.raises(RuntimeError, match="shape"):
        traced(logits, labels[:count])


def test_a_padded_row_has_no_gradient_in_a_trace_whatever_it_holds():
    logits, labels = torch.randn(3, 7), torch.tensor([1, 0, 6])
    traced = torch.jit.trace(lambda x, y: ours(x, y, 0.1), (logits, labels))
    logits[1] = -torch.inf
    losses, gradient = results(traced, logits, torch.ones(3), labels)
    assert losses[1] == 0 and not gradient[1].any() and gradient.isfinite().all()
