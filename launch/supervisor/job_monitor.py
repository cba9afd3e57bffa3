"""Follows the job that lends the run its nodes, and passes the run on when that job ends."""

import asyncio
import contextlib
import math
import socket
from collections.abc import Collection
from functools import partial
from typing import NoReturn

from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.schedule.data import data_problem
from ...run.system.outages import once_there_is_room
from ...run.text import duration
from ..policy.recovery import has_progressed, incident_of
from ..policy.rules import Decision
from ..policy.verdict import PlannedRestart
from ..scheduler import Job, JobCancelled, JobStatus, SchedulerBusy
from ..waiting import in_thread
from . import clock
from .nodes import NodePool
from .script import with_killed_script
from .services import Services
from .shutdown import GracefulShutdown

# One SIGTERM from Slurm arrives as a report from every node, and costs one question.
_GATHER_SECONDS = 0.5
# Slurm may be about to kill the job, and the journal has yet to get its end.
_DATA_CHECK_SECONDS = 3.0
_WHY = {
    "time_limit": "has reached its time limit",
    "preempted": "is being preempted or requeued",
    "node_lost": "is being ended for a node's failure",
}


class JobMonitor:
    """Asks the scheduler about the job, and tells the shutdown and the pool what it says."""

    def __init__(
        self, services: Services, shutdown: GracefulShutdown, pool: NodePool, job: Job
    ) -> None:
        self._services = services
        self._shutdown = shutdown
        self._pool = pool
        self._job = job
        self._first_step = services.state.furthest_step
        self._began = clock.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._problem = ""

    async def follow(self) -> NoReturn:
        """Polls beside training, and at once after a SIGTERM. It keeps the next job queued."""
        shutdown, slurm = self._shutdown, self._services.settings.slurm
        state = self._services.state
        queued, staged = False, state.staged

        def has_news() -> bool:
            return bool(shutdown.unexplained_sigterms) or state.staged != staged

        while True:
            await self._poll()
            if state.staged != staged:  # a job that waits may have to be replaced
                # Not a full-size one, which would then have to wait for this job's end.
                is_kept = shutdown.is_final or state.move is not None
                queued, staged = queued and is_kept, state.staged
            # Before the save, since Slurm may not wait for the end of that.
            if (slurm.queue_ahead or shutdown.departure) and not (queued or shutdown.is_final):
                queued = True
                await self._queue_successor()
            elif queued and shutdown.is_final:
                queued = False
                await self._end_run_here()
            if await self._services.changes.until(has_news, slurm.poll_seconds):
                await asyncio.sleep(_GATHER_SECONDS)

    async def conclude(self, ended: ev.Ended) -> ev.Ended:
        """Hands the run to the next job, or makes sure that none follows, and gives its end.

        Call it once the run has saved and the agents are gone.
        """
        shutdown = self._shutdown
        is_leaving = shutdown.departure and not shutdown.is_final
        # If only the last save failed, as it must have with no incident, an older one carries on.
        is_sound = shutdown.only_the_save_failed or self._services.state.state == "training"
        if is_leaving and ended.state == "failed" and is_sound:
            self._services.warn(ended.reason)
            ended = ev.Ended("stopped", ended.reason)
        if ended.state == "stopped" and shutdown.unexplained_sigterms and not shutdown.is_final:
            await self._poll()
        if ended.state == "stopped" and shutdown.departure and not shutdown.is_final:
            self._record(shutdown.departure)
            ended = ev.Ended("queued", shutdown.departure.reason)
        if ended.state == "queued" and shutdown.is_final:
            ended = ev.Ended.as_asked()
        if ended.state == "queued":
            ended = await self._hand_over(ended.reason)
        if ended.state != "queued":
            await self._end_run_here()
        return ended

    async def _poll(self) -> None:
        sigterms = self._shutdown.unexplained_sigterms
        try:
            self._act_on(await in_thread(self._job.status), sigterms)
        except UserError as error:
            if str(error) != self._problem:
                self._services.warn(f"Slurm cannot be asked about job {self._job.id}: {error}")
            self._problem = str(error)
        self._shutdown.note_explained(sigterms)

    def _act_on(self, status: JobStatus, sigterms: Collection[str | None]) -> None:
        shutdown, pool = self._shutdown, self._pool
        if status.ending:
            # Past a preemption's grace time, Slurm alone knows how long it will wait.
            left = status.seconds_left if status.ending == "preempted" else math.inf
            shutdown.note_job_ending(clock.monotonic() + left)
            if status.ending == "cancelled":
                shutdown.request()
            else:
                why = f"job {self._job.id} {_WHY[status.ending]}"
                shutdown.leave_job(PlannedRestart(why, status.ending))
            return
        self._set_timer(status)
        pool.note_job_nodes(status.nodes)
        for node in filter(None, sigterms):
            spare_job = pool.spare_job_of(node)
            what = f"its job, {spare_job}, is being ended" if spare_job else "it is being shut down"
            pool.note_evicted([node], f"it got SIGTERM while the job goes on, so {what}")
            # At once, since the script's ranks on that node have had the signal already.
            can_swap = self._services.workload.stops_between_steps
            if spare_job and node in pool.active and not can_swap:
                shutdown.leave_job(PlannedRestart(f"spare job {spare_job} is ending", "preempted"))
        pool.note_drained(status.drained, len(pool.held))
        agents, here = self._services.state.agents, socket.gethostname()
        if any(agents[node].host == here for node in pool.evicted if node in agents):
            why = f"the supervisor's host, {here}, is being shut down"
            shutdown.leave_job(PlannedRestart(why, "node_lost"))

    def _set_timer(self, status: JobStatus) -> None:
        """Has the run leave in time to save. Slurm's own warning may come early, or not at all."""
        if self._timer:
            self._timer.cancel()
        if status.seconds_left == math.inf:
            return
        margin = min(self._services.settings.slurm.save_seconds, status.limit_seconds / 2)
        limit_at = clock.monotonic() + status.seconds_left

        def leave() -> None:
            self._shutdown.expect_job_end(limit_at)
            why = f"job {self._job.id} ends within {duration(margin)}"
            self._shutdown.leave_job(PlannedRestart(why, "time_limit"))

        self._timer = asyncio.get_running_loop().call_later(status.seconds_left - margin, leave)

    async def _queue_successor(self) -> None:
        with contextlib.suppress(JobCancelled):
            try:
                job = await in_thread(self._job.queue_successor, self._pool.exclusions())
            except (UserError, OSError) as error:
                self._services.warn(f"the next job cannot be queued yet: {error}")
            else:
                self._services.inform(f"job {job} is queued to follow this one")

    async def _end_run_here(self) -> None:
        try:
            await in_thread(self._job.end_run_here)
        except (UserError, OSError) as error:
            self._services.warn(f"the next job cannot be cancelled: {error}")

    def _record(self, departure: PlannedRestart) -> None:
        journal, killed = self._services.journal, self._shutdown.killed_script
        incident = incident_of(
            departure,
            Decision("requeue" if self._job.is_batch else "stop"),
            attempt=journal.state.attempt,
            step=journal.state.step_under_way,
            noticed=journal.now(),
            pointers=[killed] if killed else [],
        )
        journal.write(with_killed_script(incident) if killed else incident)

    async def _hand_over(self, reason: str) -> ev.Ended:
        hand_over = partial(self._job.hand_over, self._pool.exclusions(), self._stalled_at())
        timeout = self._services.settings.watchdog.storage_seconds
        while True:
            try:
                job = await in_thread(once_there_is_room, hand_over, timeout)
            except JobCancelled as why:
                return ev.Ended("stopped", f"{reason}, and {why}")
            except SchedulerBusy as error:  # each try has taken minutes
                self._services.warn(f"the next job cannot be queued yet: {error}")
            except (UserError, OSError) as error:
                return ev.Ended("failed", f"{reason}, and no job can follow: {error}")
            else:
                return ev.Ended("queued", f"{reason}; {await self._describe_successor(job)}")

    def _stalled_at(self) -> int | None:
        """Gives the run's step if this job has got nowhere, unless it was preempted."""
        departure = self._shutdown.departure
        if departure and departure.cause == "preempted":
            return None
        step, seconds = self._services.state.furthest_step, clock.monotonic() - self._began
        progressed = has_progressed(self._services.workload, self._first_step, step, seconds)
        return None if progressed else step

    async def _describe_successor(self, job: str) -> str:
        """Says that the run goes on only if its data is in order.

        The job stays queued either way, since the data may be mended before it starts.
        """
        check = in_thread(data_problem, self._services.settings, self._services.state)
        try:
            problem = await asyncio.wait_for(check, _DATA_CHECK_SECONDS)
        except TimeoutError:
            return f"job {job} is queued to resume it"
        if problem:
            return f"job {job} is queued, but will fail unless this is mended: {problem}"
        return f"it goes on in job {job}"
