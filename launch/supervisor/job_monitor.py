"""Follows the job that lends the run its nodes, and passes the run on when that job ends."""

import asyncio
import contextlib
import math
import socket
import time
from functools import partial

from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.schedule.data import data_problem
from ...run.system.outages import once_there_is_room
from ...run.text import duration
from ..diagnosis import advice_for
from ..policy.verdict import PlannedRestart
from ..scheduler import Job, JobCancelled, JobStatus
from ..slurm.commands import SlurmBusy
from ..waiting import in_thread
from .context import Context
from .nodes import NodePool
from .script import KILLED_ADVICE

# One SIGTERM from Slurm arrives as a report from every node, and costs one question.
_GATHER_SECONDS = 0.5
# Slurm may be about to kill the job, and the journal has yet to get its end.
_LAST_LOOK_SECONDS = 3.0
_WHY = {
    "time_limit": "has reached its time limit",
    "preempted": "is being preempted or requeued",
    "node_lost": "is being ended for a node's failure",
}


class JobMonitor:
    def __init__(self, context: Context, pool: NodePool, job: Job) -> None:
        self._context, self._pool, self._job = context, pool, job
        self._first_step, self._began = context.journal.state.furthest_step, time.monotonic()
        self._departure: PlannedRestart | None = None
        """Why the run must leave this job."""
        self._timer: asyncio.TimerHandle | None = None
        self._problem = ""

    async def follow(self) -> ev.Ended:
        context, slurm = self._context, self._context.settings.slurm
        queued = False
        while True:
            await self._look()
            # Before the save, since Slurm may not wait for the end of that.
            if (slurm.queue_ahead or self._departure) and not (queued or context.stop_is_final):
                queued = True
                await self._queue_successor()
            elif queued and context.stop_is_final:
                queued = False
                await self._call_off()
            if await context.changes.until(lambda: context.terminated, slurm.poll_seconds):
                await asyncio.sleep(_GATHER_SECONDS)

    async def _look(self) -> None:
        context, terminated = self._context, set(self._context.terminated)
        try:
            self._heed(await in_thread(self._job.status), terminated)
        except UserError as error:
            if str(error) != self._problem:
                context.warn(f"Slurm cannot be asked about job {self._job.id}: {error}")
            self._problem = str(error)
        context.terminated -= terminated
        context.changes.notify_all()

    def _heed(self, job_status: JobStatus, terminated: set[str | None]) -> None:
        context, job = self._context, self._job
        if job_status.ending:
            context.job_is_ending = True
            # Past a preemption's grace time, Slurm alone knows how long it will wait.
            left = job_status.seconds_left if job_status.ending == "preempted" else math.inf
            self._expect_end(time.monotonic() + left)
            if job_status.ending == "cancelled":
                context.ask_to_stop()
            else:
                why = f"job {job.id} {_WHY[job_status.ending]}"
                self._depart(PlannedRestart(why, job_status.ending))
            return
        self._set_timer(job_status)
        context.taken_away = set(context.scheduler.nodes).difference(job_status.nodes)
        for node in context.taken_away:
            context.connections.lose(node, "Slurm has taken it out of the job")
        self._pool.note_evicted(filter(None, terminated))
        self._pool.note_drained(job_status.drained, len(job_status.nodes))
        agents, here = context.journal.state.agents, socket.gethostname()
        if any(agents[node].host == here for node in self._pool.evicted if node in agents):
            why = f"the supervisor's host, {here}, is being shut down"
            self._depart(PlannedRestart(why, "node_lost"))

    def _set_timer(self, job_status: JobStatus) -> None:
        """Slurm's own warning signal may come a minute early, or not at all."""
        if self._timer:
            self._timer.cancel()
        if job_status.seconds_left < math.inf:
            margin = min(self._context.settings.slurm.save_seconds, job_status.limit_seconds / 2)
            why = f"job {self._job.id} ends within {duration(margin)}"
            verdict = PlannedRestart(why, "time_limit")
            delay = job_status.seconds_left - margin
            limit_at = time.monotonic() + job_status.seconds_left

            def near_limit() -> None:
                self._expect_end(limit_at)
                self._depart(verdict)

            self._timer = asyncio.get_running_loop().call_later(delay, near_limit)

    def _expect_end(self, at: float) -> None:
        self._context.job_ends_at = min(at, self._context.job_ends_at or math.inf)

    def _depart(self, verdict: PlannedRestart) -> None:
        if self._departure is None:
            self._departure = verdict
            self._context.inform(verdict.evidence[0])
            self._context.journal.write(ev.Leaving(verdict.cause))
            self._context.ask_to_stop(final=False)

    async def _queue_successor(self) -> None:
        with contextlib.suppress(JobCancelled):
            try:
                job = await in_thread(self._job.queue_successor, self._pool.exclusions())
            except (UserError, OSError) as error:
                self._context.warn(f"the next job cannot be queued yet: {error}")
            else:
                self._context.inform(f"job {job} is queued to follow this one")

    async def conclude(self, ended: ev.Ended) -> ev.Ended:
        """Once the run has saved and the agents are gone: sees to the next job, or to none."""
        context = self._context
        leaving = self._departure and not context.stop_is_final
        # With no incident, it is the last save that failed. An older checkpoint carries on.
        if leaving and ended.state == "failed" and context.journal.state.state == "training":
            context.warn(ended.reason)
            ended = ev.Ended("stopped", ended.reason)
        if ended.state == "stopped" and context.terminated and not context.stop_is_final:
            await self._look()
        if ended.state == "stopped" and self._departure and not context.stop_is_final:
            ended = self._record(self._departure)
        if ended.state == "queued" and context.stop_is_final:
            ended = ev.Ended.as_asked()
        if ended.state == "queued":
            ended = await self._hand_over(ended.reason)
        if ended.state != "queued":
            await self._call_off()
        return ended

    async def _call_off(self) -> None:
        try:
            await in_thread(self._job.end_run_here)
        except (UserError, OSError) as error:
            self._context.warn(f"the next job cannot be cancelled: {error}")

    def _record(self, departure: PlannedRestart) -> ev.Ended:
        journal, killed = self._context.journal, self._context.killed_script
        incident = ev.Incident(
            attempt=journal.state.attempt,
            step=journal.state.step_under_way,
            noticed=journal.now(),
            cause=departure.cause,
            rank=None,
            suspect=None,
            nodes=[],
            action="requeue" if self._job.is_batch else "stop",
            evidence=[*departure.evidence, *([killed] if killed else [])],
            advice=KILLED_ADVICE if killed else advice_for(departure.cause),
            planned=True,
            killed_saving=killed is not None,
        )
        journal.write(incident)
        return ev.Ended("queued", departure.evidence[0])

    async def _hand_over(self, reason: str) -> ev.Ended:
        context = self._context
        step = context.journal.state.furthest_step
        blameless = self._departure is not None and self._departure.cause == "preempted"
        stalled = not blameless and not context.has_progressed(self._first_step, self._began)
        exclude = self._pool.exclusions()
        hand_over = partial(self._job.hand_over, exclude, step if stalled else None)
        patience = context.settings.watchdog.storage_seconds
        while True:
            try:
                job = await in_thread(once_there_is_room, hand_over, patience)
            except JobCancelled as why:
                return ev.Ended("stopped", f"{reason}, and {why}")
            except SlurmBusy as error:  # each try has taken minutes
                context.warn(f"the next job cannot be queued yet: {error}")
            except (UserError, OSError) as error:
                return ev.Ended("failed", f"{reason}, and no job can follow: {error}")
            else:
                return ev.Ended("queued", f"{reason}; {await self._prospects(job)}")

    async def _prospects(self, job: str) -> str:
        """Promises only what a look at the data bears out. The job decides, as it may be mended."""
        look = in_thread(data_problem, self._context.settings, self._context.journal.state)
        try:
            problem = await asyncio.wait_for(look, _LAST_LOOK_SECONDS)
        except TimeoutError:
            return f"job {job} is queued to resume it"
        if problem:
            return f"job {job} is queued, but will fail unless this is mended: {problem}"
        return f"it goes on in job {job}"
