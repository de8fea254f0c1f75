"""Earlier files survive every failure."""

import errno
import os
import signal
from pathlib import Path

import onnx
import pytest
import torch
from L0.amp_onnx.checks import (
    assert_matches,
    error,
    mlp,
    quick_export,
    run_onnxruntime,
)

from apex.amp.export.onnx import VerificationError


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def export_with_data(path, **options):
    model = mlp()
    quick_export(model, torch.randn(2, 64), path, external_data=True, **options)
    return model


@pytest.fixture
def earlier(path):
    export_with_data(path)
    return contents(path.parent)


def test_a_failed_check_leaves_the_earlier_files(path, earlier):
    with pytest.raises(VerificationError):
        export_with_data(path, tolerance=1e-6)
    assert contents(path.parent) == earlier and len(earlier) == 2


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("move", range(3))
def test_a_fault_at_any_move_leaves_the_earlier_files(path, earlier, monkeypatch, fault, move):
    replace, moves = os.replace, iter(range(3))

    def failing(source, target):
        if path.parent in (Path(source).parent, Path(target).parent) and next(moves) == move:
            raise fault
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(type(fault)):
        export_with_data(path)
    assert contents(path.parent) == earlier


def test_a_full_disk_leaves_the_earlier_files(path, earlier):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError):
            export_with_data(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(path.parent) == earlier


def test_ctrl_c_during_verification_leaves_the_earlier_files(path, earlier, monkeypatch):
    monkeypatch.setattr(
        onnx.checker,
        "check_model",
        lambda path, *_, **__: isinstance(path, Path) and signal.default_int_handler(signal.SIGINT, None),
    )
    with pytest.raises(KeyboardInterrupt):
        export_with_data(path)
    assert contents(path.parent) == earlier


def test_a_single_file_takes_the_earlier_data_with_it_and_keeps_its_mode(path, earlier):
    path.chmod(0o640)
    model = mlp()
    quick_export(model, torch.randn(2, 64), path, external_data=False)
    assert list(contents(path.parent)) == [path.name] and path.stat().st_mode & 0o777 == 0o640
    assert_matches(path, model, torch.randn(2, 64))


@pytest.mark.parametrize("name", ["mon modèle é.onnx", "model.json"])
def test_relative_paths_with_spaces_accents_and_any_suffix(tmp_path, monkeypatch, real_worker, name):
    folder = tmp_path / "año nuevo"
    folder.mkdir()
    monkeypatch.chdir(folder)
    model, x = export_with_data(name), torch.randn(2, 64)
    assert set(contents(folder)) == {name, f"{name}.data"}
    assert error(run_onnxruntime(folder / name, x)[0], model(x)) < 1e-2
