"""What the converter gets from a PyTorch model: its fp32 graph, and inputs paired with its outputs."""

import contextlib
import dataclasses
import itertools
import shutil
import threading
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from apex.amp.export.mode import export_mode
from apex.amp.export.onnx import capture
from apex.amp.export.onnx.calls import Call, require_dynamic, to_numpy
from apex.amp.export.onnx.reference import evaluating, run_eagerly, undoing_forward, with_fp32_script
from apex.amp.model.stand_ins import fp32_weights
from apex.onnx import files
from apex.onnx.arrays import has_nan
from apex.onnx.graph import name_of
from apex.onnx.job import PASSED, Case, Origin, unverified
from apex.onnx.synthetic import ANY_SIZE, made_up_label, resized, varied

# torch's exporters keep their state in globals, and two exports may be of one model.
_LOCK = threading.RLock()


class Export:
    """Leaves the graph on disk, so that none of the exporter's copies of the weights stays in memory."""

    def __init__(
        self,
        model: torch.nn.Module,
        name: str,
        example: Call,
        samples: list[Call],
        options: dict[str, Any],
        scratch: Path,
    ) -> None:
        self._model, self._name, self._example = with_fp32_script(model), name, example
        self.source = scratch / "fp32" / "model.onnx"
        with self._in_fp32() as export:
            results = run_eagerly(self._model, example)
            self._capture(options, results, scratch / "traced")
            self.cases = [self._case("the example input", example, results)]
            for number, call in enumerate(samples):
                require_dynamic(label := f"samples[{number}]", call, example, self._axes)
                self.cases.append(self._case(label, call, run_eagerly(self._model, call)))
        self.captured = tuple(export.captured)
        self._has_second_input = any(call.differs_from(example) for call in samples)
        # Real inputs know better than made-up ones which sizes the model is for.
        self._needs_second_size = not all(
            any(call.leaves[index].shape[axis] != example.leaves[index].shape[axis] for call in samples)
            for index in self._axes
            for axis in self._axes[index]
        )

    def nodes_of(self, modules: Collection[str]) -> list[str]:
        nodes = [node for node, module in self.origin.modules.items() if module in modules]
        if modules and not nodes:
            warnings.warn("export_onnx: no node of the graph comes from a module in keep_fp32.", stacklevel=3)
        return nodes

    def vary(self, seed: int) -> tuple[Case | None, str]:
        """A made-up input that the model accepts, and the status of the check that it serves."""
        given = {index: to_numpy(tensor) for index, tensor in self._example.tensors.items()}
        others = resized(given, self._axes) if self._needs_second_size else ()
        with self._in_fp32():
            for sized in (*others, given):
                for arrays in itertools.chain(varied(sized, seed), [] if sized is given else [sized]):
                    call = self._example.with_arrays(arrays)
                    try:
                        results = run_eagerly(self._model, call, made_up=True)
                    except Exception:  # any refusal only means that this guess was no valid input
                        continue
                    case = dataclasses.replace(
                        self._case(made_up_label(call.tensors), call, results), is_real=False
                    )
                    if has_nan(case.expected or {}) and not has_nan(self.cases[0].expected or {}):
                        continue
                    if self._needs_second_size and sized is given:
                        return case, unverified(
                            "the model refused every second size tried; pass one in `samples`"
                        )
                    return case, PASSED
        if not given or (self._has_second_input and not self._needs_second_size):
            return None, PASSED
        return None, unverified("the model refused every made-up input; pass real ones in `samples`")

    @contextlib.contextmanager
    def _in_fp32(self) -> Iterator[Any]:
        with _LOCK, evaluating(self._model), export_mode("fp32") as export, fp32_weights([self._model]):
            yield export

    def _capture(self, options: dict[str, Any], results: list[Any], folder: Path) -> None:
        model = self._model
        for path in (folder, self.source.parent):
            path.mkdir()
        with undoing_forward(model):
            if options["dynamo"]:
                captured = capture.capture_with_dynamo(model, self._example, options)
            else:
                captured = capture.capture_with_torchscript(model, self._example, options, results, folder)
        graph = captured.model.graph
        asked, written = options.get("opset_version"), graph.opset_imports.get("")
        if asked and written != asked:
            message = f"export_onnx: torch could not convert to opset {asked}, and wrote {written}."
            warnings.warn(f"{message} dynamo=False reaches older opsets.", stacklevel=4)
        if len(graph.outputs) != len(captured.outputs):
            raise ValueError(
                f"The model returns {len(captured.outputs)} values, but the graph has {len(graph.outputs)} "
                "outputs. Return tensors, alone or in tuples: a scripted list becomes one ONNX sequence."
            )
        weights = capture.optimize(captured.model, model, options)
        self.origin = Origin(
            self._name,
            capture.modules_of_nodes(graph, model, weights),
            weights,
            external_data=options.get("external_data", options["dynamo"]),
            initializers_as_inputs=bool(options.get("keep_initializers_as_inputs")),
        )
        inputs = dict(zip(graph.inputs, captured.inputs, strict=True))
        self._inputs = {
            name_of(value): (index, value.dtype.numpy() if value.dtype else None)
            for value, index in inputs.items()
        }
        self._outputs = dict(zip(map(name_of, graph.outputs), captured.outputs, strict=True))
        self._axes = {
            index: {
                axis: captured.sizes.get((index, axis), ANY_SIZE)
                for axis, size in enumerate(value.shape or ())
                if not isinstance(size, int)
            }
            for value, index in inputs.items()
        }
        # Stack traces can outweigh the weights of a small model, and they hold the paths of this machine.
        ClearMetadataAndDocStringPass()(captured.model)
        files.save(captured.model, self.source, external_data=True)
        shutil.rmtree(folder, ignore_errors=True)

    def _case(self, label: str, call: Call, results: list[Any]) -> Case:
        feeds = {
            name: np.asarray(to_numpy(call.leaves[i]), dtype) for name, (i, dtype) in self._inputs.items()
        }
        return Case(label, feeds, {name: to_numpy(results[index]) for name, index in self._outputs.items()})
