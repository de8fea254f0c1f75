"""The arguments of one call to the model, and its results, as flat lists."""

import dataclasses
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from apex._torch import pytree
from apex.amp.export import reach


@dataclasses.dataclass(frozen=True)
class Call:
    """`leaves` are in the order in which the exporters make graph inputs of them."""

    leaves: list[Any]
    structure: Any

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        leaves, structure = pytree.tree_flatten((tuple(args), dict(kwargs)))
        return cls([_widened(leaf) for leaf in leaves], structure)

    @property
    def tensors(self) -> dict[int, torch.Tensor]:
        return {index: leaf for index, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)}

    def replacing(self, leaves: Mapping[int, Any]) -> "Call":
        return Call([leaves.get(index, leaf) for index, leaf in enumerate(self.leaves)], self.structure)

    def with_arrays(self, arrays: Mapping[int, np.ndarray]) -> "Call":
        """The reverse of `to_numpy`, for each tensor."""

        def like(tensor: torch.Tensor, array: np.ndarray) -> torch.Tensor:
            made = torch.tensor(array, device=tensor.device)
            return torch.view_as_complex(made) if tensor.is_complex() else made

        return self.replacing({index: like(tensor, arrays[index]) for index, tensor in self.tensors.items()})

    def differs_from(self, other: "Call") -> bool:
        return not all(torch.equal(tensor, other.leaves[index]) for index, tensor in self.tensors.items())

    def copy(self) -> "Call":
        """A model may write to its inputs, and an exporter merges inputs that are one tensor."""
        return self.replacing({index: tensor.clone() for index, tensor in self.tensors.items()})

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.tree_unflatten(self.leaves, self.structure)

    def leaf_names(self, model: torch.nn.Module) -> list[str]:
        """A name for each leaf, after the parameter of `forward` that receives it."""
        args, kwargs = self.arguments()
        parameters = [p.name for p in _parameters(model) if p.kind <= p.POSITIONAL_OR_KEYWORD]
        parameters += [f"args_{index}" for index in range(len(parameters), len(args))]
        names = []
        for name, argument in (*zip(parameters, args, strict=False), *kwargs.items()):
            count = len(pytree.tree_leaves(argument))
            names += [name] if count == 1 else [f"{name}_{index}" for index in range(count)]
        return names

    def bind_names(self, model: torch.nn.Module, names: Sequence[str]) -> list[str]:
        """torch hands out `input_names` in order. Here the name of an argument goes to that argument."""
        own = [name for index, name in enumerate(self.leaf_names(model)) if index in self.tensors]
        if len(names) > len(own) or all(name == own[i] or name not in own for i, name in enumerate(names)):
            return list(names)
        others = iter(name for name in names if name not in own)
        return [name if name in names else next(others, name) for name in own]


def example_call(
    model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None, *, reorder: bool
) -> Call:
    """`args` and `kwargs` as torch.onnx.export reads them. `reorder` sorts keywords as `forward` does."""
    args, kwargs = _split(args, kwargs)
    if parameters := _parameters(model):
        try:
            inspect.Signature(parameters).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"args do not fit {type(model).__name__}.forward: {error}. Pass a tuple of its arguments; a "
                "dict at the end holds keywords, so follow a dict argument with an empty one: (batch, {})."
            ) from None
    if reorder:
        kwargs = {p.name: kwargs[p.name] for p in parameters if p.name in kwargs} | kwargs
    following = [parameter.name for parameter in parameters[len(args) : len(args) + len(kwargs)]]
    if isinstance(model, torch.jit.ScriptModule) and list(kwargs) != following:
        raise TypeError(
            f"A TorchScript module is exported by position: give {following}, not {list(kwargs)}."
        )
    call = Call.of(args, kwargs)
    for name, leaf in zip(call.leaf_names(model), call.leaves, strict=True):
        _refuse_hidden_data(name, leaf)
    return call


def _refuse_hidden_data(name: str, leaf: Any) -> None:
    if isinstance(leaf, np.ndarray):
        raise TypeError("args hold a numpy array, which would become a constant: use torch.from_numpy.")
    if isinstance(leaf, torch.Tensor) or callable(leaf):
        return
    for step in reach.search([(name, leaf)], frozenset(), 1000, set(), stop_at=torch.nn.Module):
        if isinstance(step.value, torch.Tensor):
            raise TypeError(
                f"{step.path} would become a constant, as torch does not look for inputs inside a "
                f"{type(leaf).__name__}. Pass tensors in tuples, lists and plain dicts, as in dict(batch), "
                "or register a dataclass with torch.export.register_dataclass."
            )


