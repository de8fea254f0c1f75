"""Bad arguments are refused before the slow work."""

import io
import subprocess
import sys

import pytest
import torch
from L0.amp_onnx.checks import quick_export
from torch import nn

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
    ({"precision": "int4"}, ValueError, "'fp16', 'bf16', 'fp32'"),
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
    assert last_line.startswith("ImportError") and 'pip install ".[convert]"' in last_line
