"""Saving and restoring what a tracer changes by running the model."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from apex._torch.modules import SLOTS
from apex._torch.tracers import unobserved
from apex.amp.model.state_dicts import own_tensors

_ABSENT = object()
_ADDED_BY_FX = "_tensor_constant"  # a GraphModule is built from these after the trace


class RandomState:
    """The global generators of torch, CUDA, Python and numpy."""

    def __init__(self) -> None:
        self.read_torch()
        self.python = random.getstate()
        self.numpy_random = sys.modules.get("numpy.random")
        self.numpy = self.numpy_random and self.numpy_random.get_state()

    def read_torch(self) -> None:
        self.cpu = torch.get_rng_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def is_current(self) -> bool:
        now = RandomState()
        return (
            all(map(torch.equal, (now.cpu, *now.cuda), (self.cpu, *self.cuda)))
            and now.python == self.python
            and pickle.dumps(now.numpy) == pickle.dumps(self.numpy)
        )

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        torch.cuda.set_rng_state_all(self.cuda)
        random.setstate(self.python)
        if self.numpy_random is not None:
            self.numpy_random.set_state(self.numpy)


class _Attributes:
    """One of a module's dicts. The user may have written to it since the trace, and that has to stay."""

    def __init__(self, module: nn.Module, slot: str | None) -> None:
        self.module, self.slot = module, slot
        self.before = self.after = self.now()

    @property
    def live(self) -> dict[str, Any]:
        return vars(self.module) if self.slot is None else vars(self.module)[self.slot]

    def now(self) -> dict[str, Any]:
        return dict(dict.items(self.live))  # the real tensors, whatever stands in for them

    def restore(self) -> None:
        # Exporters switch to eval before they are first seen, so the saved flag is theirs.
        for name in (self.before.keys() | self.after.keys()) - {"training", *SLOTS}:
            if dict.get(self.live, name, _ABSENT) is self.after.get(name, _ABSENT):
                if name in self.before:
                    dict.__setitem__(self.live, name, self.before[name])
                elif not name.startswith(_ADDED_BY_FX):
                    del self.live[name]


class ModuleStates:
    """The attributes and buffers of modules. Parameters are large, and are copied only when written."""

    def __init__(self) -> None:
        self._attributes: dict[nn.Module, list[_Attributes]] = {}
        self._values: dict[Tensor, tuple[Tensor, Tensor | None]] = {}  # each tensor's memory, and a copy
        self._uncopied: dict[torch.UntypedStorage, list[Tensor]] = {}
        self._generators: dict[torch.Generator, Tensor] = {}

    def add(self, root: nn.Module) -> None:
        if root in self._attributes:
            return
        for module in root.modules():
            tensors = [tensor for _, tensor in own_tensors(module)]
            if module in self._attributes or any(map(nn.parameter.is_lazy, tensors)):
                continue
            slots = (slot for slot in SLOTS[:2] if isinstance(vars(module).get(slot), dict))
            self._attributes[module] = [_Attributes(module, slot) for slot in (None, *slots)]
            for value in (*tensors, *vars(module).values()):
                self.add_value(value)

    def add_value(self, value: Any) -> None:
        if type(value) is torch.Generator:
            self._generators.setdefault(value, value.get_state())
        elif type(value) in (Tensor, nn.Parameter) and _is_ordinary(value) and value not in self._values:
            memory = value.data
            self._values[value] = (
                memory,
                None if value.requires_grad or type(value) is nn.Parameter else memory.clone(),
            )
            if self._values[value][1] is None:
                self._uncopied.setdefault(memory.untyped_storage(), []).append(value)

    def note_changes(self, modules: Iterable[nn.Module] | None) -> None:
        """Take what these modules (None: all) hold now as the tracer's doing."""
        for module in self._attributes if modules is None else modules:
            for attributes in self._attributes.get(module, ()):
                attributes.after = attributes.now()

    def before_write(self, written: Tensor) -> None:
        if type(written) in (Tensor, nn.Parameter) and _is_ordinary(written):
            for tensor in self._uncopied.pop(written.untyped_storage(), ()):
                memory = self._values[tensor][0]
                self._values[tensor] = memory, memory.clone()

    def undo_all(self) -> None:
        with unobserved():
            self.note_changes(None)
            self.restore()

    def restore(self) -> None:
        for of_module in self._attributes.values():
            for attributes in of_module:
                attributes.restore()
        for generator, state in self._generators.items():
            generator.set_state(state)
        for tensor, (memory, values) in self._values.items():
            if not tensor.is_set_to(memory):
                tensor.data = memory
            # Through `.data`, so that a backward pass that is still to come does not see a new version.
            if values is not None and not torch.equal(memory, values):
                memory.copy_(values)


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (
        tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_inference()
    )


class TrainingFlags:
    """Some exporters end with `model.train(was_training)`, which thaws the parts that were in eval mode."""

    def __init__(self) -> None:
        self._flags: dict[nn.Module, bool] = {}

    def note(self, models: Iterable[nn.Module]) -> None:
        self._flags |= {m: m.training for model in models for m in model.modules() if hasattr(m, "training")}

    def restore(self, models: Iterable[nn.Module]) -> None:
        for model in models:
            flags = {module: self._flags[module] for module in model.modules() if module in self._flags}
            root_flag = next(iter(flags.values()), None)
            if all(module.training == root_flag for module in flags):
                for module, flag in flags.items():
                    module.training = flag
