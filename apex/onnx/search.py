"""Choose precisions: the rules first, and then a search for what else has to stay in fp32.

Rounding does its harm far from where it happens (a later subtraction, a sharp softmax), so the only judge
is the outputs. The search cuts the graph into regions, measures what each costs when it alone is in 16 bits,
and takes as many of the cheapest as the error allows. It cuts where the graph is narrowest, which is between
layers and takes the fewest Casts. No step depends on the clock, so the same inputs give the same file.
"""

import bisect
import dataclasses
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

import ml_dtypes
import onnx_ir as ir

from apex.onnx import ops
from apex.onnx.calibrate import Calibration
from apex.onnx.emulator import Emulator, RunError
from apex.onnx.graph import DTYPES, FLOAT, downstream, initializers_of, is_float32, name_of, op_of, size_of
from apex.onnx.hazards import Cause, Hazards, Reason, find_hazards
from apex.onnx.job import Callbacks, Case, Job, VerificationError
from apex.onnx.normalize import Source
from apex.onnx.plan import make_plan
from apex.onnx.providers import Provider, ProviderError
from apex.onnx.rewrite import rewrite
from apex.onnx.verify import Errors, projected

Names = frozenset[str]
Region = tuple[ir.Node, ...]

# The share of the tolerance that the samples may use. The rest is headroom for other inputs.
_AIM = 1 / 2
_ENOUGH_CASES = 5  # to tell an odd one
_FELT = 1 / 10  # of the tolerance: from here on, the rounding of the weights matters
_SMALL_WEIGHTS = 0.06  # of all elements, which makes the file 0.53 of the source
_FEW_ELEMENTS = 256  # whose size nobody minds
_FAIR_ROUNDINGS = 2  # a tolerance below this many is not for 16 bits
_FEWEST_REGIONS, _MOST_REGIONS = 6, 25
_SLOW = 100_000_000  # elements that one pass over the samples reads
_FEWEST_TRIALS, _MOST_TRIALS = 8, 40
_ACCURACY = Reason(Cause.ACCURACY, "loses accuracy in 16 bits")


