"""Compare a graph's outputs with PyTorch's, and say where a failure begins."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from apex.amp.export.onnx.errors import VerificationError
from apex.amp.export.onnx.graph import ops
from apex.amp.export.onnx.graph.compare import error_of
from apex.amp.export.onnx.graph.job import Case, Job
from apex.amp.export.onnx.graph.kernels import Kernels, NoKernelError, RunError
from apex.amp.export.onnx.graph.runner import Observer, run_graph
from apex.amp.export.onnx.graph.values import inputs_of, name_of, op_of, peak_of, upstream

_SKETCH_SIZE = 4096
_FP32_ADVICE = "Even the fp32 graph differs this much: raise `tolerance`."
_NOISE = 1e-5
_NOISE_ADVICE = "It is all but zero, so rounding noise is its whole size: leave it out, or pass other inputs."
_TRACING_ADVICE = (
    "Precision is not the cause: the fp32 graph does the same. Tracing has probably fixed a size, a branch "
    "or a Python number at its value for the example; torch's TracerWarnings point at such lines. "
    "If the model never gets such an input, pass real ones in `samples`."
)


class Judge:
    def __init__(self, job: Job, fp32: ir.Model) -> None:
        self._job = job
        self._fp32 = fp32
        self._kernels = Kernels(fp32.opset_imports, fp32.ir_version)
        self.outputs = [name_of(value) for value in fp32.graph.outputs]
        self.random_outputs = {name_of(value) for value in fp32.graph.outputs if _is_random(value)}
        by_output = zip(self.outputs, *(case.expected for case in job.samples), strict=True)
        self.nan_outputs = [name for name, *arrays in by_output if all(map(_is_all_nan, arrays))]

    def compare(self, actual: Sequence[Any], case: Case) -> dict[str, float]:
        """The error of each output that does not depend on random numbers."""
        triples = zip(self.outputs, actual, case.expected, strict=True)
        return {name: error_of(got, want) for name, got, want in triples if name not in self.random_outputs}

    def errors(self, model: ir.Model, case: Case, observe: Observer | None = None) -> dict[str, float]:
        try:
            return self.compare(run_graph(model, self._kernels, case.feeds, observe), case)
        except NoKernelError:
            raise
        except RunError:
            return dict.fromkeys(self.outputs, math.inf)

    def require_sound_export(self, case: Case, errors: dict[str, float]) -> None:
        """Raise if the errors of the fp32 graph are already past the tolerance."""
        if worst(errors) <= self._job.tolerance:
            return
        try:
            actual = run_graph(self._fp32, self._kernels, case.feeds)
        except RunError as error:
            message = f"The exported graph cannot run {case.label}: {error}"
            raise self._failure(message, error.node, _TRACING_ADVICE) from None
        output = max(errors, key=errors.__getitem__)
        index = self.outputs.index(output)
        message, expected = self._excess(output, errors[output], case), case.expected[index]
        advice = _TRACING_ADVICE if errors[output] > 1e-4 else _FP32_ADVICE
        if (shape := getattr(actual[index], "shape", None)) != expected.shape:
            message = f"On {case.label}, output {output!r} has shape {shape}, not {expected.shape}."
        elif expected.dtype.kind == "f" and max(peak_of(expected), peak_of(actual[index])) < _NOISE:
            advice = _NOISE_ADVICE
        advice += _selection_advice(self._fp32.graph.outputs[index])
        raise self._failure(message, self._fp32.graph.outputs[index].producer(), advice, output)

    def blame_rounding(self, model: ir.Model, case: Case, errors: dict[str, float]) -> VerificationError:
        """The error to raise, naming the first node whose result strays from the fp32 graph's."""
        output = max(errors, key=errors.__getitem__)
        value = self._fp32.graph.outputs[self.outputs.index(output)]
        suspects = {name_of(node): node for node in upstream([value], through=lambda node: True)}
        right, rounded = self._sketches(self._fp32, case), self._sketches(model, case)
        strays = (
            suspects[name]
            for name, sketch in right.items()
            if name in suspects
            and name in rounded
            and op_of(suspects[name]) not in ops.MOVES
            and error_of(rounded[name], sketch) > self._job.tolerance
        )
        advice = (
            f"Keeping more arithmetic in fp32 does not help enough with {self._job.precision} weights. "
            'Raise `tolerance`, or pass precision="fp32".'
        )
        advice += _selection_advice(value)
        node = next(strays, value.producer())
        return self._failure(self._excess(output, errors[output], case), node, advice, output)

    def _sketches(self, model: ir.Model, case: Case) -> dict[str, np.ndarray]:
        """An evenly spaced few elements of each node's first result, in the order of execution."""
        sketches = {}

        def observe(node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
            if isinstance(result := results[0], np.ndarray):
                sketches[name_of(node)] = result.reshape(-1)[:: (result.size // _SKETCH_SIZE) | 1].copy()

        self.errors(model, case, observe)
        return sketches

    def _excess(self, output: str, error: float, case: Case) -> str:
        if error == math.inf:
            return f"On {case.label}, output {output!r} differs from the fp32 model in shape, inf or NaN."
        return (
            f"On {case.label}, output {output!r} differs from the fp32 model by {error:.2g}, "
            f"and the tolerance is {self._job.tolerance:g}."
        )

    def _failure(
        self, message: str, node: ir.Node | None, advice: str, output: str | None = None
    ) -> VerificationError:
        if node is None:
            return VerificationError(f"{message} The graph holds it as a constant. {advice}", output=output)
        module = self._job.modules.get(name_of(node), "")
        owner = f"module {module!r}" if module else "the model's own forward"
        place = f"It first shows at node {node.name!r} ({op_of(node)}) in {owner}."
        return VerificationError(f"{message} {place} {advice}", node=node.name, module=module, output=output)


def worst(errors: dict[str, float]) -> float:
    return max(errors.values(), default=0.0)


def _is_all_nan(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and bool(np.isnan(array).all())


def _selection_advice(output: ir.Value) -> str:
    found = {op_of(node) for node in upstream([output], through=lambda node: True)} & ops.SELECTIONS
    if not found:
        return ""
    return (
        f" This output passes through {min(found)}, where any rounding can reorder close scores. Export the "
        "model without that step, or pass verify=False and judge the file by your own metric."
    )


def _is_random(value: ir.Value) -> bool:
    def draws(node: ir.Node) -> bool:
        if op_of(node) == "Dropout" and len(node.inputs) == 3:
            training = inputs_of(node)[-1].const_value
            return training is not None and bool(training.numpy())
        return op_of(node) in ops.RANDOM

    return any(map(draws, upstream([value], through=lambda node: True)))
