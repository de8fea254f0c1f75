"""Run a graph node by node, into its branches and loops, holding only the values still needed."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.kernels import Kernels, NoKernelError, RunError
from apex.amp.export.onnx.graph.rounding import cast
from apex.amp.export.onnx.graph.values import FLOAT, HALF_TYPES, name_of, op_of, read, reads_of, subgraphs_of

Observer = Callable[[ir.Node, Sequence[Any], Sequence[Any]], None]
Scope = ChainMap[ir.Value, Any]

# A loop that waits for convergence may never end once its values are rounded.
_MAX_OPEN_ENDED_TRIPS = 100_000


def run_graph(
    model: ir.Model, kernels: Kernels, feeds: Mapping[str, np.ndarray], observe: Observer | None = None
) -> list[Any]:
    """The model's outputs with real rounding. `observe` sees each node with its inputs and results."""
    inputs = [feeds.get(name_of(value)) for value in model.graph.inputs]
    return _Run(kernels, observe).graph(model.graph, inputs, ChainMap())


class _Run:
    def __init__(self, kernels: Kernels, observe: Observer | None) -> None:
        self._kernels = kernels
        self._observe = observe

    def graph(self, graph: ir.Graph, inputs: Sequence[Any], outer: Scope) -> list[Any]:
        scope = outer.new_child(dict(zip(graph.inputs, inputs, strict=True)))
        last_reader = {value: node for node in graph for value in reads_of(node)}
        for node in graph:
            arguments = [_look_up(value, scope) for value in node.inputs]
            results = self._node(node, arguments, scope)
            if self._observe:
                self._observe(node, arguments, results)
            scope.update(zip(node.outputs, results, strict=True))
            for value in (*reads_of(node), *node.outputs):
                if last_reader.get(value, node) is node and not value.is_graph_output():
                    scope.maps[0].pop(value, None)
        return [_look_up(value, scope) for value in graph.outputs]

    def _node(self, node: ir.Node, inputs: list[Any], scope: Scope) -> list[Any]:
        op = op_of(node)
        if op == "If":
            branch = "then_branch" if inputs[0].item() else "else_branch"
            return self.graph(node.attributes[branch].as_graph(), [], scope)
        if op in ops.CONTROL_FLOW:
            repeat = self._loop if op == "Loop" else self._scan
            return repeat(node, node.attributes["body"].as_graph(), inputs, scope)
        if subgraphs_of(node):
            raise NoKernelError(node, "its subgraph cannot be run node by node")
        return self._kernels.run(node, inputs)

    def _loop(self, node: ir.Node, body: ir.Graph, inputs: list[Any], scope: Scope) -> list[Any]:
        limit, condition, *state = inputs
        trips = np.inf if limit is None else limit.item()
        going = np.array(True) if condition is None else condition
        rows: list[list[Any]] = []
        while len(rows) < trips and (condition is None or going.item()):
            if len(rows) == _MAX_OPEN_ENDED_TRIPS and trips >= np.iinfo(np.int32).max:
                raise RunError(node, f"it has not ended after {len(rows):,} iterations")
            going, *results = self.graph(body, [np.array(len(rows), np.int64), going, *state], scope)
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        return [*state, *_stack(rows, node.outputs[len(state) :])]

    def _scan(self, node: ir.Node, body: ir.Graph, inputs: list[Any], scope: Scope) -> list[Any]:
        def orient(side: str, arrays: list[np.ndarray]) -> list[tuple[np.ndarray, int, int]]:
            axes = node.attributes.get_ints(f"scan_{side}_axes") or [0] * len(arrays)
            backwards = node.attributes.get_ints(f"scan_{side}_directions") or [0] * len(arrays)
            return list(zip(arrays, axes, [-1 if flag else 1 for flag in backwards], strict=True))

        count = len(inputs) - node.attributes["num_scan_inputs"].as_int()
        state, rows = inputs[:count], []
        scanned = [np.moveaxis(x, axis, 0)[::step] for x, axis, step in orient("input", inputs[count:])]
        for items in zip(*scanned, strict=True):
            results = self.graph(body, [*state, *(np.array(item) for item in items)], scope)
            state = results[:count]
            rows.append(results[count:])
        stacked = orient("output", _stack(rows, node.outputs[count:]))
        return [*state, *(np.moveaxis(y[::step], 0, axis).copy() for y, axis, step in stacked)]


def _stack(rows: list[list[Any]], outputs: Sequence[ir.Value]) -> list[np.ndarray]:
    if not rows:
        return [np.empty(0, value.dtype.numpy() if value.dtype else np.float32) for value in outputs]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _look_up(value: ir.Value | None, scope: Scope) -> Any:
    if value is None:
        return None
    if (known := scope.get(value)) is not None or not value.is_initializer():
        return known
    array = read(value.const_value)
    return cast(array, FLOAT) if value.dtype in HALF_TYPES else array
