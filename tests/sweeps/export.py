"""Whatever exports to ONNX in float32 exports under `amp.export_mode` too, at every level.

The file passes ONNX's full check, and gives the right values in onnxruntime on another input.
"""

import dataclasses
import functools
import gc
import io
import logging
import multiprocessing
import operator
import os
import re
import shelve
import zlib
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

import cases
import onnx
import onnx_ir as ir
import onnxruntime
import onnxscript
import torch
import torch.nn.functional as F
from cases import attempt, error_of
from L0.amp_export.graphs import HALF_TYPES, exporter_tables_cached
from torch import nn
from torch.utils import _pytree as pytree

from apex import amp


class Setting(NamedTuple):
    dynamo: bool
    level: str  # or a precision of export_mode, without amp
    opset: int | None = None
    dynamic: bool = False

    def __str__(self):
        exporter = "dynamo" if self.dynamo else "torchscript"
        return f"{exporter}-{self.level}-{self.opset or 'default'}" + "-dynamic" * self.dynamic


# O2 and O5 leave every op in 16 bits, so each op meets them. It meets one more setting for each exporter.
SETTINGS = [
    Setting(False, "O2"),
    Setting(False, "O2", 17, dynamic=True),
    Setting(False, "O3", 11, dynamic=True),
    Setting(False, "O5", 13),
    Setting(False, "O5", 20, dynamic=True),
    Setting(True, "O2", dynamic=True),
    Setting(True, "O5"),
]
IN_TURN = [
    [Setting(False, *more) for more in (("O1", 17, True), ("O4",), ("fp16", 13), ("bf16", 14), ("O5", 16))],
    [Setting(True, *more) for more in (("O1", 18), ("O3", 23), ("O4", 22, True), ("fp16",), ("bf16", 23))],
]
NO_TRANSLATION = re.compile("UnsupportedOperatorError|No ONNX function found")


class Calls(nn.Module):
    """Makes the calls. A 16-bit operand comes out of a product with one, which leaves its values alone."""

    def __init__(self, calls):
        super().__init__()
        self.calls, self.one = calls, nn.Parameter(torch.ones(1, 1))
        self.operands = list({id(x): x for call in calls for x in call.operands}.values())
        places = {id(x): place for place, x in enumerate(self.operands)}
        self.places = [[places[id(x)] for x in call.operands] for call in calls]
        self.are_narrow = []

    def forward(self, inputs):
        *narrow, last = (F.linear(x.reshape(-1, 1), self.one).reshape(x.shape) for x in inputs)
        results, zero = [last], inputs[-1].long().sum() * 0
        for call, places in zip(self.calls, self.places, strict=True):
            operands = [
                narrow[i] if n else inputs[i].float() for i, n in zip(places, call.narrow, strict=True)
            ]
            results += call(operands, last.dtype, zero)
        results = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]
        if torch.jit.is_tracing():
            self.are_narrow[:] = [y.dtype in HALF_TYPES.values() for y in results]
        return [y.float() if y.is_floating_point() else y for y in results]


def export(model, inputs, setting):
    names = [f"x{index}" for index in range(len(inputs))]
    options = {"dynamo": setting.dynamo, "opset_version": setting.opset, "input_names": names}
    if setting.dynamo:
        shapes = [dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in inputs]
        options |= {"dynamic_shapes": (shapes,)} if setting.dynamic else {}
        return torch.onnx.export(model, (inputs,), verbose=False, **options).model_proto
    if setting.dynamic:
        options["dynamic_axes"] = {name: list(range(x.dim())) for name, x in zip(names, inputs, strict=True)}
    torch.onnx.export(model, (inputs,), file := io.BytesIO(), **options)
    return onnx.load_from_string(file.getvalue())


def run_file(proto, inputs):
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(without_bfloat16(proto).SerializeToString(), options)
    feeds = {value.name: inputs[int(value.name[1:])].numpy() for value in session.get_inputs()}
    return [torch.from_numpy(result) for result in session.run(None, feeds)]


def are_never_narrow(proto):
    """For each output, before its casts. The TorchScript exporter can lose a type, and spoil the next op."""
    for value in ir.from_proto(onnx.shape_inference.infer_shapes(proto)).graph.outputs:
        while (
            (node := value.producer())
            and node.op_type in ("Cast", "Identity")
            and value.dtype == ir.DataType.FLOAT
        ):
            value = node.inputs[0]
        yield value.dtype == ir.DataType.FLOAT and node is not None and node.op_type != "Constant"


