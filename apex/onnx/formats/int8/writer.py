"""A model in int8. A layer falls back to float arithmetic from its 8-bit weight, and then to fp16 storage."""

import bisect
import itertools

import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.calibrate import Calibration
from apex.onnx.formats.base import STORED_IN_FP32, Choice, Notes, Target, Unit
from apex.onnx.formats.half.writer import HalfWriter
from apex.onnx.formats.int8.rewrite import rewritten
from apex.onnx.formats.int8.weights import Weights
from apex.onnx.formats.reasons import Cause, Reason
from apex.onnx.graph import is_float32, name_of, op_of, size_of
from apex.onnx.passes.narrow import Plan, narrowed
from apex.onnx.runtimes.sessions import CPU
from apex.onnx.source import Source

OPERATORS = ("MatMulInteger", "MatMulNBits", "QLinearConv")
_INTEGER, _EIGHT_BITS, _SIXTEEN_BITS = "int8", "int8 weights", "fp16 weights"
_SMALL_IN_FP32 = 4096  # elements of a bias or a norm's gain, which is felt and takes no room
_SLIGHT = 0.02  # of all elements, which in fp16 adds 0.005 to the size

_NO_WEIGHT = Reason(Cause.UNSUPPORTED, "it has no weight")
_INPUTS_HURT = Reason(Cause.ACCURACY, "loses accuracy with 8-bit inputs")
_WEIGHTS_HURT = Reason(Cause.ACCURACY, "loses accuracy with 8-bit weights")
_NOTHING_TO_SAVE = Reason(Cause.ACCURACY, "loses accuracy in int8, and its weight is small")


class Int8Writer:
    before_spikes: Choice = frozenset()  # no headroom is asked for

    def __init__(self, source: Source, calibration: Calibration, target: Target) -> None:
        self._fp32 = source.model
        self._is_packed = target.provider != CPU and "MatMulNBits" not in target.unsupported
        # What fp16 cannot hold, 8 bits cannot either. Its rules also know which inputs may be fp16.
        half = HalfWriter(ir.DataType.FLOAT16, source, calibration, Target(target.provider, ()))
        self._exact, self._io = half.found.constants, half.io
        weights = self._weights = Weights(source, calibration, target, self._exact, half.found.unbounded)
        self._coded = weights.in_order()
        self._integer = [layer for layer in weights.layers if layer.node not in weights.in_floats]
        self._slight = _smallest(self._coded)
        large = (v for v in self._fp32.graph.initializers.values() if size_of(v) >= _SMALL_IN_FP32)
        self._halved = {*self._coded, *(v for v in large if is_float32(v) and v.name not in self._exact)}
        work, seams = calibration.ranges.multiply_adds, {unit.name: unit.seam for unit in half.ladder[0]}
        names = [name_of(layer.node) for layer in self._integer]
        self.ladder = [
            [Unit(_EIGHT_BITS, name, work[name], seams.get(name, 0)) for name in names],
            [Unit(_SIXTEEN_BITS, name_of(weight), size_of(weight)) for weight in self._coded],
            [
                Unit(STORED_IN_FP32, name_of(weight), size_of(weight))
                for weight in sorted(self._halved, key=lambda weight: (size_of(weight), weight.name))
            ],
        ]

    def write(self, choice: Choice) -> ir.Model:
        coded, integer = self._forms(choice)
        model = rewritten(self._fp32, self._weights, coded, integer, is_packed=self._is_packed)
        halved = set(map(name_of, self._halved - coded)) - _fallen(choice, STORED_IN_FP32)
        return narrowed(model, Plan(ir.DataType.FLOAT16, self._io, {}, halved, set(), set()))

    def notes(self, choice: Choice) -> Notes:
        """A node with several weights is noted by its largest."""
        (coded, integer), readers = self._forms(choice), self._weights.readers
        wide = dict.fromkeys(sorted(_fallen(choice, STORED_IN_FP32)), "loses accuracy in 16 bits")
        hurt = _fallen(choice, _SIXTEEN_BITS) | wide.keys()
        largest = {node: weight for weight in sorted(readers, key=size_of) for node in readers[weight]}
        forms: dict[str, str] = {}
        reasons: dict[str, Reason] = {}
        for node in self._fp32.graph.all_nodes():
            name, weight, is_product = name_of(node), largest.get(node), op_of(node) in ops.PRODUCTS
            if weight is None:
                reasons |= {name: _NO_WEIGHT} if is_product else {}
            elif node in integer:
                forms[name] = _INTEGER
            elif weight in coded:
                forms[name] = _EIGHT_BITS
                reasons |= {name: self._weights.in_floats.get(node, _INPUTS_HURT)} if is_product else {}
            else:
                forms |= {name: _SIXTEEN_BITS} if weight in self._halved and weight.name not in wide else {}
                chosen = _WEIGHTS_HURT if weight.name in hurt else _NOTHING_TO_SAVE
                reasons[name] = self._weights.barred.get(weight, chosen)
        return Notes(forms, reasons, self._exact | wide)

    def size(self, choice: Choice) -> float:
        """As if all that is not in fp32 were in fp16: fp32 is the last resort, and for a few weights only."""
        wide = sum(unit.worth for unit in choice if unit.fallback == STORED_IN_FP32)
        return 0.5 + 0.5 * wide / max(sum(map(size_of, self._halved)), 1)

    def with_small_weights(self, choice: Choice) -> Choice:
        return choice  # they are in fp32 from the start

    def _forms(self, choice: Choice) -> tuple[set[ir.Value], set[ir.Node]]:
        """The weights in 8 bits, and the products in integers.

        Once a layer computes in floats, 8 bits only save room. For a slight weight that is not worth the
        error, which other layers can turn into speed.
        """
        in_floats = _fallen(choice, _EIGHT_BITS)
        wider = _fallen(choice, _SIXTEEN_BITS) | _fallen(choice, STORED_IN_FP32)
        coded = {weight for weight in self._coded if weight.name not in wider}
        coded -= {w for w in self._slight if in_floats.issuperset(map(name_of, self._weights.readers[w]))}
        return coded, {x.node for x in self._integer if x.weight in coded and x.node.name not in in_floats}


def _fallen(choice: Choice, fallback: str) -> set[str]:
    return {unit.name for unit in choice if unit.fallback == fallback}


def _smallest(weights: list[ir.Value]) -> list[ir.Value]:
    by_size = sorted(weights, key=size_of)
    totals = list(itertools.accumulate(map(size_of, by_size), initial=0))
    return by_size[: bisect.bisect(totals, _SLIGHT * totals[-1]) - 1]