def sample_calls(example: Call, samples: Iterable[Any]) -> list[Call]:
    """Each sample in the example's form. Keywords that a sample leaves out come from the example."""
    if isinstance(samples, torch.Tensor | np.ndarray | Mapping | str) or not isinstance(samples, Iterable):
        raise TypeError("samples must be a sequence of inputs, each like args: write samples=[sample].")
    return [_like(example, sample, f"samples[{index}]") for index, sample in enumerate(samples)]


def require_dynamic(label: str, call: Call, example: Call, axes: Mapping[int, Collection[int]]) -> None:
    """Raise unless `call` differs only where the graph lets it: in the leaves and axes of `axes`."""
    for index, (leaf, wanted) in enumerate(zip(call.leaves, example.leaves, strict=True)):
        if index not in axes and isinstance(leaf, int | float | str) and leaf != wanted:
            raise ValueError(
                f"{label} has {leaf!r} where args have {wanted!r}, which is built into the graph."
            )
        for axis in range(leaf.ndim if index in axes and isinstance(leaf, torch.Tensor) else 0):
            if leaf.shape[axis] != wanted.shape[axis] and axis not in axes[index]:
                raise ValueError(
                    f"{label} has shape {tuple(leaf.shape)} where args have {tuple(wanted.shape)}, but axis "
                    f"{axis} is fixed in the graph. Declare it in dynamic_shapes (or dynamic_axes)."
                )


def _like(example: Call, sample: Any, label: str) -> Call:
    example_args, example_kwargs = example.arguments()
    readings = [_split(sample, None), _split(sample, {})]
    if isinstance(sample, list):  # as a DataLoader gives it
        readings.append(_split(tuple(sample), None))
    for args, kwargs in readings:
        args = tuple(map(_in_order_of, args, example_args)) if len(args) == len(example_args) else args
        call = Call.of(args, example_kwargs | _in_order_of(kwargs, example_kwargs))
        if call.structure == example.structure:
            break
    else:
        raise ValueError(
            f"{label} must be laid out like args, with {len(example_args)} positional arguments and the "
            f"keywords {list(example_kwargs)}. For a model with several inputs write samples=[(x, y), ...]."
        )
    for leaf, wanted in zip(call.leaves, example.leaves, strict=True):
        if _kind(leaf) != _kind(wanted):
            raise ValueError(f"{label} has {_kind(leaf)} where args have {_kind(wanted)}: they must agree.")
    return call.replacing({i: call.leaves[i].to(tensor.device) for i, tensor in example.tensors.items()})


def _in_order_of(item: Any, model: Any) -> Any:
    if type(item) is dict and type(model) is dict:
        return {key: _in_order_of(item[key], model[key]) for key in model if key in item} | {
            key: value for key, value in item.items() if key not in model
        }
    return item


def _kind(leaf: Any) -> str:
    return (
        f"a {leaf.ndim}-d {leaf.dtype} tensor"
        if isinstance(leaf, torch.Tensor)
        else f"a {type(leaf).__name__}"
    )


def _split(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = args if type(args) is tuple else (args,)
    if kwargs is None and args and isinstance(args[-1], Mapping):
        return args[:-1], dict(args[-1])
    return args, dict(kwargs or {})


def _parameters(model: torch.nn.Module) -> list[inspect.Parameter]:
    if isinstance(model, torch.jit.ScriptModule):
        kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        forward: Any = model.forward
        return [
            inspect.Parameter(
                argument.name,
                kind,
                default=argument.default_value if argument.has_default_value() else required,
            )
            for argument in forward.schema.arguments[1:]
            if argument.name.isidentifier()
        ]
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):  # a built-in has no signature
        return []


def _widened(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.detach().float() if leaf.dtype in (torch.float16, torch.bfloat16) else leaf.detach()


def result_leaves(result: Any) -> Iterator[Any]:
    """The leaves of what the model returned, also inside containers that torch does not know."""
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, Mapping):
            yield from result_leaves(list(leaf.values()))
        elif isinstance(leaf, list | tuple):
            yield from result_leaves(list(leaf))
        elif dataclasses.is_dataclass(leaf):
            yield from result_leaves([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        elif isinstance(leaf, torch.Tensor | int | float | str | None):
            yield leaf
        else:
            raise TypeError(
                f"The model returns a {type(leaf).__name__}, which ONNX cannot hold. Return tensors, alone "
                "or in tuples, lists and dicts; for a transformers cache, set use_cache=False."
            )


def to_numpy(leaf: Any) -> np.ndarray:
    """A copy of the leaf as ONNX holds it: complex numbers are pairs."""
    tensor = _widened(torch.as_tensor(leaf))
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return np.array(tensor.numpy(force=True), order="C")
