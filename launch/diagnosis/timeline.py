"""Orders clues in time, and sets aside what the job survived and what its teardown caused."""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby

from .clues import Clue, Role
from .prefixes import YEAR

_CLOCK_SLACK = 5  # seconds by which hosts' clocks may differ
_SHORTEST_STALL = 900
_LINES_IN_A_TRACEBACK = 200
_PROGRESS_BAR = re.compile(r"\d/\d+ \[[\d:]+<")


class Timeline:
    """Dates a job's clues, which it takes in the order of their files and lines."""

    def __init__(self, clues: Sequence[Clue]) -> None:
        self.everything = clues
        job = [clue for clue in clues if clue.role is not Role.SYSTEM]
        # A line's own zone helps only if the job's zone is known too.
        dated = [c for c in job if c.time is not None and c.role is not Role.CONTEXT]
        self._zones_known = bool(dated) and all(clue.zone is not None for clue in dated)
        self._job_zone = (dated[-1].zone or 0) if self._zones_known else 0
        self._origin = next((clue.time for clue in job if clue.time is not None), 0.0)
        self._when: dict[Clue, float] = {}
        for _, group in groupby(clues, lambda clue: clue.file):
            self._date(list(group))

        self._steps = [clue for clue in job if clue.role is Role.PROGRESS]
        self._step_lines = {
            file: [clue.line for clue in steps]
            for file, steps in groupby(self._steps, lambda clue: clue.file)
        }
        self._last_in = {clue.file: clue for clue in self._steps}
        self.last_step = max(self._steps, key=self._step_order, default=None)
        self.last_step_time = self.stamp(self.last_step) if self.last_step else None
        times = sorted({time for c in self._steps if (time := self.stamp(c)) is not None})
        self.seconds_between_steps = times[-1] - times[-2] if len(times) > 1 else 0
        ignored = _ignored_exceptions(job)
        current = (c for c in job if c not in ignored and not self._survived(c))
        self.current = sorted(current, key=self.order)

        self.stops = [clue for clue in self.current if clue.role is Role.STOP]
        self.evictions = self.named("time limit", "preemption")
        self._evicted_in_health = bool(self.evictions) and not self.stalled_before(self.stops[0])
        self._stop_in = {stop.file: stop for stop in reversed(self.stops)}
        self.before_stop = [clue for clue in self.current if not self._is_teardown(clue)]

    def stamp(self, clue: Clue) -> float | None:
        """The line's own time, on a scale that runs on across New Year."""
        if clue.time is None:
            return None
        zone = self._job_zone if clue.zone is None or not self._zones_known else clue.zone
        return (clue.time - zone - self._origin + YEAR / 2) % YEAR - YEAR / 2

    def has_known_zone(self, clue: Clue) -> bool:
        """Whether the line's time can surely be compared with the job's."""
        return self._zones_known and clue.zone is not None

    def when(self, clue: Clue) -> float:
        """The line's own time, or else its neighbour's; infinite in a file with no times."""
        return self._when.get(clue, math.inf)

    def order(self, clue: Clue) -> tuple[float, str, int]:
        return self.when(clue), clue.file, clue.line

    def precedes(self, first: Clue, second: Clue) -> bool:
        """Whether `first` surely came first."""
        if first.file == second.file:
            return self.order(first) < self.order(second)
        return self.when(first) < self.when(second) < math.inf

    def having(self, *roles: Role) -> list[Clue]:
        """What was said after the last step and before the job was told to end."""
        return [clue for clue in self.before_stop if clue.role in roles]

    def named(self, *names: str) -> list[Clue]:
        return [clue for clue in self.current if clue.rule.name in names]

    def stalled_before(self, stop: Clue) -> bool:
        """Whether steps had long ceased when the job was told to end."""
        if self.last_step_time is None or math.isinf(self.when(stop)):
            return False
        longest_pause = max(_SHORTEST_STALL, 5 * self.seconds_between_steps)
        return self.when(stop) - self.last_step_time > longest_pause

    def _is_teardown(self, clue: Clue) -> bool:
        if (stop := self._stop_in.get(clue.file)) and self.order(stop) <= self.order(clue):
            return True
        if not self.stops:
            return False
        if self._evicted_in_health:
            return self.when(self.stops[0]) <= self.when(clue) and clue.file != self.stops[0].file
        # Other stops are often a failure's effect, so in doubt the failure came first.
        return self.when(self.stops[0]) + 1 < self.when(clue) < math.inf

    def _step_order(self, clue: Clue) -> tuple[float, int]:
        stamp = self.stamp(clue)
        return -math.inf if stamp is None else stamp, clue.line

    def _date(self, file: list[Clue]) -> None:
        """Gives each clue of a file a time. A traceback takes that of the report after it."""
        stamps = (stamp for clue in file if (stamp := self.stamp(clue)) is not None)
        following = max(stamps, default=math.inf)
        steps_between = 0
        for clue in reversed(file):
            stamp = self.stamp(clue)
            if clue.role is Role.PROGRESS:
                steps_between += 1
            elif stamp is not None:
                following, steps_between = stamp, 0
            if stamp is None:
                stamp = following if steps_between < 2 else -math.inf
            self._when[clue] = stamp
        # An undated order to stop comes after everything printed above it.
        latest = -math.inf
        for clue in file:
            latest = max(latest, self._when[clue])
            if clue.role is Role.STOP and clue.time is None:
                self._when[clue] = latest

    def _survived(self, clue: Clue) -> bool:
        """Tells whether the job made further steps after this clue."""
        lines = self._step_lines.get(clue.file, [])
        steps_after = len(lines) - bisect_right(lines, clue.line)
        # Another rank may still log a step after one has died.
        fatal = clue.uncaught or clue.role in (Role.DEATH, Role.STOP)
        # A progress bar is drawn once more as a failed process leaves.
        redrawn = steps_after == 1 and _PROGRESS_BAR.search(self._last_in[clue.file].text)
        followed = steps_after > (1 if fatal or redrawn else 0)
        if self.last_step_time is None or self.when(clue) == math.inf:
            return followed
        if followed and clue.time is None and not fatal:
            return True
        # Times outrank the order of lines, because buffered output arrives late.
        return self.last_step_time > self.when(clue) + (0 if followed else _CLOCK_SLACK)


def _ignored_exceptions(clues: list[Clue]) -> set[Clue]:
    """Exceptions that Python printed and then carried on from, as in a destructor."""
    ignored = set()
    announced: dict[object, int] = {}
    for clue in clues:
        if clue.rule.name == "ignored":
            announced[clue.speaker] = clue.line + _LINES_IN_A_TRACEBACK
        elif clue.rule.cause and clue.role not in (Role.DEATH, Role.STOP, Role.SYSTEM):
            last_line = announced.pop(clue.speaker, 0)
            if clue.line <= last_line:
                ignored.add(clue)
    return ignored
