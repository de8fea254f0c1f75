"""A model in int8. A layer falls back to float arithmetic from its 8-bit weight, and then to fp16 storage."""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.calibrate import Calibration
from apex.onnx.formats.base import STORED_IN_FP32, Choice, Notes, Target, Unit
from apex.onnx.formats.half.writer import HalfWriter
from apex.onnx.formats.int8 import convolutions, matrices, tables
from apex.onnx.formats.int8.layers import Layer, find_layers, shape_of
from apex.onnx.formats.int8.matrices import Arithmetic
from apex.onnx.formats.int8.observations import Observations
from apex.onnx.formats.reasons import UNREACHED, Cause, Reason
from apex.onnx.graph import Builder, downstream, inputs_of, is_float32, name_of, op_of, read, size_of
from apex.onnx.passes.narrow import Plan, narrowed
from apex.onnx.runtimes.sessions import CPU
from apex.onnx.source import Source

OPERATORS = ("MatMulInteger", "MatMulNBits", "QLinearConv")
_INTEGER, _EIGHT_BITS, _SIXTEEN_BITS = "int8", "int8 weights", "fp16 weights"
_SMALL = 1024  # elements. Such a weight stays as it is, unless its layer computes in int8.
_SMALL_IN_FP32 = 4096  # a bias or a norm's gain, which is felt and takes no room


