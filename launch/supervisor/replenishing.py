"""Keeps the run at full size: asks for nodes in spare jobs, and takes in those that come.

`policy.replenishing` says how many to ask for, and `releasing` which nodes to give back.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.text import duration
from .. import protocol as wire
from ..policy.replenishing import ReplenishPolicy, needs_replacement
from ..policy.rules import arrange
from ..policy.verdict import PlannedRestart
from ..scheduler import Exclusions, SchedulerBusy, SpareJobs, SpareJobStatus
from ..waiting import in_thread
from . import clock
from .admission import Admission, NotAdmitted
from .connections import AgentConnections
from .node_blame import identify_hardware
from .nodes import NodePool, NodeStatus
from .releasing import NodeReleaser
from .services import Services
from .shutdown import GracefulShutdown

_TICK_SECONDS = 1.0
# A node that goes again so soon has cost more in restarts than it gave.
_SHORT_STAY_SECONDS = 600.0


@dataclass
class _SpareJob:
    """How far one spare job has got. Times are by the monotonic clock."""

    avoids: Exclusions | None = None
    """What the scheduler was last told to keep it off."""
    node: str | None = None
    started_at: float = math.inf
    has_joined: bool = False
    """Its agent has connected, and its node is in the pool."""
    admitted_at: float | None = None
    ends_at: float = math.inf
    limit_seconds: float = math.inf


class Replenisher:
    """Submits, follows and cancels the spare jobs of one supervisor. It runs beside training."""

    def __init__(
        self,
        services: Services,
        connections: AgentConnections,
        shutdown: GracefulShutdown,
        pool: NodePool,
        admission: Admission,
        spare_jobs: SpareJobs,
    ) -> None:
        self._services = services
        self._connections = connections
        self._shutdown = shutdown
        self._pool = pool
        self._admission = admission
        self._scheduler = spare_jobs
        self._policy = ReplenishPolicy(services.settings)
        self._releaser = NodeReleaser(services, connections, pool, spare_jobs)
        self._jobs: dict[str, _SpareJob] = {}
        self._to_cancel: set[str] = set()
        self._submitting = asyncio.Lock()
        self._admissions = asyncio.TaskGroup()
        self._asked_at = -math.inf
        self._has_submitted = False
        self._may_have_unknown_jobs = False
        self._warned: set[str] = set()

    async def run(self) -> None:
        """Runs until it is cancelled or the run stops. The scheduler ends the jobs left over."""
        if obstacle := self._scheduler.obstacle:
            await self._report_when_short(obstacle)
            return
        async with self._admissions:
            self._connections.on_stranger = self._welcome
            try:
                while not await self._shutdown.stops_within(_TICK_SECONDS):
                    await self._tend()
            finally:
                self._connections.on_stranger = None
            # Now, since they may be using up the site's limit on jobs, and the next job needs one.
            for job, spare in list(self._jobs.items()):
                if spare.admitted_at is None:
                    self._end(job, "the run is stopping")
            await self._cancel_ended_jobs()

    async def _report_when_short(self, obstacle: str) -> None:
        while not await self._shutdown.stops_within(_TICK_SECONDS):
            if self._jobs_to_submit():
                self._note_refusal(obstacle)
                return

    async def _tend(self) -> None:
        await self._poll()
        for job, spare in list(self._jobs.items()):
            self._follow(job, spare)
        self._drop_surplus()
        await self._submit()
        await self._steer_waiting_jobs()
        is_short = self._usable() < self._policy.wanted
        # A job that has shrunk stays so if it is requeued, as it is where sbatch is refused.
        await self._releaser.release(is_short=is_short, from_main_job=self._has_submitted)
        await self._end_jobs_of_released_nodes()
        await self._cancel_ended_jobs()

    async def _end_jobs_of_released_nodes(self) -> None:
        pool = self._pool
        lost = pool.having(NodeStatus.LOST).difference(pool.held)
        if any(spare.node in lost and spare.has_joined for spare in self._jobs.values()):
            self._asked_at = -math.inf  # the last chance to hear that the scheduler was the cause
            await self._poll()
        for job, spare in list(self._jobs.items()):
            if spare.node and spare.has_joined and pool.is_released(spare.node):
                self._end(job, f"{spare.node} is no longer of use", failed=self._was_brief(spare))

    def _usable(self) -> int:
        """Counts the nodes that train or could, less those whose jobs are near their time limit."""
        pool, now = self._pool, clock.monotonic()
        expiring = {
            spare.node
            for spare in self._jobs.values()
            if needs_replacement(spare.ends_at - now, spare.limit_seconds)
        }
        staying = {node for node in pool.active if not pool.is_wanted_back(node)}
        return len(staying.intersection(pool.fit).union(pool.sound_spares) - expiring)

    def _coming(self) -> list[str]:
        return [job for job, spare in self._jobs.items() if spare.admitted_at is None]

    def _jobs_to_submit(self) -> int:
        services, policy = self._services, self._policy
        cluster = services.settings.cluster
        # Only a run with snapshots restarts in order to grow.
        training = cluster.nodes if services.workload.has_snapshots else len(self._pool.active)
        policy.wanted = min(training + cluster.spares, self._scheduler.most_nodes)
        coming = len(self._coming())
        return policy.jobs_to_submit(usable=self._usable(), coming=coming, now=clock.monotonic())

    async def _submit(self) -> None:
        if self._jobs_to_submit():
            await self._pool.records.refresh()
        while self._jobs_to_submit() and not self._shutdown.is_stopping:
            if self._may_have_unknown_jobs:
                return
            avoids = self._releaser.exclusions()
            async with self._submitting:
                try:
                    job = await in_thread(self._scheduler.submit, avoids)
                except SchedulerBusy:
                    self._may_have_unknown_jobs = True
                    self._policy.note_failure(clock.monotonic())
                except (UserError, OSError) as error:
                    self._policy.note_failure(clock.monotonic())
                    self._note_refusal(str(error))
                else:
                    self._note_submitted(job, avoids)

    def _note_submitted(self, job: str, avoids: Exclusions | None) -> None:
        self._has_submitted = True
        self._jobs[job] = _SpareJob(avoids)
        self._services.journal.write(ev.SpareJobSubmitted(job))
        self._services.inform(f"spare job {job} is queued for one more node")

    def _note_refusal(self, reason: str) -> None:
        services = self._services
        if not (self._jobs or services.state.spare_jobs_refused or self._shutdown.is_stopping):
            services.journal.write(ev.SpareJobsRefused(reason))
            self._warn_once("refused", f"no spare job can replace a missing node: {reason}")

    async def _poll(self) -> None:
        """Asks the scheduler about the jobs, if there may be any, as often as the settings say."""
        is_due = clock.monotonic() >= self._asked_at + self._services.settings.slurm.poll_seconds
        if not is_due or not (self._jobs or self._may_have_unknown_jobs):
            return
        self._asked_at = clock.monotonic()
        try:
            statuses = await in_thread(self._scheduler.statuses)
        except UserError:  # the job monitor warns of that
            return
        self._may_have_unknown_jobs = False
        for job in statuses.keys() - self._jobs.keys() - self._to_cancel:
            self._note_submitted(job, None)
        for job, spare in list(self._jobs.items()):
            self._note_status(job, spare, statuses.get(job))
        if self._coming():
            await self._pool.records.refresh()  # a person may have forgiven a repaired node

    def _note_status(self, job: str, spare: _SpareJob, status: SpareJobStatus | None) -> None:
        if status is None or status.is_ending:
            if spare.admitted_at is None:
                self._end(job, "it ended before its node was of use", failed=True)
            else:
                reason = f"its job, {job}, is being ended"
                self._vacate(spare, reason)
                if status and spare.node:  # a job that is gone may have ended with its node
                    self._pool.records.note_return(spare.node, reason)
        elif status.node:
            self._note_started(job, spare, status.node)
            spare.ends_at = clock.monotonic() + status.seconds_left
            spare.limit_seconds = status.limit_seconds
        elif status.held_by:
            text = f"spare job {job} cannot start while a limit of the site's holds it"
            self._warn_once("refused", f"{text}: {status.held_by}")

    def _note_started(self, job: str, spare: _SpareJob, node: str) -> None:
        if spare.node is None:
            spare.node, spare.started_at = node, clock.monotonic()
            self._services.journal.write(ev.SpareJobStarted(job, node))

    def _follow(self, job: str, spare: _SpareJob) -> None:
        """Acts on a job's clock, and on a node that must go while the run cannot do without it."""
        settings, pool, now = self._services.settings, self._pool, clock.monotonic()
        # It has as long for slurm.setup as for starting its agent.
        timeout = 2 * settings.watchdog.startup_seconds
        if not spare.has_joined and now - spare.started_at > timeout:
            self._end(job, f"its agent did not join within {duration(timeout)}", failed=True)
        if spare.admitted_at is None:
            return
        margin = min(settings.slurm.save_seconds, spare.limit_seconds / 2)
        if spare.ends_at - now < margin:
            self._vacate(spare, f"its job, {job}, ends within {duration(margin)}")
        is_going = spare.node in set(pool.evicted).intersection(pool.active, pool.fit)
        if is_going and not self._services.workload.stops_between_steps:
            why = f"spare job {job} is ending, and the script has to save first"
            self._shutdown.leave_job(PlannedRestart(why, "preempted"))
        elif is_going and arrange(settings, pool.active, pool.evicted, pool.spares) is None:
            why = f"spare job {job} is ending, and too few nodes would be left"
            self._shutdown.leave_job(PlannedRestart(why, "preempted"))

    def _vacate(self, spare: _SpareJob, reason: str) -> None:
        """Has the node swapped out between two steps, unblamed."""
        if spare.node and self._pool.is_present(spare.node):
            self._pool.note_evicted([spare.node], reason)

    def _drop_surplus(self) -> None:
        """Ends the jobs that the run no longer needs: those that wait first, then idle ones."""
        pool, coming = self._pool, self._coming()
        count = self._policy.surplus(usable=self._usable(), coming=len(coming))
        idle = set(pool.sound_spares) if count and self._releaser.is_safe() else set()
        unused = [job for job, spare in self._jobs.items() if spare.node in idle]
        for job in [*reversed(coming), *reversed(unused)][:count]:
            self._end(job, "the run has enough nodes without it")

    async def _steer_waiting_jobs(self) -> None:
        """Keeps the waiting jobs off bad nodes, and above all off those about to be given back."""
        if waiting := {job: spare for job, spare in self._jobs.items() if spare.node is None}:
            avoids = self._releaser.exclusions()
            stale = [job for job, spare in waiting.items() if spare.avoids != avoids]
            if stale and await self._tell_scheduler(lambda: self._scheduler.exclude(stale, avoids)):
                for job in stale:
                    waiting[job].avoids = avoids

    async def _welcome(self, join: wire.Join) -> bool:
        """Takes in an agent that nobody has started here, if it is one of the spare jobs'."""
        async with self._submitting:  # it may be sooner than sbatch's answer
            job, node = join.job or "", join.node
            spare = self._jobs.get(job)
        if spare is None or spare.has_joined or self._shutdown.is_stopping:
            return False
        self._note_started(job, spare, node)
        if node in self._pool.held:  # where jobs share nodes
            self._end(job, f"the run has {node} already", failed=True)
            return False
        spare.has_joined = True
        self._pool.add(node, job)
        self._admissions.create_task(self._admit(job, spare, node))
        return True

    async def _admit(self, job: str, spare: _SpareJob, node: str) -> None:
        admission, pool = self._admission, self._pool
        try:
            facts = await admission.prepare(node)
            pool.note_facts(node, facts)
            identify_hardware(pool, [node])
            if node in self._releaser.barred():
                raise NotAdmitted("the run or the node history has excluded it")
            admission.require_capacity(facts)
            await admission.check(node)
            await admission.warm_up(node)
        except NotAdmitted as why:
            if job in self._jobs:
                self._releaser.avoid(node)
                self._end(job, f"{node} cannot be used: {why}", failed=True)
            return
        spare.admitted_at = clock.monotonic()
        admission.admit(node, facts)
        process = self._connections.process_of(node)
        self._services.journal.write(ev.NodeJoined(node, process, facts.peer_address))
        pool.admit(node)
        self._services.inform(f"it has come in spare job {job}, and has passed its checks", node)

    def _end(self, job: str, reason: str, *, failed: bool = False) -> None:
        """Lets go of a job and its node. The scheduler hears of it in `_cancel_ended_jobs`."""
        services, spare = self._services, self._jobs.pop(job)
        self._to_cancel.add(job)
        if spare.node and spare.has_joined:
            self._pool.release(spare.node, reason)
        elif spare.node and spare.node not in self._pool.held:
            services.journal.write(ev.NodeReleased(spare.node, reason))
            if failed:
                self._releaser.avoid(spare.node)
        services.journal.write(ev.SpareJobEnded(job, reason))
        if failed:
            self._policy.note_failure(clock.monotonic())
        if failed and spare.admitted_at is None:
            log = services.run.jobs / f"{job}-spare.log"
            where = f". Its log is {log}" if spare.node and not spare.has_joined else ""
            services.warn(f"spare job {job} has failed: {reason}{where}")
        else:
            services.inform(f"spare job {job} has ended: {reason}")

    def _was_brief(self, spare: _SpareJob) -> bool:
        return clock.monotonic() - (spare.admitted_at or math.inf) < _SHORT_STAY_SECONDS

    async def _cancel_ended_jobs(self) -> None:
        jobs = sorted(self._to_cancel)
        if jobs and await self._tell_scheduler(lambda: self._scheduler.cancel(jobs)):
            self._to_cancel.difference_update(jobs)

    async def _tell_scheduler(self, change: Callable[[], None]) -> bool:
        """Gives whether the change was made. If not, it pauses, and the next round tries again."""
        try:
            await in_thread(change)
        except UserError as error:
            self._warn_once("change", f"a spare job cannot be changed or cancelled yet: {error}")
            await self._shutdown.stops_within(self._services.settings.slurm.poll_seconds)
            return False
        return True

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._services.warn(text)
