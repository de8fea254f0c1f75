"""Export the model in fp32 with either exporter, with every weight under its own name."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from apex.amp.export.onnx.calls import Call, result_leaves
from apex.amp.export.onnx.graph.values import give_own_node

ANY_SIZE = range(1, sys.maxsize)


@dataclasses.dataclass
class Capture:
    model: ir.Model
    inputs: list[int]  # for each graph input, the leaf of a Call that feeds it
    outputs: list[int]  # for each graph output, the leaf of the model's result
    sizes: dict[tuple[int, int], range]  # the declared limits of a leaf's axis


def capture_with_dynamo(model: torch.nn.Module, call: Call, options: dict[str, Any]) -> Capture:
    args, kwargs = call.copy().arguments()
    # A dict at the end of args would be taken for keywords.
    args = (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args
    options = {"verbose": False, **options, "dynamo": True, "optimize": False}
    # torch names values, not outputs, and loses a name where an output is an input or another output.
    output_names = options.pop("output_names", None) or ()
    if axes := options.get("dynamic_axes"):
        options["dynamic_axes"] = {name: axes[name] for name in axes if name not in output_names} or None
    program = torch.onnx.export(model, args, None, kwargs=kwargs, **options)
    assert program is not None and program.exported_program is not None
    exported, signature = program.exported_program, program.exported_program.graph_signature
    given = [spec.arg for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    returned = [spec.arg for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    inputs, outputs = (
        [index for index, arg in enumerate(side) if not isinstance(arg, ConstantArgument)]
        for side in (given, returned)
    )
    limits = {str(symbol): bounds for symbol, bounds in exported.range_constraints.items()}
    examples = {node.name: node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")}
    sizes = {
        (index, axis): range(max(int(bounds.lower), 1), int(min(float(bounds.upper), ANY_SIZE.stop)) + 1)
        for index in inputs
        for axis, size in enumerate(getattr(examples[given[index].name], "shape", ()))
        if (bounds := limits.get(str(size))) is not None
    }
    _name_outputs(program.model.graph, output_names)
    return Capture(program.model, inputs, outputs, sizes)


def _name_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    if len(names) > len(graph.outputs):
        raise ValueError(f"output_names has {len(names)} names for {len(graph.outputs)} outputs.")
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            give_own_node(graph, index, f"output_{index}")
    for value, name in zip(graph.outputs, names, strict=False):
        value.name = name


class _FlatCall(torch.nn.Module):
    """The TorchScript exporter cannot pass keywords, and makes inputs of Python numbers and defaults."""

    def __init__(self, model: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._call = call
        self.outputs: list[int] = []  # known only under the tracer, which makes tensors of sizes

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self._call.replacing(dict(zip(self._call.tensors, tensors, strict=True))).arguments()
        leaves = list(result_leaves(self.model(*args, **kwargs)))
        self.outputs[:] = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        return tuple(leaves[index] for index in self.outputs)

    def train(self, mode: bool = True) -> "_FlatCall":
        return self  # the model is in eval mode already, and the exporter must not flatten its flags


def capture_with_torchscript(
    model: torch.nn.Module, call: Call, options: dict[str, Any], results: list[Any], folder: Path
) -> Capture:
    is_scripted = isinstance(model, torch.jit.ScriptModule)
    fed = list(call.tensors)
    if is_scripted:
        fed = [
            index for index, leaf in enumerate(call.leaves) if isinstance(leaf, torch.Tensor | int | float)
        ]
    # The exporter drops unused inputs, so only names can tell which are left.
    given, defaults = list(options.get("input_names") or ()), call.leaf_names(model)
    if len(given) > len(fed):
        raise ValueError(f"input_names has {len(given)} names, but the model is given {len(fed)} tensors.")
    names = given + [defaults[i] if defaults[i] not in given else f"input_{i}" for i in fed[len(given) :]]
    # Folding renames weights, and without the last option those with equal values are merged.
    options = options | {"do_constant_folding": False, "keep_initializers_as_inputs": True}
    options |= {"dynamo": False, "input_names": names}
    path = str(folder / "traced.onnx")
    with _quiet_about_legacy():
        if is_scripted:
            args, kwargs = call.copy().arguments()
            torch.onnx.export(model, (*args, *kwargs.values()), path, **options)
            outputs = [i for i, leaf in enumerate(results) if isinstance(leaf, torch.Tensor | int | float)]
        else:
            flat = _FlatCall(model, call)
            torch.onnx.export(flat, tuple(call.copy().tensors.values()), path, **options)
            outputs = flat.outputs
    traced = ir.load(path)
    graph = traced.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    if not is_scripted:
        _drop_wrapper_from_names(graph)
        named = list(options.get("output_names") or ())  # the rest are called after the wrapper's variables
        _name_outputs(graph, [*named, *(f"output_{i}" for i in range(len(named), len(graph.outputs)))])
    leaves = dict(zip(names, fed, strict=True))
    if unknown := [value.name for value in inputs if value.name not in leaves]:
        raise ValueError(f"The exported graph has inputs that args do not give: {unknown}. Add them to args.")
    return Capture(traced, [leaves[value.name or ""] for value in inputs], outputs, {})


def _drop_wrapper_from_names(graph: ir.Graph) -> None:
    taken = {value.name for value in (*graph.inputs, *graph.outputs)}
    # Shortest first: "model.model.x" becomes "model.x" only after that has become "x".
    for name in sorted(graph.initializers, key=len):
        if name.removeprefix("model.") not in taken:
            graph.initializers[name].name = name.removeprefix("model.")
    for node in graph.all_nodes():
        if node.name and node.name.startswith("/model/"):
            node.name = node.name.removeprefix("/model")


@contextlib.contextmanager
def _quiet_about_legacy() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "You are using the legacy|The feature will be removed", DeprecationWarning
        )
        yield
