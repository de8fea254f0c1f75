"""When a layer norm that is written out may stay in 16 bits, where runtimes can fuse it."""

import numpy as np
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.formats.half.findings import HEADROOM, Evidence, Findings
from apex.onnx.graph import inputs_of, name_of, op_of, read, small_constant, upstream
from apex.onnx.norms import mean_square_behind

_SUM_HEADROOM = 4  # a sum over a whole row varies less than its largest term does
_STEPS = 64  # of the smallest number, from which on a mean square is held well enough
_LOUD = 1e-5  # a variance that dwarfs the raised epsilon


def is_safe(chain: list[ir.Node], evidence: Evidence) -> bool:
    """Its squares fit. An epsilon that does not fit is raised, so then the input must never be quiet."""
    square, mean, guard = chain[2:5]
    epsilon = min((float(x.min()) for v in guard.inputs if (x := small_constant(v)) is not None), default=0.0)
    total = evidence.ranges.sums[name_of(mean)]
    fits = max(evidence.peak(square.outputs[0]) * HEADROOM, total * _SUM_HEADROOM) < evidence.largest
    is_loud = evidence.ranges.sketches.get(name_of(mean), np.zeros(1)).min() >= _LOUD
    return fits and (epsilon >= _STEPS * evidence.least or (is_loud and _stays_loud(inputs_of(chain[0])[0])))


def _stays_loud(value: ir.Value) -> bool:
    """Is one of its terms a row of a table, or the result of another norm?"""

    def passes_on(node: ir.Node) -> bool:
        return op_of(node) in (ops.MOVES - ops.SHAPE_READERS - {"Cast", "Concat", "Pad", "Where"}) | {"Add"}

    for node in upstream([value], passes_on):
        constants = [v for v in inputs_of(node) if v.const_value is not None and v.dtype == ir.DataType.FLOAT]
        is_gain = op_of(node) == "Mul" and any(map(mean_square_behind, node.predecessors()))
        if (op_of(node) in ops.NORMS or is_gain) and constants:
            if np.square(read(constants[0].const_value)).mean() >= _LOUD:
                return True
        elif passes_on(node) and any(map(_is_loud_table, constants)):
            return True
    return False


def _is_loud_table(value: ir.Value) -> bool:
    """A row of zeros, as for padding, gives zeros with any epsilon."""
    table = read(value.const_value)
    variances = table.reshape(-1, table.shape[-1]).var(1) if table.ndim > 1 and table.size else np.zeros(1)
    return bool(variances.any() and variances[variances > 0].min() >= _LOUD)


def keep_whole(chains: list[list[ir.Node]], found: Findings) -> None:
    """onnxruntime fuses a Cast in or right before a norm into a mix of types that WebGPU cannot run."""
    for chain in chains:
        if reason := next(filter(None, (found.nodes.get(name_of(node)) for node in chain)), None):
            residual = [node for node in chain[0].predecessors() if op_of(node) == "Add"]
            found.nodes = dict.fromkeys(map(name_of, [*residual, *chain[:-1]]), reason) | found.nodes
