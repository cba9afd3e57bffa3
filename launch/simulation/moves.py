"""A simulated job's move to a full-size one, as `policy.moving` decides it.

The cluster is taken to have room for both jobs, so the run trains while the new one waits.
"""

import math
from collections.abc import Callable

from ...run.settings import Settings
from ..policy.moving import Prospects, QueueForecast, is_worth_taking, plan_move
from ..slurm.resizing import is_adjustable
from .costs import Costs

_BESIDE = QueueForecast(can_start_beside=True)


class SimulatedMove:
    """Keeps since when the run is short of nodes, and when its full-size job is queued."""

    def __init__(self, settings: Settings, costs: Costs) -> None:
        self._settings = settings
        self._costs = costs
        self._short_since = math.inf
        self.queued_at = math.inf
        """When the job was queued, or will be unless the run's size changes before."""

    @property
    def starts_at(self) -> float:
        return self.queued_at + self._costs.queue

    def withdraw(self) -> None:
        """Call it when the run is at full size."""
        self._short_since = self.queued_at = math.inf

    def plan(self, now: float, prospects_at: Callable[[float], Prospects]) -> None:
        """Call it as each attempt that is short of nodes begins."""
        self._short_since = min(self._short_since, now)
        if self.queued_at > now:
            self.queued_at = self._due_at(now, prospects_at)
        if self.queued_at < math.inf and not is_worth_taking(prospects_at(self.starts_at)):
            self.queued_at = math.inf

    def _due_at(self, now: float, prospects_at: Callable[[float], Prospects]) -> float:
        least_wait = self._settings.slurm.full_size_seconds
        move = plan_move(prospects_at(now), _BESIDE, least_wait)
        if move is None or not is_adjustable(self._settings):
            return math.inf
        due_at = max(now, self._short_since + move.after)
        return due_at if plan_move(prospects_at(due_at), _BESIDE, least_wait) else math.inf
