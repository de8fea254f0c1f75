"""What several stages need to know of nodes and values, or do to them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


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


def in_order(graph: ir.Graph) -> Iterator[ir.Node]:
    """All nodes, each after those of its subgraphs."""
    for node in graph:
        for inner in subgraphs_of(node):
            yield from in_order(inner)
        yield node


def branch_results(node: ir.Node, index: int) -> list[ir.Value]:
    """What an If's output is, in each of its branches."""
    return [graph.outputs[index] for graph in subgraphs_of(node)]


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


def spread(
    graph: ir.Graph, seeds: Iterable[ir.Value], through: Callable[[ir.Node, set[ir.Value]], bool]
) -> set[ir.Value]:
    """The floats that derive from `seeds` by way of nodes that `through` accepts, given those found so far.
    Unlike `downstream`, it follows them into and out of subgraphs."""
    found = set(seeds)

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            is_reached = not found.isdisjoint(inputs_of(node))
            for body in subgraphs_of(node):
                found.update(filter(is_float32, body.inputs) if is_reached else ())
                visit(body)
                is_reached |= not found.isdisjoint(body.outputs)
            if op_of(node) == "If":
                found.update(
                    v for i, v in enumerate(node.outputs) if found.intersection(branch_results(node, i))
                )
            elif is_reached and through(node, found):
                found.update(value for value in node.outputs if value.dtype in (FLOAT, None))

    visit(graph)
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


def small_constant(value: ir.Value | None) -> np.ndarray | None:
    """The values of a setting such as an axis or an epsilon, or of a vector such as a bias."""
    return read(value.const_value) if value is not None and 0 < size_of(value) <= 1 << 17 else None


def lazy(
    tensor: ir.TensorProtocol, dtype: ir.DataType, convert: Callable[[np.ndarray], np.ndarray]
) -> ir.LazyTensor:
    """`tensor` in another form, made only when it is read, so that a model holds no copy of its weights."""

    def make() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(convert(read(tensor))), dtype)

    return ir.LazyTensor(make, dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)


class Builder:
    """Makes nodes with fresh names, each put just before the node `place`."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self.opset = model, model.opset_imports[""]
        self._taken = {*map(name_of, values_of(model)), *map(name_of, model.graph.all_nodes())}
        self._settings: dict[tuple[object, ...], ir.Value] = {}
        self.place: ir.Node

    def __call__(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """`axes` becomes an input in the opsets where it is one."""
        domain, _, op_type = op.rpartition("::")
        self._model.opset_imports.setdefault(domain, 1)
        if "axes" in attributes and self.opset >= (18 if op in ("ReduceMax", "ReduceMin") else 13):
            inputs = (*inputs, self.setting(attributes.pop("axes")))
        name = self._fresh(f"{op_type}_{len(self._taken)}")
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=[ir.Value(name=name)], name=name)
        self.place.prepend(node)
        return node.outputs[0]

    def constant(self, array: np.ndarray, name: str = "constant") -> ir.Value:
        tensor = ir.Tensor(np.asarray(array, order="C"))
        value = ir.val(self._fresh(name), tensor.dtype, tensor.shape, const_value=tensor)
        self._model.graph.register_initializer(value)
        return value

    def setting(self, values: Any, dtype: type = np.int64) -> ir.Value:
        """A small constant, which is stored once however many nodes read it."""
        array: np.ndarray = np.asarray(values, dtype)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._settings:
            self._settings[key] = self.constant(array)
        return self._settings[key]

    def name(self, value: ir.Value) -> None:
        """The node that gives `value` takes the name of the one at `place`, whose work it does."""
        node = value.producer()
        assert node is not None
        node.name, self.place.name = self.place.name, node.name

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes the readers of `old`, and its name, type and shape."""
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        name = old.name
        self.retire(old)
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)

    def retire(self, value: ir.Value) -> None:
        """Nothing needs it any more, and nobody must find it by its name."""
        value.name = self._fresh(f"{value.name}_old")

    def _fresh(self, name: str) -> str:
        return fresh_name(name, self._taken)
