"""Which module each node came from."""

import ast
import collections
import re
from collections.abc import Collection

import onnx_ir as ir
import torch

from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.values import inputs_of, name_of, op_of


def modules_of_nodes(graph: ir.Graph, model: torch.nn.Module, weights: Collection[str]) -> dict[str, str]:
    """For each node's name, a name from `model.named_modules()`."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    known = set(names)
    by_label = collections.defaultdict(list)
    for name in names[1:]:
        for label in {_label(name), _label(f"model.{name}")}:  # as seen from the wrapper in capture.py
            by_label[label].append(name)
    modules: dict[str, str] = {}
    owners: dict[ir.Value, str] = {}  # of weights, and of their transposes and slices
    for name in weights:
        owners[graph.initializers[name]] = name.rpartition(".")[0]
    for node in graph.all_nodes():
        module = _recorded(node, known)
        if module is None and name_of(node).startswith("/"):
            module = _from_scoped_name(name_of(node), by_label)
        owner = next((owners[value] for value in inputs_of(node) if value in owners), None)
        if owner is not None and op_of(node) in ops.MOVES and not op_of(node).startswith("Gather"):
            owners.update(dict.fromkeys(node.outputs, owner))
        # A parent may use a child's weights without calling it, as attention does with out_proj.
        if owner is not None and owner in known and (module is None or _contains(module, owner)):
            module = owner
        if module is None:  # made by the optimiser
            producers = (value.producer() for value in inputs_of(node))
            module = next((modules[name_of(p)] for p in producers if p is not None), "")
        modules[name_of(node)] = module
    return modules


def _recorded(node: ir.Node, known: set[str]) -> str | None:
    """The default exporter lists the modules on the call stack, and then the operator."""
    scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes")
    if scopes is None:
        return None
    return next((scope for scope in reversed(ast.literal_eval(scopes)[:-1]) if scope in known), "")


def _from_scoped_name(name: str, by_label: dict[str, list[str]]) -> str:
    """The TorchScript exporter writes "/encoder/layers.0/relu_1/Relu", counting repeated calls."""
    module = ""
    for scope in name.split("/")[1:-1]:
        for label in (scope, re.sub(r"_\d+$", "", scope)):
            found = by_label.get(label, [])
            inside = [candidate for candidate in found if _contains(module, candidate)]
            if inside or len(found) == 1:
                module = min(inside or found, key=lambda candidate: candidate.count("."))
                break
    return module


def _label(name: str) -> str:
    """The last part of a module's name that is not a number, and the numbers after it."""
    found = re.search(r"[^.]*[^.\d][^.]*(\.\d+)*$", name)
    return found[0] if found else name


def _contains(outer: str, inner: str) -> bool:
    return inner != outer and (not outer or inner.startswith(f"{outer}."))
