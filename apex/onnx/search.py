"""Choose what falls back to a wider form: as little as the tolerance allows.

Rounding does its harm far from where it happens (a later subtraction, a sharp softmax), so the only judge
is the outputs. The search goes down the format's fallbacks until the tolerance holds, and then gives back
what it can. For that it cuts the units into groups, measures what each group costs by itself, and takes the
cheapest. A costly group is cut again, where the graph is narrowest. No step depends on the clock, so the same
inputs give the same file.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Callable, Sequence

from apex.onnx.formats.base import STORED_IN_FP32, Choice, Unit
from apex.onnx.judge import worst_share
from apex.onnx.runtimes.providers import Provider
from apex.onnx.trials import Trials

Group = tuple[Unit, ...]

# Shares of the tolerance. Beyond the first, the rest is headroom for other inputs.
_AIM = 1 / 2
_SPIKE_GAIN = 12  # by which about one input in thirty errs more, in a model with spikes
_STORAGE_SHARE = 0.8  # of the aim. The rest is left for the arithmetic.
_FELT = 1 / 10  # from here on, the rounding of the weights matters
LARGEST_SIZE = 0.65
_FEW_ELEMENTS = 256  # whose size nobody minds
_FIRST_GROUPS = 8
_FEWEST_GROUPS, _MOST_GROUPS = 16, 48
_FITTED_CASES = 5
_BUDGET = 2_500_000_000  # elements that the measuring of groups may read


class Search:
    """`work` is what one run reads. `room` is the size that the weights may have, against fp32."""

    def __init__(self, trials: Trials, work: float, room: float, *, is_strict: bool) -> None:
        self._trials, self._writer, self._room, self._is_strict = trials, trials.writer, room, is_strict
        self._aim = _AIM if trials.needs_headroom else 1.0
        self._most_groups = min(max(_BUDGET / max(work, 1), _FEWEST_GROUPS), _MOST_GROUPS)
        # A fitted format errs even with all arithmetic in floats, and on one case that blurs a group's cost.
        affordable = int(_FITTED_CASES * _BUDGET / max(work * self._most_groups, 1))
        self._most_cases = 1 if trials.needs_headroom else min(max(affordable, 1), _FITTED_CASES)
        self._second_chances = int(self._most_groups // 8)

    def choose(self, *, is_last_resort: bool) -> Choice:
        """If nothing meets the tolerance, all units have fallen back but for fp32 storage."""
        trials, ladder = self._trials, self._writer.ladder
        start = self._start()
        ladder = [[unit for unit in units if unit not in start] for units in ladder]
        floors = list(itertools.accumulate(ladder, frozenset.union, initial=start))
        if not ladder or (not is_last_resort and trials.holds(floors[0], self._aim)):
            return floors[0]
        depth = next((n for n in range(1, len(floors)) if trials.holds(floors[n], 1)), None)
        if depth is None:
            return floors[-2]
        choice = floors[depth]
        for units in reversed(ladder[int(is_last_resort) : depth]):
            if units and units[0].fallback == STORED_IN_FP32:
                if (found := self._with_fewest_weights(choice, units)) is None:
                    return floors[-2]
                choice = found
                continue
            floor = worst_share(trials.results(choice))
            # Where the weights alone cost much, the arithmetic still gets a share of what they leave.
            aim = self._aim * (1 if units is ladder[0] else _STORAGE_SHARE)
            limit = min(math.hypot(floor, aim), floor + aim * (1 - floor))
            is_felt = floor > _FELT and depth < len(ladder)
            choice = self._give_back(
                choice, units, limit, self._writer.with_small_weights if is_felt else None
            )
        return choice

    def _start(self) -> Choice:
        """Ahead of a spike, only so much may be lost on a typical input that a rare one can magnify it.

        That matters on a provider, which may add in 16 bits and then errs several times as much.
        """
        trials, early, limit = self._trials, self._writer.before_spikes, 1 / _SPIKE_GAIN
        if not (early and isinstance(trials.runtime, Provider)):
            return frozenset()
        shares = [errors.share for errors in trials.results(frozenset())]
        if not shares or (typical := statistics.median_low(shares)) <= limit:
            return frozenset()
        case, units = shares.index(typical), tuple(unit for unit in self._writer.ladder[0] if unit in early)
        limit = math.hypot(trials.share_on(early, case), limit)
        groups, likely = self._cheapest_first(early, units, [case], limit)
        choices = (early.difference(*groups[:count]) for count in range(likely, 0, -1))
        return next((choice for choice in choices if trials.share_on(choice, case) <= limit), early)

    def _with_fewest_weights(self, choice: Choice, units: Sequence[Unit]) -> Choice | None:
        for limit in dict.fromkeys((_AIM, (1 + _AIM) / 2, 0.9 if self._trials.needs_headroom else 1)):
            found = self._give_back(choice, units, limit)
            is_few = sum(unit.worth for unit in found.intersection(units)) <= _FEW_ELEMENTS
            # A tolerance far below the usual one is not for 16 bits, however small the model is.
            if self._writer.size(found) <= self._room or (is_few and not self._is_strict):
                return found
        return None

    def _give_back(
        self,
        base: Choice,
        units: Sequence[Unit],
        limit: float,
        finish: Callable[[Choice], Choice] | None = None,
    ) -> Choice:
        """`base`, which holds, without as many of the units as the limit allows."""
        trials = self._trials

        def without(groups: Sequence[Group]) -> Choice:
            choice = base.difference(*groups)
            return finish(choice) if finish else choice

        if trials.holds(everything := base.difference(units), limit):
            return everything
        cases, hardness = trials.hardest(everything, self._most_cases)
        groups, likely = self._cheapest_first(base, tuple(units), cases, hardness * limit)

        def is_too_many(count: int) -> bool:
            return not trials.holds(without(groups[:count]), limit)

        ends = (1, likely) if likely and is_too_many(likely) else (likely + 1, len(groups) + 1)
        count = bisect.bisect(range(len(groups) + 1), False, *ends, key=is_too_many) - 1
        taken = groups[:count]
        for group in groups[count + 1 :][: self._second_chances]:
            taken += [group] if trials.holds(without([*taken, group]), limit) else []
        return without(taken) if taken or trials.holds(without([]), 1) else base

    def _cheapest_first(
        self, base: Choice, units: Group, cases: Sequence[int], limit: float
    ) -> tuple[list[Group], int]:
        """The groups that may fit, and how many of them are likely to fit together.

        They are measured on these cases. The squares of independent errors add up.
        """
        trials = self._trials
        floor = trials.share_on(base, *cases) ** 2
        room = max(limit**2 - floor, limit**2 / 16)

        def cost(group: Group) -> float:
            return max(trials.share_on(base.difference(group), *cases) ** 2 - floor, 0.0)

        def ranked(groups: list[Group]) -> tuple[list[Group], int]:
            groups = sorted(
                groups, key=lambda group: (cost(group) > 2 * room, cost(group) / max(_worth(group), 1))
            )
            return groups, bisect.bisect(list(itertools.accumulate(map(cost, groups))), room)

        groups = [units]
        while len(groups) < self._most_groups:
            groups, likely = ranked(groups) if len(groups) >= _FIRST_GROUPS else (groups, 0)
            if not (divisible := list(filter(_halves, groups[likely:]))):
                break
            groups.remove(largest := max(divisible, key=_worth))
            groups += _halves(largest)
        groups, likely = ranked(groups)
        return [group for group in groups if cost(group) <= 2 * room], likely


def _worth(group: Group) -> float:
    return sum(unit.worth for unit in group)


def _halves(group: Group) -> list[Group]:
    """Cut at the cheapest seam near the middle. Nothing if only one unit has any worth."""
    before = list(itertools.accumulate((unit.worth for unit in group), initial=0.0))
    total = before[-1]
    cuts = [index for index in range(1, len(group)) if 0 < before[index] < total]
    if not cuts:
        return []
    # Of equal cuts the last before a product wins, so that a product keeps its bias and activation.
    cut = min(
        cuts,
        key=lambda i: (
            max(abs(before[i] / total - 0.5), 0.25),
            group[i].seam,
            abs(2 * before[i] - total),
            -i,
        ),
    )
    return [group[:cut], group[cut:]]
