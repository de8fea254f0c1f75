"""Find the matrix products and convolutions that have a weight, with the bias and gain that follow each."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.graph import inputs_of, is_float32, op_of, read, small_constant, spread

_MIXERS = ops.PRODUCTS | ops.NORMS
_NARROWEST = 8  # side of a matrix. Below that, its scales take more room than its weights save.


class NoIntegerForm(Exception):
    """Says why, in words for the report."""


@dataclass(eq=False)
class Layer:
    """`result` is `gain` times the product of `data` and `weight`, plus `offset`. Both are by output."""

    node: ir.Node
    weight: ir.Value
    is_turned: bool  # the weight is stored with the outputs first
    gain: np.ndarray
    offset: np.ndarray
    reads_raw_input: bool = False  # with no product or norm between, which would spread a NaN over its row
    followers: list[ir.Node] = field(default_factory=list)  # whose work the gain and the offset do

    @property
    def data(self) -> ir.Value:
        return inputs_of(self.node)[0]

    @property
    def result(self) -> ir.Value:
        return [self.node, *self.followers][-1].outputs[0]

    @property
    def is_convolution(self) -> bool:
        return op_of(self.node) == "Conv"

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.weight)

    def matrix(self) -> np.ndarray:
        """Of a matrix product: inputs by outputs."""
        stored = read(self.weight.const_value)
        return stored.T if self.is_turned else stored


def shape_of(weight: ir.Value) -> tuple[int, ...]:
    assert weight.const_value is not None
    return tuple(weight.const_value.shape.numpy())


def sole_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    is_sole = len(readers) == 1 and readers[0].graph is value.graph and not value.is_graph_output()
    return readers[0] if is_sole else None


def find_layers(graph: ir.Graph) -> tuple[list[Layer], dict[ir.Node, str]]:
    """Also why each other product is none. The layers of one weight all read it the same way round."""
    layers, others, is_turned = [], {}, dict[ir.Value, bool]()
    raw = spread(graph, filter(is_float32, graph.inputs), lambda node, _: op_of(node) not in _MIXERS)
    for node in (node for node in graph.all_nodes() if op_of(node) in ops.PRODUCTS):
        try:
            layer = _layer(node)
            if is_turned.setdefault(layer.weight, layer.is_turned) != layer.is_turned:
                raise NoIntegerForm("another layer reads its weight the other way round")
        except NoIntegerForm as why:
            others[node] = str(why)
        else:
            layer.reads_raw_input = layer.data in raw
            _absorb_followers(layer)
            layers.append(layer)
    return layers, others


def _stored_behind(value: ir.Value) -> tuple[ir.Value, bool]:
    """The value that this one is a copy of, and whether it is transposed."""
    is_turned = False
    while (node := value.producer()) and op_of(node) in ("Identity", "Transpose"):
        order = tuple(node.attributes.get_ints("perm") or (1, 0))
        if op_of(node) == "Transpose" and order != (1, 0):
            break
        value, is_turned = inputs_of(node)[0], is_turned != (op_of(node) == "Transpose")
    return value, is_turned


def _layer(node: ir.Node) -> Layer:
    op, get = op_of(node), node.attributes
    if op not in ("Conv", "Gemm", "MatMul"):
        raise NoIntegerForm(f"{node.op_type} has no integer form")
    data, given, *rest = inputs_of(node)
    weight, is_turned = _stored_behind(given)
    if get.get_int("transA", 0) or _stored_behind(data)[0].is_initializer():
        raise NoIntegerForm("its first operand is a weight, or is transposed")
    if weight.const_value is None or not is_float32(weight) or (is_turned and op == "Conv"):
        raise NoIntegerForm("its weight is put together as the file runs")
    shape, is_turned = shape_of(weight), is_turned != bool(get.get_int("transB", 0))
    if op != "Conv" and (len(shape) != 2 or min(shape) < _NARROWEST):
        raise NoIntegerForm(f"its weight is not one matrix of at least {_NARROWEST} by {_NARROWEST}")
    width = shape[0 if is_turned or op == "Conv" else 1]
    if (bias := _by_channel(rest[0], width, 0) if rest else np.zeros(width)) is None:
        raise NoIntegerForm("its bias is not one constant for each output")
    gain = np.full(width, get.get_float("alpha", 1.0))
    return Layer(node, weight, is_turned, gain, bias * get.get_float("beta", 1.0))


def _by_channel(value: ir.Value, width: int, later_axes: int, most_axes: int = 2) -> np.ndarray | None:
    """A constant that is the same along every axis but the channels', which has so many axes after it."""
    array = small_constant(value)
    if array is None or array.dtype != np.float32 or array.ndim > most_axes or not np.isfinite(array).all():
        return None
    is_along = array.size == width and array.ndim > later_axes and array.shape[-1 - later_axes] == width
    return (
        np.broadcast_to(array.reshape(-1), width).astype(np.float64) if is_along or array.size == 1 else None
    )


def _absorb_followers(layer: Layer) -> None:
    """A matrix product takes its bias. A convolution also takes a batch norm, which has no integer form."""
    width, rank = len(layer.gain), len(layer.shape)
    axes = (rank - 2, rank) if layer.is_convolution else (0, 1)
    while (node := sole_reader(layer.result)) and (op := op_of(node)) and len(node.outputs) == 1:
        others = [value for value in inputs_of(node) if value is not layer.result]
        is_norm = op == "BatchNormalization" and layer.is_convolution and len(others) == 4
        given = [_by_channel(value, width, *((0, 1) if is_norm else axes)) for value in others]
        vectors = [vector for vector in given if vector is not None]
        if not vectors or len(vectors) < len(given):
            return
        if is_norm:
            gain = vectors[0] / np.sqrt(vectors[3] + node.attributes.get_float("epsilon", 1e-5))
            offset = vectors[1] - gain * vectors[2]
        elif op == "Add" or (op == "Mul" and layer.is_convolution):
            gain, offset = (np.ones(width), vectors[0]) if op == "Add" else (vectors[0], np.zeros(width))
        else:
            return
        layer.gain, layer.offset = layer.gain * gain, layer.offset * gain + offset
        layer.followers.append(node)
