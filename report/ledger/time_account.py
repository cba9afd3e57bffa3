"""Puts each second of a run's wall time in one category. docs/metrics.md defines them."""

from dataclasses import dataclass
from typing import Literal, get_args

from ...run.journal.events import Step

Category = Literal[
    "productive",
    "queued",
    "startup",
    "undetected",
    "restart",
    "recomputed",
    "discarded",
    "saving",
    "data",
    "evaluation",
    "checking",
    "suspended",
    "down",
]
CATEGORIES: tuple[Category, ...] = get_args(Category)


def share(part: float, whole: float) -> float | None:
    """Gives `part / whole`, which rounding cannot lift above 1. None if there is no whole."""
    return min(part / whole, 1.0) if whole > 0 else None


@dataclass
class Period:
    """A part of the wall time in which no step was reported."""

    start: float
    end: float
    category: Category


class TimeAccount:
    """Seconds by category, which always sum to the wall time."""

    def __init__(self) -> None:
        self.seconds: dict[Category, float] = dict.fromkeys(CATEGORIES, 0.0)
        self.wall_seconds = 0.0
        self.stopped_seconds = 0.0
        """The time from a requested stop until the next job, which is not wall time."""
        self.periods: list[Period] = []
        self.clock = 0.0
        """The Unix time up to which all is accounted for."""

    def spend(self, until: float, category: Category) -> float:
        """Spends the time up to `until` on `category`, and gives it: 0 if the clock is past."""
        seconds, start = until - self.clock, self.wall_seconds
        if seconds <= 0:
            return 0.0
        self.clock = until
        self.wall_seconds += seconds
        self.seconds[category] += seconds
        last = self.periods[-1] if self.periods else None
        if last and (last.end, last.category) == (start, category):
            last.end = self.wall_seconds
        else:
            self.periods.append(Period(start, self.wall_seconds, category))
        return seconds

    def spend_on_step(self, step: Step) -> float:
        """Divides the time up to the step's end into saving, data and the rest, which it gives."""
        elapsed, seconds = step.t - self.clock, self.seconds
        if elapsed <= 0:
            return 0.0
        self.clock = step.t
        self.wall_seconds += elapsed
        saving, data = step.save_seconds, step.data_seconds
        # The usual case is tested for, since clamping would slow down each of millions of steps.
        if not (saving >= 0 and 0 <= data <= elapsed - saving):
            saving = min(max(saving, 0.0), elapsed)
            data = min(max(data, 0.0), elapsed - saving)
        productive = elapsed - saving - data
        seconds["saving"] += saving
        seconds["data"] += data
        seconds["productive"] += productive
        return productive

    def stay_stopped(self, until: float) -> None:
        """Moves the clock to `until` without adding to the wall time."""
        self.stopped_seconds += max(until - self.clock, 0.0)
        self.clock = max(self.clock, until)

    def move(self, seconds: float, source: Category, target: Category) -> None:
        """Moves seconds that were already spent to another category."""
        seconds = min(seconds, self.seconds[source])  # rounding must not leave less than nothing
        self.seconds[source] -= seconds
        self.seconds[target] += seconds

    def move_all(self, source: Category, target: Category) -> None:
        self.move(self.seconds[source], source, target)
        for period in self.periods:
            if period.category == source:
                period.category = target
