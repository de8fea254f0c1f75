"""Read a file that nobody vouches for, and write one that other programs can read."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from apex.onnx.destination import signature
from apex.onnx.graph import graphs_of, initializers_of, lazy, read, reads_of, values_of

MAX_NESTING = 24  # of branches, loops and functions
MAX_NODES = 1_000_000  # with functions inlined
_MAX_SPARSE_ELEMENTS = 1 << 28
# Protocol buffers end at 2 GiB, and the graph needs some of that.
_SINGLE_FILE_LIMIT = 1_900_000_000
# External data starts on a page, so that it can be mapped. Smaller tensors stay in the file, where shape
# inference can read them.
_PAGE = 4096
_MAP_TYPE = "apex.onnx.map_type"


def load(path: Path) -> tuple[ir.Model, set[Path]]:
    """The model, and the files of its external data. Raises with a message that names the file."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}: give the path of an ONNX file.")
    with reading(path):
        model = _parse(path)
        return model, _attach_data(model, path)


class Refusal(Exception):
    """Why a file is refused, in words that follow its name."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Libraries fail in many ways on a damaged file. Each becomes a ValueError that names it."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"{path} {refusal}") from None
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(
            f"{path} is not valid ONNX: {' '.join(str(cause).split()):.300}. Export it again."
        ) from error


def _parse(path: Path) -> ir.Model:
    if path.stat().st_size >= 1 << 31:
        raise Refusal("is past 2 GiB, the limit of one ONNX file. Export it again with external data.")
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
        if not (proto.graph.output and proto.opset_import):
            raise DecodeError
    except DecodeError:
        raise Refusal(
            f"is truncated, is no ONNX file, or nests more than {MAX_NESTING} graphs. Download or export it "
            "again; if it came from Git LFS, run `git lfs pull`."
        ) from None
    _check_limits(proto)
    for opset in (opset for owner in (proto, *proto.functions) for opset in owner.opset_import):
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    _densify(proto.graph)
    _set_maps_aside(proto.graph)
    model = ir.from_proto(proto)
    model.graph.sort()
    for value in (*model.graph.outputs, *(value for node in model.graph for value in reads_of(node))):
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"nothing gives the value {value.name!r}")
    model.opset_imports.setdefault("", 13)  # for the Casts
    return model


def _densify(graph: onnx.GraphProto) -> None:
    """onnx_ir has no sparse tensors."""

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        if (
            math.prod(sparse.dims) > _MAX_SPARSE_ELEMENTS
            or sparse.values.external_data
            or sparse.indices.external_data
        ):
            raise Refusal(f"has a sparse tensor that is external or past {_MAX_SPARSE_ELEMENTS:,} elements.")
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = (
            values
        )
        return onnx.numpy_helper.from_array(array, sparse.values.name)

    graph.initializer.extend(map(dense, graph.sparse_initializer))
    del graph.sparse_initializer[:]
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _densify(attribute.g)
        elif attribute.name == "sparse_value":
            attribute.CopyFrom(onnx.helper.make_attribute("value", dense(attribute.sparse_tensor)))


def _set_maps_aside(graph: onnx.GraphProto) -> None:
    """onnx_ir has no maps, which models from scikit-learn take and return. `save` puts their types back."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField("map_type"):
            value.metadata_props.add(key=_MAP_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def map_type_of(value: ir.Value) -> onnx.TypeProto | None:
    text = value.metadata_props.get(_MAP_TYPE)
    return onnx.TypeProto.FromString(bytes.fromhex(text)) if text else None


def _restore_maps(path: Path) -> None:
    proto = onnx.load(path, "protobuf", load_external_data=False)
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for entry in [entry for entry in value.metadata_props if entry.key == _MAP_TYPE]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    path.write_bytes(proto.SerializeToString())


def _check_limits(proto: onnx.ModelProto) -> None:
    """Before anything slow is done to each node."""
    functions = {(f.domain, f.name, f.overload): f.node for f in proto.functions}

    @functools.cache
    def count_call(key: tuple[str, str, str], depth: int) -> int:
        return count(functions[key], depth)

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise Refusal(f"nests branches, loops or functions more than {MAX_NESTING} deep: flatten it.")
        total = len(nodes)
        for node in nodes:
            if total > MAX_NODES:
                break
            total += sum(count(attr.g.node, depth + 1) for attr in node.attribute if attr.HasField("g"))
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                total += count_call(key, depth + 1)
        return total

    if count(proto.graph.node, 0) > MAX_NODES:
        raise Refusal(f"has more than {MAX_NODES:,} nodes once its functions are inlined: split it.")


def _attach_data(model: ir.Model, path: Path) -> set[Path]:
    """Check each tensor's data, and point the external ones at their real files."""
    locate = functools.cache(functools.partial(_locate, path))
    found = set()

    def attached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            try:
                if tensor.dtype != ir.DataType.STRING and len(tensor.tobytes()) != tensor.nbytes:
                    raise ValueError
            except (TypeError, ValueError):
                raise Refusal(f"has broken data for the tensor {tensor.name!r}. Export it again.") from None
            return tensor
        data, start = locate(os.fspath(tensor.location)), tensor.offset or 0
        if (
            tensor.length not in (None, tensor.nbytes)
            or not 0 <= start <= data.stat().st_size - tensor.nbytes
        ):
            raise Refusal(
                f"needs other data for {tensor.name!r} than {str(tensor.location)!r} holds. That file is "
                "truncated, or another model's: download or export both again."
            )
        found.add(data)
        # With no base folder, onnx_ir leaves the checks to us: its own refuse Hugging Face's cache.
        external = ir.ExternalTensor(
            data, start, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name
        )
        return (
            external
            if tensor.nbytes >= _PAGE
            else ir.external_data.convert_tensors_from_external([external])[0]
        )

    for graph in graphs_of(model):
        for node in graph:
            for attr in list(node.attributes.values()):
                if attr.type == ir.AttributeType.TENSOR and not attr.is_ref():
                    node.attributes[attr.name] = ir.AttrTensor(attr.name, attached(attr.value))
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = attached(value.const_value)
    return found


def _locate(path: Path, location: str) -> Path:
    parts = PureWindowsPath(location)  # knows both separators
    data = Path(os.path.realpath(path.parent / location))
    if (
        parts.anchor
        or ".." in parts.parts
        or not any(map(data.is_relative_to, (path.parent.resolve(), path.resolve().parent)))
    ):
        raise Refusal(
            f"keeps its external data at {location!r}, which is absolute or leads outside the model's "
            "folder. Put the data beside the model, and save it again with that relative location."
        )
    if not data.is_file():
        raise FileNotFoundError(f"{path} needs its external data, {location!r}: copy that file beside it.")
    return data


def save(model: ir.Model, path: Path, *, external_data: bool, data_name: str | None = None) -> int:
    """Returns the number of bytes written. A model too large for one file gets external data in any case.

    The model is left reading its large tensors from the new data.
    """
    data = path.with_name(data_name or f"{path.name}.data")
    data.unlink(missing_ok=True)
    tensors = {value: value.const_value for value in initializers_of(model) if value.const_value is not None}
    large = {v: t for v, t in tensors.items() if t.dtype != ir.DataType.STRING and t.nbytes >= _PAGE}
    if large and (external_data or sum(tensor.nbytes for tensor in large.values()) > _SINGLE_FILE_LIMIT):
        with data.open("wb") as file:
            for value, tensor in large.items():
                file.write(bytes(-file.tell() % _PAGE))
                place = data.name, file.tell(), tensor.nbytes, tensor.dtype
                value.const_value = ir.ExternalTensor(
                    *place, shape=ir.Shape(tensor.shape.numpy()), name=value.name or "", base_dir=path.parent
                )
                is_packed = tensor.dtype.bitwidth < 8
                file.write(
                    tensor.tobytes() if is_packed else np.ascontiguousarray(read(tensor)).view(np.uint8).data
                )
            file.write(signature(path.name))
    else:
        for value, tensor in large.items():
            if isinstance(tensor, ir.ExternalTensor):
                value.const_value = lazy(tensor, tensor.dtype, np.asarray)
    ir.save(model, path, "protobuf")
    if any(_MAP_TYPE in value.metadata_props for value in values_of(model)):
        _restore_maps(path)
    return sum(file.stat().st_size for file in (path, data) if file.exists())
