"""Find the weights that may be in 8 bits, and fit each to the samples. That is done once, for all trials."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.calibrate import Calibration
from apex.onnx.formats.base import Target
from apex.onnx.formats.int8 import convolutions, grids, matrices, tables
from apex.onnx.formats.int8.layers import Layer, find_layers, shape_of
from apex.onnx.formats.int8.observations import Observations
from apex.onnx.formats.reasons import UNREACHED, Cause, Reason
from apex.onnx.graph import downstream, inputs_of, is_float32, name_of, op_of, read, size_of
from apex.onnx.runtimes.sessions import CPU
from apex.onnx.source import Source

_SMALL = 1024  # elements. Such a weight stays as it is, unless it is a layer's.


class Weights:
    """`exact` says which constants no rounding may touch, and why. `unbounded` values have no limit."""

    def __init__(
        self,
        source: Source,
        calibration: Calibration,
        target: Target,
        exact: Mapping[str, str],
        unbounded: Collection[str],
    ) -> None:
        self._target, self._nodes = target, list(source.model.graph.all_nodes())
        stored = filter(is_float32, source.model.graph.initializers.values())
        present = set(self._nodes)  # the nodes of a subgraph that has been dropped still count as readers
        readers_of = {weight: [n for n in _readers_of(weight) if n in present] for weight in stored}
        self.readers = {weight: readers for weight, readers in readers_of.items() if readers}
        self.barred: dict[ir.Value, Reason] = {}  # from 8 bits
        self.in_floats: dict[ir.Node, Reason] = {}  # the products that cannot compute in integers
        for weight, readers in self.readers.items():
            if reason := _bar(weight, readers, source.kept, calibration.ranges.reached, exact):
                self.barred[weight] = reason
        self.layers = self._find_layers(source.model.graph)
        maps = grids.families(self._nodes, [layer for layer in self.layers if layer.is_convolution])
        watched = {*maps, *map(grids.before_rectifier, maps)}
        seen = Observations(source.model, calibration, self.layers, watched)
        self.grids = grids.fit(maps, seen.ends, seen.positions)
        self._leave_out([layer for layer in self.layers if not seen.has_rows(layer)], UNREACHED)
        self.in_floats |= {x.node: why for x in self.layers if (why := self._why_in_floats(x, unbounded))}
        self.kernels: dict[tuple[Layer, bool], convolutions.Kernel] = {}  # True is for integers
        self.matrices: dict[ir.Value, matrices.Matrix] = {}
        self._fit_layers(seen)
        fitted = {layer.weight for layer in self.layers}
        self.tables: dict[ir.Value, tables.Table] = {}
        for weight in (w for w in self.readers if w not in self.barred and w not in fitted):
            if size_of(weight) < _SMALL:
                self.barred[weight] = Reason(Cause.UNSUPPORTED, "its weight is small")
            else:
                is_looked_up = any(looks_up_rows(node, weight) for node in self.readers[weight])
                table = tables.fit(weight, is_looked_up=is_looked_up)
                if 2 * np.count_nonzero(table.codes) < np.count_nonzero(read(weight.const_value)):
                    self.barred[weight] = Reason(Cause.RANGE, "most of its weight would round to zero")
                else:
                    self.tables[weight] = table

    def in_order(self) -> list[ir.Value]:
        """Those that may be in 8 bits, as the graph comes to them."""
        places = {node: place for place, node in enumerate(self._nodes)}
        allowed = (weight for weight in self.readers if weight not in self.barred)
        return sorted(allowed, key=lambda weight: min(places[node] for node in self.readers[weight]))

    def _find_layers(self, graph: ir.Graph) -> list[Layer]:
        layers, others = find_layers(graph)
        self.in_floats |= {node: Reason(Cause.UNSUPPORTED, why) for node, why in others.items()}
        self.layers = [x for x in layers if x.weight in self.readers and x.weight not in self.barred]
        # An integer kernel is made for the grid of one input.
        shared = [x for x in self.layers if x.is_convolution and len(self.readers[x.weight]) > 1]
        self._leave_out(shared, Reason(Cause.UNSUPPORTED, "it shares its kernel with another layer"))
        return self.layers

    def _leave_out(self, layers: Collection[Layer], reason: Reason) -> None:
        self.in_floats |= {layer.node: reason for layer in layers}
        self.layers = [layer for layer in self.layers if layer not in layers]

    def _why_in_floats(self, layer: Layer, unbounded: Collection[str]) -> Reason | None:
        needed = "QLinearConv" if layer.is_convolution else "MatMulInteger"
        if self._target.provider != CPU or needed in self._target.unsupported:
            return Reason(Cause.UNSUPPORTED, f"{self._target.provider} does not compute it in integers")
        if layer.data.name in unbounded:
            return Reason(Cause.FRAGILE, "it reads counts, or values that grow with the input")
        if layer.is_convolution and not {layer.data, grids.rectified(layer.result)} <= self.grids.keys():
            return Reason(Cause.RANGE, "its input or its result is not finite")
        return None

    def _fit_layers(self, seen: Observations) -> None:
        for layer in (layer for layer in self.layers if layer.is_convolution):
            patches = seen.take_rows([layer])
            self.kernels[layer, False] = convolutions.fit(layer, patches, None)
            if layer.node not in self.in_floats:
                self.kernels[layer, True] = convolutions.fit(layer, patches, self.grids[layer.data])
        for group in _sharing(layer for layer in self.layers if not layer.is_convolution):
            distinct = {layer.weight: layer for layer in group}
            for_integers = any(layer.node not in self.in_floats for layer in group)
            fitted = matrices.fit(list(distinct.values()), seen.take_rows(group), for_integers=for_integers)
            self.matrices.update(zip(distinct, fitted, strict=True))


def looks_up_rows(node: ir.Node, weight: ir.Value) -> bool:
    is_gather = op_of(node) == "Gather" and node.inputs[0] is weight
    return is_gather and not node.attributes.get_int("axis", 0) and len(shape_of(weight)) == 2


def _bar(
    weight: ir.Value,
    readers: Iterable[ir.Node],
    kept: Mapping[str, str],
    reached: set[str],
    exact: Mapping[str, str],
) -> Reason | None:
    """Why the weight must not be in 8 bits."""
    names = list(map(name_of, readers))
    if requests := [kept[name] for name in names if name in kept]:
        return Reason(Cause.REQUESTED, requests[0])
    if reached.isdisjoint(names):
        return UNREACHED
    why = exact.get(name_of(weight), "")
    if weight.is_graph_output() or not np.isfinite(read(weight.const_value)).all():
        why = "is an output, or is not finite"
    return Reason(Cause.CONSTANT, f"its weight {why}") if why else None


def _readers_of(weight: ir.Value) -> list[ir.Node]:
    """The products and the look-ups that it is a weight of, also after it has been moved about."""

    def is_lookup(node: ir.Node) -> bool:
        return op_of(node) == "Gather" and not inputs_of(node)[1].is_initializer()

    def only_moves(node: ir.Node) -> bool:
        moves = op_of(node) in ops.MOVES - ops.SHAPE_READERS and not is_lookup(node)
        is_inner = all(value.producer() or value.is_initializer() for value in inputs_of(node))
        return moves and is_inner and is_float32(node.outputs[0])

    found = downstream([weight], only_moves) if len(shape_of(weight)) > 1 and size_of(weight) else ()
    return sorted((node for node in found if op_of(node) in ops.PRODUCTS or is_lookup(node)), key=name_of)


def _sharing(layers: Iterable[Layer]) -> Iterable[list[Layer]]:
    """The groups of layers that are linked by an input or a weight."""
    groups: dict[ir.Value, list[Layer]] = {}
    for layer in layers:
        linked = {id(group): group for value in (layer.data, layer.weight) if (group := groups.get(value))}
        merged = [*(member for group in linked.values() for member in group), layer]
        groups |= {value: merged for member in merged for value in (member.data, member.weight)}
    return {id(group): group for group in groups.values()}.values()
