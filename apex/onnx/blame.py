"""Say why a file is refused, and where its failure begins."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from apex.onnx.arrays import Arrays, is_float, peak_of
from apex.onnx.criteria import Criterion
from apex.onnx.graph import name_of, op_of
from apex.onnx.job import Case, Job, VerificationError
from apex.onnx.judge import Errors, Rankings, totals, worst_share
from apex.onnx.measures import DIFFERENCE

_NOISE = 1e-5
_FP32_ADVICE = "Even the fp32 graph differs this much: raise `tolerance`."
_NOISE_ADVICE = "It is all but zero, so rounding noise is its whole size: leave it out, or pass other inputs."
TRACING_ADVICE = (
    "Precision is not the cause: the fp32 graph does the same. Tracing has probably fixed a size, a branch "
    "or a Python number at its value for the example; torch's TracerWarnings point at such lines. "
    "If the model never gets such an input, pass real ones in `samples`."
)


class Blame:
    def __init__(self, job: Job, graph: ir.Graph, rankings: Rankings) -> None:
        self._job, self._rankings = job, rankings
        self._outputs = {name_of(value): value for value in graph.outputs}

    def for_export(self, criterion: Criterion, error: float, case: Case, actual: Arrays) -> VerificationError:
        """For an fp32 graph that does not give the PyTorch model's outputs."""
        message, output = self._excess(criterion, error, case.label), criterion.key
        advice = TRACING_ADVICE if error > 1e-4 else _FP32_ADVICE
        if output not in self._outputs:
            return self.failure(message, None, advice)
        given, expected = np.asarray(actual[output]), (case.expected or {})[output]
        if given.shape != expected.shape:
            message = f"On {case.label}, output {output!r} has shape {given.shape}, not {expected.shape}."
        elif is_float(expected) and max(peak_of(expected), peak_of(given)) < _NOISE:
            advice = _NOISE_ADVICE
        return self.failure(message, self._outputs[output].producer(), advice, output)

    def for_rounding(
        self, results: Sequence[Errors], strays: Mapping[ir.Node, float], advice: str
    ) -> VerificationError:
        """Names the first node whose result strays from the fp32 graph's."""
        criterion, error = max(totals(results).items(), key=lambda pair: pair[0].share(pair[1]))
        worst = max(results, key=lambda errors: worst_share([errors]))
        is_pooled = criterion.measure.root and not worst.is_stream and len(results) > 1
        label = f"{len(results)} inputs together" if is_pooled else worst.case.label
        output = criterion.key if criterion.key in self._outputs else None
        behind = self._rankings.behind.get(criterion.key, strays)
        limit = DIFFERENCE.tolerance * (criterion.tolerance / criterion.measure.tolerance or 1)
        node = next((node for node, stray in strays.items() if stray > limit and node in behind), None)
        node = node or (self._outputs[output].producer() if output else None)
        return self.failure(self._excess(criterion, error, label), node, advice, output)

    def failure(
        self, message: str, node: ir.Node | None, advice: str, output: str | None = None
    ) -> VerificationError:
        if ranking := output and self._rankings.before(output):
            advice += f" This output passes through {ranking}, where any rounding can reorder close scores."
        if node is None:
            return VerificationError(f"{message} {advice}", output=output)
        place, module = f"It first shows at node {node.name!r} ({op_of(node)})", None
        if self._job.origin:
            module = self._job.origin.modules.get(name_of(node), "")
            place += f" in module {module!r}" if module else " in the model's own forward"
        return VerificationError(f"{message} {place}. {advice}", node=node.name, module=module, output=output)

    def _excess(self, criterion: Criterion, error: float, label: str) -> str:
        key, measure = criterion.key, criterion.measure
        subject = (
            f"output {key!r}"
            if key in self._outputs
            else "the metric"
            if criterion.function
            else f"the value {key!r}"
        )
        if error == math.inf:
            return f"On {label}, {subject} differs from the fp32 model in shape, inf or NaN."
        limit = (
            f"the tolerance is {criterion.tolerance:g}{measure.unit}"
            if criterion.tolerance
            else "no label may change"
        )
        amount = f"{error:.2g}{measure.unit} ({measure.name})"
        return f"On {label}, {subject} differs from the fp32 model by {amount}, and {limit}."
