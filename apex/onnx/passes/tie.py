"""Store a matrix once where the file holds it twice, as it is or transposed. Exporters do that to the weight
that an embedding table shares with the last layer. Constants must be initializers of the main graph."""

import collections
import itertools

import numpy as np
import onnx_ir as ir

from apex.onnx.graph import Builder, is_float32, op_of, read, size_of

_SMALL = 4096


def _is_looked_up(value: ir.Value) -> bool:
    return any(op_of(node) == "Gather" for node in value.consumers())


def tie_weights(model: ir.Model) -> None:
    alike = collections.defaultdict(list)
    # The first of two stays, and a look-up needs its table the right way round.
    for value in sorted(model.graph.initializers.values(), key=_is_looked_up, reverse=True):
        if is_float32(value) and size_of(value) >= _SMALL and (array := read(value.const_value)).ndim == 2:
            alike[array.size, array.diagonal().tobytes()].append(value)
    build = Builder(model)
    for first, second in (pair for group in alike.values() for pair in itertools.combinations(group, 2)):
        if first.uses() and second.uses():
            kept, other = read(first.const_value), read(second.const_value)
            if np.array_equal(kept, other):
                second.replace_all_uses_with(first)
            elif np.array_equal(kept.T, other):
                build.place = model.graph[0]
                build.replace(second, build("Transpose", first, perm=[1, 0]))
