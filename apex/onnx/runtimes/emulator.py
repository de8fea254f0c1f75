"""Run a graph node by node in fp32, and round each result to the type that the graph declares.

onnxruntime's CPU provider runs most fp16 operators in fp32 and drops the casts between them, which hides
overflow, and it has almost no bf16. Here 16-bit values are fp32 arrays that hold rounded numbers.
"""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from apex.onnx import ops
from apex.onnx.arrays import Arrays
from apex.onnx.files import map_type_of
from apex.onnx.graph import (
    FLOAT,
    HALF_TYPES,
    initializers_of,
    name_of,
    op_of,
    read,
    reads_of,
    size_of,
    subgraphs_of,
)
from apex.onnx.job import Picks
from apex.onnx.passes.draws import fix_draws
from apex.onnx.passes.widen import widened_attribute
from apex.onnx.runtimes.sessions import Run, cast, plain_session, widened

Observer = Callable[[ir.Node, Sequence[Any], Sequence[Any]], object]
Kernel = Callable[[Arrays], Sequence[Any]]
Scope = ChainMap[ir.Value, Any]

# A loop that waits for convergence may never end once its values are rounded.
MAX_TRIPS = 100_000
_HELD_ELEMENTS = 1 << 24  # a model with more weights reads each anew when it needs it
_UNKNOWN = object()  # what depends on a node that cannot be run
_PASS_THROUGH = {"Identity", "Optional", "OptionalGetElement"}  # an empty optional is None


class RunError(RuntimeError):
    """A node failed on the values that it was given."""

    def __init__(self, node: ir.Node, cause: object) -> None:
        super().__init__(f"{op_of(node)} failed: {' '.join(str(cause).split()).rpartition(' : ')[2]:.400}")
        self.node = node


class _NoKernel(Exception):
    pass


