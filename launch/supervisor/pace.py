"""Cuts one attempt's steps into stretches of like work, for comparison with the run's best."""

import hashlib
import json
from collections import deque

from ...run.breakdown.collector import BreakdownCollector
from ...run.journal import events as ev
from ...run.journal.speed import step_seconds
from ..policy.slowdowns import FEWEST_STEPS, STRETCHES, Stretch, Window
from .services import Services

_SETTINGS_OF_SPEED: dict[str, bool | set[str]] = {
    "model": True,
    "train": True,
    "parallel": True,
    "checkpoint": {"every_steps", "memory_every_steps"},
}
_SETTINGS_OF_LENGTH = {"train": {"steps", "tokens"}}


class PaceMeter:
    """Takes one attempt's steps. Their times already leave out evaluations and checks."""

    def __init__(self, services: Services, breakdown: BreakdownCollector) -> None:
        self.work = ""
        """A digest of all that decides how long the steps of the last window should take."""
        self._services = services
        self._breakdown = breakdown
        self._stretches: deque[Stretch] = deque(maxlen=STRETCHES)
        self._open: Stretch | None = None
        self._last: ev.Step | None = None
        self._ignored_through = 0

    def ignore_through(self, step: int) -> None:
        """Leaves out the stretch under way and the steps up to this one, as after a profile."""
        self._open, self._ignored_through = None, step

    def add(self, step: ev.Step) -> Window | None:
        """Gives the latest stretches if this step ends one, and there are enough to judge."""
        before, self._last = self._last, step
        if before is None or step.tokens != before.tokens or step.step <= self._ignored_through:
            self._open = None  # the first step of an attempt or a batch size may compile
            return None
        so_far = self._open or Stretch(before.step + 1)
        stretch = self._open = Stretch(
            so_far.first_step,
            so_far.steps + step.step - before.step,  # a script need not report each step
            so_far.seconds + step_seconds(step),
            so_far.storage_seconds + step.data_seconds + step.save_seconds,
        )
        least_seconds = self._services.settings.watchdog.straggler_seconds / STRETCHES
        if stretch.steps < FEWEST_STEPS or stretch.seconds < least_seconds:
            return None
        self._open = None
        if (work := self._work_of(step)) != self.work:
            self.work = work
            self._stretches.clear()
        self._stretches.append(stretch)
        return self._window() if len(self._stretches) == STRETCHES else None

    def _window(self) -> Window | None:
        """A large layout measures few steps' parts, so some windows have none to judge by."""
        stretches = tuple(self._stretches)
        if not self._services.workload.uses_recipe:
            return Window(stretches)
        measured = [each for each in self._breakdown.recent if each.step >= stretches[0].first_step]
        return Window(stretches, measured, self._breakdown.layout) if measured else None

    def _work_of(self, step: ev.Step) -> str:
        services, state = self._services, self._services.state
        assert state.started and state.restored
        settings = services.settings.model_dump(
            mode="json", include=_SETTINGS_OF_SPEED, exclude=_SETTINGS_OF_LENGTH
        )
        parts = [
            settings,
            state.software,
            (len(state.active), state.recent.ranks, state.restored.device),
            step.tokens or state.restored.tokens_per_step,
            # What a script imports is in no digest, so each job of it stands by itself.
            services.workload.uses_recipe or (state.started.t, state.submission),
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
