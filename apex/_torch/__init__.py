"""Every private name of torch that apex relies on, in a file for each topic.

A name is looked up when it is first needed, so a release of torch that drops one breaks only its feature.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch


class MissingInTorch(RuntimeError):
    """This version of torch lacks a private name."""


def look_up(path: str) -> Any:
    try:
        return functools.reduce(_member, path.split(".")[1:], torch)
    except (AttributeError, ImportError) as error:
        raise MissingInTorch(
            f"This feature of apex needs {path}, which torch {torch.__version__} does not have. Upgrade "
            "apex, or install a version of torch that its README lists."
        ) from error


def _member(owner: Any, name: str) -> Any:
    if hasattr(owner, name) or not hasattr(owner, "__path__"):
        return getattr(owner, name)
    return importlib.import_module(f"{owner.__name__}.{name}")


def exists(path: str) -> bool:
    try:
        look_up(path)
    except MissingInTorch:
        return False
    return True


def private(path: str) -> Any:
    """A stand-in for a module or class of torch's, which looks each of its names up on first use."""
    stand_in = types.ModuleType(f"{__name__}: {path}")
    vars(stand_in)["__getattr__"] = _on_first_use(stand_in, lambda name: f"{path}.{name}")
    return stand_in


def renamed(module: str, **paths: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that offers these names of torch's, with no call in between."""
    return _on_first_use(sys.modules[module], paths.get)


def _on_first_use(module: types.ModuleType, path_of: Callable[[str], str | None]) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name.startswith("__") or (path := path_of(name)) is None:
            raise AttributeError(name)
        return vars(module).setdefault(name, look_up(path))

    return find


_C = private("torch._C")
pytree = private("torch.utils._pytree")
