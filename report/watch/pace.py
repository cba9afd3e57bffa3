"""How fast a run is going, from the end of its journal alone.

A stretch lasts `--slow-minutes 10`, and has 10 to 2,000 steps. The best stretch is forgotten when
the batch or `cluster.nodes` changes. So a run that has shrunk can be slow, but one that was always
slow is not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from ...run.journal import events as ev
from ...run.journal.reading import read_tail
from ...run.journal.speed import step_seconds

# Some 8,000 steps.
_TAIL_BYTES = 2_000_000
_FEWEST_STEPS = 10
_MOST_STEPS = 2000


@dataclass(frozen=True)
class Pace:
    """A run's step time now and at its best. The watcher stores it, with these fields' names."""

    seconds: float
    """The mean of the latest stretch of steps, waits for data and saves included."""
    best_seconds: float
    """The lowest mean of any stretch."""
    work: str
    """Names the batch and the nodes that were asked for. Only steps of equal work compare."""

    def or_better(self, earlier: "Pace | None") -> "Pace":
        """Gives this pace, with the earlier one's best time if that is lower and comparable."""
        if earlier is None or earlier.work != self.work:
            return self
        return replace(self, best_seconds=min(self.best_seconds, earlier.best_seconds))


def last_steps(journal: Path) -> list[ev.Step]:
    """Gives the newest supervisor's latest steps, oldest first."""
    return [event for event in read_tail(journal, _TAIL_BYTES) if isinstance(event, ev.Step)]


def measure_pace(steps: Sequence[ev.Step], stretch_seconds: float, setup: str) -> Pace | None:
    """Gives the pace, or None until there is a whole stretch of steps with the last one's batch.

    `setup` names whatever else must be equal for two paces to compare.
    """
    means = list(_stretches(steps, stretch_seconds))
    if not means or min(means) <= 0:
        return None
    return Pace(means[0], min(means), f"{setup} {steps[-1].tokens}")


def _stretches(steps: Sequence[ev.Step], stretch_seconds: float) -> Iterator[float]:
    """Gives each stretch's mean step time, newest first, less each attempt's first step."""
    seconds, count = 0.0, 0
    for step, before in pairwise(reversed(steps)):
        if step.tokens != steps[-1].tokens:
            return
        if step.attempt == before.attempt and step.step > before.step:
            seconds += step_seconds(step)
            count += step.step - before.step
        # Very short steps end a stretch early, or the tail would never hold one.
        if count >= _FEWEST_STEPS and (seconds >= stretch_seconds or count >= _MOST_STEPS):
            yield seconds / count
            seconds, count = 0.0, 0
