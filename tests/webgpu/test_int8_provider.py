"""int8 files for WebGPU, which has 8-bit weights and float arithmetic. `make test-webgpu` runs this."""

import os

import onnxruntime
import pytest
from L0.run_onnx.int8_models import (
    assert_close,
    forms,
    inputs,
    reasons,
    stored_bytes,
    to_int8,
    tokens,
    write_residual_network,
    write_tied_model,
)
from L0.run_onnx.models import count, normal, reseed, weight, write

pytestmark = pytest.mark.skipif("VK_DRIVER_FILES" not in os.environ, reason="needs `make test-webgpu`")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, worker_in_process):
    monkeypatch.chdir(tmp_path)
    reseed()


def products_on_webgpu(path, feeds):
    """Runs the file with no product left to the CPU. The converter has loaded the plugin."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = [device for device in onnxruntime.get_ep_devices() if "WebGpu" in device.ep_name]
    options.add_provider_for_devices(devices[:1], {})
    session = onnxruntime.InferenceSession(path, options, enable_fallback=0)
    for part in session.get_provider_graph_assignment_info():
        products = [node for node in part.get_nodes() if "MatMul" in node.op_type or "Conv" in node.op_type]
        assert "WebGpu" in part.ep_name or not products
    return session.run(None, feeds)


@pytest.mark.parametrize(("width", "outputs"), [(256, 64), (200, 30), (33, 9)])
def test_a_product_keeps_its_8_bit_weight_on_the_device(width, outputs):
    text = f"g (float[n, t, {width}] x) => (float[n, t, {outputs}] y)"
    write(text + "{ [layer] h = MatMul(x, a) y = Add(h, b) }", a=weight(width, outputs), b=normal(outputs))
    report = to_int8(inputs(2, 8, width), provider="webgpu")
    assert report.verified and report.checked_on == "WebGpuExecutionProvider" and count("MatMulNBits") == 1
    assert forms(report) == {"layer": "int8 weights"} and "in integers" in reasons(report)["layer"]
    for shape in [(1, 1), (3, 50)]:
        feeds = {"x": normal(*shape, width)}
        assert_close(feeds, 0.015, products_on_webgpu)
        assert_close(feeds, 0.015)


@pytest.mark.parametrize("width", [128, 96])
def test_a_tied_table_is_stored_once(width):
    write_tied_model(width=width)
    assert to_int8(tokens, provider="webgpu").verified
    assert sum(stored_bytes().values()) < 1.15 * 600 * width
    assert_close(tokens(), 0.02, products_on_webgpu)


def test_convolutions_compute_in_floats_from_8_bit_weights():
    write_residual_network()
    report = to_int8(inputs(1, 3, 16, 16), provider="webgpu")
    assert report.verified and set(forms(report).values()) == {"int8 weights"}
    assert_close({"x": normal(2, 3, 18, 30)}, 0.02, products_on_webgpu)
