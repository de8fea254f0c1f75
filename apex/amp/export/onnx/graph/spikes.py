"""Estimate how far values could rise on an input that no sample resembles.

A few neurons of a trained network fire only for rare tokens, and then a hundred times above anything else,
which no headroom covers. The weights show it in advance. An input as long as the samples', but pointing
along a neuron's weights, gives the product of the two lengths. That spike is carried through biases,
activations and gates to the next product, where it meets the largest weight.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.values import inputs_of, name_of, op_of, peak_of


class Spikes:
    """An observer for `run_graph`. `risks` has, by node name, the largest value that the node might meet."""

    def __init__(self) -> None:
        self.risks: dict[str, float] = {}
        self._spikes: dict[ir.Value, float] = {}
        self._weights: dict[ir.Node, tuple[float, float]] = {}  # the longest column and the largest element

    def __call__(self, node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        op, values = op_of(node), inputs_of(node)
        if not (isinstance(results[0], np.ndarray) and results[0].dtype == np.float32 and results[0].size):
            return
        spikes = [self._spikes.get(value, 0.0) for value in values]
        spike = risk = 0.0
        if op in ("MatMul", "Gemm") and _is_constant(values[1]) and inputs[1].ndim == 2:
            if node not in self._weights:
                columns = inputs[1] if node.attributes.get_int("transB", 0) else inputs[1].T
                self._weights[node] = _longest_row(columns), peak_of(columns)
            longest, largest = self._weights[node]
            spike, risk = _longest_row(inputs[0]) * longest, spikes[0] * largest
        elif op == "Mul" and any(spikes):
            spike = risk = math.prod(known or peak_of(x) for known, x in zip(spikes, inputs, strict=True))
        elif op in ops.MOVES | ops.RECTIFIERS or (op in ("Add", "Sub") and any(map(_is_constant, values))):
            spike = max(spikes, default=0.0)
        if spike:
            self._spikes.update(dict.fromkeys(node.outputs, spike))
        self.risks[name_of(node)] = max(self.risks.get(name_of(node), 0.0), risk)


def _is_constant(value: ir.Value) -> bool:
    while (producer := value.producer()) is not None and op_of(producer) == "Transpose":
        value = inputs_of(producer)[0]
    return value.is_initializer()


def _longest_row(array: np.ndarray) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return math.sqrt(peak_of(np.asarray(np.einsum("...i,...i->...", array, array))))