class Int8Writer:
    before_spikes: Choice = frozenset()  # no headroom is asked for

    def __init__(self, source: Source, calibration: Calibration, target: Target) -> None:
        self._source, self._fp32, self._target = source, source.model, target
        self._nodes, ranges = list(self._fp32.graph.all_nodes()), calibration.ranges
        # What fp16 cannot hold, 8 bits cannot either. Its rules also know which inputs and outputs may narrow.
        half = HalfWriter(ir.DataType.FLOAT16, source, calibration, Target(target.provider, ()))
        self._exact, self._unbounded, self._io = half.found.constants, half.found.unbounded, half.io
        self._readers = {w: readers for w in self._fp32.graph.initializers.values() if is_float32(w) and (readers := _readers_of(w))}
        self._barred = {w: reason for w in self._readers if (reason := self._bar(w, ranges.reached))}
        eligible = {node for w, nodes in self._readers.items() if w not in self._barred for node in nodes}
        self._fit(find_layers(n for n in self._nodes if n in eligible and n.name in ranges.reached), calibration)
        self._tables = {
            weight: tables.fit(weight, is_looked_up=any(_looks_up(node, weight) for node in readers))
            for weight, readers in self._readers.items()
            if weight not in self._barred and weight not in self._weights and size_of(weight) >= _SMALL
        }
        places = {node: place for place, node in enumerate(self._nodes)}
        coded = sorted([*self._weights, *self._tables], key=lambda weight: min(map(places.__getitem__, self._readers[weight])))
        initializers = self._fp32.graph.initializers.values()
        large = [v for v in initializers if is_float32(v) and size_of(v) >= _SMALL_IN_FP32 and v.name not in self._exact]
        self._halved = {*large, *(weight for weight in coded if weight.name not in self._exact)}
        integer = sorted(filter(self._may_be_integer, self._layers), key=lambda layer: places[layer.node])
        self.ladder = [
            [Unit(_EIGHT_BITS, name_of(layer.node), ranges.multiply_adds[name_of(layer.node)]) for layer in integer],
            [Unit(_SIXTEEN_BITS, name_of(weight), size_of(weight)) for weight in coded],
            sorted((Unit(STORED_IN_FP32, name_of(v), size_of(v)) for v in self._halved), key=lambda u: (u.worth, u.name)),
        ]

    def write(self, choice: Choice) -> ir.Model:
        model = self._fp32.clone()
        nodes = dict(zip(self._nodes, model.graph.all_nodes(), strict=True))
        build, integer, coded = Builder(model), self._in_integers(choice), self._in_8_bits(choice)
        is_packed = self._target.provider != CPU and "MatMulNBits" not in self._target.unsupported
        products, maps = matrices.MatrixWriter(build, is_packed), convolutions.ConvolutionWriter(build, self._grids)
        layers = {layer.node: layer for layer in self._layers if layer.weight in coded}
        decoders = self._decoders(coded, build, products)
        for original, node in nodes.items():
            build.place = node
            if layer := layers.get(original):
                *replaced, last = (nodes[member] for member in (original, *layer.followers))
                data, result = inputs_of(node)[0], last.outputs[0]
                for member in replaced:
                    build.retire(member.outputs[0])
                if layer.is_convolution:
                    (maps.in_integers if layer in integer else maps.in_floats)(layer, data, self._kernels[layer.weight][layer in integer], result)
                    continue
                arithmetic = Arithmetic.INTEGER if layer in integer else Arithmetic.PACKED if is_packed else Arithmetic.FLOAT
                build.replace(result, products.product(layer, data, self._matrices[layer.weight], arithmetic))
            elif (weight := original.inputs and original.inputs[0]) in decoders and _looks_up(original, weight) and self._has_rows(weight):
                build.replace(node.outputs[0], decoders[weight](node.inputs[1]))
            elif op_of(node) in ("Add", "MaxPool"):
                maps.pass_on(node)
        build.place = model.graph[0]
        for weight, decode in decoders.items():  # for any other reader
            model.graph.initializers[name_of(weight)].replace_all_uses_with(self._whole(weight, decode(None), build))
        halved = {name_of(weight) for weight in self._halved - coded} - _fallen(choice, STORED_IN_FP32)
        return narrowed(model, Plan(ir.DataType.FLOAT16, self._io, {}, halved, set(), set()))

    def notes(self, choice: Choice) -> Notes:
        integer, coded = {layer.node for layer in self._in_integers(choice)}, self._in_8_bits(choice)
        wide = dict.fromkeys(sorted(_fallen(choice, STORED_IN_FP32)), "loses accuracy in 16 bits")
        forms, reasons = {}, {name_of(n): Reason(Cause.UNSUPPORTED, "it has no weight") for n in self._nodes if op_of(n) in ops.PRODUCTS}
        for weight, node in ((weight, node) for weight, nodes in self._readers.items() for node in nodes):
            name, is_halved = name_of(node), weight in self._halved and weight.name not in wide
            if weight in coded or (name not in forms and is_halved):
                forms[name] = _INTEGER if node in integer else _EIGHT_BITS if weight in coded else _SIXTEEN_BITS
            if weight in coded or forms.get(name) not in (_INTEGER, _EIGHT_BITS):
                reasons.pop(name, None)
                reasons |= {name: reason} if (reason := self._reason(node, weight, integer, coded)) else {}
        return Notes(forms, reasons, self._exact | wide)

    def size(self, choice: Choice) -> float:
        """As if all that is not in fp32 were in fp16: fp32 is the last resort, and for a few weights only."""
        wide = sum(unit.worth for unit in choice if unit.fallback == STORED_IN_FP32)
        return 0.5 + 0.5 * wide / max(sum(map(size_of, self._halved)), 1)

    def with_small_weights(self, choice: Choice) -> Choice:
        return choice  # they are in fp32 from the start

    def _bar(self, weight: ir.Value, reached: set[str]) -> Reason | None:
        """Why the weight must not be in 8 bits."""
        names = [name_of(node) for node in self._readers[weight]]
        if kept := [self._source.kept[name] for name in names if name in self._source.kept]:
            return Reason(Cause.REQUESTED, kept[0])
        if reached.isdisjoint(names):
            return UNREACHED
        why = self._exact.get(name_of(weight), "")
        if weight.is_graph_output() or not np.isfinite(read(weight.const_value)).all():
            why = "is an output, or is not finite"
        return Reason(Cause.CONSTANT, f"a weight {why}") if why else None

    def _fit(self, found: dict[ir.Value, list[Layer]], calibration: Calibration) -> None:
        layers = [layer for weight, own in found.items() for layer in own if weight not in self._barred]
        maps = convolutions.families(self._nodes, [layer for layer in layers if layer.is_convolution])
        seen = Observations(self._fp32, calibration, layers, {*maps, *map(convolutions.before_rectifier, maps)})
        self._grids = convolutions.grids(maps, seen.ends, seen.positions)
        self._layers = [
            layer
            for layer in filter(seen.has_rows, layers)
            if not layer.is_convolution or {layer.data, convolutions.rectified(layer.result)} <= self._grids.keys() and len(self._readers[layer.weight]) == 1
        ]
        self._weights = dict.fromkeys(layer.weight for layer in self._layers)
        self._kernels = {
            layer.weight: convolutions.fit(layer, seen.take_rows([layer]), self._grids[layer.data])
            for layer in self._layers
            if layer.is_convolution
        }
        self._matrices: dict[ir.Value, matrices.Matrix] = {}
        for group in _sharing(layer for layer in self._layers if not layer.is_convolution):
            distinct = {layer.weight: layer for layer in group}
            self._matrices.update(zip(distinct, matrices.fit(list(distinct.values()), seen.take_rows(group), for_integers=self._has_integers(group[0])), strict=True))

    def _may_be_integer(self, layer: Layer) -> bool:
        return self._has_integers(layer) and layer.data.name not in self._unbounded

    def _has_integers(self, layer: Layer) -> bool:
        needed = "QLinearConv" if layer.is_convolution else "MatMulInteger"
        return self._target.provider == CPU and needed not in self._target.unsupported

    def _in_8_bits(self, choice: Choice) -> set[ir.Value]:
        fallen = _fallen(choice, _SIXTEEN_BITS) | _fallen(choice, STORED_IN_FP32)
        return {weight for weight in (*self._weights, *self._tables) if weight.name not in fallen}

    def _in_integers(self, choice: Choice) -> set[Layer]:
        fallen, coded = _fallen(choice, _EIGHT_BITS), self._in_8_bits(choice)
        return {layer for layer in filter(self._may_be_integer, self._layers) if layer.weight in coded and layer.node.name not in fallen}

    def _decoders(
        self, coded: set[ir.Value], build: Builder, products: matrices.MatrixWriter
    ) -> dict[ir.Value, Callable[[ir.Value | None], ir.Value]]:
        """Stores the matrices and tables. Each function gives floats again: the rows that it is asked for, or all."""
        found: dict[ir.Value, Callable[[ir.Value | None], ir.Value]] = {}
        for weight, matrix in self._matrices.items():
            if weight in coded:
                products.store(matrix, name_of(weight))
                found[weight] = functools.partial(products.columns, matrix)
        for weight, table in self._tables.items():
            if weight in coded:
                stored = build.constant(table.codes, f"{weight.name}_int8"), build.constant(table.scales, "scale")
                found[weight] = functools.partial(tables.values, build, stored)
        return found

    def _has_rows(self, weight: ir.Value) -> bool:
        return weight in self._tables or self._matrices[weight].is_turned

    def _whole(self, weight: ir.Value, decoded: ir.Value, build: Builder) -> ir.Value:
        return decoded if self._has_rows(weight) else build("Transpose", decoded, perm=[1, 0])

    def _reason(self, node: ir.Node, weight: ir.Value, integer: set[ir.Node], coded: set[ir.Value]) -> Reason | None:
        layer = next((layer for layer in self._layers if layer.node is node), None)
        if node in integer or (weight in coded and op_of(node) not in ops.PRODUCTS):
            return None
        if weight in self._barred:
            return self._barred[weight]
        if weight not in coded:
            is_small = weight not in self._weights and weight not in self._tables
            return Reason(Cause.UNSUPPORTED, "its weight is small") if is_small else Reason(Cause.ACCURACY, "loses accuracy with 8-bit weights")
        if layer is None:
            return Reason(Cause.UNSUPPORTED, f"there is no integer form of this {node.op_type}, or no sample to fit it to")
        if not self._has_integers(layer):
            return Reason(Cause.UNSUPPORTED, f"{self._target.provider} does not compute it in integers")
        if not self._may_be_integer(layer):
            return Reason(Cause.FRAGILE, "it reads counts, or values that grow with the input")
        return Reason(Cause.ACCURACY, "loses accuracy with 8-bit inputs")