class Emulator:
    """Holds one-node sessions, which nodes that differ only in shapes and weights share."""

    name = "an emulator that rounds each result; it does not model 16-bit accumulation or missing kernels"

    def __init__(self, model: ir.Model) -> None:
        self._opsets = [onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()]
        self._ir_version = model.ir_version
        self._kernels: dict[bytes, Kernel] = {}
        self.cannot_run: dict[str, str] = {}  # an operator, and why
        self.skips_loops = False

    def open(self, model: ir.Model, watch: Collection[str] = ()) -> contextlib.AbstractContextManager[Run]:
        """As for a provider: it uses `model` up."""
        RemoveUnusedNodesPass()(model)
        return contextlib.nullcontext(self.runner(model, watch))

    def runner(
        self,
        model: ir.Model,
        watch: Collection[str] = (),
        observe: Observer | None = None,
        picks: Picks | None = None,
    ) -> Run:
        """Gives the outputs that can be computed, and the values that `watch` names.

        The nodes in `picks` give the results that it holds.
        """
        program = _Program(self, model)

        def run(feeds: Arrays) -> Arrays:
            found = {}

            def note(node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
                if watch:
                    pairs = zip((*node.inputs, *node.outputs), (*inputs, *results), strict=True)
                    found.update({name_of(value): x for value, x in pairs if value and value.name in watch})
                if observe:
                    observe(node, inputs, results)

            inputs = [_rounded(feeds.get(name_of(value)), value.dtype) for value in model.graph.inputs]
            results = _Run(program, note, picks).graph(model.graph, inputs, ChainMap())
            found.update(zip(map(name_of, model.graph.outputs), results, strict=True))
            return {name: result for name, result in found.items() if result is not _UNKNOWN}

        return run

    def kernel(self, node: ir.Node, feeds: Arrays) -> Kernel:
        graph = _one_node_graph(node, feeds)
        if (key := graph.SerializeToString()) not in self._kernels:
            model = onnx.helper.make_model(graph, opset_imports=self._opsets, ir_version=self._ir_version)
            if ops.is_random(node):
                fix_draws(drawn := ir.from_proto(model))
                model = ir.to_proto(drawn)
            self._kernels[key] = _kernel(node, model)
        return self._kernels[key]


class _Program:
    """What stays the same from one run of a model to the next."""

    def __init__(self, emulator: Emulator, model: ir.Model) -> None:
        self.emulator = emulator
        self.kernels: dict[tuple[Any, ...], Kernel] = {}
        self.steps = functools.cache(_steps)
        is_small = sum(map(size_of, initializers_of(model))) <= _HELD_ELEMENTS
        self.constant = functools.cache(_constant) if is_small else _constant

    def look_up(self, value: ir.Value | None, scope: Scope) -> Any:
        if value is None:
            return None
        return scope.get(value) if value.const_value is None else self.constant(value)


def _constant(value: ir.Value) -> Any:
    return widened(read(value.const_value))


def _steps(graph: ir.Graph) -> list[tuple[ir.Node, list[ir.Value]]]:
    """Each node, with the values that nothing needs after it."""
    last = {value: node for node in graph for value in (*reads_of(node), *node.outputs)}
    done: dict[ir.Node, list[ir.Value]] = {node: [] for node in graph}
    for value, node in last.items():
        done[node] += [] if value.is_graph_output() else [value]
    return list(done.items())


class _Run:
    def __init__(self, program: _Program, observe: Observer, picks: Picks | None) -> None:
        self._program, self._emulator, self._observe = program, program.emulator, observe
        self._picks = {name: iter(results) for name, results in (picks or {}).items()}
        self._trips = 0

    def graph(self, graph: ir.Graph, inputs: Sequence[Any], outer: Scope) -> list[Any]:
        """Holds only the values that are still needed."""
        scope = outer.new_child(dict(zip(graph.inputs, inputs, strict=True)))
        for node, done in self._program.steps(graph):
            arguments = [self._program.look_up(value, scope) for value in node.inputs]
            try:
                results = self._node(node, arguments, scope)
                self._observe(node, arguments, results)
            except _NoKernel as error:
                if error.args:
                    self._emulator.cannot_run[op_of(node)] = str(error)
                results = [_UNKNOWN] * len(node.outputs)
            scope.maps[0].update(zip(node.outputs, results, strict=True))
            for value in done:
                scope.maps[0].pop(value, None)
        return [self._program.look_up(value, scope) for value in graph.outputs]

    def _node(self, node: ir.Node, inputs: list[Any], scope: Scope) -> list[Any]:
        op, bodies = op_of(node), subgraphs_of(node)
        _require_known(inputs)
        if node.name in self._picks and (picked := next(self._picks[node.name], None)):
            return picked
        if op == "If":
            branch = "then_branch" if inputs[0].item() else "else_branch"
            return self.graph(node.attributes[branch].as_graph(), [], scope)
        if op in ("Loop", "Scan", "SequenceMap"):
            repeat = {"Loop": self._loop, "Scan": self._scan, "SequenceMap": self._map}[op]
            return repeat(node, lambda *given: self._trip(bodies[0], given, scope), inputs)
        if bodies:
            raise _NoKernel("its subgraph cannot be run node by node")
        if op == "OptionalHasElement":
            return [np.array(any(item is not None for item in inputs))]
        return (inputs or [None]) if op in _PASS_THROUGH else self._operator(node, inputs)

    def _operator(self, node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
        feeds = {f"x{index}": item for index, item in enumerate(inputs) if item is not None}
        key = node, *(getattr(item, "ndim", None) for item in inputs)
        try:
            if key not in self._program.kernels:
                self._program.kernels[key] = self._emulator.kernel(node, feeds)
            computed = iter(self._program.kernels[key](feeds))
        except _NoKernel:
            raise
        except Exception as error:
            raise RunError(node, error) from error
        return [next(computed) if value.name else None for value in node.outputs]

    def _trip(self, body: ir.Graph, inputs: Sequence[Any], scope: Scope) -> list[Any]:
        self._trips += 1
        if self._trips > MAX_TRIPS or self._emulator.skips_loops:
            raise _NoKernel(f"its loops have not ended after {MAX_TRIPS:,} iterations")
        return _require_known(self.graph(body, inputs, scope))

    def _loop(self, node: ir.Node, body: Callable[..., list[Any]], inputs: list[Any]) -> list[Any]:
        limit, condition, *state = [*inputs, None, None][: max(len(inputs), 2)]
        trips = np.inf if limit is None else limit.item()
        going = np.array(True) if condition is None else condition
        rows: list[list[Any]] = []
        while len(rows) < trips and going.item():
            going, *results = body(np.array(len(rows), np.int64), going, *state)
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        return [*state, *_stack(rows, subgraphs_of(node)[0].outputs[1 + len(state) :])]

    def _scan(self, node: ir.Node, body: Callable[..., list[Any]], inputs: list[Any]) -> list[Any]:
        def orient(side: str, arrays: list[np.ndarray]) -> list[tuple[np.ndarray, int, int]]:
            axes = node.attributes.get_ints(f"scan_{side}_axes") or [0] * len(arrays)
            backwards = node.attributes.get_ints(f"scan_{side}_directions") or [0] * len(arrays)
            return list(zip(arrays, axes, [-1 if flag else 1 for flag in backwards], strict=True))

        count = len(inputs) - node.attributes["num_scan_inputs"].as_int()
        state, rows = inputs[:count], []
        scanned = [np.moveaxis(x, axis, 0)[::step] for x, axis, step in orient("input", inputs[count:])]
        for items in zip(*scanned, strict=True):
            results = body(*state, *(np.array(item) for item in items))
            state = results[:count]
            rows.append(results[count:])
        stacked = orient("output", _stack(rows, subgraphs_of(node)[0].outputs[count:]))
        return [*state, *(np.moveaxis(y[::step], 0, axis).copy() for y, axis, step in stacked)]

    def _map(self, node: ir.Node, body: Callable[..., list[Any]], inputs: list[Any]) -> list[Any]:
        columns = [item if isinstance(item, list) else [item] * len(inputs[0]) for item in inputs]
        rows = [body(*items) for items in zip(*columns, strict=True)]
        return [[row[index] for row in rows] for index in range(len(node.outputs))]


def _require_known(items: list[Any]) -> list[Any]:
    if any(item is _UNKNOWN for item in items):
        raise _NoKernel
    return items


def _stack(rows: list[list[Any]], body_outputs: Sequence[ir.Value]) -> list[np.ndarray]:
    def no_rows(value: ir.Value) -> np.ndarray:
        shape = [size if isinstance(size, int) else 0 for size in value.shape or ()]
        return widened(np.empty((0, *shape), (value.dtype or FLOAT).numpy()))

    return [np.stack(column) for column in zip(*rows, strict=True)] if rows else [*map(no_rows, body_outputs)]


def _rounded(item: Any, dtype: ir.DataType | None) -> Any:
    return widened(cast(item, dtype)) if dtype in HALF_TYPES and isinstance(item, np.ndarray) else item


def _kernel(node: ir.Node, model: onnx.ModelProto) -> Kernel:
    # onnxruntime cannot exchange 4-bit and 8-bit floats and integers with numpy.
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value and value.dtype}
    try:
        if not any(dtype.numpy().isbuiltin == 2 for dtype in types - set(HALF_TYPES)):
            session = plain_session(model, threaded=op_of(node) in ops.PRODUCTS)
            return lambda feeds: session.run(None, feeds)
    except Exception:  # no kernel for this operator, type or opset
        pass
    from onnx.reference import ReferenceEvaluator

    try:
        evaluator = ReferenceEvaluator(model)
    except (NotImplementedError, RuntimeError):
        raise _NoKernel("neither onnxruntime nor onnx.reference implements it") from None
    return lambda feeds: [
        y if isinstance(y, list) else np.array(y, order="C") for y in evaluator.run(None, feeds)
    ]


def _one_node_graph(node: ir.Node, feeds: Arrays) -> onnx.GraphProto:
    """The node in fp32, and a cast down and up for each result that needs rounding."""
    make_node = onnx.helper.make_node
    inputs = [f"x{index}" if f"x{index}" in feeds else "" for index in range(len(node.inputs))]
    outputs = [f"y{index}" if value.name else "" for index, value in enumerate(node.outputs)]
    seed = node.name if ops.is_random(node) else None
    nodes = [make_node(node.op_type, inputs, outputs, seed, domain=node.domain)]
    nodes[0].attribute.extend(
        ir.serde.serialize_attribute(widened_attribute(attr)) for attr in node.attributes.values()
    )
    rounds = op_of(node) == "Cast" or op_of(node) not in ops.MOVES
    for index, value in enumerate(node.outputs):
        if rounds and value.name and isinstance(value.type, ir.TensorType) and value.dtype in HALF_TYPES:
            nodes.append(make_node("Cast", [outputs[index]], [f"half{index}"], to=int(value.dtype)))
            outputs[index] = f"rounded{index}"
            nodes.append(make_node("Cast", [f"half{index}"], [outputs[index]], to=int(FLOAT)))
    described = [
        _describe(name, feeds[name], value) for name, value in zip(inputs, node.inputs, strict=True) if name
    ]
    results = [onnx.helper.make_empty_tensor_value_info(name) for name in outputs if name]
    return onnx.helper.make_graph(nodes, "node", described, results)


def _describe(name: str, feed: Any, value: ir.Value | None) -> onnx.ValueInfoProto:
    if value is not None and (map_type := map_type_of(value)):
        return onnx.helper.make_value_info(name, map_type)
    if isinstance(feed, list):
        declared = value.dtype if value is not None and value.dtype else FLOAT
        element = ir.DataType.from_numpy(feed[0].dtype) if feed else declared
        return onnx.helper.make_tensor_sequence_value_info(name, element, None)
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(feed.dtype), [None] * feed.ndim
    )
