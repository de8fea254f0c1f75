"""What several stages need to know of nodes and values, or do to them."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
DTYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp32": FLOAT}


def is_float32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == FLOAT


def op_of(node: ir.Node) -> str:
    """The operator's name, qualified unless it is a standard one."""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    graphs = (attr for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH)
    return [attr.as_graph() for attr in graphs if not attr.is_ref()]


def nodes_in(node: ir.Node) -> list[ir.Node]:
    """The node, and those of its subgraphs."""
    return [node, *(inner for graph in subgraphs_of(node) for inner in graph.all_nodes())]


def reads_of(node: ir.Node) -> Iterator[ir.Value]:
    """Every value that the node or its subgraphs read."""
    yield from inputs_of(node)
    for graph in subgraphs_of(node):
        yield from graph.outputs
        for inner in graph:
            yield from reads_of(inner)


def graphs_of(model: ir.Model) -> list[ir.Graph]:
    """The main graph, the bodies of the functions, and all their subgraphs."""
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    return [graph for body in bodies for graph in (body, *body.subgraphs())]


def initializers_of(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def values_of(model: ir.Model) -> list[ir.Value]:
    """Each value once, the model's inputs and outputs first."""
    values = [*model.graph.inputs, *model.graph.outputs, *initializers_of(model)]
    values += [value for graph in model.graphs() for value in graph.inputs]
    values += [value for node in model.graph.all_nodes() for value in node.outputs]
    return [value for value in dict.fromkeys(values) if value.name]


def size_of(value: ir.Value) -> int:
    """The number of elements of a constant; 0 for any other value."""
    return value.const_value.size if value.const_value is not None else 0


def fresh_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name


def give_own_node(graph: ir.Graph, index: int, name: str) -> None:
    """Make an output a value of its own, where it was an input, a constant or another output."""
    value = graph.outputs[index]
    copy = ir.Value(name=name, type=value.type, shape=value.shape, doc_string=value.doc_string)
    graph.append(ir.node("Identity", [value], outputs=[copy]))
    graph.outputs[index] = copy


def upstream(values: Iterable[ir.Value], through: Callable[[ir.Node], bool] = lambda _: True) -> set[ir.Node]:
    """The producers of `values`, and in turn those of every node that `through` accepts."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            if through(node):
                pending.extend(reads_of(node))
    return found


def downstream(values: Iterable[ir.Value], through: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """The readers of `values`, and in turn those of every node that `through` accepts."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        for node in set(pending.pop().consumers()) - found:
            found.add(node)
            if through(node):
                pending.extend(node.outputs)
    return found


def read(tensor: ir.TensorProtocol | None) -> np.ndarray:
    """A tensor's values. One on disk is not left mapped, so a pass over all weights holds only one."""
    assert tensor is not None
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        flat = np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
        return flat.reshape(tensor.shape.numpy())
    if tensor.dtype == ir.DataType.STRING:  # as onnxruntime takes them
        return np.char.decode(tensor.numpy().astype(bytes), errors="replace").astype(object)
    return tensor.numpy()


def lazy(
    tensor: ir.TensorProtocol, dtype: ir.DataType, convert: Callable[[np.ndarray], np.ndarray]
) -> ir.LazyTensor:
    """`tensor` in another form, made only when it is read, so that a model holds no copy of its weights."""

    def make() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(convert(read(tensor))), dtype)

    return ir.LazyTensor(make, dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def peak_of(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    if array.size == 0:
        return 0.0
    peak = max(float(array.max()), -float(array.min()))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0.0))
