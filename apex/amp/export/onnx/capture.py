"""Export the model in fp32 with either exporter, with each weight's name and each node's module."""

import ast
import collections
import contextlib
import dataclasses
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from onnx_ir.tensor_adapters import TorchTensor
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from apex.amp.export.onnx.calls import Call, result_leaves
from apex.onnx import ops
from apex.onnx.graph import give_own_node, inputs_of, is_float32, name_of, op_of
from apex.onnx.passes.constants import lift_constants
from apex.onnx.passes.names import name_uniquely
from apex.onnx.synthetic import ANY_SIZE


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


def optimize(model: ir.Model, module: torch.nn.Module, options: dict[str, Any]) -> frozenset[str]:
    """As torch would, but no weight is folded, fused or merged into another, and no epsilon is dropped.

    Returns the names of the initializers that are float weights.
    """
    passes.InlinePass()(model)
    passes.NameFixPass()(model)
    state = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    weights = _merge_tied(model.graph, dict(state))
    lift_constants(model)
    with _as_inputs(model.graph, weights + _epsilons(model.graph, weights)):
        if options.get("optimize", True) and options["dynamo"]:
            torch.onnx.ONNXProgram(model, None).optimize()
        elif options.get("optimize", True):
            onnxscript.optimizer.fold_constants(model)
        passes.RemoveUnusedNodesPass()(model)
        lift_constants(model)
        passes.DeduplicateHashedInitializersPass()(model)
        passes.IdentityEliminationPass()(model)
        passes.OutputFixPass()(model)
        name_uniquely(model)
    passes.RemoveUnusedNodesPass()(model)
    return frozenset(name_of(value) for value in weights if value.is_initializer())


def _epsilons(graph: ir.Graph, weights: list[ir.Value]) -> list[ir.Value]:
    """onnxscript takes a scalar of 1e-8 or less for zero, and drops the Add that guards a division."""
    hidden = set(weights)
    return [
        value
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None
        and value not in hidden
        and tensor.size == 1
        and tensor.dtype.is_floating_point()
        and 0 < abs(tensor.numpy().item()) < 1e-7
    ]


def _merge_tied(graph: ir.Graph, state: Mapping[str, torch.Tensor]) -> list[ir.Value]:
    """Keep each tensor once, under the first of its names that the graph reads."""
    kept: dict[object, ir.Value] = {}
    for name, tensor in state.items():
        value = graph.initializers.get(name)
        if value is None or not is_float32(value) or not value.uses() or value.is_graph_output():
            continue
        # The model's own memory: the exporter's copy is freed, and a buffer that tracing changed is undone.
        if tensor.dtype == torch.float32 and value.shape == tuple(tensor.shape):
            value.const_value = TorchTensor(tensor.detach(), name)
        first = kept.setdefault((tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()), value)
        if first is not value:
            value.replace_all_uses_with(first, replace_graph_outputs=True)
            del graph.initializers[name]
    return list(kept.values())


@contextlib.contextmanager
def _as_inputs(graph: ir.Graph, weights: list[ir.Value]) -> Iterator[None]:
    """What an optimiser cannot read, it cannot fold."""
    inputs, tensors = list(graph.inputs), [(name_of(value), value.const_value) for value in weights]
    for value in weights:
        del graph.initializers[name_of(value)]
        value.const_value = None
    graph.inputs.extend(weights)
    yield
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    for value, (name, tensor) in zip(weights, tensors, strict=True):
        assert tensor is not None
        value.name = tensor.name = name
        value.const_value = tensor
        graph.register_initializer(value)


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
