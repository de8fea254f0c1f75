"""Run the fp32 graph on the samples, for the right outputs, the ranges, and what a rare input could do."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from apex.onnx import ops, samples
from apex.onnx.emulator import Emulator, RunError
from apex.onnx.graph import inputs_of, is_float32, name_of, op_of, peak_of
from apex.onnx.job import PASSED, Arrays, Callbacks, Case, Job, Picks, unverified
from apex.onnx.ops import MASK_FILL
from apex.onnx.providers import plain_outputs
from apex.onnx.verify import TRACING_ADVICE, Judge, error_of, sketch

_MADE_UP_SAMPLES = 3
_NODE_COST = 20_000  # what starting a node costs, in elements


class Calibration:
    def __init__(self, job: Job, callbacks: Callbacks, fp32: ir.Model) -> None:
        self._job, self._callbacks, self._fp32 = job, callbacks, fp32
        self.emulator, self.judge = Emulator(fp32), Judge(job, fp32, callbacks.metric)
        self.ranges = Ranges()
        self.cases: list[Case] = []
        self.cannot_run: dict[str, str] = {}  # an operator, and why
        self.is_sound = True  # the fp32 graph gives the outputs that the caller expects
        given = [samples.checked(sample, fp32.graph) for sample in job.samples]
        for number, case in enumerate(given, 1):
            callbacks.announce(f"measuring ranges, sample {number} of {len(given)}")
            self.add(case)
        for seed in range(0 if given else _MADE_UP_SAMPLES):
            callbacks.announce("measuring ranges on made-up inputs")
            if guess := self._first_usable(samples.made_up(fp32.graph, job.source, seed)):
                self.add(guess)
        # Why the outputs of the fp32 graph, by which all else is judged, cannot stand for the source's.
        self.departure = self._departure() if job.options.verify and not job.origin else None

    def add(self, case: Case) -> None:
        self.emulator.cannot_run.clear()
        self.cases.append(self._referenced(case, self.ranges))
        self.cannot_run |= self.emulator.cannot_run
        self.emulator.skips_loops = "Loop" in self.cannot_run  # waiting for it once is enough

    def unseen(self, seed: int) -> tuple[Case | None, str]:
        """An input that has taken no part in the choice, and the status of the check that it serves."""
        job, graph = self._job, self._fp32.graph
        if self._callbacks.unseen:
            case, status = self._callbacks.unseen(seed)
            return self._referenced(case) if case and (
                self.judge.watched or self.cannot_run
            ) else case, status
        if job.samples:
            varied = samples.varied(self.cases[seed % len(job.samples)].feeds, seed)
            case = self._first_usable(Case(samples.made_up_label(feeds), feeds) for feeds in varied)
        else:
            case = self._first_usable(samples.made_up(graph, job.source, _MADE_UP_SAMPLES + seed))
        if case or len(self.cases) > 1 or not graph.inputs:
            return case, PASSED
        return None, unverified("the model refused every made-up input; pass more samples")

    def errors_behind_rankings(self, model: ir.Model, case: Case, outputs: list[str]) -> dict[str, float]:
        """Those of the float outputs, in an emulated run whose rankings choose as the fp32 graph's did."""
        if outputs := [name for name in outputs if is_float32(self.judge.outputs[name])]:
            with contextlib.suppress(RunError):
                actual = self.emulator.open(model, picks=case.picks)(case.feeds)
                return {name: error_of(actual.get(name), (case.expected or {})[name]) for name in outputs}
        return {}

    def _departure(self) -> str | None:
        if not self.cases or self.cannot_run:
            return None
        case = self.cases[0]
        if (actual := plain_outputs(self._job.source, case.feeds)) is None:
            return None
        if (error := self.judge.errors(actual, case).worst) <= self._job.options.tolerance:
            return None
        return f"the source differs by {error:.2g} from its own graph in fp32, which the file follows"

    def _referenced(self, case: Case, ranges: "Ranges | None" = None) -> Case:
        """The case with the fp32 graph's results. Those that the caller knows go first, and must agree."""
        picks: Picks = {}

        def observe(node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
            if op_of(node) in ops.RANKINGS:
                picks.setdefault(name_of(node), []).append(list(results))
            if ranges:
                ranges(node, inputs, results)

        try:
            found = self.emulator.open(self._fp32, self.judge.watched, observe)(case.feeds)
        except RunError as error:
            if not self._job.origin:
                raise ValueError(
                    f"{self._job.source} cannot run {case.label}. At node {error.node.name!r}, {error} "
                    "Check the sample's shapes and values."
                ) from None
            if self._job.options.verify:
                message = f"The exported graph cannot run {case.label}: {error}"
                raise self.judge.failure(message, error.node, TRACING_ADVICE) from None
            self.is_sound, found = False, {}
        known = {name: (case.expected or found).get(name, x) for name, x in found.items()}
        referenced = dataclasses.replace(case, expected=known, picks=picks)
        if (
            case.expected
            and (errors := self.judge.errors(found, referenced)).worst > self._job.options.tolerance
        ):
            if self._job.options.verify:
                raise self.judge.blame_export(found, referenced, errors)
            self.is_sound = False
        return referenced

    def _first_usable(self, guesses: Iterable[Case]) -> Case | None:
        """The first made-up input that the model runs, and that gives no NaN where the samples give none."""
        had_nan = bool(self.cases) and samples.has_nan(self.cases[0].expected or {})
        for guess in guesses:
            try:
                guess = self._referenced(guess)
            except ValueError:
                continue
            found = guess.expected or {}
            if (had_nan or not samples.has_nan(found)) and (found or self.cannot_run or not self.cases):
                return guess
        return None


class Ranges:
    """An observer for the emulator. It also gives a type to each value that inference could not reach."""

    def __init__(self) -> None:
        self.peaks: dict[str, float] = {}  # by value: the largest magnitude
        self.multiply_adds: dict[str, int] = {}  # by product
        self.sketches: Arrays = {}  # by node: some of its first result
        self.reached: set[str] = set()
        self.outer_products: set[str] = set()
        self.masks_whole_rows = False
        self.elements_read = 0
        self.risks: dict[str, float] = {}  # by node: the largest value that it might meet
        self._spikes: dict[ir.Value, float] = {}
        self._weights: dict[ir.Node, tuple[float, float]] = {}  # the longest column and the largest element

    def __call__(self, node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        name, op = name_of(node), op_of(node)
        if name not in self.sketches and isinstance(results[0], np.ndarray):
            self.sketches[name] = sketch(results[0])
        if any(getattr(result, "size", 1) for result in results):  # an empty result shows no range
            self.reached.add(name)
        self.elements_read += sum(getattr(array, "size", 0) for array in inputs) + _NODE_COST
        fed = [
            (value, x)
            for value, x in zip(node.inputs, inputs, strict=True)
            if value and value.is_graph_input()
        ]
        for value, array in (*fed, *zip(node.outputs, results, strict=True)):
            if isinstance(array, np.ndarray) and value.type is None and array.dtype.kind in "fiub":
                value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            if isinstance(array, np.ndarray) and array.dtype == np.float32:
                self.peaks[name_of(value)] = max(self.peaks.get(name_of(value), 0.0), peak_of(array))
        if op in ops.PRODUCTS:
            count = _multiply_adds(node, inputs, next(y for y in results if y is not None))
            self.multiply_adds[name] = self.multiply_adds.get(name, 0) + count
            if (
                any(x.ndim == 1 for x in inputs)
                if op == "Einsum"
                else op == "MatMul" and inputs[0].shape[-1] == 1
            ):
                self.outer_products.add(name)
        if (
            op == "Softmax"
            and inputs[0].size
            and self.peaks.get(name_of(inputs_of(node)[0]), 0) >= -MASK_FILL
        ):
            self.masks_whole_rows |= bool(
                inputs[0].max(node.attributes.get_int("axis", -1)).min() <= MASK_FILL
            )
        if isinstance(results[0], np.ndarray) and results[0].dtype == np.float32 and results[0].size:
            self._follow_spike(node, inputs)

    def _follow_spike(self, node: ir.Node, inputs: Sequence[Any]) -> None:
        """A few neurons of a trained network fire only for rare tokens, and then a hundred times above
        anything else, which no headroom covers. The weights show it in advance. An input as long as the
        samples', but pointing along a neuron's weights, gives the product of the two lengths. That spike is
        carried through biases, activations and gates to the next product, where it meets the largest weight.
        """
        op, values = op_of(node), inputs_of(node)
        spikes = [self._spikes.get(value, 0.0) for value in values]
        spike = risk = 0.0
        if op in ("MatMul", "Gemm") and _is_constant(values[1]) and inputs[1].ndim == 2:
            if node not in self._weights:
                columns = inputs[1] if node.attributes.get_int("transB", 0) else inputs[1].T
                self._weights[node] = _longest_row(columns), peak_of(columns)
            longest, largest = self._weights[node]
            spike, risk = _longest_row(inputs[0]) * longest, spikes[0] * largest
        elif op == "Mul" and any(spikes):
            spike = risk = math.prod(known or peak_of(x) for known, x in zip(spikes, inputs, strict=True))
        elif op in ops.MOVES | ops.RECTIFIERS or (op in ("Add", "Sub") and any(map(_is_constant, values))):
            spike = max(spikes, default=0.0)
        if spike:
            self._spikes.update(dict.fromkeys(node.outputs, spike))
        self.risks[name_of(node)] = max(self.risks.get(name_of(node), 0.0), risk)


def _multiply_adds(node: ir.Node, inputs: Sequence[Any], result: np.ndarray) -> int:
    op, x = op_of(node), inputs[0]
    if op in ("Conv", "DeformConv", "ConvTranspose"):
        return (x if op == "ConvTranspose" else result).size * math.prod(inputs[1].shape[1:])
    if op in ("GRU", "LSTM", "RNN"):
        return math.prod(x.shape[:2]) * (inputs[1].size + inputs[2].size)
    if op.endswith("Attention"):
        return 2 * x.size * (x if inputs[1] is None else inputs[1]).shape[-2]
    if op == "Einsum":
        terms, _, kept = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
        pairs = zip(terms.split(","), inputs, strict=True)
        sizes = {
            label: n
            for term, a in pairs
            for label, n in zip(term.strip(".")[::-1], a.shape[::-1], strict=False)
        }
        return result.size * math.prod(n for label, n in sizes.items() if label not in kept + ".")
    return result.size * x.shape[-2 if node.attributes.get_int("transA", 0) else -1]


def _is_constant(value: ir.Value) -> bool:
    while (producer := value.producer()) is not None and op_of(producer) == "Transpose":
        value = inputs_of(producer)[0]
    return value.is_initializer()


def _longest_row(array: np.ndarray) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return math.sqrt(peak_of(np.asarray(np.einsum("...i,...i->...", array, array))))
