"""The import path under which programs written for NVIDIA's apex look for these helpers."""

from collections.abc import Callable
from typing import Any

from apex._nested import map_nested
from apex.amp.model import O2StateDictHook

__all__ = ["O2StateDictHook", "applier"]


def applier(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to each tensor inside `value`, and to each other object that has a `to` method."""
    return map_nested(value, fn, fn)
