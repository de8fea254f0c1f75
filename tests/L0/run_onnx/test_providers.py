"""Finding a provider and running on it, as far as that needs no GPU."""

import contextlib
import errno
from pathlib import Path

import onnx
import onnxruntime
import pytest
from L0.run_onnx.models import (
    SOURCE,
    assert_right,
    mlp,
    refused,
    rows,
    shrink,
)

from apex.onnx import VerificationError, worker
from apex.onnx.runtimes import providers


def test_a_quantised_file_that_the_providers_fusions_change_is_compared_there(monkeypatch):
    onnx.save(mlp(), SOURCE)
    open_file = providers.Provider.open_file

    @contextlib.contextmanager
    def fusing(*arguments):
        with open_file(*arguments) as run:
            yield lambda feeds: {name: 1.05 * output for name, output in run(feeds).items()}

    monkeypatch.setattr(providers.Provider, "open_file", fusing)
    assert shrink().verified
    assert_right()


@pytest.mark.parametrize("name", ["NvTensorRTRTXExecutionProvider", "nvtensorrtrtx", "nv_tensorrt_rtx"])
def test_a_plugin_is_found_by_its_module_or_by_its_provider(name, tmp_path, monkeypatch):
    Path("onnxruntime_ep_nv_tensorrt_rtx.py").write_text(
        "get_ep_name = lambda: 'NvTensorRTRTXExecutionProvider'\nget_library_path = lambda: 'absent.so'"
    )
    monkeypatch.syspath_prepend(tmp_path)
    onnx.save(mlp(), SOURCE)
    with pytest.raises(VerificationError, match="does not load from absent.so"):
        shrink(provider=name)


@pytest.mark.parametrize("name", ["CUDAExecutionProvider", "tensorrt"])
def test_the_libraries_that_pip_installed_are_loaded_first(name, monkeypatch):
    calls = []
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: calls.append("look") or [])
    onnx.save(mlp(), SOURCE)
    refused("pip install onnxruntime-gpu", VerificationError, provider=name)
    assert calls[0] == "preload"


@pytest.mark.parametrize("can_tell", [True, False], ids=["onnxruntime 1.24", "onnxruntime 1.23"])
def test_a_provider_that_runs_nothing_is_no_pass(can_tell, monkeypatch):
    if "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs a provider that starts without a device, and this onnxruntime has none")
    if not can_tell:
        owner = onnxruntime.capi.onnxruntime_inference_collection.Session
        monkeypatch.delattr(owner, "get_provider_graph_assignment_info", raising=False)
    onnx.save(mlp(), SOURCE)
    refused("runs none of this model", VerificationError, samples=[rows()], provider="azure")


def test_its_options_reach_every_session_of_the_provider(monkeypatch):
    create, chains = onnxruntime.InferenceSession, []

    def recording(model, options, chain, **more):
        chains.extend(entry for entry in chain if isinstance(entry, tuple))
        return create(model, options, chain, **more)

    monkeypatch.setattr(onnxruntime, "InferenceSession", recording)
    onnx.save(mlp(), SOURCE)
    assert shrink(provider="cpu", provider_options={"device_id": 1, "fast": True}).verified
    assert chains and all(
        entry == ("CPUExecutionProvider", {"device_id": "1", "fast": "1"}) for entry in chains
    )


@pytest.mark.parametrize("large", [0, 1 << 30])
def test_the_report_has_the_speed_against_the_source(large, monkeypatch):
    monkeypatch.setattr("apex.onnx.runtimes.timing._LARGE_BYTES", large)
    onnx.save(mlp(), SOURCE)
    report = shrink()
    assert report.speed == report.source_seconds / report.seconds
    assert f"{report.speed:.2f} times the source's on CPUExecutionProvider" in str(report)


def test_a_dead_worker_as_windows_reports_it(real_worker, monkeypatch):
    def send(message, pipe):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(worker, "_send", send)
    monkeypatch.setattr(worker, "_BOOTSTRAP", "raise ImportError('DLL load failed')")
    onnx.save(mlp(), SOURCE)
    refused("crashed .* DLL load failed", VerificationError)
