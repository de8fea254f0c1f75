"""Pair inputs with the fp32 model's outputs, in the form in which the graph takes and gives them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from apex.amp.export.onnx import probe
from apex.amp.export.onnx.calls import Call, require_dynamic, to_numpy
from apex.amp.export.onnx.capture import ANY_SIZE, Capture
from apex.amp.export.onnx.graph.job import PASSED, Case, unverified
from apex.amp.export.onnx.graph.values import name_of
from apex.amp.export.onnx.reference import run_eagerly


class Cases:
    def __init__(self, model: torch.nn.Module, capture: Capture, example: Call, results: list[Any]) -> None:
        self._model = model
        self._example = example
        self._outputs = capture.outputs
        inputs = {name_of(value): value for value in capture.model.graph.inputs}
        self._types = {name: value.dtype.numpy() for name, value in inputs.items() if value.dtype}
        self._leaves = dict(zip(inputs, capture.inputs, strict=True))
        self._axes = {
            index: {
                axis: capture.sizes.get((index, axis), ANY_SIZE)
                for axis, size in enumerate(inputs[name].shape or ())
                if not isinstance(size, int)
            }
            for name, index in self._leaves.items()
        }
        self.samples = [self._case("the example input", example, results)]
        self._needs_second_size = any(self._axes.values())
        self._has_second_input = False
        if (count := len(capture.model.graph.outputs)) != len(self._outputs):
            raise ValueError(
                f"The model returns {len(self._outputs)} values, but the graph has {count} outputs. "
                "Return tensors, alone or in tuples: a scripted list becomes one ONNX sequence."
            )

    def add_samples(self, calls: Sequence[Call]) -> None:
        for number, call in enumerate(calls):
            label = f"samples[{number}]"
            require_dynamic(label, call, self._example, self._axes)
            self.samples.append(self._case(label, call, run_eagerly(self._model, call)))
        self._has_second_input = any(call.differs_from(self._example) for call in calls)
        # Real inputs know better than made-up ones which sizes the model is for.
        self._needs_second_size &= not all(
            any(call.leaves[index].shape[axis] != self._example.leaves[index].shape[axis] for call in calls)
            for index in self._axes
            for axis in self._axes[index]
        )

    def unseen(self, seed: int) -> tuple[Case | None, str]:
        """A made-up input that the model accepts, and the status of the check that it serves."""
        axes = self._axes if self._needs_second_size else {}
        for call, is_resized in probe.candidates(self._example, axes, seed):
            try:
                results = run_eagerly(self._model, call, made_up=True)
            except Exception:  # any refusal only means that this guess was no valid input
                continue
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in call.tensors.values())
            case = self._case(f"a made-up input of shape {shapes}", call, results)
            if _has_nan(case) and not _has_nan(self.samples[0]):
                continue
            if self._needs_second_size and not is_resized:
                return case, unverified("the model refused every second size tried; pass one in `samples`")
            return case, PASSED
        if not self._example.tensors or (self._has_second_input and not self._needs_second_size):
            return None, PASSED
        return None, unverified("the model refused every made-up input; pass real ones in `samples`")

    def _case(self, label: str, call: Call, results: list[Any]) -> Case:
        feeds = {
            name: to_numpy(call.leaves[index]).astype(self._types[name], copy=False)
            for name, index in self._leaves.items()
        }
        return Case(label, feeds, [to_numpy(results[index]) for index in self._outputs])


def _has_nan(case: Case) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in case.expected)
