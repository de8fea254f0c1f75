"""Inputs that are no samples: made up from nothing, or varied from a real one in its values or its sizes."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.arrays import Arrays, is_sorted
from apex.onnx.files import map_type_of
from apex.onnx.graph import downstream, inputs_of, name_of, op_of
from apex.onnx.job import Case
from apex.onnx.samples import fixed_size, numpy_type

Key = TypeVar("Key")

ANY_SIZE = range(1, sys.maxsize)
MAX_MADE_UP_ELEMENTS = 1 << 26
# For the first axis and for the others: a sequence, a photograph, a second of sound, channels.
_GUESSED_SIZES = ((2, 64), (1, 64), (1, 224), (1, 16_000), (1, 3), (1, 1))
_MOST_EMPTY_AXES = 8


def made_up(graph: ir.Graph, path: Path, seed: int) -> Iterator[Case]:
    """Guesses at an input, of which the caller takes the first that the model runs."""
    tried = []
    # Last, each inner axis is empty in turn, as a decoder's cache is at the start.
    inner = (getattr(size, "value", None) for value in graph.inputs for size in list(value.shape or ())[1:])
    guesses: list[tuple[bool, tuple[int, int], dict[str, int]]] = [
        *((signed, sizes, {}) for signed in (True, False) for sizes in _GUESSED_SIZES),
        *[(True, _GUESSED_SIZES[0], {name: 0}) for name in dict.fromkeys(inner) if name][:_MOST_EMPTY_AXES],
    ]
    for signed, (first, rest), given in guesses:
        named = dict(given)
        shapes = [_guessed_shape(value, first, rest, named) for value in graph.inputs]
        if sum(map(math.prod, shapes)) <= MAX_MADE_UP_ELEMENTS and (signed, shapes) not in tried:
            tried.append((signed, shapes))
            random = np.random.default_rng(seed)
            pairs = zip(graph.inputs, shapes, strict=True)
            feeds = {name_of(value): _guessed_values(value, shape, random, signed) for value, shape in pairs}
            yield made_up_case(feeds)
    if not tried:
        raise ValueError(
            f"The inputs of {path} have more than {MAX_MADE_UP_ELEMENTS:,} elements, which is the limit for "
            "made-up ones. Pass real samples."
        )


def made_up_case(feeds: Arrays) -> Case:
    return Case(made_up_label(feeds), feeds, is_real=False)


def made_up_label(arrays: Mapping[Any, Any]) -> str:
    return "a made-up input of shape " + ", ".join(
        str(tuple(getattr(x, "shape", ()))) for x in arrays.values()
    )


def _guessed_shape(value: ir.Value, first: int, rest: int, named: dict[str, int]) -> list[int]:
    sizes = []
    for axis, size in enumerate(value.shape or ()):
        guess = first if axis == 0 else 3 if axis == 1 and len(value.shape or ()) == 4 and rest > 64 else rest
        if name := getattr(size, "value", None):
            guess = named.setdefault(name, guess)
        sizes.append(guess if (fixed := fixed_size(size)) is None else fixed)
    return sizes


def _guessed_values(value: ir.Value, shape: list[int], random: np.random.Generator, signed: bool) -> Any:
    if kind := map_type_of(value):
        return {"1" if kind.map_type.key_type == onnx.TensorProto.STRING else 1: 1.0}
    dtype = numpy_type(value)
    array: np.ndarray
    if dtype.kind == "f":
        array = random.standard_normal(shape, np.float32) if signed else random.random(shape, np.float32)
    elif dtype == np.uint8:
        array = random.integers(256, size=shape)
    elif dtype.kind in "iu" and (rows := table_rows(value)):
        array = random.integers(rows, size=shape)
    else:  # a mask, a length or a count
        array = np.full(shape, "1") if dtype.kind == "O" else np.ones(shape)
    array = np.asarray(array).astype(dtype)
    return [array, array] if isinstance(value.type, ir.SequenceType) else array


def table_rows(value: ir.Value) -> int:
    """The length of the shortest table in which `value` is looked up."""
    moved = downstream([value], lambda node: op_of(node) in ops.MOVES - ops.SHAPE_READERS - {"Gather"})
    tables = [inputs_of(node)[0].const_value for node in moved if op_of(node) == "Gather"]
    return min((table.shape.numpy()[0] for table in tables if table is not None), default=0)


def varied(arrays: Mapping[Key, Any], seed: int) -> Iterator[dict[Key, Any]]:
    """Other values from the same ranges. Nothing is known of what the model accepts, so the candidates go
    from bold to cautious."""
    random = np.random.default_rng(seed)
    numbers = {
        key: x for key, x in arrays.items() if isinstance(x, np.ndarray) and x.size and x.dtype.kind in "fiub"
    }
    data = {key: x for key, x in numbers.items() if _is_data(x)}
    # With nothing but masks or dummies such as torch.ones, the first input is the data.
    data = data or dict(itertools.islice(numbers.items(), 1))
    padded = {key: _padded(x) for key, x in numbers.items() if key not in data}
    for changes in (
        padded | {key: _shuffled(x, random, 1 + seed, mirror=True) for key, x in data.items()},
        {key: _shuffled(x, random, 1 + seed, mirror=False) for key, x in data.items()},
        {key: x[::-1] for key, x in data.items() if x.ndim},
        {key: x * 0.9 for key, x in data.items() if x.dtype.kind == "f"},
    ):
        if not all(np.array_equal(x, arrays[key]) for key, x in changes.items()):
            yield {**arrays, **{key: np.array(x, arrays[key].dtype, order="C") for key, x in changes.items()}}


def _is_data(array: np.ndarray) -> bool:
    """Not a mask, which has two values, nor lengths, offsets or positions, which are sorted."""
    if ((array == array.min()) | (array == array.max())).all():
        return False
    return bool(np.isfinite(array).all()) if array.dtype.kind == "f" else not is_sorted(array)


def _padded(mask: np.ndarray) -> np.ndarray:
    """A mask that hides nothing proves nothing: hide its last position."""
    hides_nothing = (mask == 1).all() or (mask.dtype == bool and not mask.any())
    if mask.ndim < 2 or mask.shape[-1] < 2 or mask.dtype.kind == "f" or not hides_nothing:
        return mask
    mask = mask.copy()
    mask.flat[-1] = not mask.flat[-1]
    return mask


def _shuffled(array: np.ndarray, random: np.random.Generator, shift: int, *, mirror: bool) -> np.ndarray:
    """Neighbours stay neighbours."""
    moved = np.roll(array[..., ::-1], shift, -1) if array.ndim else array
    if array.dtype.kind != "f":
        return _other_integers(array, moved)
    low, high = float(array.min()), float(array.max())
    noise = random.standard_normal(array.shape, np.float32)
    if low == high or not math.isfinite(high - low):
        return array + (noise if mirror else np.abs(noise)) * (abs(low) if 0 < abs(low) < math.inf else 1) / 2
    # Mirrored, a sum or a mean changes sign, and a branch that tracing fixed shows.
    moved = -moved if mirror and low < -high / 2 and high > -low / 2 else moved
    # A little noise makes round numbers inexact. More would make a photograph or a sound unlike any real one.
    return (moved + 0.01 * array.std(dtype=np.float64) * noise).clip(low, high)


def _other_integers(array: np.ndarray, moved: np.ndarray) -> np.ndarray:
    for other in (moved, array[::-1] if array.ndim else array):
        if not np.array_equal(other, array):
            return other
    # All alike. The next value towards zero is as valid an index, and after 0 so is 1 in any real table.
    other = array.copy()
    last = int(other.flat[-1])
    other.flat[-1] = last - 1 if last > 0 else last + 1
    return other


def resized(
    given: Mapping[Key, np.ndarray], axes: Mapping[Key, Mapping[int, range]]
) -> Iterator[dict[Key, Any]]:
    """`axes` has the sizes that each dynamic axis may have. Axes of equal size stay equal. Smaller comes
    first: it is cheaper, and within any position table."""
    largest_integers = [int(x.max()) for x in given.values() if x.dtype.kind in "iu" and x.size]

    def step(size: int, *, far: bool) -> int:
        stride = 32 if size % 32 == 0 and size > 32 else 1
        smaller = max(size // (2 * stride) * stride, 2) if far else size - stride
        is_indexed = any(smaller <= value <= size for value in largest_integers)
        if size > 2 and not is_indexed:
            return smaller
        return step(size, far=False) if far else size + stride

    rules: list[Callable[[int], int]] = [
        lambda size: step(size, far=True),  # one step away, a size that tracing fixed errs too little to show
        lambda size: step(size, far=False),
        lambda size: 2 * size,
        lambda size: max(size // 2, 1),
    ]
    old = {(index, axis): given[index].shape[axis] for index in axes for axis in axes[index]}
    subsets = [[pair for pair in old if old[pair] == size] for size in sorted(set(old.values()))]
    seen = []
    for chosen, rule in itertools.product([list(old), *subsets], rules):
        sizes = {pair: rule(old[pair]) for pair in chosen}
        allowed = all(size in axes[index][axis] and old[index, axis] for (index, axis), size in sizes.items())
        if allowed and sizes not in seen and any(size != old[pair] for pair, size in sizes.items()):
            seen.append(sizes)
            arrays = dict(given)
            for (index, axis), size in sizes.items():
                # Each slice is repeated in place, so whatever was sorted stays sorted.
                arrays[index] = arrays[index].take(
                    np.arange(size) * min(old[index, axis], size) // size, axis
                )
            changes = {old[pair]: size for pair, size in sizes.items()}
            yield {index: _relengthed(array, changes) for index, array in arrays.items()}


def _relengthed(array: np.ndarray, changes: Mapping[int, int]) -> np.ndarray:
    """In a list of lengths, a sequence that filled its axis still does."""
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size or not is_sorted(array):
        return array
    longest = int(array.max())
    if longest <= 2 or longest not in changes:
        return array
    return np.where(array == longest, changes[longest], np.minimum(array, changes[longest])).astype(
        array.dtype
    )
