"""The tensors inside an op's arguments, and inside whatever a model takes or returns."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an op's arguments, also those in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def map_arguments(
    function: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`map_nested` for an op's arguments, where only plain lists and tuples hold tensors."""
    walk = _Walk(function, None)
    return walk.visit_argument(tuple(args)), {name: walk.visit_argument(v) for name, v in kwargs.items()}


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    def cast_batch(batch: Any) -> Any:
        names = _parameters_of(batch.to)
        if "dtype" in names[1:]:
            return batch.to(dtype=dtype)
        if not (names and "dev" in names[0]):
            return batch.to(dtype)
        # Its `to` is for devices, and would cast indices too.
        attributes = getattr(batch, "__dict__", {})
        cast = cast_floats(attributes, dtype)
        return batch if cast is attributes else _updated_object(batch, cast)

    return map_nested(
        value, lambda t: t.to(dtype) if t.dtype is not dtype and t.is_floating_point() else t, cast_batch
    )


def _parameters_of(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters) if inspect.ismethod(method) else []


def map_nested(
    value: Any, function: Callable[[Tensor], Tensor], for_batch: Callable[[Any], Any] | None = None
) -> Any:
    """Apply `function` to each tensor. A container keeps its type, and its identity if nothing in it changes.

    An object of another kind that has a `to` method, such as a batch class, goes to `for_batch`.
    """
    return _Walk(function, for_batch).visit(value)


class _Walk:
    def __init__(self, function: Callable[[Tensor], Tensor], for_batch: Callable[[Any], Any] | None) -> None:
        self.function, self.for_batch = function, for_batch
        self.done: list[tuple[Tensor, Tensor]] = []
        self.replaced = 0  # dynamo cannot tell by `is` whether a tuple has changed

    def visit(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self._counted(item, self._visit_tensor(item))
        if item is None or isinstance(item, (str, int, float, nn.Module, type)):
            return item
        if isinstance(item, Mapping):
            changes = self._changes(item.items())
            return _updated_mapping(item, changes) if changes else item
        if isinstance(item, (list, tuple, deque, set, frozenset)):
            changes = self._changes(enumerate(item))
            return (
                _rebuilt_sequence(item, [changes.get(i, old) for i, old in enumerate(item)])
                if changes
                else item
            )
        if dataclasses.is_dataclass(item):
            changes = self._changes([(f.name, getattr(item, f.name, None)) for f in dataclasses.fields(item)])
            return _updated_object(item, changes) if changes else item
        if self.for_batch is not None and callable(getattr(item, "to", None)):
            return self._counted(item, self.for_batch(item))
        return item

    def visit_argument(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self._visit_tensor(item)
        return type(item)([self.visit_argument(i) for i in item]) if type(item) in (list, tuple) else item

    def _visit_tensor(self, tensor: Tensor) -> Tensor:
        for source, result in self.done[-8:]:  # so that attention's `query is key` survives
            if source is tensor:
                return result
        self.done.append((tensor, self.function(tensor)))
        return self.done[-1][1]

    def _changes(self, pairs: Any) -> dict[Any, Any]:
        changes = {}
        for key, old in pairs:
            before = self.replaced
            new = self.visit(old)
            if self.replaced > before:
                changes[key] = new
        return changes

    def _counted(self, old: Any, new: Any) -> Any:
        if new is not old:
            self.replaced += 1
        return new


def _updated_mapping(mapping: Any, changes: dict[Any, Any]) -> Any:
    if type(mapping) is dict or not isinstance(mapping, MutableMapping):
        return type(mapping)({**mapping, **changes})
    if dataclasses.is_dataclass(mapping) and torch.compiler.is_dynamo_compiling():
        return type(mapping)(**{**mapping, **changes})  # dynamo cannot copy transformers' outputs
    result = copy.copy(mapping)
    if not isinstance(mapping, dict):  # the copy would share the dict that it wraps
        inner = {name: copy.copy(value) for name, value in vars(result).items() if isinstance(value, dict)}
        vars(result).update(inner)
    for key, value in changes.items():
        result[key] = value
    return result


def _rebuilt_sequence(sequence: Any, items: list[Any]) -> Any:
    if hasattr(sequence, "_fields"):
        return type(sequence)(*items)
    if type(sequence) is not list and isinstance(sequence, (list, deque)):
        result = copy.copy(sequence)
        result.clear()
        result.extend(items)
        return result
    return type(sequence)(items)


def _updated_object(instance: Any, changes: dict[str, Any]) -> Any:
    result = copy.copy(instance)
    for name, value in changes.items():
        object.__setattr__(result, name, value)
    return result
