"""Each step's settings and samples, as a function of the first settings and the journal's turns.

Nothing here depends on what has been run, so a recovery meets each change at the same step.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..journal.events import Changed, Skipped
from ..journal.state import RunState
from ..settings import Settings
from .values import dotted, with_values


@dataclass(frozen=True)
class Leg:
    """Steps that share their settings."""

    first_step: int
    settings: Settings
    trained_before: int
    """Samples, not counting skipped ones."""


class Course:
    def __init__(self, base: Settings, turns: Sequence[Changed | Skipped] = ()) -> None:
        self.base, self.turns = base, list(turns)
        self.legs = [Leg(1, base, 0)]
        self._skipped: list[range] = []
        values: dict[int, dict[str, Any]] = {}
        # In the journal's order, since a skip means the samples that its steps had at the time.
        for turn in turns:
            if isinstance(turn, Skipped):
                self._skip(turn)
            else:
                # A value that holds anyway withdraws the step's own, and must not outlast it.
                held = dotted(self.at(turn.step - 1) if turn.step > 1 else base)
                merged = values.get(turn.step, {}) | turn.values
                values[turn.step] = {k: v for k, v in merged.items() if held.get(k, ...) != v}
                self._lay_out(values)

    @classmethod
    def of(cls, settings: Settings, state: RunState) -> "Course":
        return cls(settings, state.turns)

    def turned(self, turn: Changed | Skipped) -> "Course":
        return Course(self.base, [*self.turns, turn])

    @property
    def last_step(self) -> int:
        return self.legs[-1].settings.train.steps

    def at(self, step: int) -> Settings:
        return self._leg(step).settings

    def changes_at(self, step: int) -> bool:
        return step > 1 and self._leg(step).first_step == step

    def trained(self, steps: int) -> int:
        """The samples in the first `steps` steps."""
        leg = self._leg(steps + 1)
        return leg.trained_before + (steps + 1 - leg.first_step) * leg.settings.train.global_batch

    def samples(self, step: int) -> list[int]:
        """Where the step's batch lies in the run's stream of samples."""
        return list(map(self._in_stream, range(self.trained(step - 1), self.trained(step))))

    def position(self, steps: int) -> int:
        """How far the first `steps` steps read the stream, skipped samples included."""
        return self._in_stream(self.trained(steps) - 1) + 1

    @property
    def blends(self) -> list[Leg]:
        """The legs with which another blend of sources begins."""
        before = [None, *(leg.settings.data.paths for leg in self.legs)]
        pairs = zip(self.legs, before, strict=False)
        return [leg for leg, paths in pairs if leg.settings.data.paths != paths]

    def _leg(self, step: int) -> Leg:
        return self.legs[bisect_right(self.legs, max(step, 1), key=lambda leg: leg.first_step) - 1]

    def _lay_out(self, values: dict[int, dict[str, Any]]) -> None:
        self.legs = [Leg(1, self.base, 0)]
        for step in sorted(values):
            if step > self.last_step + 1:  # the run has been cut short before it
                break
            leg = Leg(step, with_values(self.at(step), values[step]), self.trained(step - 1))
            if leg.settings != self.at(step):
                self.legs = [*(each for each in self.legs if each.first_step < step), leg]

    def _skip(self, skipped: Skipped) -> None:
        start = self._in_stream(self.trained(skipped.first_step - 1))
        stop = self.position(skipped.last_step)
        others = [span for span in self._skipped if not start <= span.start < stop]
        self._skipped = sorted([*others, range(start, stop)], key=lambda span: span.start)

    def _in_stream(self, number: int) -> int:
        for span in self._skipped:
            if span.start <= number:
                number += len(span)
        return number
