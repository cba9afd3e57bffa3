"""A simulated job's spare jobs, and the nodes that it gives back, as `policy.replenishing` says."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...run.journal import events as ev
from ...run.settings import Settings
from ..policy.replenishing import ReplenishPolicy, should_release
from .costs import Costs
from .timeline import Timeline


@dataclass
class SpareJob:
    """A job for one more node. It is paid for from its start, and is a spare once it has joined."""

    id: str
    node: str
    joins_at: float
    has_started: bool = False


class SimulatedSpareJobs:
    """Each job waits for `queue`, and its node takes `startup` to be checked and warmed up."""

    def __init__(
        self,
        settings: Settings,
        costs: Costs,
        timeline: Timeline,
        on_join: Callable[[SpareJob, float], None],
    ) -> None:
        self._settings = settings
        self._costs = costs
        self._timeline = timeline
        self._on_join = on_join
        self._policy = ReplenishPolicy(settings)
        self._numbers = itertools.count(1)
        self.coming: deque[SpareJob] = deque()
        """In the order in which they join."""

    def replenish(self, usable: int, now: float) -> None:
        """Submits or cancels jobs. Call it whenever the number of usable nodes has changed."""
        if not self._settings.slurm.replenish:
            return
        for _ in range(self._policy.surplus(usable=usable, coming=len(self.coming))):
            job = self.coming.pop()
            if job.has_started:
                self._timeline.record(ev.NodeReleased(job.node, "not needed"), now)
            self._timeline.record(ev.SpareJobEnded(job.id, "not needed"), now)
        wanted = self._policy.jobs_to_submit(usable=usable, coming=len(self.coming), now=now)
        for number in itertools.islice(self._numbers, wanted):
            starts_at = now + self._costs.queue
            job = SpareJob(f"spare{number}", f"new{number}", starts_at + self._costs.startup)
            self.coming.append(job)
            self._timeline.record(ev.SpareJobSubmitted(job.id), now)
            self._timeline.schedule(starts_at, partial(self._start, job))
            self._timeline.schedule(job.joins_at, partial(self._join, job))

    def seconds_kept(self, *, may_return: bool) -> float:
        """Gives how long the run pays for an excluded node, if it asks at every poll."""
        if not self._settings.slurm.replenish:
            return math.inf
        polls = itertools.count(0.0, max(self._settings.slurm.poll_seconds, 1.0))
        return next(
            seconds
            for seconds in polls
            if should_release(may_return=may_return, is_needed=False, seconds_out=seconds)
        )

    def _start(self, job: SpareJob, now: float) -> None:
        if job in self.coming:
            job.has_started = True
            self._timeline.record(ev.SpareJobStarted(job.id, job.node), now)

    def _join(self, job: SpareJob, now: float) -> None:
        if job in self.coming:
            self.coming.remove(job)
            self._on_join(job, now)
