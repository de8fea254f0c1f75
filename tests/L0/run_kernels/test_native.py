"""The compiled modules themselves, and `python -m apex`."""

import os
import warnings

import numpy
import pytest
import torch
from L0.run_kernels.backends import new_flag, run_python

import apex.__main__
from apex import kernels
from apex.kernels import backends, cross_entropy, dispatch, norms, self_check, softmax, updates
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam


@pytest.fixture
def ops(device):
    ops, description = backends.backend(device)
    if ops is None and os.environ.get("APEX_CPP_EXT" if device == "cpu" else "APEX_CUDA_EXT") != "1":
        pytest.skip(f"the kernels are {description}")
    assert ops is not None, description
    return ops


@pytest.mark.parametrize("name", [name for name, _ in self_check.checks(torch.device("cpu"))])
def test_kernel_matches_its_reference(device, ops, name):
    dict(self_check.checks(torch.device(device)))[name]()


def test_ordinary_tensors_never_reach_the_reference(device, ops, monkeypatch):
    monkeypatch.setattr(dispatch, "_run_reference", None)
    model = torch.nn.Conv2d(3, 4, 3).to(device, memory_format=torch.channels_last)
    y = FusedLayerNorm(3).to(device)(model(torch.randn(2, 3, 5, 5, device=device)))
    assert "FusedNorm" in y.grad_fn.name()
    y.square().sum().backward()
    FusedAdam(model.parameters()).step()


@pytest.mark.skipif(
    os.environ.get("APEX_CUDA_EXT") != "1", reason="the build did not require the CUDA module"
)
def test_cuda_module_links_and_loads():
    assert backends.backend("cuda").description.startswith("native, CUDA")


def zeros(device, *shape):
    # Untouched pages cost no memory on the CPU, and read as zeros when they come straight from the system.
    if device == "cpu":
        return torch.from_numpy(numpy.zeros(shape, dtype=numpy.float16))
    return torch.zeros(shape, dtype=torch.float16, device=device)


@pytest.mark.not_simulated("the emulator would take hours")
def test_sizes_beyond_32_bits(device, ops):
    x = zeros(device, 2**31 + 40)
    x[0], x[-1] = 3, 4
    assert kernels.l2_norms([x]).item() == 5


@pytest.mark.parametrize("name", ["softmax", "cross_entropy"])
@pytest.mark.not_simulated("the emulator would take hours")
def test_layers_beyond_32_bits(device, ops, name):
    x = zeros(device, 2**19 + 3, 4096)
    x[-1].normal_()
    row = x[-1].double()
    if name == "softmax":
        torch.testing.assert_close(ops.softmax_forward(x, None, 1.0, False)[-1], row.softmax(0).half())
        expected = row * (row - row.square().sum())
        torch.testing.assert_close(ops.softmax_backward(x, x, 1.0, False)[-1], expected.half())
    else:
        labels = torch.zeros(len(x), dtype=torch.int64, device=device)
        labels[-1] = 7
        losses, statistics = ops.cross_entropy_forward(x, labels, 0.0, 0)
        assert losses[-1].item() == pytest.approx(-row.log_softmax(0)[7].item(), rel=1e-6)
        slopes = ops.cross_entropy_backward(torch.ones_like(losses), x, labels, 0.0, 0, statistics)[-1]
        torch.testing.assert_close(
            slopes, (row.softmax(0) - (torch.arange(4096, device=device) == 7).double()).half()
        )


def test_raw_ops_refuse_what_would_corrupt_memory(device, ops):
    x, small = torch.ones(4, 8, device=device), torch.ones(3, device=device)
    statistics = torch.empty(2, 4, device=device)
    for call in (
        lambda: ops.apply("scale", [x], [0], [0.0, 1.0], [], [], None),
        lambda: ops.apply("scale", [x, x], [0, 7], [0.0, 1.0], [], [], None),
        lambda: ops.apply("scale", [x, x], [0, 1], [0.0, 1.0], [small], [1], None),
        lambda: ops.apply("unknown", [x], [0], [0.0], [], [], new_flag(device)),
        lambda: ops.norm_forward(x, [8], small, None, 1e-5, True, x.dtype),
        lambda: ops.norm_backward(x, x, small, 1, None, None, True, x.dtype, False, True),
        lambda: ops.norm_backward(x, small, statistics, 1, None, None, True, x.dtype, False, True),
        lambda: ops.softmax_forward(x, None, 1.0, True),
        lambda: ops.softmax_forward(x[None, None], small.bool(), 1.0, False),
        lambda: ops.softmax_backward(x, small, 1.0, False),
        lambda: ops.cross_entropy_forward(x, small.long(), 0.0, 0),
        lambda: ops.cross_entropy_forward(x, x[:, 0], 0.0, 0),
        lambda: ops.cross_entropy_backward(small, x, x[:, 0].long(), 0.0, 0, statistics),
    ):
        with pytest.raises(RuntimeError, match="apex: "):
            call()


