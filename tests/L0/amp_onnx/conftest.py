import contextlib

import pytest


@pytest.fixture(autouse=True)
def worker_in_process(request, monkeypatch):
    """Starting the worker takes longer than most of these exports. Ask for `real_worker` to get it."""
    if "real_worker" not in request.fixturenames:
        from apex.amp.export.onnx import api
        from apex.amp.export.onnx.graph.build import build

        monkeypatch.setattr(api, "worker", lambda log: contextlib.nullcontext(build))


@pytest.fixture
def real_worker():
    pass


@pytest.fixture(params=[True, False], ids=["dynamo", "torchscript"])
def dynamo(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"