def without_bfloat16(proto):
    """onnxruntime's CPU provider has next to no kernels for it, so such a graph is run in float32."""
    model, narrow, wide = ir.from_proto(proto), ir.DataType.BFLOAT16, ir.DataType.FLOAT
    for graph in model.graphs():
        for value in (
            *graph.inputs,
            *graph.initializers.values(),
            *(y for node in graph for y in node.outputs),
        ):
            if value.dtype == narrow:
                value.dtype = wide
            if value.const_value is not None and value.const_value.dtype == narrow:
                value.const_value = ir.tensor(value.const_value.numpy().astype("float32"))
        for node in graph:
            for name, attribute in node.attributes.items():
                if name in ("to", "dtype") and attribute.value == narrow:
                    node.attributes[name] = ir.AttrInt64(name, wide)
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == narrow:
                    values = ir.tensor(attribute.value.numpy().astype("float32"))
                    node.attributes[name] = ir.AttrTensor(name, values)
    return ir.to_proto(model)


@functools.lru_cache(1)
def calls_of(name, samples):
    """A method has the name of its function, and other spellings are tried on one sample."""
    calls, seen = [], {f"{cases.OPS[name].name} out="}
    for call in cases.cases_of(name, samples):
        spelling = call.spelling.removeprefix("x.")
        if (call.function is cases.OPS[name].op and not call.writes) or spelling not in seen:
            calls.append(dataclasses.replace(call, changes_arguments=changes_arguments(call)))
        seen.add(spelling)
    return [call for call in calls if all(x.layout is torch.strided for x in call.operands)]


def changes_arguments(call):
    """Other calls need no copies of theirs, each of which would be a node to export."""
    arguments = pytree.tree_map_only(torch.Tensor, torch.clone, call.arguments)
    trial = dataclasses.replace(call, arguments=arguments, changes_arguments=False)
    trial(trial.operands)
    return call.writes or error_of(trial.operands, call.operands, torch.float32) > 0


def mixes_of(calls, index, setting):
    """The default exporter is slow, and promotes by itself, so it gets fewer kinds of operand."""
    call = calls[index]
    if not setting.dynamo or index == 0:
        return call.mixes()
    return [] if call.sample in ("scalar first", "size", "mask") else call.mixes()[:1]


def is_refused(call):
    """By O1's casts, as upstream does."""
    lists, name = amp.lists.torch_overrides, call.spelling.rpartition(".")[2]
    is_listed = name[:-1] in set(lists.FP32_FUNCS) - set(lists.ALLOWED_IN_PLACE)
    return (call.writes and is_listed) or name == "binary_cross_entropy"


@torch.no_grad()
def fault_of(name, samples, chosen, setting):
    """What is wrong with one file of these calls, each given by its index and its mix of dtypes."""
    calls = [dataclasses.replace(calls_of(name, samples)[index], narrow=mix) for index, mix in chosen]
    model = Calls(calls).eval()
    example = [x.clone() for x in (*model.operands, torch.ones(2))]
    other = [cases.rounded(x * 0.75) for x in example]
    expected = attempt(model, other)
    if setting.level.startswith("O"):
        amp.initialize(model, opt_level=setting.level, verbosity=0)
    try:
        if setting.level == "fp32":
            proto = export(model, example, setting)
        else:
            with amp.export_mode(None if setting.level.startswith("O") else setting.level):
                proto = export(model, example, setting)
                eager = attempt(model, other)
        actual = run_file(proto, other)
        if not setting.dynamo and any(map(operator.and_, model.are_narrow, are_never_narrow(proto))):
            return "a 16-bit result is float32 in the file"
        if not all(call.has_fixed_values for call in calls):
            return None
        dtype = torch.bfloat16 if setting.level in ("O4", "O5", "bf16") else torch.float16
        error, allowed = error_of(actual, expected, dtype), 4 * torch.finfo(dtype).eps
        if setting.level != "fp32" and not isinstance(eager, Exception):
            error = max(
                min(error_of([y], [a], dtype), error_of([y], [b], dtype))
                for y, a, b in zip(actual, expected, eager, strict=True)
            )
        return None if error <= allowed else f"off by {error:.1e}"
    except Exception as error:
        return cases.summary_of(error)
    finally:
        amp.reset()


