"""Files that are chosen and checked on WebGPU, which computes in real fp16. `make test-webgpu` runs this."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from L0.run_onnx.models import (
    RESULT,
    SOURCE,
    error,
    mlp,
    normal,
    reseed,
    rows,
    run,
    shrink,
    types_of,
    weight,
    write,
)

from apex import amp
from apex.onnx import VerificationError
from apex.onnx.runtimes import providers

pytestmark = pytest.mark.skipif("VK_DRIVER_FILES" not in os.environ, reason="needs `make test-webgpu`")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reseed()


@pytest.fixture(scope="module")
def on_webgpu():
    import onnxruntime_ep_webgpu as plugin

    if plugin.get_ep_name() not in onnxruntime.get_available_providers():
        onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    options = onnxruntime.SessionOptions()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    options.add_provider_for_devices(devices[:1], {})

    def run_result(feeds):
        session = onnxruntime.InferenceSession(RESULT, options, enable_fallback=0)
        assert session.get_providers()[0] == plugin.get_ep_name()
        return session.run(None, feeds)[0]

    return run_result


def test_a_long_sum_that_the_emulator_passes_is_kept_in_fp32(on_webgpu):
    write(
        """g (float[n, 64] x) => (float[n, 64] y) {
            [wide] h = MatMul(x, a)
            r = Abs(h)
            [long] s = MatMul(r, b)
            [last] y = MatMul(s, c)
        }""",
        a=weight(64, 8192),
        b=np.abs(weight(8192, 64)) / 50,
        c=np.abs(weight()),
    )
    feeds = rows(16)
    (expected,) = run(SOURCE, feeds)
    assert shrink(rows(16)).half_products == 3 and error(on_webgpu(feeds), expected) > 2e-2
    report = shrink(rows(16), provider="webgpu")
    assert report.verified and report.checked_on == "WebGpuExecutionProvider" and report.size_ratio < 0.51
    assert types_of("MatMul") == ["float16", "float", "float16"] and error(on_webgpu(feeds), expected) < 1e-2
    assert [layer.name for layer in report.layers if layer.error] == ["wide", "long", "last"]


@pytest.mark.parametrize("is_named", [True, False])
def test_an_operator_that_fails_in_fp16_stays_fp32(on_webgpu, worker_in_process, monkeypatch, is_named):
    if not is_named:
        monkeypatch.setattr(providers, "_failure", lambda error: providers.ProviderError("it failed", ()))
    write(
        """g (float[1, 1, 8, 64] x) => (float[1, 1, 16, 64] y) <float[4] scales = {1, 1, 2, 1}> {
            h = MatMul(x, a)
            [bicubic] r = Resize <mode = "cubic"> (h, "", scales)
            y = MatMul(r, a)
        }""",
        19,
        a=weight(),
    )
    report, feeds = shrink({"x": normal(1, 1, 8, 64)}, provider="webgpu"), {"x": normal(1, 1, 8, 64)}
    assert report.verified and list(report.kept_fp32) == ["bicubic"] and report.half_products == 2
    assert error(on_webgpu(feeds), run(SOURCE, feeds)[0]) < 1e-2


def test_an_operator_that_is_left_to_the_cpu_stays_fp32(on_webgpu):
    write(
        "g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, a) r = Softsign(h) y = MatMul(r, a) }",
        a=weight(),
    )
    assert shrink(provider="webgpu").half_products == 2 and types_of("Softsign") == ["float"]
    feeds = rows(3)
    assert error(on_webgpu(feeds), run(SOURCE, feeds)[0]) < 1e-2


def test_a_model_that_falls_back_as_a_whole_is_no_pass():
    write("g (float[n, 64] x) => (float[n, 64] y) { y = Softsign(x) }")
    with pytest.raises(VerificationError, match="runs none of this model"):
        shrink(provider="webgpu")


@pytest.mark.parametrize("variable", ["VK_DRIVER_FILES", "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"])
def test_a_provider_without_a_device_is_no_pass(monkeypatch, variable):
    onnx.save(mlp(), SOURCE)
    monkeypatch.setenv("VK_DRIVER_FILES", "absent.json")
    monkeypatch.setenv(variable, "absent.json")
    with pytest.raises(VerificationError, match="'webgpu' .* To get it: pip install onnxruntime-ep-webgpu"):
        shrink(provider="webgpu")
    assert os.listdir() == [SOURCE]


@pytest.mark.parametrize("options", [{"io": "fp16"}, {"precision": "bf16"}])
def test_export_onnx(on_webgpu, options):
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    report = amp.export_onnx(model, torch.randn(2, 5, 32), RESULT, provider="webgpu", dynamo=False, **options)
    assert report.verified and report.half_product_share == ("io" in options)  # WebGPU has no bf16
    x = torch.randn(2, 5, 32)
    actual = on_webgpu({"src": (x.half() if "io" in options else x).numpy()})
    assert error(actual, model(x).detach().numpy()) < 2e-2


SUMS_INSIDE = {
    "pool": ("[1, 4, 1, 1]", "y = GlobalAveragePool(r)"),
    "mean": ("[1, 4, 1, 1]", "y = ReduceMean <axes = [2, 3]> (r)"),
    "softmax": ("[4, keys]", "flat = Flatten <axis = 2> (r)  s = Mul(flat, gain)  y = Softmax(s)"),
}


@pytest.mark.parametrize("op", SUMS_INSIDE)
def test_a_sum_inside_an_operator_holds_though_no_provider_is_named(on_webgpu, worker_in_process, op):
    shape, ending = SUMS_INSIDE[op]
    write(
        f"g (float[1, 2, 512, 512] x) => (float{shape} y) {{ h = Conv(x, a) r = Abs(h) {ending} }}",
        a=normal(4, 2, 1, 1),
        gain=np.float32(0.01),
    )
    assert shrink({"x": normal(1, 2, 512, 512)}).half_products == 1
    feeds = {"x": normal(1, 2, 512, 512)}
    assert error(on_webgpu(feeds), run(SOURCE, feeds)[0]) < 1e-2


def test_a_neuron_that_no_sample_fires_magnifies_no_long_sum(on_webgpu, worker_in_process):
    """The samples hold their tolerance with the long sum in fp16. An input that just fires it does not."""
    first, long, up, down = weight(64, 2048), weight(2048, 64), weight(), weight(scale=0.1)
    up[:, 0], down[0] = 0, 0
    up[0, 0], down[0, 0] = 50, 50
    write(
        """g (float[n, 64] x) => (float[n, 64] y) {
            wide = MatMul(x, first)  [long] h = MatMul(wide, long)
            p = Gemm(h, up, bias)  r = Relu(p)  f = MatMul(r, down)  y = Add(h, f)
        }""",
        first=first,
        long=long,
        up=up,
        down=down,
        bias=np.float32([-250] + [0] * 63),
    )
    report = shrink(*(rows() for _ in range(5)), provider="webgpu")
    assert report.verified and "long" in report.kept_fp32
    x, direction = normal(64, 64), (first @ long)[:, 0]
    x += np.outer(5.5 - x @ direction, direction) / (direction @ direction)
    assert error(on_webgpu({"x": x}), run(SOURCE, {"x": x})[0]) < 2e-2


def test_an_option_reaches_the_provider():
    onnx.save(mlp(), SOURCE)
    assert shrink(provider="webgpu", provider_options={"preferredLayout": "NCHW"}).verified
    with pytest.raises(VerificationError, match="does not start .* with the options .*sideways"):
        shrink(provider="webgpu", provider_options={"preferredLayout": "sideways"})


def test_no_file_is_deleted_while_a_session_maps_it(worker_in_process, monkeypatch):
    """Windows refuses that. The table stays mapped, because the provider leaves its reader to the CPU."""
    unlink, mapped = os.unlink, []

    def checking_unlink(path, **options):
        mapped.extend(
            line
            for line in Path("/proc/self/maps").read_text().splitlines()
            if line.endswith(f"/{Path(path).name}") and os.getcwd() in line
        )
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", checking_unlink)
    write(
        """g (float[n, 64] x) => (float[n, 64] y, int64[1024] z) {
            y = MatMul(x, a)  size = Size(x)  z = Mod(table, size)
        }""",
        a=weight(),
        table=np.arange(1024),
    )
    assert shrink(provider="webgpu").verified and not mapped


def test_the_weights_of_ended_sessions_do_not_pile_up(monkeypatch):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    monkeypatch.setattr(providers, "_MOST_KEPT_BYTES", 0)
    write("g (int64[n] ids) => (float[n, 1024] y) { y = Gather(table, ids) }", table=normal(10_000, 1024))
    provider, readings = providers.Provider("webgpu", {}), []
    for _ in range(10):
        with provider.open_file(Path(SOURCE)) as session:
            session({"ids": np.arange(3)})
        readings.append(resident_bytes())
    assert readings[-1] - readings[1] < 4 * os.path.getsize(SOURCE)
