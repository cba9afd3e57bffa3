"""Whether the run is stopping, how soon, and why.

Ctrl-C, `outlast stop`, a SIGTERM and the end of the job all lead here. The state only moves on:

    RUNNING --any of them--> AFTER_STEP --a second Ctrl-C--> AT_ONCE

The reasons add up, since one may follow another. A run that is leaving its job goes on in the
next one, unless a person asks it to stop as well, at whatever moment.
"""

import math
from collections.abc import Collection
from enum import Enum, auto

from ...run.journal.events import Leaving
from ..policy.verdict import PlannedRestart
from ..scheduler import Job
from .services import Services


class StopState(Enum):
    """How soon the run stops."""

    RUNNING = auto()
    AFTER_STEP = auto()
    """The ranks finish their step, and the run saves."""
    AT_ONCE = auto()
    """The ranks are halted, and the run saves their last snapshot if storage takes it."""


class GracefulShutdown:
    """The one owner of the run's stop. Other components report to it and read its properties."""

    def __init__(self, services: Services, job: Job | None) -> None:
        self._services = services
        self._job = job
        self._state = StopState.RUNNING
        self._is_final = False
        self._departure: PlannedRestart | None = None
        self._sigterms: set[str | None] = set()
        self._job_is_ending = False
        self._job_ends_at: float | None = None
        self._killed_script: str | None = None
        self._only_the_save_failed = False

    @property
    def is_stopping(self) -> bool:
        return self._state is not StopState.RUNNING

    @property
    def is_immediate(self) -> bool:
        return self._state is StopState.AT_ONCE

    @property
    def is_final(self) -> bool:
        """Whether a person has asked for the stop, so that no other job takes the run on."""
        return self._is_final

    @property
    def can_requeue(self) -> bool:
        """Whether this is a job that another can follow."""
        return self._job is not None and self._job.is_batch

    @property
    def departure(self) -> PlannedRestart | None:
        """Why the run must leave this job, if it must."""
        return self._departure

    @property
    def unexplained_sigterms(self) -> frozenset[str | None]:
        """The nodes whose SIGTERM the scheduler has yet to explain. None is the supervisor."""
        return frozenset(self._sigterms)

    @property
    def job_is_ending(self) -> bool:
        """Whether the scheduler is ending the job, so that no rank's death is a failure."""
        return self._job_is_ending

    @property
    def job_ends_at(self) -> float | None:
        """When the job ends, by the monotonic clock. It is infinite if only the scheduler knows.

        It is None until the job is near its end, or is being ended.
        """
        return self._job_ends_at

    @property
    def killed_script(self) -> str | None:
        """Describes the kill, if a script ran out of time to save."""
        return self._killed_script

    @property
    def only_the_save_failed(self) -> bool:
        """Whether the run ends for want of its last save, and the policy has not given up on it."""
        return self._only_the_save_failed

    async def stops_within(self, seconds: float) -> bool:
        """Waits so long, but no longer than until the run is stopping. Gives whether it is."""
        return await self._services.changes.until(lambda: self.is_stopping, seconds)

    def request(self, *, final: bool = True, at_once: bool = False) -> None:
        """Stops the run. Unless the stop is `final`, another job may take the run on."""
        self._is_final |= final
        if at_once:
            self._state = StopState.AT_ONCE
            self._services.inform("stopping at once, with the last snapshot")
        elif not self.is_stopping:
            self._state = StopState.AFTER_STEP
            hint = "" if self.can_requeue else "; Ctrl-C again does not wait for it"
            self._services.inform(f"saving and stopping after this step{hint}")
        self._services.changes.notify_all()

    def interrupt(self) -> None:
        """Answers Ctrl-C, which makes a stop that is under way immediate."""
        self.request(at_once=self.is_stopping)

    def leave_job(self, departure: PlannedRestart) -> None:
        """Stops the run so that it can go on in another job. The first reason given stands."""
        if self._departure is None:
            self._departure = departure
            self._services.inform(departure.reason)
            self._services.journal.write(Leaving(departure.cause))
            self.request(final=False)

    def note_sigterm(self, node: str | None) -> None:
        """Answers a SIGTERM to a node's agent, or to the supervisor if `node` is None.

        A scheduler sends it more than once, and alone can say whether it means the job or one node.
        """
        if self._job:
            self._sigterms.add(node)
            self._services.changes.notify_all()
        if node is None or not self._job:
            self.request(final=False)

    def note_explained(self, sigterms: Collection[str | None]) -> None:
        """Call it once the scheduler has been asked about these SIGTERMs."""
        self._sigterms.difference_update(sigterms)
        self._services.changes.notify_all()

    def note_job_ending(self, at: float) -> None:
        """Call it when the scheduler has begun to end the job, which has until `at`."""
        self._job_is_ending = True
        self.expect_job_end(at)

    def expect_job_end(self, at: float) -> None:
        """Notes when the job ends. The earliest time given stands."""
        self._job_ends_at = min(at, self._job_ends_at or math.inf)

    def forget_killed_script(self) -> None:
        """Call it when the run goes on after the kill, which then says nothing of its end."""
        self._killed_script = None

    def note_killed_script(self, description: str) -> None:
        self._killed_script = description
        self._services.warn(description)

    def note_failed_last_save(self) -> None:
        """Call it when the run would have ended well, but its newest step is not on disk."""
        self._only_the_save_failed = True

    def note_recovering(self) -> None:
        """Call it when the policy is to judge a failure after all, so that its decision stands."""
        self._only_the_save_failed = False