class Search:
    def __init__(self, job: Job, callbacks: Callbacks, source: Source, calibration: Calibration) -> None:
        self._options, self._announce = job.options, callbacks.announce
        self._source, self._fp32, self._calibration = source, source.model, calibration
        self._dtype = DTYPES[job.options.precision]
        self.provider = Provider(job.options.provider or "cpu", job.scratch)
        # Where the fp32 graph cannot be run to its end, a provider may never come back.
        is_emulated = not job.options.provider or calibration.cannot_run
        self.runtime: Emulator | Provider = calibration.emulator if is_emulated else self.provider
        self._unsupported: set[str] = set()  # operators and nodes that the provider cannot run in 16 bits
        self._trials: dict[tuple[Names, Names], dict[int, Errors]] = {}

    def choose(self, *, is_last_resort: bool) -> Hazards:
        """If nothing meets the tolerance, all arithmetic is in fp32."""
        self._trials.clear()
        if self._dtype == FLOAT:
            return Hazards()
        hazards, tolerance = self._by_rules(self._unsupported), self._options.tolerance
        hazards = self.in_fp32(hazards) if is_last_resort else hazards
        if not self._calibration.is_sound or self._holds(hazards, _AIM * tolerance):
            return hazards
        is_slow = self.runtime is not self.provider and self._calibration.ranges.elements_read > _SLOW
        if is_slow and (found := self._with_latest_regions(hazards, _AIM * tolerance)):
            return found
        if needs_weights := not self._holds(self.in_fp32(hazards), tolerance):
            hazards = self._with_exact_weights(hazards)
        if not self._holds(self.in_fp32(hazards), tolerance):
            return self.in_fp32(hazards)
        floor = self._worst(self.in_fp32(hazards), tolerance)
        # Where the weights alone cost much, the arithmetic still gets a share of what they leave.
        limit = min(math.hypot(floor, _AIM * tolerance), floor + _AIM * (tolerance - floor))
        if self._holds(hazards, limit):
            return hazards
        weights_matter = floor > _FELT * tolerance and not needs_weights
        if is_slow and (found := self._with_latest_regions(hazards, limit, weights_matter=weights_matter)):
            return found
        return self._with_cheapest_regions(hazards, limit, weights_matter=weights_matter)

    def converted(self, hazards: Hazards) -> ir.Model:
        return rewrite(self._fp32, make_plan(self._fp32, self._dtype, self._source.io, hazards))

    def in_fp32(self, hazards: Hazards) -> Hazards:
        """`hazards` with all arithmetic in fp32."""
        return self._releasing(hazards, [])

    def errors(self, hazards: Hazards, limit: float = math.inf) -> dict[int, Errors]:
        """By the number of the case. The hardest go first, and the trial ends once it is past `limit`."""
        found = self._trials.setdefault((frozenset(hazards.nodes), frozenset(hazards.constants)), {})
        cases, judge = self._calibration.cases, None

        def hardness(number: int) -> float:
            return max((trial[number].worst for trial in self._trials.values() if number in trial), default=0)

        for number in sorted((n for n in range(len(cases)) if n not in found), key=hardness, reverse=True):
            if found and self._is_past(found.values(), limit):
                break
            self._announce(f"choosing precisions, trial {len(self._trials)}, input {len(found) + 1}")
            judge = judge or self.judge_of(self.converted(hazards))
            found[number] = judge(cases[number])
        return found

    def judge_of(self, model: ir.Model) -> Callable[[Case], Errors]:
        """It may change `model`."""
        calibration = self._calibration
        run = self.runtime.open(model, calibration.judge.watched)

        def judged(case: Case) -> Errors:
            try:
                actual = run(case.feeds)
            except RunError:
                actual = {}
            errors = calibration.judge.errors(actual, case)
            moved = [name for name, error in errors.reordered.items() if error > self._options.tolerance]
            errors.judged |= calibration.errors_behind_rankings(model, case, moved)
            return errors

        return judged

    def avoid(self, error: ProviderError) -> None:
        """From now on, keep in fp32 what the provider has stumbled on."""

        def runs_without(unsupported: Collection[str]) -> bool:
            self._announce(f"finding what {self.provider.name} cannot run")
            model = self.converted(self._by_rules({*self._unsupported, *unsupported}))
            return self.provider.can_run(model, self._calibration.cases[-1:])

        operators = {node.op_type for node in self._fp32.graph.all_nodes()} - self._unsupported
        nodes = set(map(name_of, self._fp32.graph.all_nodes())) - self._unsupported
        if named := (operators | nodes).intersection(error.culprits):
            self._unsupported |= named
            return
        # Products are suspected last: with them in fp32, whatever follows them is in fp32 too.
        for suspects in (operators - ops.PRODUCTS, operators):
            if suspects and runs_without(suspects):
                self._unsupported |= _needed(sorted(suspects), runs_without)
                return
        raise VerificationError(
            f"{self.provider.name} cannot run the file, even with all arithmetic in fp32: {error}"
        )

    def _worst(self, hazards: Hazards, limit: float) -> float:
        return max((errors.worst for errors in self.errors(hazards, limit).values()), default=0.0)

    def _holds(self, hazards: Hazards, limit: float) -> bool:
        results, tolerance = self.errors(hazards, limit).values(), self._options.tolerance
        return not self._is_past(results, limit) and projected(results) <= tolerance

    def _is_past(self, results: Iterable[Errors], limit: float) -> bool:
        """One odd case may pass the limit if all others are far below it; `projected` gives it headroom."""
        worst, second = heapq.nlargest(2, [0.0, 0.0, *(errors.worst for errors in results)])
        is_odd = len(self._calibration.cases) >= _ENOUGH_CASES and second <= limit / 2
        return worst > (max(limit, self._options.tolerance) if is_odd else limit)

    def _by_rules(self, unsupported: Collection[str]) -> Hazards:
        hazards = find_hazards(self._source, self._dtype, self._calibration.ranges)
        reason = Reason(Cause.UNSUPPORTED, f"{self.provider.name} does not run it in 16 bits")
        for node in self._fp32.graph.all_nodes():
            is_free = op_of(node) in ops.MOVES or name_of(node) not in hazards.nodes
            if is_free and (node.op_type in unsupported or node.name in unsupported):
                hazards.nodes[name_of(node)] = reason
        return hazards

    def _candidates(self, hazards: Hazards) -> Region:
        decided = hazards.nodes.keys() | hazards.followers
        floats = (node for node in self._fp32.graph.all_nodes() if any(map(is_float32, node.inputs)))
        return tuple(node for node in floats if op_of(node) not in ops.MOVES and node.name not in decided)

    def _with_latest_regions(
        self, hazards: Hazards, limit: float, *, weights_matter: bool = False
    ) -> Hazards | None:
        """A short cut for a slow model. Early errors have the most layers to grow in, so it may be enough
        to keep the first quarter in fp32."""
        regions = _regions(self._fp32, self._candidates(hazards))[::-1]
        counts = list(itertools.accumulate(map(_products, regions)))
        least = 1 + bisect.bisect_left(counts, 0.75 * counts[-1])
        choices = [self._releasing(hazards, regions[:count]) for count in range(least, len(regions))]
        if weights_matter:
            choices = list(map(self._with_small_weights, choices))
        return self._last_that_holds(choices, limit) if choices and self._holds(choices[0], limit) else None

    def _with_cheapest_regions(self, hazards: Hazards, limit: float, *, weights_matter: bool) -> Hazards:
        regions = _regions(self._fp32, self._candidates(hazards))
        # On the hardest case alone. The squares of independent errors add up.
        errors = {region: self._worst(self._releasing(hazards, [region]), -math.inf) for region in regions}
        cheap = [region for region in regions if errors[region] <= limit]
        cheap.sort(key=lambda region: errors[region] ** 2 / max(_products(region), 1))
        counts = range(min(len(cheap) + 1, len(regions)))  # all regions together are known to fail
        choices = [self._releasing(hazards, cheap[:count]) for count in counts]
        if weights_matter:
            choices = list(map(self._with_small_weights, choices))
        return self._last_that_holds(choices, limit)

    def _last_that_holds(self, choices: list[Hazards], limit: float) -> Hazards:
        """Given that the first does."""
        first_bad = bisect.bisect(choices, False, 1, key=lambda choice: not self._holds(choice, limit))
        return choices[first_bad - 1]

    def _releasing(self, hazards: Hazards, regions: list[Region]) -> Hazards:
        kept = map(name_of, set(self._candidates(hazards)).difference(*regions))
        return dataclasses.replace(hazards, nodes=hazards.nodes | dict.fromkeys(kept, _ACCURACY))

    def _with_small_weights(self, hazards: Hazards) -> Hazards:
        """Small weights that only fp32 regions read add little to the file, and their rounding is felt."""

        def is_read_in_fp32(value: ir.Value) -> bool:
            readers = downstream([value], lambda node: op_of(node) in ops.MOVES)
            return all(op_of(node) in ops.MOVES or name_of(node) in hazards.nodes for node in readers)

        weights, total = self._rounded_weights(hazards)
        weights = list(filter(is_read_in_fp32, weights))
        count = bisect.bisect(list(itertools.accumulate(map(size_of, weights))), _SMALL_WEIGHTS * total)
        return _storing(hazards, map(name_of, weights[:count]))

    def _rounded_weights(self, hazards: Hazards) -> tuple[list[ir.Value], int]:
        """Those that are stored in 16 bits, smallest first, and the number of elements in all weights."""
        weights = [value for value in initializers_of(self._fp32) if name_of(value) not in hazards.literals]
        rounded = (
            value for value in weights if is_float32(value) and name_of(value) not in hazards.constants
        )
        return sorted(rounded, key=size_of), sum(map(size_of, weights))

    def _with_exact_weights(self, hazards: Hazards) -> Hazards:
        weights, total = self._rounded_weights(hazards)
        sizes = {name_of(value): size_of(value) for value in weights}

        def share(names: Names) -> float:
            return sum(map(sizes.__getitem__, names)) / max(total, 1)

        def needed_for(limit: float) -> Names:
            return _needed(
                list(sizes),
                lambda kept: self._holds(
                    self.in_fp32(_storing(hazards, kept)), limit * self._options.tolerance
                ),
                lambda kept, done: done >= _FEWEST_TRIALS and share(kept) <= _SMALL_WEIGHTS / 2,
            )

        # A few weights are culprits. If it takes many, the model magnifies any rounding, and one of so many
        # trials passes by luck. Beyond half it is no 16-bit file, and the tolerance is too tight.
        is_fair = self._options.tolerance >= _FAIR_ROUNDINGS * ml_dtypes.finfo(self._dtype.numpy()).eps
        for limit, most in ((_AIM, 2 * _SMALL_WEIGHTS), (_FELT, 1 / 2)):
            found = needed_for(limit)
            if share(found) <= most or (is_fair and sum(map(sizes.__getitem__, found)) <= _FEW_ELEMENTS):
                return _storing(hazards, found)
        return hazards


