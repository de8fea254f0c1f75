"""What values a graph holds: its constants as stored, and its activations on the samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from apex.amp.export.onnx.graph.spikes import Spikes
from apex.amp.export.onnx.graph.values import inputs_of, name_of, op_of, peak_of

# What starting a node costs, in elements.
_NODE_COST = 20_000


@dataclass
class Ranges:
    """An observer for `run_graph` that keeps the largest magnitude of every fp32 value."""

    peaks: dict[str, float] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)
    outer_products: set[str] = field(default_factory=set)
    spikes: Spikes = field(default_factory=Spikes)
    elements_read: int = 0

    def __call__(self, node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        self.reached.add(name_of(node))
        self.spikes(node, inputs, results)
        arrays = [array for array in inputs if array is not None]
        self.elements_read += sum(getattr(array, "size", 0) for array in arrays) + _NODE_COST
        fed = [pair for pair in zip(inputs_of(node), arrays, strict=False) if pair[0].is_graph_input()]
        for value, array in (*fed, *zip(node.outputs, results, strict=True)):
            if isinstance(array, np.ndarray) and array.dtype == np.float32:
                self.peaks[name_of(value)] = max(self.peaks.get(name_of(value), 0.0), peak_of(array))
        if _is_outer_product(node, arrays):
            self.outer_products.add(name_of(node))


def _is_outer_product(node: ir.Node, arrays: list[np.ndarray]) -> bool:
    if op_of(node) == "Einsum":
        return any(array.ndim == 1 for array in arrays)
    return op_of(node) == "MatMul" and arrays[0].shape[-1] == 1


def misfit(array: np.ndarray, dtype: ir.DataType, *, each: bool) -> str | None:
    """Why `dtype` cannot hold these values, if it cannot.

    A weight may lose its smallest elements beside its largest. With `each`, as for an epsilon,
    every element counts.
    """
    limits = ml_dtypes.finfo(dtype.numpy())
    peak = peak_of(array)
    if peak > float(limits.max):
        return f"holds {peak:.3g}"
    least = float(np.abs(array[array != 0]).min(initial=np.inf)) if each else peak
    return f"holds {least:.3g}" if 0 < least < float(limits.smallest_normal) else None
