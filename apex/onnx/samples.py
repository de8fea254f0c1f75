"""The user's samples: found, read, and checked against the model's inputs."""

import glob
import os
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from apex.onnx.arrays import Arrays
from apex.onnx.files import map_type_of
from apex.onnx.graph import HALF_TYPES, name_of
from apex.onnx.job import Case

_PROTOS = "input_*.pb"  # ONNX's own test data: a folder for each sample, and a file for each input


def load(samples: Iterable[Case | Path], graph: ir.Graph) -> list[Case]:
    """In the types that the model takes. Raises with a message that names the sample."""
    cases = []
    for sample in samples:
        if isinstance(sample, Case):
            cases.append(sample)
        else:
            cases += [Case(str(path), _read(path, graph)) for path in _find(sample)]
    return [_checked(case, graph) for case in cases]


def _find(given: Path) -> list[Path]:
    matches = [given] if given.exists() else map(Path, glob.glob(os.path.expanduser(given), recursive=True))
    found = []
    for path in _in_order(matches):
        is_collection = path.is_dir() and not _is_sample(path)
        found += _in_order(filter(_is_sample, path.iterdir())) if is_collection else [path]
    if not found:
        raise FileNotFoundError(
            f"There is no sample {'in ' if given.is_dir() else ''}{str(given)!r}: save one with "
            "np.savez(path, name=array). A folder may hold .npz files, .npy files or test_data_set_* folders."
        )
    return list(dict.fromkeys(found))


def _is_sample(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob(_PROTOS))
    return path.suffix.lower() in (".npy", ".npz") and not path.name.startswith(".")


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """9 comes before 10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def _read(path: Path, graph: ir.Graph) -> Arrays:
    if path.is_dir():
        return _read_protos(path, graph)
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if not isinstance(loaded, np.ndarray):
                return {name: np.asarray(loaded[name]) for name in loaded.files}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise ValueError(
            f"{path} is no .npz file of plain arrays, and no such .npy file. Pickled objects are never "
            "loaded: save it with np.savez(path, name=array)."
        ) from None
    if len(names := list(map(name_of, graph.inputs))) != 1:
        raise ValueError(
            f"{path} holds one array, but the model's inputs are {names}: save them with np.savez(path, "
            "name=array)."
        )
    return {names[0]: loaded}


def _read_protos(folder: Path, graph: ir.Graph) -> Arrays:
    """An input is known by the name in its file, or else by the file's number."""
    feeds, names = {}, list(map(name_of, graph.inputs))
    if len(paths := _in_order(folder.glob(_PROTOS))) > len(names):
        raise ValueError(f"{folder} has {len(paths)} inputs, but the model's inputs are {names}.")
    for path, value in zip(paths, graph.inputs, strict=False):
        kind: Any = onnx.TensorProto, onnx.numpy_helper.to_array
        if isinstance(value.type, ir.SequenceType):
            kind = onnx.SequenceProto, onnx.numpy_helper.to_list
        elif isinstance(value.type, ir.OptionalType):
            kind = onnx.OptionalProto, onnx.numpy_helper.to_optional
        try:
            proto = kind[0].FromString(path.read_bytes())
            if getattr(proto, "external_data", None):
                raise ValueError
            feeds[proto.name if proto.name in names else name_of(value)] = kind[1](proto)
        except (DecodeError, KeyError, TypeError, ValueError):
            raise ValueError(f"{path} is no {kind[0].__name__} that holds its data: save it again.") from None
    return feeds


def _checked(case: Case, graph: ir.Graph) -> Case:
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


def _fitted(item: Any, value: ir.Value, kind: Any, label: str) -> Any:
    if isinstance(kind, ir.OptionalType):
        return None if item is None else _fitted(item, value, kind.elem_type, label)
    if isinstance(kind, ir.SequenceType) and np.iterable(item):
        return [_fitted(part, value, kind.elem_type, label) for part in item]
    subject, wanted = f"{label}: input {value.name!r}", numpy_type(value)
    if map_type_of(value):
        if not isinstance(item, dict):
            raise ValueError(f"{subject} is a map: give it as a dict, to apex.onnx.convert.")
        return {np.asarray(key).item(): np.asarray(entry).item() for key, entry in item.items()}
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
    sizes = None if value.shape is None else [fixed_size(size) for size in value.shape]
    if sizes is not None and not (
        len(sizes) == array.ndim
        and all(size in (None, n) for size, n in zip(sizes, array.shape, strict=True))
    ):
        raise ValueError(
            f"{subject} has shape {list(array.shape)}, but the model takes {value.shape}: reshape it."
        )
    return fitted


def numpy_type(value: ir.Value) -> np.dtype:
    return np.dtype(np.float32) if value.dtype is None or value.dtype in HALF_TYPES else value.dtype.numpy()


def fixed_size(size: object) -> int | None:
    return size if isinstance(size, int) and size >= 0 else None
