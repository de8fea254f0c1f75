"""Earlier files survive every failure, and bad arguments are refused before the slow work."""

import errno
import io
import os
import signal
import subprocess
import sys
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
from torch import nn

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


X = torch.randn(2, 8)
REFUSED = [
    ({"f": "missing/model.onnx"}, FileNotFoundError, "create it"),
    ({"f": "."}, IsADirectoryError, "folder"),
    ({"f": ""}, IsADirectoryError, "name a file"),
    ({"f": "x" * 300}, OSError, "too long"),
    ({"f": io.BytesIO()}, TypeError, "must be a path"),
    ({"model": torch.relu}, TypeError, "torch.nn.Module"),
    ({"model": nn.LazyLinear(2)}, ValueError, "no values yet"),
    ({"args": (X, X)}, TypeError, "do not fit"),
    ({"args": X.numpy()}, TypeError, "from_numpy"),
    ({"precision": "int8"}, ValueError, "'fp16', 'bf16', 'fp32'"),
    ({"tolerance": 0}, ValueError, "positive"),
    ({"tolerance": float("nan")}, ValueError, "positive"),
    ({"tolerance": "1e-2"}, TypeError, "number"),
    ({"keep_fp32": ["haed"]}, ValueError, "no module is named like 'haed'"),
    ({"keep_fp32": [nn.ReLU()]}, ValueError, "not part of the model"),
    ({"keep_fp32": [3]}, TypeError, "name patterns"),
    ({"samples": X}, TypeError, r"samples=\[sample\]"),
    ({"samples": [(X, X)]}, ValueError, r"samples\[0\] must be laid out like args"),
    ({"samples": [X, X.long()]}, ValueError, r"samples\[1\] has a 2-d torch.int64"),
    ({"samples": [X[:1]]}, ValueError, "dynamic_shapes"),
    ({"opset": 18}, TypeError, "'opset'"),
    ({"export_params": False}, ValueError, "no weights"),
    ({"training": torch.onnx.TrainingMode.TRAINING}, ValueError, "eval mode"),
    ({"dynamic_shapes": ({0: "n"},)}, ValueError, "dynamic_axes"),
]


@pytest.mark.parametrize(("changes", "kind", "words"), REFUSED)
def test_bad_arguments_are_refused_before_the_model_runs(tmp_path, monkeypatch, changes, kind, words):
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(8, 8)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    arguments = {"model": model, "args": X, "f": "model.onnx"} | changes
    with pytest.raises(kind, match=words):
        quick_export(arguments.pop("model"), arguments.pop("args"), arguments.pop("f"), **arguments)
    assert not list(tmp_path.iterdir())


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxscript", "onnxruntime", "tqdm"]))
import torch
from apex.amp.export.onnx import export_onnx
export_onnx(torch.nn.ReLU(), torch.ones(1), "model.onnx")
"""


def test_without_the_extra_the_error_names_the_install_command(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_EXTRA], cwd=tmp_path, capture_output=True, text=True
    )
    last_line = result.stderr.strip().splitlines()[-1]
    assert last_line.startswith("ImportError") and 'pip install ".[onnx]"' in last_line