class Sweep:
    """Files are made and run in a child process, which an exporter or onnxruntime may kill."""

    def __init__(self, options, baselines):
        self.options, self.baselines, self.child = options, baselines, None

    def results(self, name):
        if name.startswith("signal.windows."):  # they refuse a 16-bit dtype before any op runs
            return
        calls = calls_of(name, self.options.samples)
        turn = zlib.crc32(name.encode())
        settings = [*SETTINGS, *(more[turn % len(more)] for more in IN_TURN)]
        for setting in self.options.settings or settings:
            if self.options.exporter not in (None, str(setting).partition("-")[0]):
                continue
            chosen = [(i, call.narrow) for i in range(len(calls)) for call in mixes_of(calls, i, setting)]
            if setting.level not in ("O2", "O3", "O5"):
                chosen = [(index, mix) for index, mix in chosen if not is_refused(calls[index])]
            chosen = self.exportable(name, chosen, setting._replace(opset=None, dynamic=False), ask=False)
            chosen = self.exportable(name, chosen, setting, ask=False)
            if fault := self.fault(name, chosen, setting):
                chosen, asked = self.exportable(name, chosen, setting), chosen
                fault = fault if chosen == asked else self.fault(name, chosen, setting)
            culprit, fault = self.narrow_down(name, chosen, setting, fault)
            for index, mix in chosen:
                call = dataclasses.replace(calls[index], narrow=mix)
                yield name, setting, call, fault if (index, mix) == culprit else None

    def fault(self, name, chosen, setting):
        self.child = self.child or futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("fork"), silence
        )
        try:
            return (
                chosen and self.child.submit(fault_of, name, self.options.samples, chosen, setting).result()
            )
        except futures.process.BrokenProcessPool:
            self.child = None
            return "killed its process"

    def narrow_down(self, name, chosen, setting, fault):
        """The calls share a file. Returns one of those that spoil it, with its fault."""
        for half in (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]):
            if fault and len(chosen) > 1 and (own_fault := self.fault(name, half, setting)):
                return self.narrow_down(name, half, setting, own_fault)
        if not fault or (len(chosen) > 1 and self.fault(name, chosen, setting._replace(level="fp32"))):
            return None, None  # the TorchScript exporter confuses some calls that are sound alone
        return chosen[0], fault

    def exportable(self, name, chosen, setting, ask=True):
        """Without the calls that fail in float32 too, or without those that are known to."""
        setting, calls = setting._replace(level="fp32"), calls_of(name, self.options.samples)
        keys = {index: f"{name} {calls[index]} {setting}" for index, _ in chosen}
        unknown = [
            (index, calls[index].mixes()[0].narrow)
            for index in keys
            if ask and keys[index] not in self.baselines
        ]
        shared = self.fault(name, unknown, setting)
        for index, mix in unknown:
            own = shared if not shared or len(unknown) == 1 else self.fault(name, [(index, mix)], setting)
            if own and NO_TRANSLATION.search(own) and index == 0:
                self.baselines.update(dict.fromkeys(keys.values(), own))
                break
            self.baselines[keys[index]] = own
        return [(index, mix) for index, mix in chosen if not self.baselines.get(keys[index])]


def silence():
    logging.disable()
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def setting_named(name):
    exporter, level, opset, *dynamic = name.split("-")
    return Setting(exporter == "dynamo", level, None if opset == "default" else int(opset), bool(dynamic))


if __name__ == "__main__":
    parser = cases.parser(__doc__, samples=3)
    parser.add_argument("--exporter", choices=("torchscript", "dynamo"))
    parser.add_argument("--settings", nargs="+", type=setting_named, help=f"such as {SETTINGS[1]}")
    parser.add_argument("--cache", type=Path, default="build/sweeps", help="keeps what fails in float32")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    gc.freeze()
    versions = f"{torch.__version__}-{onnxscript.__version__}-{onnxruntime.__version__}"
    with shelve.open(str(options.cache / versions)) as baselines, exporter_tables_cached():
        cases.report(Sweep(options, baselines).results, options)
