"""Saving and restoring what a tracer changes by running the model."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch_private
from apex.amp import cache
from apex.amp.model import own_tensors

_ADDED_BY_FX = "_tensor_constant"  # a GraphModule is built from these after the trace


class RandomState:
    """The global generators of torch, CUDA, Python and numpy."""

    def __init__(self) -> None:
        self.cpu = torch.get_rng_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self.python = random.getstate()
        self.numpy_random = sys.modules.get("numpy.random")
        self.numpy = self.numpy_random and self.numpy_random.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        torch.cuda.set_rng_state_all(self.cuda)
        random.setstate(self.python)
        if self.numpy_random is not None:
            self.numpy_random.set_state(self.numpy)


class ModuleStates:
    """The attributes and buffers of modules. Parameters are large, and are copied only when written."""

    def __init__(self) -> None:
        self._dicts: dict[nn.Module, list[tuple[dict[str, Any], dict[str, Any]]]] = {}
        self._values: dict[Tensor, tuple[Tensor, Tensor | None]] = {}  # each tensor's memory, and a copy
        self._uncopied: dict[torch.UntypedStorage, list[Tensor]] = {}

    def add(self, root: nn.Module) -> None:
        if root in self._dicts:
            return
        for module in root.modules():
            tensors = [tensor for _, tensor in own_tensors(module)]
            if module in self._dicts or any(map(nn.parameter.is_lazy, tensors)):
                continue
            slots = vars(module), _torch_private.own_parameters(module), _torch_private.own_buffers(module)
            self._dicts[module] = [(live, dict(live)) for live in slots if isinstance(live, dict)]
            for tensor in (*tensors, *vars(module).values()):
                if (
                    type(tensor) in (Tensor, nn.Parameter)
                    and _is_ordinary(tensor)
                    and tensor not in self._values
                ):
                    self._add_tensor(tensor)

    def _add_tensor(self, tensor: Tensor) -> None:
        memory = tensor.data
        if isinstance(tensor, nn.Parameter):
            self._values[tensor] = memory, None
            self._uncopied.setdefault(memory.untyped_storage(), []).append(tensor)
        else:
            self._values[tensor] = memory, memory.clone()

    def before_write(self, written: Tensor) -> None:
        if type(written) in (Tensor, nn.Parameter) and _is_ordinary(written):
            for tensor in self._uncopied.pop(written.untyped_storage(), ()):
                memory = self._values[tensor][0]
                self._values[tensor] = memory, memory.clone()

    def restore(self) -> None:
        for dicts in self._dicts.values():
            for live, saved in dicts:
                for name in live.keys() - saved.keys() - {"training"}:
                    if not name.startswith(_ADDED_BY_FX):
                        del live[name]
                # Exporters switch to eval before they are first seen, so the saved flag is theirs.
                live.update({name: value for name, value in saved.items() if name != "training"})
        for tensor, (memory, values) in self._values.items():
            if not tensor.is_set_to(memory):
                tensor.data = memory
            # Through `.data`, so that a backward pass that is still to come does not see a new version.
            if values is not None and not torch.equal(memory, values):
                memory.copy_(values)
                cache.forget([tensor])


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (
        tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_inference()
    )


class TrainingFlags:
    """Exporters end with `model.train(was_training)`, which thaws the parts that were in eval mode."""

    def __init__(self, models: list[nn.Module]) -> None:
        flags = ({m: m.training for m in model.modules() if hasattr(m, "training")} for model in models)
        self._mixed = [of_model for of_model in flags if len(set(of_model.values())) > 1]

    def restore(self) -> None:
        for flags in self._mixed:
            root_flag = next(iter(flags.values()))
            if all(module.training == root_flag for module in flags):
                for module, flag in flags.items():
                    module.training = flag
