"""What `import apex` costs, and which way the package's own imports run."""

import ast
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import apex

PACKAGE = Path(apex.__file__).parent
LAYERS = [
    ("apex.kernels",),
    ("apex.optimizers", "apex.normalization", "apex.multi_tensor_apply", "apex.contrib"),
    ("apex.amp",),
    ("apex.amp.export", "apex.parallel", "apex.fp16_utils", "apex.mlp", "apex.fused_dense"),
]


def layer_of(module):
    return max((i for i, names in enumerate(LAYERS) if module.startswith(names)), default=-1)


def imports_in(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    facades = {PACKAGE / "amp" / "__init__.py", PACKAGE / "__main__.py"}
    for file in set(PACKAGE.rglob("*.py")) - facades:
        module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        assert [name for name in imports_in(file) if layer_of(name) > layer_of(module)] == [], module


def test_private_names_of_torch_stay_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_|foreach_)")
    users = [file.name for file in PACKAGE.rglob("*.py") if private.search(file.read_text())]
    assert users == ["_torch_private.py"]


def test_importing_is_quiet_and_needs_no_onnx(tmp_path):
    program = """
import sys, torch
for name in ("onnx", "onnx_ir", "onnxscript", "onnxruntime", "tqdm"):
    sys.modules[name] = None
import apex
assert "apex.amp" not in sys.modules
apex.amp, apex.optimizers, apex.normalization, apex.parallel, apex.fp16_utils, apex.multi_tensor_apply
assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
try:
    apex.amp.export_onnx(torch.nn.Linear(2, 2), torch.ones(2), "model.onnx")
except ImportError as error:
    assert 'pip install ".[onnx]"' in str(error)
else:
    raise AssertionError
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_distribution_has_the_name_that_transformers_looks_up():
    assert importlib.metadata.version("apex") == "0.1"
