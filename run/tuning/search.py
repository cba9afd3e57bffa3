"""Decides what is timed next: layouts, then one choice at a time, and then the finalists again.

It does no I/O. Given the same trials it asks for the same ones, which is how a tuning resumes.
"""

from collections.abc import Callable, Sequence
from statistics import quantiles

from .candidates import Candidates
from .record import Changes, Trial
from .standings import LEAST_GAIN, MOST_STARTS, STARTS, Standing, standings

FINALISTS = 2


class Search:
    """One pass through the search. `time` is called only for trials that are not on record."""

    def __init__(
        self, candidates: Candidates, recorded: Sequence[Trial], time: Callable[[Changes], Trial]
    ) -> None:
        self._candidates = candidates
        self._recorded = list(recorded)
        self._time = time
        self._trials: list[Trial] = []

    def run(self, layouts: int, choices: Sequence[str]) -> list[Standing]:
        """Times the present settings, this many layouts, and these choices on the best of them."""
        if self._start({}).outcome in ("died", "hung"):  # all the rest is judged against them
            self._start({})
        for changes in self._candidates.layouts(layouts):
            self._start_once(changes)
        if leader := self._fastest():
            for choice in choices:
                leader = self._improve(leader, choice)
            self._repeat_finalists()
        return self._standings()

    def _improve(self, leader: Standing, choice: str) -> Standing:
        """Takes on another value only for a clear gain, so that noise adds no needless change."""
        others = self._candidates.around(leader.changes, choice)
        for changes in others:
            self._start_once(changes)
        best = next((one for one in self._usable() if one.changes in others), None)
        if best and leader.seconds - best.seconds > _step_noise(leader, best):
            return best
        return leader

    def _repeat_finalists(self) -> None:
        """Starts them in turn with the present settings, so that a drift weighs on all alike."""
        usable = self._usable()
        present = [one for one in usable if not one.changes]
        rivals = [
            one
            for one in usable
            if one.changes and all(one.seconds < p.seconds + _step_noise(p, one) for p in present)
        ]
        if len(present) + len(rivals) < 2:
            return
        finalists = [one.changes for one in (*present, *rivals[:FINALISTS])]
        for _ in range(STARTS):  # once more than is needed, for a failure of the present settings
            for changes in finalists:
                own = [one for one in self._usable() if one.changes == changes]
                if own and len(own[0].timed) < STARTS:
                    self._start(changes)
        for _ in range(MOST_STARTS - STARTS):
            for changes in self._undecided(finalists):
                self._start(changes)

    def _undecided(self, finalists: Sequence[Changes]) -> list[Changes]:
        """Gives who takes a further turn, while none has won and some have always been ahead."""
        usable = [one for one in self._usable() if one.changes in finalists]
        present = next((one for one in usable if not one.changes), None)
        if present is None or any(one.beats(present) for one in usable):
            return []
        ahead = [one.changes for one in usable if one.leads(present)]
        return [present.changes, *ahead] if ahead else []

    def _start_once(self, changes: Changes) -> None:
        if all(trial.changes != changes for trial in self._trials):
            self._start(changes)

    def _start(self, changes: Changes) -> Trial:
        if trial := next((each for each in self._recorded if each.changes == changes), None):
            self._recorded.remove(trial)
        self._trials.append(trial or self._time(changes))
        return self._trials[-1]

    def _standings(self) -> list[Standing]:
        return standings(self._trials, self._candidates.present.train.precision)

    def _usable(self) -> list[Standing]:
        return [one for one in self._standings() if one.outcome == "timed"]

    def _fastest(self) -> Standing | None:
        return next(iter(self._usable()), None)


def _step_noise(one: Standing, other: Standing) -> float:
    """Gives the seconds within which two single starts are alike: half an interquartile range."""
    quartiles = (quantiles(each.timed[0].timed_seconds) for each in (one, other))
    return max(LEAST_GAIN * one.seconds, *((high - low) / 2 for low, _, high in quartiles))
