"""A bounded search of the objects that the user's code can reach, with the path to each."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from apex._torch.modules import own_buffers, own_children, own_parameters

_ATOMS = (str, bytes, int, float, complex, bool, type(None), CodeType, FrameType)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MOST_LINKS = 32
_MOST_ITEMS = 5_000  # of one container, so that a data set does not use up the search
_NOT_THE_USERS = ("torch", "apex", "builtins", "numpy", "typing", "collections", "functools", "_pytest")


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    """One link of a path such as `self.decoders[0].weight`."""

    value: Any
    text: str
    parent: Step | None = None
    registered: bool = False  # a submodule, parameter or buffer of the parent

    def chain(self) -> list[Step]:
        steps, step = [], self
        while step.parent is not None:
            steps.append(step)
            step = step.parent
        return [step, *reversed(steps)]

    @property
    def path(self) -> str:
        return "".join(step.text for step in self.chain())


def search(
    roots: Iterable[tuple[str, Any]],
    names: frozenset[str],
    budget: int,
    seen: set[int],
    stop_at: type = Tensor,
) -> Iterator[Step]:
    """Breadth first, each object once, through at most `budget` links. It runs none of the objects' code.

    Of a Python module or a class, only the attributes in `names` are followed.
    """
    queue = deque((Step(value, name), 0) for name, value in roots)
    while queue:
        step, depth = queue.popleft()
        if issubclass(type(step.value), _ATOMS) or id(step.value) in seen:
            continue
        seen.add(id(step.value))
        yield step
        if depth < _MOST_LINKS and budget > 0 and not issubclass(type(step.value), (Tensor, stop_at)):
            links = list(itertools.islice(_links(step, names), min(budget, _MOST_ITEMS)))
            budget -= len(links)
            queue.extend((link, depth + 1) for link in links if not issubclass(type(link.value), _ATOMS))


def _links(step: Step, names: frozenset[str]) -> Iterator[Step]:
    value, kind = step.value, type(step.value)
    if issubclass(kind, nn.Module) and "_modules" in vars(value):
        for slots in (own_parameters, own_buffers, own_children):
            yield from (Step(item, f".{name}", step, True) for name, item in slots(value).items())
    elif issubclass(kind, dict):
        yield from (Step(item, f"[{_key(key)}]", step) for key, item in _first(dict.items(value)))
    elif issubclass(kind, (list, tuple, deque)):
        base: Any = next(base for base in (list, tuple, deque) if issubclass(kind, base))
        fields = getattr(kind, "_fields", ())
        for index, item in enumerate(_first(base.__iter__(value))):
            yield Step(item, f".{fields[index]}" if index < len(fields) else f"[{index}]", step)
    elif kind is MethodType:
        yield Step(value.__self__, ".__self__", step)
    elif kind is functools.partial:
        yield from (Step(getattr(value, name), f".{name}", step) for name in ("func", "args", "keywords"))
    elif kind is FunctionType:
        yield from _function_links(value)
    for name, item in _attributes(value):
        if issubclass(kind, (ModuleType, type)):
            if name in names:
                yield Step(item, f".{name}", step)
        elif name not in _MODULE_INTERNALS and not name.startswith(("_amp_", "__")):
            yield Step(item, f".{name}", step)


def _function_links(function: FunctionType) -> Iterator[Step]:
    """What a function closes over and the globals that it names; each starts a path of its own."""
    code = function.__code__
    module = function.__globals__.get("__name__", "")
    if module.partition(".")[0] in _NOT_THE_USERS:
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield Step(cell.cell_contents, name)
        except ValueError:  # not assigned yet
            continue
    prefix = "" if module == "__main__" else f"{module}."
    for name in code.co_names:
        if name in function.__globals__:
            yield Step(function.__globals__[name], prefix + name)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    try:
        own = vars(value) if issubclass(kind, type) else object.__getattribute__(value, "__dict__")
        attributes = [(name, item) for name, item in _first(own.items()) if isinstance(name, str)]
    except (AttributeError, TypeError):
        attributes = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot).__name__ == "member_descriptor":
                    try:
                        attributes.append((name, slot.__get__(value)))
                    except AttributeError:  # an empty slot
                        continue
    return attributes


def _first(items: Iterable[Any]) -> list[Any]:
    return list(itertools.islice(items, _MOST_ITEMS))


def _key(key: Any) -> str:
    return repr(key) if type(key) in (str, int, bool, float) else f"<{type(key).__name__}>"


def variables(frame: FrameType) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
    """What a frame's code was given (arguments, closure, the globals that it names), and its other locals."""
    code, local = frame.f_code, dict(frame.f_locals)
    given = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
    outer = [(name, local.pop(name)) for name in given if name in local]
    outer += [(name, frame.f_globals[name]) for name in code.co_names if name in frame.f_globals]
    return outer, [] if frame.f_locals is frame.f_globals else list(local.items())
