"""How far a converted model strays from the fp32 graph, node by node."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from apex.onnx import ops
from apex.onnx.arrays import Arrays, sketch
from apex.onnx.graph import is_float32, name_of, op_of, values_of
from apex.onnx.job import Case
from apex.onnx.measures import DIFFERENCE
from apex.onnx.runtimes.emulator import Emulator, RunError
from apex.onnx.runtimes.providers import Provider

_MOST_WATCHED = 64


def computes_a_float(node: ir.Node) -> bool:
    return op_of(node) not in ops.MOVES and any(map(is_float32, node.outputs))


def strays(
    fp32: ir.Model, converted: ir.Model, case: Case, emulator: Emulator, runtime: Emulator | Provider
) -> dict[ir.Node, float]:
    """For each node, or on a provider for each product. It uses `converted` up."""
    nodes, right = list(filter(computes_a_float, fp32.graph.all_nodes())), _sketches(fp32, case, emulator)
    if runtime is emulator:
        RemoveUnusedNodesPass()(converted)
        names, found = (
            {node: name_of(node.outputs[0]) for node in nodes},
            _sketches(converted, case, emulator),
        )
    else:
        products, kept = (
            [node for node in nodes if op_of(node) in ops.PRODUCTS],
            set(map(name_of, values_of(converted))),
        )
        names = {node: _first_kept(node, kept) for node in products[:: len(products) // _MOST_WATCHED + 1]}
        with runtime.open(converted, set(names.values())) as run:
            found = {name: sketch(x) for name, x in run(case.feeds).items() if isinstance(x, np.ndarray)}
    return {
        node: DIFFERENCE.error(found[n], right[n]) for node, n in names.items() if n in found and n in right
    }


def _first_kept(node: ir.Node, kept: set[str]) -> str:
    """A product that has taken in its bias has no result of its own any more."""
    while node.outputs[0].name not in kept and node.successors():
        node = node.successors()[0]
    return name_of(node.outputs[0])


def _sketches(model: ir.Model, case: Case, emulator: Emulator) -> Arrays:
    sketches = {}

    def observe(node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        if isinstance(results[0], np.ndarray) and node.outputs[0].name not in sketches:
            sketches[name_of(node.outputs[0])] = sketch(results[0])

    with contextlib.suppress(RunError):
        emulator.runner(model, (), observe)(case.feeds)
    return sketches