def _storing(hazards: Hazards, weights: Iterable[str]) -> Hazards:
    kept = dict.fromkeys(sorted(weights), _ACCURACY.text)
    return dataclasses.replace(hazards, constants=hazards.constants | kept)


def _products(region: Region) -> int:
    return sum(op_of(node) in ops.PRODUCTS for node in region)


def _widths(model: ir.Model) -> dict[ir.Node, int]:
    """For each node, how many computed floats are alive just before it."""
    places = {node: index for index, node in enumerate(model.graph.all_nodes())}
    changes = [0] * (len(places) + 1)
    for node, index in places.items():
        for value in filter(is_float32, node.outputs):
            changes[index + 1] += 1
            changes[max((places.get(reader, index) for reader in value.consumers()), default=index) + 1] -= 1
    return dict(zip(places, itertools.accumulate(changes), strict=False))


def _regions(model: ir.Model, nodes: Region) -> list[Region]:
    """In the graph's order. The largest is halved in turn, but inside a layer only while it is large."""
    widths, pending = _widths(model), [nodes]
    whole: list[Region] = []
    total, between_layers = _products(pending[0]), None
    while pending and len(pending) + len(whole) < _MOST_REGIONS:
        pending.remove(region := max(pending, key=_products))
        before = list(itertools.accumulate((op_of(node) in ops.PRODUCTS for node in region), initial=0))
        count, least = before[-1], max(before[-1] // 4, 1)
        places = (index for index in range(len(region)) if least <= before[index] <= count - least)
        # Of equal cuts the last before a product wins, so that a product keeps its bias and activation.
        cut = min(places, key=lambda i: (widths[region[i]], abs(2 * before[i] - count), -i), default=0)
        between_layers = between_layers or (cut and widths[region[cut]])
        if cut and (widths[region[cut]] <= between_layers or count * _FEWEST_REGIONS > total):
            pending += [region[cut:], region[:cut]]
        else:
            whole.append(region)
    order = {node: index for index, node in enumerate(nodes)}
    return sorted(pending + whole, key=lambda region: [order[node] for node in region[:1]])


def _needed(
    names: Sequence[str],
    is_good: Callable[[Names], bool],
    is_enough: Callable[[Names, int], bool] = lambda kept, done: False,
) -> Names:
    """A subset of `names` that is good, given that the whole is and the empty set is not.

    One culprit among n takes about log2(n) trials. `is_enough` takes the subset so far and the trials made.
    """
    kept = frozenset(names)
    tried: set[Names] = {frozenset()}
    groups = deque([names])
    while groups and len(tried) <= _MOST_TRIALS and not is_enough(kept, len(tried) - 1):
        group = groups.popleft()
        rest = kept.difference(group)
        if rest not in tried and is_good(rest):
            kept = rest
        elif len(group) > 1:
            groups += (group[len(group) // 2 :], group[: len(group) // 2])
        tried.add(rest)
    return kept
