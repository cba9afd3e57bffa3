"""How long a run may make no progress before it counts as hung."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ...run.link.messages import Phase
from ...run.settings.schema import Watchdog

# What these took before says little about next time: a resume has work that a cold start has not.
SLOW_PHASES: frozenset[Phase] = frozenset(
    {"starting", "indexing", "restoring", "first_step", "evaluating", "paused"}
)

_MARGIN = 4
_STEP_FLOOR_SECONDS = 15.0
_RAISED_FOR_SECONDS = 86_400.0


def learned_limit(slowest_step: float) -> float:
    """Gives what `watchdog.hang_seconds=auto` allows a step, given the slowest recent one."""
    return _STEP_FLOOR_SECONDS + _MARGIN * slowest_step


@dataclass
class HangLimits:
    """The limit for each phase. It outlives an attempt, since a timeout raises it for the next.

    A learned limit may be too tight for a step that is rare and slow, such as one in which a
    script evaluates. So the step that timed out gets `watchdog.startup_seconds` in its replay,
    and the steps after it get twice the old limit, or twice what the replay took. That lapses
    after a day in which no step needed it.
    """

    settings: Callable[[], Watchdog]
    """Gives the settings in force."""
    _replayed_step: int | None = None
    _raised_to: float = 0.0
    _needed_at: float = 0.0

    def seconds(self, phases: Collection[Phase], step: int, slowest_step: float | None) -> float:
        """Gives the limit while `step` is under way. The ranks' most lenient phase decides."""
        settings = self.settings()
        startup = settings.startup_seconds

        def limit(phase: Phase) -> float:
            if phase in SLOW_PHASES:
                return startup
            if settings.hang_seconds != "auto":
                return settings.hang_seconds
            if phase == "script" or slowest_step is None:
                return startup
            raised = startup if step == self._replayed_step else min(self._raised_to, startup)
            return max(learned_limit(slowest_step), raised)

        return max(map(limit, phases), default=startup)

    def note_timeout(self, step: int, limit: float, now: float) -> None:
        """Call it when ranks that may only have been slow were ended under `limit`."""
        if limit < self.settings().startup_seconds:
            self._replayed_step = step
            self._raised_to = 2 * limit
            self._needed_at = now

    def note_step(self, step: int, seconds: float, slowest_step: float, now: float) -> None:
        """Call it for each step but an attempt's first, with the slowest recent one before it."""
        is_replay = self._replayed_step is not None and step >= self._replayed_step
        if self._raised_to and seconds > learned_limit(slowest_step):
            self._needed_at = now
            if is_replay:
                self._raised_to = max(self._raised_to, 2 * seconds)
        if is_replay:
            self._replayed_step = None
        if now - self._needed_at > _RAISED_FOR_SECONDS:
            self._raised_to = 0.0
