"""The model under export: unwrapped, in eval mode, and afterwards as it was."""

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from apex.amp.export.onnx.calls import Call, result_leaves

Selector = torch.nn.Module | type[torch.nn.Module] | str


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    while True:
        if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif (compiled := dict(model.named_children()).get("_orig_mod")) is not None:
            model = compiled
        else:
            return model


def select_modules(given: torch.nn.Module, keep_fp32: Iterable[Selector] | Selector) -> set[str]:
    """Every name, in the unwrapped model, of the selected modules and of what they contain."""
    model = unwrap(given)
    is_one = isinstance(keep_fp32, torch.nn.Module | type | str) or not isinstance(keep_fp32, Iterable)
    named = [*model.named_modules(remove_duplicate=False), *given.named_modules(remove_duplicate=False)]
    chosen: set[torch.nn.Module] = set()
    selectors: Any = [keep_fp32] if is_one else keep_fp32
    for selector in selectors:
        if isinstance(selector, str):
            found = [
                module for name, module in named if name == selector or fnmatch.fnmatchcase(name, selector)
            ]
            if not found:
                examples = ", ".join(repr(name) for name, _ in list(model.named_modules())[1:6])
                raise ValueError(
                    f"keep_fp32: no module is named like {selector!r}. A pattern must match a whole name "
                    f"from model.named_modules(), such as {examples or repr('')}; '*' matches anything."
                )
        elif isinstance(selector, torch.nn.Module):
            found = [module for _, module in named if module is selector]
            if not found:
                raise ValueError(f"keep_fp32: this {type(selector).__name__} is not part of the model.")
        elif isinstance(selector, type) and issubclass(selector, torch.nn.Module):
            found = [module for _, module in named if _is_a(module, selector)]
        else:
            raise TypeError(f"keep_fp32 takes modules, module classes and name patterns, not {selector!r}.")
        chosen.update(inner for module in found for inner in module.modules())
    return {name for name, module in model.named_modules(remove_duplicate=False) if module in chosen}


def _is_a(module: torch.nn.Module, kind: type) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "original_name", None) == kind.__name__ or isinstance(module, kind)
    return isinstance(module, kind)


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode, without the fused attention path, which no exporter takes and which zeroes padding."""
    flags = {module: module.training for module in model.modules() if hasattr(module, "training")}
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        if any(flags.values()):
            model.eval()
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        if flags.get(model):
            model.train()
        for module, flag in flags.items():
            module.training = flag


@contextlib.contextmanager
def without_trace(model: torch.nn.Module, call: Call) -> Iterator[None]:
    """Undo what a forward pass does to buffers and random state, so that every pass starts alike."""
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    tensors = (*model.parameters(), *call.tensors.values())
    try:
        with torch.random.fork_rng(devices={tensor.device for tensor in tensors if tensor.is_cuda}):
            yield
    finally:
        for module, name, buffer, values in saved:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if buffer.layout == torch.strided and not torch.equal(buffer, values):
                buffer.data.resize_as_(values).copy_(values)


@contextlib.contextmanager
def _true_fp32(call: Call) -> Iterator[None]:
    """A caller's autocast block would make the reference 16-bit."""
    with contextlib.ExitStack() as stack:
        for device_type in {tensor.device.type for tensor in call.tensors.values()}:
            if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def run_eagerly(model: torch.nn.Module, call: Call) -> list[Any]:
    """The leaves of the model's result."""
    args, kwargs = call.copy().arguments()
    with without_trace(model, call), _true_fp32(call), torch.no_grad():
        leaves = result_leaves(model(*args, **kwargs))
        return [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
