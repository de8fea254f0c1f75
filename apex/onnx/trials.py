"""Try a choice: write the model, run it on the cases, and remember its errors."""

import contextlib
import heapq
import math
from collections.abc import Callable, Collection, Iterator

from apex.onnx.calibrate import Calibration
from apex.onnx.formats.base import Choice, Writer
from apex.onnx.job import Case
from apex.onnx.judge import ENOUGH_CASES, Errors, projected, worst_share
from apex.onnx.runtimes.emulator import Emulator, RunError
from apex.onnx.runtimes.providers import Provider
from apex.onnx.runtimes.sessions import Run
from apex.onnx.streams import Stream


class Trials:
    """Errors and limits are shares of the tolerance. Cases are numbered, and a stream is the last."""

    def __init__(
        self,
        writer: Writer,
        calibration: Calibration,
        runtime: Emulator | Provider,
        announce: Callable[[str], object],
        *,
        needs_headroom: bool,
    ) -> None:
        self.writer, self.runtime, self.needs_headroom = writer, runtime, needs_headroom
        self._calibration, self._announce = calibration, announce
        self._cases: list[Case | Stream] = [*calibration.cases, *filter(None, [calibration.stream])]
        self._results: dict[Choice, dict[int, Errors]] = {}

    def results(self, choice: Choice, limit: float = math.inf) -> list[Errors]:
        """The hardest cases go first, and the trial ends once it is past `limit`."""
        found = self._run(choice, sorted(range(len(self._cases)), key=self._hardness, reverse=True), limit)
        return [found[number] for number in sorted(found)]

    def holds(self, choice: Choice, limit: float) -> bool:
        results = self.results(choice, limit)
        if len(results) < len(self._cases) or self._is_past(results, limit):
            return False
        return not self.needs_headroom or projected(results) <= 1

    def hardest(self, choice: Choice, most: int) -> tuple[list[int], float]:
        """One case, or some where they count together, and their error over that of all cases."""
        is_pooled = any(criterion.measure.root for criterion in self._calibration.judge.criteria)
        overall = worst_share(self.results(choice, math.inf if is_pooled else 0))
        shares = {number: worst_share([errors]) for number, errors in self._results[choice].items()}
        numbers = heapq.nlargest(most if is_pooled else 1, shares, key=shares.__getitem__)
        return numbers, self.share_on(choice, *numbers) / overall if 0 < overall < math.inf else 1.0

    def share_on(self, choice: Choice, *numbers: int) -> float:
        found = self._run(choice, numbers, math.inf)
        return worst_share([found[number] for number in numbers])

    @contextlib.contextmanager
    def opened(self, choice: Choice) -> Iterator[Callable[[Case | Stream], Errors]]:
        judge, model = self._calibration.judge, self.writer.write(choice)

        def judged(case: Case | Stream) -> Errors:
            try:
                if isinstance(case, Stream):
                    return judge.errors_of_stream(case.replay(run))
                return self._behind_rankings(choice, judge.errors(run(case.feeds), case))
            except RunError:
                return judge.errors(
                    {}, case.checkpoints[max(case.checkpoints)] if isinstance(case, Stream) else case
                )

        run: Run
        with self.runtime.open(model, judge.watched) as run:
            yield judged

    def _run(self, choice: Choice, numbers: Collection[int], limit: float) -> dict[int, Errors]:
        found = self._results.setdefault(choice, {})
        with contextlib.ExitStack() as session:
            judged = None
            for number in (number for number in numbers if number not in found):
                if found and self._is_past(found.values(), limit):
                    break
                self._announce(f"choosing precisions, trial {len(self._results)}, input {len(found) + 1}")
                judged = judged or session.enter_context(self.opened(choice))
                found[number] = judged(self._cases[number])
        return found

    def _hardness(self, number: int) -> float:
        return max(
            (worst_share([trial[number]]) for trial in self._results.values() if number in trial), default=0
        )

    def _is_past(self, results: Collection[Errors], limit: float) -> bool:
        """One odd case may pass the limit if all others are far below it; `projected` gives it headroom."""
        worst, second = heapq.nlargest(2, [0.0, 0.0, *(errors.share for errors in results)])
        is_odd = len(self._cases) >= ENOUGH_CASES and second <= limit / 2
        # Where all inputs count together, those that are still to come may make up for the first.
        slack = 1 if len(results) == len(self._cases) else 2
        return (
            worst > (max(limit, 1) if is_odd else limit)
            or worst_share(results, pooled_only=True) > slack * limit
        )

    def _behind_rankings(self, choice: Choice, errors: Errors) -> Errors:
        """Adds the float outputs of an emulated run in which the rankings choose as the fp32 graph's did."""
        case = errors.case
        floats = [
            c for c in errors.reordered if getattr((case.expected or {})[c.key], "dtype", None) == "float32"
        ]
        if floats:
            with contextlib.suppress(RunError):
                actual = self._calibration.emulator.runner(self.writer.write(choice), picks=case.picks)(
                    case.feeds
                )
                errors.scores |= {criterion: criterion.scores(case, actual) for criterion in floats}
        return errors
