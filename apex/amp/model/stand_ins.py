"""Stand-ins for a model's tensors in another dtype, which only one thread sees.

Tracers read a model's weights before they run it, so it is the modules' dicts that answer with stand-ins. The
weights and their masters stay as they are, and other threads go on using them.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from apex._torch import modes
from apex._torch.modules import SLOTS
from apex._torch.tracers import unobserved
from apex.amp.casting.cache import with_values
from apex.amp.levels import HALF_DTYPES
from apex.amp.model.state_dicts import own_tensors, state_dict_hook
from apex.amp.state import process
from apex.optimizers.masters import current_values

Wanted = Callable[[nn.Module], torch.dtype | None]


class StandIns:
    """`wanted(module)` gives the dtype in which this thread is to see that module just now, if any.

    Float32 is for its 16-bit tensors, and a 16-bit type for its float32 weights.
    """

    def __init__(self, wanted: Wanted) -> None:
        self.wanted, self.thread_id = wanted, threading.get_ident()
        self.are_eager = False  # in a call that may be trained through
        self.covered: dict[nn.Module, None] = {}
        self.made: dict[int, tuple[Any, Any]] = {}  # by the id of the original, so tied tensors stay tied
        self.assigned: dict[tuple[int, str], Any] = {}  # what a tracer has put in a stand-in's place

    def cover(self, module: nn.Module) -> None:
        if not isinstance(module, torch.jit.ScriptModule) and module not in self.covered:
            self.covered[module] = None
            for name in SLOTS:
                if not isinstance(slots := vars(module)[name], _Slots):
                    vars(module)[name] = _Slots(module, slots)

    def forget(self) -> None:
        """After a trace: the next one gets the weights as they are then."""
        self.made.clear()
        self.assigned.clear()

    def of(self, owner: nn.Module, value: Any) -> Any:
        if id(value) not in self.made:
            with unobserved(), torch.inference_mode(False):
                stand_in = (
                    self._of_tensor(owner, value) if isinstance(value, Tensor) else self._of_script(value)
                )
            self.made[id(value)] = value, stand_in
        return self.made[id(value)][1]

    def _of_tensor(self, owner: nn.Module, tensor: Tensor) -> Tensor:
        hook = state_dict_hook(owner)
        if tensor.dtype is torch.float32:
            values = tensor.detach().to(self.wanted(owner))
            if not (values.is_meta or torch.equal(values.isinf(), tensor.isinf())):
                return tensor
        elif hook is not None and tensor in hook.masters:
            values = current_values(hook.masters[tensor])
        else:
            values = tensor.detach().float()
        return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values

    def _of_script(self, script: nn.Module) -> nn.Module:
        """A traced parent shares its TorchScript children with the model, so these are copied whole."""
        twin = copy.deepcopy(script)
        for original, copied in zip(script.modules(), twin.modules(), strict=True):
            for name, tensor in own_tensors(original):
                if tensor.dtype in HALF_DTYPES:
                    stand_in = self.of(original, tensor)
                    setattr(copied, name, with_values(tensor, stand_in.data) if self.are_eager else stand_in)
        return twin

    @contextlib.contextmanager
    def for_all_threads(self) -> Iterator[None]:
        """For dynamo, which reads the dicts from C."""
        views = [(module, name, vars(module)[name]) for module in self.covered for name in SLOTS]
        for module, name, view in views:
            vars(module)[name] = dict(view.items())
        try:
            yield
        finally:
            for module, name, view in views:
                vars(module)[name] = view


class _Slots(dict[str, Any]):
    """Takes the place of a module's dict of parameters, buffers or children, and writes through to it."""

    def __init__(self, module: nn.Module, original: dict[str, Any]) -> None:
        super().__init__(original)
        self.module, self.original = module, original

    def _stand_ins_for(self, name: str) -> StandIns | None:
        value = dict.get(self, name)
        for stand_ins in reversed(process.stand_ins):
            if stand_ins.thread_id == threading.get_ident() and self.module in stand_ins.covered:
                owner = value if isinstance(value, nn.Module) else self.module
                if (
                    (width := _width_of(value))
                    and (dtype := stand_ins.wanted(owner))
                    and width != dtype.itemsize
                ):
                    return stand_ins
        return None

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        if torch.compiler.is_dynamo_compiling() or (stand_ins := self._stand_ins_for(name)) is None:
            return value
        key = id(self), name
        return stand_ins.assigned[key] if key in stand_ins.assigned else stand_ins.of(self.module, value)

    def __setitem__(self, name: str, value: Any) -> None:
        if (stand_ins := self._stand_ins_for(name)) is not None:
            stand_ins.assigned[id(self), name] = value
        else:
            dict.__setitem__(self, name, value)

    def __iter__(self) -> Iterator[str]:  # so that `dict(slots)` asks `__getitem__`
        return dict.__iter__(self)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def values(self) -> Any:
        return [self[name] for name in self]

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(dict.items(self))

    def released(self) -> dict[str, Any]:
        for name in self.original.keys() - self.keys():
            del self.original[name]
        self.original.update(dict.items(self))
        return self.original


def _width_of(value: Any) -> int | None:
    """In bytes, for what may have a stand-in."""
    with modes.without_function_modes():
        if isinstance(value, torch.jit.ScriptModule):
            return 2 if any(t.dtype in HALF_DTYPES for t in (*value.parameters(), *value.buffers())) else None
        if type(value) in (Tensor, nn.Parameter) and value.dtype in HALF_DTYPES:
            return 2
        return 4 if type(value) is nn.Parameter and value.dtype is torch.float32 else None


@contextlib.contextmanager
def standing_in(modules: Iterable[nn.Module], wanted: Wanted) -> Iterator[StandIns]:
    stand_ins = StandIns(wanted)
    with process.lock:
        process.stand_ins = [*process.stand_ins, stand_ins]
        for module in list(modules):
            stand_ins.cover(module)
    try:
        yield stand_ins
    finally:
        with process.lock:
            process.stand_ins = [other for other in process.stand_ins if other is not stand_ins]
            for module in stand_ins.covered:
                if all(module not in other.covered for other in process.stand_ins):
                    vars(module).update({name: vars(module)[name].released() for name in _views_of(module)})


def _views_of(module: nn.Module) -> list[str]:
    return [name for name in SLOTS if isinstance(vars(module)[name], _Slots)]


def fp32_weights(models: Iterable[nn.Module]) -> contextlib.AbstractContextManager[StandIns]:
    """For a block of this thread, the models have their masters, or else their 16-bit tensors upcast."""
    modules = {module for model in models for module in model.modules()}
    return standing_in(modules, lambda module: torch.float32 if module in modules else None)


def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers writes the parameters' dtype into the config, and later loads the weights in it."""
    with fp32_weights([model]):
        return type(model).save_pretrained(model, *args, **kwargs)
