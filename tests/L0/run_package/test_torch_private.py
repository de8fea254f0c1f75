"""torch's private names: each exists today, and a release that drops one breaks only what needs it."""

import ast
import concurrent.futures
import json
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import _torch
from apex._torch import autograd, distributed, modules, tensors, tracers


def paths_in(file):
    tree = ast.parse(file.read_text())
    stand_ins = {"_C": "torch._C"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            names, values = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
            for name, value in zip(names, values, strict=False):
                if ast.unparse(value).startswith("private("):
                    stand_ins[name.id] = value.args[0].value
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in stand_ins:
            yield f"{stand_ins[node.value.id]}.{node.attr}"
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("look_up", "renamed"):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            yield from (argument.value for argument in arguments if isinstance(argument, ast.Constant))


FOUND = {path for file in Path(_torch.__file__).parent.glob("*.py") for path in paths_in(file)}
PATHS = sorted(path for path in FOUND if "._" in path)


def test_the_names_exist():
    assert len(PATHS) > 40 and [path for path in PATHS if not _torch.exists(path)] == []


def test_each_missing_name_breaks_only_its_own_feature():
    program = Path(__file__).with_name("without_a_name.py")
    done = subprocess.run([sys.executable, program, *PATHS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert list(outcomes) == PATHS
    for path, failures in outcomes.items():
        assert "import" not in failures, path
        for message in failures.values():
            assert path in message and f"torch {torch.__version__}" in message, (path, message)
    unrelated = [
        path for path in PATHS if path.startswith(("torch.distributed", "torch._dynamo", "torch.onnx"))
    ]
    assert unrelated and [path for path in unrelated if "training" in outcomes[path]] == []
    assert "training" in outcomes["torch._C._push_on_torch_function_stack"]


def test_attributes_of_objects():
    ddp = nn.parallel.DistributedDataParallel
    assert callable(ddp._run_ddp_forward) and callable(getattr(nn.Module, modules.REPLICATE_METHOD))
    assert distributed.COMM_HOOKS in ddp.__init__.__code__.co_names
    assert {"_rebuild_buckets", "_autograd_hook", "prepare_for_backward"} <= set(
        dir(torch.distributed.Reducer)
    )
    optimizer = torch.optim.SGD([torch.ones(1)])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert hasattr(optimizer.step, modules.SCHEDULER_MARK)
    layer = nn.Linear(1, 1)
    assert getattr(layer, modules.COMPILED_CALL) is None
    assert modules.uncompiled(torch.compile(layer)) is layer


def test_aliases_are_counted():
    tensor = torch.ones(2)
    assert tensors.tensors_on(tensor.untyped_storage()) == 1
    alias = tensor.data
    assert tensors.tensors_on(alias.untyped_storage()) == 2


def test_a_write_in_another_thread_clears_the_mark():
    tensors.lazy_clone(tensor := torch.ones(2))
    assert tensor.sum() == 2 and tensors.is_marked(tensor)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(tensor.data.zero_)
    assert not tensors.is_marked(tensor)


def test_a_checkpoint_is_found_behind_its_hooks():
    def block(x):
        seen.append(autograd.checkpoint_behind(autograd.saved_tensors_hooks(False)[0]))
        return x.sin()

    seen = []
    checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=False)
    assert callable(seen[0].recompute_fn)


def test_asking_the_tracer_does_not_end_the_trace():
    hidden = torch.ones(1, requires_grad=True)

    def function(x):
        assert tracers.jit_tracer_knows(x) and not tracers.jit_tracer_knows(hidden)
        return x + 1

    assert (
        torch.jit.trace(function, torch.ones(1, requires_grad=True), check_trace=False)(torch.zeros(1)) == 1
    )