def _fallen(choice: Choice, fallback: str) -> set[str]:
    return {unit.name for unit in choice if unit.fallback == fallback}


def _looks_up(node: ir.Node, weight: ir.Value) -> bool:
    return op_of(node) == "Gather" and node.inputs[0] is weight and not node.attributes.get_int("axis", 0) and len(shape_of(weight)) == 2


def _readers_of(weight: ir.Value) -> list[ir.Node]:
    """The products and the look-ups that it is a weight of, also after it has been moved about."""

    def only_moves(node: ir.Node) -> bool:
        return op_of(node) in ops.MOVES - ops.SHAPE_READERS and all(v.producer() or v.is_initializer() for v in inputs_of(node)) and is_float32(node.outputs[0]) and not _is_lookup(node)

    if len(shape_of(weight)) < 2:
        return []
    found = downstream([weight], only_moves)
    return sorted((n for n in found if op_of(n) in ops.PRODUCTS or _is_lookup(n)), key=name_of)


def _is_lookup(node: ir.Node) -> bool:
    return op_of(node) == "Gather" and not inputs_of(node)[1].is_initializer()


def _sharing(layers: Iterable[Layer]) -> Iterator[list[Layer]]:
    """The groups of layers that are linked by an input or a weight."""
    groups: dict[ir.Value, list[Layer]] = {}
    for layer in layers:
        linked = {id(group): group for value in (layer.data, layer.weight) if (group := groups.get(value))}
        merged = [*(member for group in linked.values() for member in group), layer]
        groups |= {value: merged for member in merged for value in (member.data, member.weight)}
    yield from {id(group): group for group in groups.values()}.values()
