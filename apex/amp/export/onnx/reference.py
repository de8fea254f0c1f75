"""Run the model for reference values: in true fp32, safely on a GPU, and unnoticed by other threads."""

import contextlib
import copy
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from apex._torch import modes, pytree
from apex._torch.dispatch import ThreadDispatchMode, argument_types
from apex._torch.dynamo import compiler_unharmed
from apex._torch.modules import COMPILED_CALL, uncompiled
from apex.amp.export.onnx.calls import Call, result_leaves
from apex.amp.export.snapshots import ModuleStates
from apex.amp.export.wrappers import set_for_now

# Operators whose factors torch may round to TF32 or bf16, by the name of the flag that allows it.
_PRECISION_FLAGS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "addmm", "addbmm", "addmv", "baddbmm"), "matmul"),
    **dict.fromkeys(("convolution", "_convolution"), "conv"),
    "_cudnn_rnn": "rnn",
}
_CUDNN_FLAT_WEIGHTS = 3  # the argument that cuDNN rebuilds if it is None
_INDEX_TYPES = (torch.int32, torch.int64)
# Beside those that take an index, these check their operands' values with a device-side assert.
_ASSERTING = (
    "_assert_async",
    "bernoulli",
    "binary_cross_entropy",
    "masked_scatter",
    "multinomial",
    "poisson",
)


def with_fp32_script(model: torch.nn.Module) -> torch.nn.Module:
    """TorchScript's weights cannot be swapped for a while, so a 16-bit scripted model is copied."""
    if isinstance(model, torch.jit.ScriptModule):
        dtypes = {tensor.dtype for tensor in (*model.parameters(), *model.buffers())}
        if dtypes & {torch.float16, torch.bfloat16}:
            with torch.no_grad():
                return copy.deepcopy(model).float()
    return model


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode, without the caller's autocast, gradients or compiled children."""
    flags = {module: module.training for module in model.modules() if hasattr(module, "training")}
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if (inner := uncompiled(module)) is not module:
                set_for_now(module, "forward", inner, undo)
            elif getattr(module, COMPILED_CALL, None) is not None:
                set_for_now(module, COMPILED_CALL, None, undo)
            if isinstance(module, torch.fx.GraphModule):  # that of an ExportedProgram refuses both
                for switch in {"train", "eval"} & vars(module).keys():
                    set_for_now(module, switch, getattr(torch.nn.Module, switch).__get__(module), undo)
        for module, flag in flags.items():
            undo.callback(setattr, module, "training", flag)
        if flags.get(model):
            undo.callback(model.train)
        if any(flags.values()):
            model.eval()
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(device_type, enabled=False))
        undo.enter_context(torch.no_grad())
        yield


@contextlib.contextmanager
def undoing_forward(model: torch.nn.Module) -> Iterator[None]:
    """Undo what a forward pass does to buffers and attributes, so that every pass starts alike."""
    modules = ModuleStates()
    modules.add(model)
    try:
        yield
    finally:
        modules.undo_all()


def run_eagerly(model: torch.nn.Module, call: Call, *, made_up: bool = False) -> list[Any]:
    """The leaves of the model's result."""
    # Inference mode would hand whole layers to the dispatch mode, and hide the products in them.
    with torch.inference_mode(False), torch.no_grad():
        args, kwargs = call.copy().arguments()
        with undoing_forward(model), _undoing_python_draws():
            with compiler_unharmed(), _ReferenceOps(made_up):
                result = model(*args, **kwargs)
            leaves = result_leaves(result)
            return [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


@contextlib.contextmanager
def _undoing_python_draws() -> Iterator[None]:
    """Python's and numpy's generators do not say who drew, so they are rewound only if nobody else runs."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
            random.setstate(python)
            np.random.set_state(numpy)


class _ReferenceOps(ThreadDispatchMode):
    """Does op by op what torch's flags and generators would do for every thread of the process."""

    def __init__(self, made_up: bool) -> None:
        super().__init__()
        self._made_up = made_up
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Inside TorchScript, function modes are still on, and would take these ops for the model's own.
        with modes.without_function_modes():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not hasattr(func, "overloadpacket"):  # torch.cond and its kin
            return func(*(self._watched(arg) if callable(arg) else arg for arg in args), **kwargs)
        name = func.overloadpacket.__name__
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if self._made_up and any(tensor.is_cuda for tensor in tensors):
            _rehearse(func, name, tensors, args, kwargs)
        if name in _PRECISION_FLAGS and _is_rounded(_PRECISION_FLAGS[name], tensors[0]):
            return _in_float64(func, name, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and (seeded := _with_generator(func, args)):
            device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
            own = self._generators.setdefault(device, torch.Generator(device))
            return seeded(*args, **kwargs | {"generator": kwargs.get("generator") or own})
        return func(*args, **kwargs)

    def _watched(self, function: Any) -> Any:
        def call(*args: Any) -> Any:
            with self:
                return function(*args)

        return call


def _rehearse(func: Any, name: str, tensors: list[torch.Tensor], args: Any, kwargs: Any) -> None:
    """Try the op on the CPU, where a bad index is an exception. On a GPU it ends the CUDA context."""
    if name.rstrip("_") in _ASSERTING or any(tensor.dtype in _INDEX_TYPES for tensor in tensors):
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), (args, kwargs))
        func(*args, **kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))


def _with_generator(func: Any, args: Any) -> Any:
    """The overload of a random op that differs from `func` only in taking a generator, if there is one."""
    wanted = argument_types(func) | {"generator": "Optional[Generator]"}
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    if "generator" not in list(wanted)[: len(args)]:
        return next((op for op in overloads if argument_types(op) == wanted), None)


def _is_rounded(kind: str, operand: torch.Tensor) -> bool:
    backends = torch.backends
    backend = (
        backends.mkldnn if not operand.is_cuda else backends.cuda if kind == "matmul" else backends.cudnn
    )
    return operand.dtype == torch.float32 and getattr(backend, kind).fp32_precision in ("tf32", "bf16")


def _in_float64(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    def converted(tree: Any, source: torch.dtype, target: torch.dtype) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda t: t.to(target) if t.dtype == source else t, tree)

    if name == "_cudnn_rnn":
        args = (*args[:_CUDNN_FLAT_WEIGHTS], None, *args[_CUDNN_FLAT_WEIGHTS + 1 :])
    args, kwargs = converted((args, kwargs), torch.float32, torch.float64)
    return converted(func(*args, **kwargs), torch.float64, torch.float32)
