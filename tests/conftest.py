import contextlib
import functools
import importlib.util
import sys

import cuda_sim
import gpu
import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "apex", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("apex")


def pytest_addoption(parser):
    parser.addoption("--skip-missing", action="store_true", help="skip a test that lacks a package")


def missing_package(config, error):
    """The reason for a skip, if that error says that another project's package is not installed."""
    if config.getoption("--skip-missing") and isinstance(error, ModuleNotFoundError):
        package = (error.name or "apex").partition(".")[0]
        if importlib.util.find_spec(package) is None:
            return f"needs the package {package}"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    error = report.failed and report.call.excinfo.value.__cause__
    if reason := missing_package(collector.config, error):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, reason)
    return report


def pytest_itemcollected(item):
    """A test that has a CUDA device among its parameters needs no marker."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value == "cuda" for value in parameters):
        item.add_marker("cuda")


@functools.cache
def why_nothing_downloads():
    try:
        import huggingface_hub

        url = huggingface_hub.hf_hub_url("distilbert/distilgpt2", "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=30)
    except Exception as error:
        return type(error).__name__


def pytest_runtest_setup(item):
    for marker in item.iter_markers("cuda"):
        if torch.cuda.device_count() < (devices := marker.kwargs.get("devices", 1)):
            pytest.skip(f"needs {devices} CUDA device(s); `make test-sim` simulates two")
    if item.get_closest_marker("torchvision") and not importlib.util.find_spec("torchvision"):
        pytest.skip("torchvision has no build for the CPU-only torch")
    if item.get_closest_marker("download") and (problem := why_nothing_downloads()):
        pytest.skip(f"needs a pretrained model, and the model hub cannot be reached: {problem}")
    for marker in item.iter_markers("not_simulated"):
        if gpu.SIMULATED:
            pytest.skip(f"needs a real GPU: {marker.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The simulator names its own limits, such as sparse tensors, when a test runs into one."""
    try:
        return (yield)
    except Exception as error:
        if reason := missing_package(item.config, error):
            pytest.skip(reason)
        for cause in (error, error.__context__):
            if isinstance(cause, NotImplementedError) and str(cause).startswith("cuda_sim has no"):
                pytest.skip(f"needs a real GPU: {cause}")
        raise


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    if gpu.SIMULATED:
        cuda_sim.native.revive_context()  # one test's device-side assert must not fail all after it
    if reset := getattr(sys.modules.get("apex.amp"), "reset", None):
        reset()


@pytest.fixture
def worker_in_process(request, monkeypatch):
    """Starting apex.onnx's worker takes longer than most of the ONNX tests. `real_worker` overrules it."""
    if "real_worker" not in request.fixturenames:
        from apex.onnx import pipeline, worker

        def call(function, *arguments):
            return getattr(pipeline, function)(*arguments)

        monkeypatch.setattr(worker, "started", lambda log: contextlib.nullcontext(call))


@pytest.fixture
def real_worker():
    pass
