"""Inputs for the model: read and checked, made up from nothing, or varied from a real one."""

import itertools
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.graph import HALF_TYPES, downstream, inputs_of, name_of, op_of
from apex.onnx.job import Arrays, Case

Key = TypeVar("Key")

MAX_MADE_UP_ELEMENTS = 1 << 26
# For the first axis and for the others: a sequence, a photograph, a second of sound, channels.
_GUESSED_SIZES = ((2, 64), (1, 64), (1, 224), (1, 16_000), (1, 3), (1, 1))
_MOST_EMPTY_AXES = 8


def checked(sample: Case | Path, graph: ir.Graph) -> Case:
    """The sample in the types that the model takes. Raises with a message that names it."""
    case = sample if isinstance(sample, Case) else Case(str(sample), _read(sample))
    inputs = {name_of(value): value for value in graph.inputs}
    required = {name for name, value in inputs.items() if not isinstance(value.type, ir.OptionalType)}
    if not required <= case.feeds.keys() <= inputs.keys():
        raise ValueError(
            f"{case.label} has {list(case.feeds)}, but the model's inputs are {list(inputs)}. Give each "
            f"array the name of its input, as in np.savez(path, **{{{next(iter(inputs), 'x')!r}: array}})."
        )
    feeds = {
        name: _fitted(case.feeds.get(name), value, value.type, case.label) for name, value in inputs.items()
    }
    return Case(case.label, feeds, case.expected)


def _read(path: Path) -> Arrays:
    if not path.is_file():
        raise FileNotFoundError(f"There is no sample {str(path)!r}: save it with np.savez(path, name=array).")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is no .npz file of plain arrays ({error}). Pickled objects are never loaded: save it "
            "with np.savez(path, name=array)."
        ) from None


def _fitted(item: Any, value: ir.Value, kind: Any, label: str) -> Any:
    if isinstance(kind, ir.OptionalType):
        return None if item is None else _fitted(item, value, kind.elem_type, label)
    if isinstance(kind, ir.SequenceType) and np.iterable(item):
        return [_fitted(part, value, kind.elem_type, label) for part in item]
    subject, wanted = f"{label}: input {value.name!r}", _numpy_type(value)
    try:
        array = np.asarray(item)
    except ValueError:
        raise ValueError(f"{subject} has rows of different lengths: pad them.") from None
    kinds = {"f": "f", "i": "iub", "u": "iub", "b": "iub", "O": "OUS"}.get(wanted.kind, wanted.kind)
    if array.dtype.kind not in kinds and array.dtype != wanted and array.dtype.name != "bfloat16":
        raise ValueError(f"{subject} is {array.dtype}, but the model takes {wanted}: convert it with astype.")
    with np.errstate(over="ignore"):
        fitted = np.array(array.astype(str) if wanted.kind == "O" else array, wanted, order="C")
    if wanted.kind in "iub" and (fitted != array).any():
        raise ValueError(f"{subject} has values that do not fit {wanted}, which the model takes.")
    sizes = None if value.shape is None else [_fixed(size) for size in value.shape]
    if sizes is not None and not (
        len(sizes) == array.ndim
        and all(size in (None, n) for size, n in zip(sizes, array.shape, strict=True))
    ):
        raise ValueError(
            f"{subject} has shape {list(array.shape)}, but the model takes {value.shape}: reshape it."
        )
    return fitted


def _numpy_type(value: ir.Value) -> np.dtype:
    return np.dtype(np.float32) if value.dtype is None or value.dtype in HALF_TYPES else value.dtype.numpy()


def _fixed(size: object) -> int | None:
    return size if isinstance(size, int) and size >= 0 else None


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
            yield Case(made_up_label(feeds), feeds)
    if not tried:
        raise ValueError(
            f"The inputs of {path} have more than {MAX_MADE_UP_ELEMENTS:,} elements, which is the limit for "
            "made-up ones. Pass real samples."
        )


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
        sizes.append(guess if (fixed := _fixed(size)) is None else fixed)
    return sizes


def _guessed_values(value: ir.Value, shape: list[int], random: np.random.Generator, signed: bool) -> Any:
    dtype = _numpy_type(value)
    array: np.ndarray
    if dtype.kind == "f":
        array = random.standard_normal(shape, np.float32) if signed else random.random(shape, np.float32)
    elif dtype == np.uint8:
        array = random.integers(256, size=shape)
    elif dtype.kind in "iu" and (rows := _table_rows(value)):
        array = random.integers(rows, size=shape)
    else:  # a mask, a length or a count
        array = np.full(shape, "1") if dtype.kind == "O" else np.ones(shape)
    array = np.asarray(array).astype(dtype)
    return [array, array] if isinstance(value.type, ir.SequenceType) else array


def _table_rows(value: ir.Value) -> int:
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


def is_sorted(array: np.ndarray) -> bool:
    steps = np.diff(array.astype(np.int64))
    return bool((steps >= 0).all() or (steps <= 0).all())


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


def has_nan(arrays: Arrays) -> bool:
    return any(
        isinstance(x, np.ndarray) and x.dtype.kind == "f" and np.isnan(x).any() for x in arrays.values()
    )
