"""A model in 16 bits. A node falls back to fp32 arithmetic, and a weight to fp32 storage."""

import bisect
import dataclasses
import itertools

import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.calibrate import Calibration
from apex.onnx.formats.base import STORED_IN_FP32, Choice, Notes, Target, Unit
from apex.onnx.formats.half.findings import Evidence, Findings
from apex.onnx.formats.half.plan import make_plan
from apex.onnx.formats.half.rules import apply_rules
from apex.onnx.formats.reasons import Cause, Reason
from apex.onnx.graph import (
    FLOAT,
    downstream,
    initializers_of,
    inputs_of,
    is_float32,
    name_of,
    op_of,
    size_of,
    upstream,
)
from apex.onnx.passes.narrow import TYPE_NAMES, Plan, narrowed
from apex.onnx.source import Source

_COMPUTED_IN_FP32 = "fp32 arithmetic"
_ACCURACY = Reason(Cause.ACCURACY, "loses accuracy in 16 bits")
_SMALL_WEIGHTS = 0.06  # of all elements, which makes the file 0.53 of the source


class HalfWriter:
    def __init__(self, dtype: ir.DataType, source: Source, calibration: Calibration, target: Target) -> None:
        self._dtype, self._source, self._fp32 = dtype, source, source.model
        found = self.found = (
            Findings() if dtype == FLOAT else apply_rules(Evidence(source, calibration, dtype))
        )
        nodes, widths = list(self._fp32.graph.all_nodes()), _widths(self._fp32)
        for node in nodes:
            is_free = op_of(node) in ops.MOVES or name_of(node) not in found.nodes
            if is_free and (node.op_type in target.unsupported or node.name in target.unsupported):
                found.nodes[name_of(node)] = Reason(
                    Cause.UNSUPPORTED, f"{target.provider} does not run it in 16 bits"
                )
        # A source's own 16-bit inputs and outputs keep their types in any case.
        self.io = dict(source.half_edges) | dict.fromkeys(
            source.narrowed_edges - found.unbounded - found.states, ir.DataType.FLOAT16
        )
        decided = found.nodes.keys() | found.followers
        free = (
            n
            for n in nodes
            if any(map(is_float32, n.inputs)) and op_of(n) not in ops.MOVES and n.name not in decided
        )
        weights = (v for v in initializers_of(self._fp32) if is_float32(v) and v.name not in found.literals)
        self._weights = {name_of(value): value for value in weights}
        rounded = (value for name, value in self._weights.items() if name not in found.constants)
        self.ladder = [
            [
                Unit(_COMPUTED_IN_FP32, name_of(node), op_of(node) in ops.PRODUCTS, widths[node])
                for node in free
            ],
            [Unit(STORED_IN_FP32, name_of(value), size_of(value)) for value in sorted(rounded, key=size_of)],
        ][: 0 if dtype == FLOAT else 2]
        early = set(map(name_of, upstream(value for node in found.spikes for value in inputs_of(node))))
        self.before_spikes = frozenset(
            unit for units in self.ladder[:1] for unit in units if unit.name in early
        )

    def write(self, choice: Choice) -> ir.Model:
        return narrowed(self._fp32, self._plan(choice))

    def notes(self, choice: Choice) -> Notes:
        found, half = self._findings(choice), self._plan(choice).nodes
        nodes = (
            node for node in self._fp32.graph.all_nodes() if node.name in half and half[name_of(node)].outputs
        )
        forms = dict.fromkeys(map(name_of, nodes), TYPE_NAMES[self._dtype])
        reasons = {name: reason for name, reason in found.nodes.items() if name not in forms}
        return Notes(forms, reasons, found.constants)

    def size(self, choice: Choice) -> float:
        wide = sum(
            size_of(self._weights[name]) for name in self._findings(choice).constants.keys() & self._weights
        )
        return 0.5 + 0.5 * wide / max(sum(map(size_of, self._weights.values())), 1)

    def with_small_weights(self, choice: Choice) -> Choice:
        """Those that only fp32 regions read."""
        kept = self._findings(choice).nodes

        def is_read_in_fp32(unit: Unit) -> bool:
            readers = downstream([self._weights[unit.name]], lambda node: op_of(node) in ops.MOVES)
            return all(op_of(node) in ops.MOVES or name_of(node) in kept for node in readers)

        units, room = (
            list(filter(is_read_in_fp32, self.ladder[1])),
            _SMALL_WEIGHTS * sum(map(size_of, self._weights.values())),
        )
        return choice.union(
            units[: bisect.bisect(list(itertools.accumulate(unit.worth for unit in units)), room)]
        )

    def _findings(self, choice: Choice) -> Findings:
        nodes = {unit.name: _ACCURACY for unit in choice if unit.fallback == _COMPUTED_IN_FP32}
        weights = {unit.name: _ACCURACY.text for unit in sorted(choice) if unit.fallback == STORED_IN_FP32}
        return dataclasses.replace(
            self.found, nodes=self.found.nodes | nodes, constants=self.found.constants | weights
        )

    def _plan(self, choice: Choice) -> Plan:
        return make_plan(self._fp32, self._dtype, self.io, self._findings(choice))


def _widths(model: ir.Model) -> dict[ir.Node, int]:
    """For each node, how many computed floats are alive before it. A border there casts each of them."""
    places = {node: index for index, node in enumerate(model.graph.all_nodes())}
    changes = [0] * (len(places) + 1)
    for node, index in places.items():
        for value in filter(is_float32, node.outputs):
            changes[index + 1] += 1
            changes[max((places.get(reader, index) for reader in value.consumers()), default=index) + 1] -= 1
    return dict(zip(places, itertools.accumulate(changes), strict=False))
