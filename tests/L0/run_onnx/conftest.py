import pytest
from L0.run_onnx import models


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, worker_in_process):
    monkeypatch.chdir(tmp_path)
    models.reseed()
