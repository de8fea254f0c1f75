"""What `import apex` costs, and which way the package's own imports run."""

import ast
import functools
import graphlib
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

import apex

PACKAGE = Path(apex.__file__).parent
LAYERS = [
    ("apex.kernels", "apex.onnx"),
    ("apex.optimizers", "apex.normalization", "apex.multi_tensor_apply", "apex.contrib"),
    ("apex.amp.casting", "apex.amp.wrap"),
    ("apex.amp.training",),
    ("apex.amp.export", "apex.parallel", "apex.fp16_utils", "apex.mlp", "apex.fused_dense"),
]
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


@functools.cache
def imports_of(module):
    """The modules of apex that it names anywhere: for types and inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {name if name in MODULES else node.module for name in inner}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names & MODULES.keys()


def test_there_is_no_import_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order()
    assert sorted(order) == sorted(MODULES)


def test_imports_run_one_way():
    def layer_of(module):
        return max((i for i, names in enumerate(LAYERS) if module.startswith(names)), default=-1)

    for module in filter(lambda module: layer_of(module) >= 0, MODULES):
        reached, waiting = set(), [module]
        while waiting:
            new = imports_of(waiting.pop()) - reached
            waiting += new
            reached |= new
        assert [name for name in reached if layer_of(name) > layer_of(module)] == [], module


def test_other_packages_use_only_the_named_parts_of_amp():
    named = {f"apex.amp.{name}" for name in ("interop", "levels", "model", "scaler")} | {"apex.amp"}
    for module in filter(lambda module: not module.startswith("apex.amp"), MODULES):
        assert {name for name in imports_of(module) if name.startswith("apex.amp")} <= named, module


def test_private_names_of_torch_stay_in_one_package():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_|foreach_)")
    users = {file.parent.name for file in PACKAGE.rglob("*.py") if private.search(file.read_text())}
    assert users == {"_torch"}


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
    assert 'pip install ".[convert]"' in str(error)
else:
    raise AssertionError
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    "statement", ["from apex import amp", "from apex.optimizers import FusedAdam", "import apex.__main__"]
)
@pytest.mark.parametrize("torch", ["None", "types.SimpleNamespace(__version__='2.9.1+cu128')"])
def test_a_missing_or_old_torch_ends_in_one_line_with_the_fix(statement, torch, tmp_path):
    program = f"import sys, types; sys.modules['torch'] = {torch}; import apex; {statement}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.splitlines()[-1].endswith('Run: pip install "torch>=2.10"')


def test_neither_the_package_nor_the_converter_requires_torch():
    assert not [name for name in importlib.metadata.requires("apex") if re.match(r"torch\b", name)]


def test_the_distribution_has_the_name_that_transformers_looks_up():
    assert importlib.metadata.version("apex") == apex.__version__
