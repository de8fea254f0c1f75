"""Fails, by name, when torch moves or changes something private that apex relies on."""

import ast
import functools
import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import _torch_private as private


def dotted_names():
    for node in ast.walk(ast.parse(inspect.getsource(private))):
        if isinstance(node, ast.Attribute) and (name := ast.unparse(node)).startswith(("torch.", "_C.")):
            yield name.replace("_C.", "torch._C.", name.startswith("_C."))


@pytest.mark.parametrize("name", sorted(set(dotted_names())))
def test_name_exists(name):
    import torch._dynamo

    assert functools.reduce(getattr, name.split(".")[1:], torch) is not None


def test_attributes_of_objects():
    ddp = nn.parallel.DistributedDataParallel
    assert callable(ddp._run_ddp_forward) and callable(getattr(nn.Module, private.REPLICATE_METHOD))
    assert private.COMM_HOOKS in ddp.__init__.__code__.co_names
    assert {"_rebuild_buckets", "_autograd_hook", "prepare_for_backward"} <= set(
        dir(torch.distributed.Reducer)
    )
    optimizer = torch.optim.SGD([torch.ones(1)])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert hasattr(optimizer.step, private.SCHEDULER_MARK)
    layer = nn.Linear(1, 1)
    assert getattr(layer, private.COMPILED_CALL) is None
    assert private.uncompiled(torch.compile(layer)) is layer


def test_aliases_are_counted():
    tensor = torch.ones(2)
    assert private.tensors_on(tensor.untyped_storage()) == 1
    alias = tensor.data
    assert private.tensors_on(alias.untyped_storage()) == 2


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_is_recognised_when_it_is_recomputed(use_reentrant):
    seen = []

    def block(x):
        recording, recomputed = private.checkpoints_on_stack()
        seen.append(recording[0] if recording else recomputed or private.running_autograd_node())
        assert private.may_be_in_checkpoint() or private.backward_pass_id() != -1
        return x.sin()

    checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=use_reentrant).backward()
    assert seen[0] is seen[1] is not None
    assert not private.may_be_in_checkpoint()


def test_asking_the_tracer_does_not_end_the_trace():
    hidden = torch.ones(1, requires_grad=True)

    def function(x):
        assert private.jit_tracer_knows(x) and not private.jit_tracer_knows(hidden)
        return x + 1

    assert (
        torch.jit.trace(function, torch.ones(1, requires_grad=True), check_trace=False)(torch.zeros(1)) == 1
    )