@pytest.mark.parametrize("name", ["norm", "softmax", "cross_entropy"])
def test_opcheck(device, ops, name):
    x, labels = torch.randn(2, 1, 3, 8, device=device).half(), torch.tensor([1, 7, 0], device=device)
    row, logits, statistics = x[0, 0, 0].float(), x[0, 0], torch.ones(2, 3, device=device)
    forward, backward = {
        "norm": (
            (x, [8], row, None, 1e-5, True, torch.float32),
            (logits, logits, statistics, 1, row, row, True, torch.half, False, True),
        ),
        "softmax": ((x, x > 0, 0.5, False), (x.float(), x, 0.5, False)),
        "cross_entropy": ((logits, labels, 0.1, 0), (row[:3], logits, labels, 0.1, 0, statistics)),
    }[name]
    torch.library.opcheck(getattr(ops, f"{name}_forward").default, forward)
    torch.library.opcheck(getattr(ops, f"{name}_backward").default, backward)


@pytest.mark.cuda
def test_layers_never_wait_and_replay_in_a_graph():
    x, labels = torch.randn(1, 24, 24, device="cuda").half(), torch.arange(24, device="cuda")
    targets, scale = cross_entropy.Targets(labels, 0.1, 0), torch.tensor(0.5)

    def run():
        losses, statistics = cross_entropy.forward(x[0], targets)
        y = softmax.forward(x, scale, causal=True)
        return [
            cross_entropy.backward(losses, x[0], targets, statistics),
            softmax.backward(x, y, scale, True),
        ]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # raises if the host waits
        replayed = run()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, run(), rtol=0, atol=0)


@pytest.mark.cuda
def test_a_failed_scratch_allocation_is_torchs_own_error():
    x = torch.ones(1, 1 << 23, device="cuda", dtype=torch.float16)
    norm, statistics = norms.Norm(x.shape[1:], True, 0.0, x.dtype), torch.ones(2, 1, device="cuda")
    torch.cuda.empty_cache()
    room = torch.cuda.memory_allocated() + 4.5 * x.nbytes  # the results take 3, and the partial sums 4 more
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="apex"):
            norms.backward(backends.layer_ops(x), x, x, statistics, x[0], x[0], norm)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(("capability", "kernels"), [("default", "128-bit vectors"), ("avx2", "AVX2")])
def test_command_checks_the_narrower_kernels(ops, capability, kernels):
    if capability == "avx2" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("this processor has no AVX2")
    done = run_python("-m", "apex", ATEN_CPU_CAPABILITY=capability, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"torch {torch.__version__}" in done.stdout
    assert f"CPU kernels: native, {kernels}" in done.stdout
    assert done.stdout.count(" ok\n") >= 13


def test_command_fails_on_a_mismatch(ops, monkeypatch, capsys):
    def adagrad(g, p, h, *scalars):
        return updates.reference.adagrad(g, p, h * 1.001, *scalars)

    monkeypatch.setattr(updates, "_ADAGRAD", updates._ADAGRAD._replace(reference=adagrad))
    monkeypatch.setattr(self_check, "LIST_CASES", {"Adagrad": self_check.LIST_CASES["Adagrad"]})
    monkeypatch.setattr(self_check, "NORM_SHAPES", ())
    monkeypatch.setattr(self_check, "ROW_SHAPES", ())
    assert apex.__main__.main() == 1
    assert "Adagrad         FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("contents", [None, "not a library"])
def test_a_missing_or_broken_module_warns_once_and_works(monkeypatch, tmp_path, contents):
    if contents:
        (tmp_path / "_cpu.abi3.so").write_text(contents)
    monkeypatch.setattr(kernels, "__path__", [str(tmp_path)])
    monkeypatch.setattr(backends, "_loaded", {})
    monkeypatch.setattr(backends, "_announced", set())
    x = torch.ones(3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            kernels.scale([x], [x], 2.0)
    assert x.tolist() == [4, 4, 4]
    [message] = [str(warning.message) for warning in caught]
    assert "--no-build-isolation" in message
    assert ("not loadable" if contents else "not built") in message
