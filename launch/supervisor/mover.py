"""Moves a run that stays short of nodes to a full-size job, as `policy.moving` decides.

The full-size job is this job's one successor. It waits in the queue while the run trains. Once it
has started, the run saves between two steps and is handed over as at any job's end.
"""

import asyncio
import contextlib
import math
from typing import NoReturn

from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.model.layout import slowdown
from ...run.text import duration, percent
from ..policy.moving import Move, Prospects, QueueForecast, is_worth_taking, plan_move
from ..policy.rules import arrange
from ..policy.verdict import PlannedRestart
from ..scheduler import Exclusions, Job, JobCancelled
from ..waiting import in_thread
from . import clock
from .nodes import NodePool
from .services import Services
from .shutdown import GracefulShutdown

# A job that has started holds all its nodes idle, so it is looked for often.
_ARRIVAL_SECONDS = 1.0
# A forecast has the controller try a schedule, so it is asked for less often than a job's state.
_POLLS_PER_FORECAST = 5
_BESIDE = QueueForecast(can_start_beside=True)


class JobMover:
    """The one owner of the full-size job: queues it, withdraws it, and says when to go to it."""

    def __init__(
        self, services: Services, shutdown: GracefulShutdown, pool: NodePool, job: Job
    ) -> None:
        self._services = services
        self._shutdown = shutdown
        self._pool = pool
        self._job = job
        self._short_since: float | None = None
        self._forecast_at = -math.inf
        self._is_within_quota = True
        """False once a full-size job has had to wait for this job's share of a quota."""
        self._may_move = job.is_batch
        self._excluded = Exclusions()
        self._due_since: float | None = None
        """Since when the run should leave at its next step."""
        self._leaving_attempt: int | None = None
        self._problem = ""

    @property
    def is_due(self) -> bool:
        """Whether the run should leave this job at its next step."""
        return self._due_since is not None and self._is_short()

    def _can_be_carried_over(self) -> bool:
        services = self._services
        return services.workload.has_snapshots and services.state.state == "training"

    def leave(self) -> PlannedRestart:
        """Gives the restart that makes a due move. The job is then kept while the run saves."""
        move = self._services.state.move
        assert move
        self._leaving_attempt = self._services.state.attempt
        return PlannedRestart(f"moving to job {move.job}, to train at full size", leaves_job=True)

    async def run(self) -> NoReturn:
        """Weighs a move at each poll, beside training."""
        while True:
            try:
                await self._look()
            except (UserError, OSError) as error:
                if str(error) != self._problem:
                    self._services.warn(f"the run cannot move to a full-size job now: {error}")
                self._problem = str(error)
            await self._pause()

    async def _pause(self) -> None:
        seconds = self._services.settings.slurm.poll_seconds
        until = clock.monotonic() + seconds
        while self._services.state.move and self._due_since is None:
            await asyncio.sleep(min(_ARRIVAL_SECONDS, seconds))
            with contextlib.suppress(OSError):  # the journal's writer reports failing storage
                if clock.monotonic() >= until or await in_thread(self._job.successor_has_started):
                    return
        await asyncio.sleep(seconds)

    async def _look(self) -> None:
        if not self._is_short():
            self._short_since = None
        elif self._short_since is None:
            self._short_since = clock.monotonic()
        if self._is_leaving():
            return
        if move := self._services.state.move:
            await self._follow(move)
        elif self._may_move and self._can_be_carried_over():
            await self._consider()

    def _is_leaving(self) -> bool:
        return self._shutdown.is_stopping or self._leaving_attempt == self._services.state.attempt

    def _is_short(self) -> bool:
        """Whether the run trains on too few nodes, and its spares would not make it whole."""
        settings, pool = self._services.settings, self._pool
        nodes = arrange(settings, pool.active, (), pool.sound_spares) or ()
        return bool(pool.active) and len(nodes) < settings.cluster.nodes

    async def _consider(self) -> None:
        """Asks Slurm only once the best that it could answer would lead to a move."""
        slurm = self._services.settings.slurm
        if clock.monotonic() < self._forecast_at or not self._due_move(_BESIDE, math.inf):
            return
        self._forecast_at = clock.monotonic() + _POLLS_PER_FORECAST * slurm.poll_seconds
        job_left = (await in_thread(self._job.status)).seconds_left - slurm.save_seconds
        self._excluded = self._pool.exclusions()
        forecast = await in_thread(
            self._job.forecast_full_size, self._pool.fit, self._excluded, self._is_within_quota
        )
        if (move := self._due_move(forecast, job_left)) and not self._is_leaving():
            await self._queue(move)

    def _due_move(self, forecast: QueueForecast, job_left: float) -> Move | None:
        prospects = self._prospects(job_left)
        if prospects is None or self._short_since is None or not self._is_short():
            return None
        move = plan_move(prospects, forecast, self._services.settings.slurm.full_size_seconds)
        return move if move and clock.monotonic() - self._short_since >= move.after else None

    def _prospects(self, job_left: float = math.inf) -> Prospects | None:
        """Gives the run's measured costs, or None until it has made steps at its present size."""
        settings, state = self._services.settings, self._services.state
        pace, nodes = state.pace, len(self._pool.active)
        if not (step := pace.step_by_nodes.get(nodes)) or pace.startup is None:
            return None
        schedule, ranks = self._services.schedule, nodes * settings.cluster.ranks_per_node
        estimated = step / slowdown(settings, ranks, schedule.at(state.step + 1).train.global_batch)
        # The estimate is the best that can be hoped for, and all there is if the run began small.
        measured = pace.step_by_nodes.get(settings.cluster.nodes, 0.0)
        return Prospects(
            step=step,
            full_step=max(measured, estimated),
            handover=pace.ending + pace.startup,
            steps_left=schedule.last_step - state.step,
            job_left=job_left,
            failed_moves=pace.failed_moves,
        )

    async def _queue(self, move: Move) -> None:
        services, prospects = self._services, self._prospects()
        assert prospects
        try:
            job = await in_thread(self._job.queue_full_size, self._excluded, move.wait_limit)
        except JobCancelled as why:
            self._may_move = False
            services.inform(f"the run does not move to a full-size job, as {why}")
            return
        services.journal.write(ev.MoveQueued(job, move.wait_limit))
        short = f"being short of nodes costs the run {percent(prospects.loss)} of its steps"
        if move.wait_limit is None:
            services.inform(f"{short}, so it will move to job {job} once that has its full size")
        else:
            self._due_since = clock.monotonic()
            services.inform(
                f"{short}, and job {job} cannot start beside this one. The run gives up its nodes, "
                f"and settles for fewer if that job has not started in {duration(move.wait_limit)}"
            )

    async def _follow(self, move: ev.MoveQueued) -> None:
        state = await in_thread(self._job.full_size_state)
        if self._is_leaving():
            return
        now, prospects = clock.monotonic(), self._prospects()
        timeout = self._services.settings.slurm.save_seconds
        if state == "cancelled":
            self._may_move = False
            await self._withdraw(move, "it was cancelled, so the run stays in this job")
        elif state == "ended":
            await self._withdraw(move, "it has ended without taking the run over")
        elif not self._is_short():
            await self._withdraw(move, "the run has all its nodes again")
        elif prospects and not is_worth_taking(prospects):
            await self._withdraw(move, "moving would no longer gain")
        elif self._due_since is not None and now - self._due_since > timeout:
            await self._withdraw(move, f"the run could not save within {duration(timeout)}")
        elif move.wait_limit is not None:
            return
        elif state == "over_quota":
            self._is_within_quota = False
            await self._withdraw(move, "a quota keeps it from starting beside this job")
        elif state == "started":
            self._due_since = self._due_since or now
        else:
            self._due_since = None  # Slurm may have requeued it
            if (excluded := self._pool.exclusions()).nodes != self._excluded.nodes:
                self._excluded = excluded
                await in_thread(self._job.queue_full_size, excluded, None)

    async def _withdraw(self, move: ev.MoveQueued, reason: str) -> None:
        services = self._services
        self._due_since = None
        await in_thread(self._job.withdraw_full_size)
        services.journal.write(ev.MoveWithdrawn(move.job, reason))
        services.inform(f"job {move.job} is withdrawn: {reason}")
        if self._short_since is not None:  # the next try must be paid for anew
            self._short_since = clock.monotonic()
        if services.settings.slurm.queue_ahead and not self._is_leaving():
            with contextlib.suppress(JobCancelled):
                await in_thread(self._job.queue_successor, self._pool.exclusions())
