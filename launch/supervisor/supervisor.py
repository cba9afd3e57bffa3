"""The supervisor's loop: run an attempt, judge how it ended, decide, and go again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...run.control.loss_monitor import LossMonitor
from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.saving.intervals import IntervalTuner
from ...run.saving.store import CheckpointStore
from ...run.settings import Settings
from .. import protocol as wire
from ..policy.limits import HangLimits
from ..policy.recovery import RecoveryPolicy, has_progressed, incident_of
from ..policy.rules import Decision
from ..policy.snapshots import CompleteSet
from ..policy.trials import going_back, is_hardwares
from ..policy.verdict import Interruption, PlannedRestart, Verdict
from ..scheduler import SpareJobs
from . import clock
from .admission import Admission
from .attempt import Attempt, CrossAttemptState
from .checkpoints import CheckpointCommitter
from .cluster import ClusterInfo, assign_nodes, best_spares_first
from .connections import AgentConnections
from .launcher import AttemptLauncher
from .milestones import Milestones
from .mover import JobMover
from .node_blame import apply_decision
from .node_checks import NodeChecks
from .nodes import NodePool
from .planned_restarts import RestartPlanner
from .replenishing import Replenisher
from .requests import RequestHandler
from .revival import NodeReviver
from .rollback import is_injected, mark_rewound, roll_back
from .script import end_of_script, with_killed_script
from .services import Services
from .shutdown import GracefulShutdown
from .slowdowns import SlowdownMonitor


class Supervisor:
    """Runs attempts on a job's nodes until the run finishes, stops, or must leave the job."""

    def __init__(
        self,
        services: Services,
        cluster: ClusterInfo,
        connections: AgentConnections,
        shutdown: GracefulShutdown,
        pool: NodePool,
        requests: RequestHandler,
        milestones: Milestones,
        store: CheckpointStore,
        saved_steps: list[int],
        mover: JobMover | None = None,
    ) -> None:
        settings, current = services.settings, services.current_settings
        self._services = services
        self._state = services.state
        self._cluster = cluster
        self._connections = connections
        self._shutdown = shutdown
        self._pool = pool
        self._requests = requests
        self._milestones = milestones
        requests.operations.keeps_snapshots = cluster.snapshots
        self._versions = versions = requests.versions
        self._policy = RecoveryPolicy(current, services.workload, can_requeue=shutdown.can_requeue)
        with_buddies = settings.cluster.nodes + settings.cluster.spares > 1
        tuner = IntervalTuner(current, cluster.snapshots, with_buddies)
        self._saves = saves = CheckpointCommitter(
            services,
            connections,
            shutdown,
            store,
            saved_steps,
            tuner,
            on_milestone=milestones.follow,
            on_failure=requests.note_failed_save,
        )
        self._checks = checks = NodeChecks(
            services, connections, shutdown, pool, cluster.data_files
        )
        slowdowns = SlowdownMonitor(services, cluster, pool, shutdown, checks, self._may_swap)
        self._learned = CrossAttemptState(
            tuner, self._new_loss_monitor(), HangLimits(lambda: current().watchdog), slowdowns
        )
        self._admission = admission = Admission(services, cluster, connections, pool, checks)
        self._reviver = NodeReviver(services, cluster, connections, shutdown, pool, admission)
        self._launcher = AttemptLauncher(
            services, cluster, connections, pool, checks, saves, versions
        )
        self._planner = RestartPlanner(
            services, connections, pool, requests, saves, self._may_swap, mover
        )
        self._in_memory: Sequence[CompleteSet] = ()
        """The snapshots that the nodes held when the last attempt was halted, newest first."""
        self._attempt = self._new_attempt(self._state.attempt + 1)
        connections.on_message = self._hear

    async def run(self, spare_jobs: SpareJobs | None = None) -> ev.Ended:
        """Gives how the run ends in this job, with its newest state on disk if that can be."""
        tasks = self._services.tasks
        beside = [tasks.start(self._reviver.run()), tasks.start(self._checks.watch_idle_nodes())]
        if spare_jobs:
            parts = self._services, self._connections, self._shutdown, self._pool, self._admission
            beside.append(tasks.start(Replenisher(*parts, spare_jobs).run()))
        self._versions.open(can_preload=self._cluster.standby)
        try:
            return await self._run_attempts()
        finally:
            self._versions.close()
            for task in beside:
                task.cancel()

    async def _run_attempts(self) -> ev.Ended:
        while True:
            why = await self._run_attempt()
            if why is None or self._has_reached_the_end(why):
                ended = await self._end()
                if ended.state == "failed":  # a node may have been lost during the last save
                    why = self._attempt.judge()
                if why is None or ended.state == "finished":
                    return ended
                self._shutdown.note_recovering()
            began = clock.monotonic()
            why = await self._checks.investigate(why)
            why = await self._learned.slowdowns.investigate(why)
            testing_seconds = round(clock.monotonic() - began, 1)
            if isinstance(why, PlannedRestart):
                why = self._planner.with_all_evictions(why)
            decision = await self._decide(why)
            self._record(why, decision, testing_seconds)
            await self._roll_back()
            if decision.action in ("requeue", "stop"):
                return await self._give_up(why, decision)
            if await self._shutdown.stops_within(decision.pause_seconds):
                return await self._end()
            await self._apply_edits()
            await self._begin_trial()
            self._attempt = self._new_attempt(self._attempt.number + 1)

    def _new_attempt(self, number: int) -> Attempt:
        return Attempt(
            number,
            services=self._services,
            cluster=self._cluster,
            connections=self._connections,
            shutdown=self._shutdown,
            pool=self._pool,
            saves=self._saves,
            launcher=self._launcher,
            planner=self._planner,
            versions=self._versions,
            learned=self._learned,
        )

    async def _run_attempt(self) -> Interruption | None:
        before, began = self._state.furthest_step, clock.monotonic()
        self._in_memory = await self._attempt.run(self._in_memory)
        self._policy.workload = self._services.workload
        why = self._attempt.judge()
        after, seconds = self._state.furthest_step, clock.monotonic() - began
        progressed = has_progressed(self._services.workload, before, after, seconds)
        self._versions.review(complete=self._attempt.complete and not self._shutdown.is_stopping)
        if self._versions.trial:
            why = await self._go_back(why)
        else:
            self._policy.note_attempt(progressed=progressed)
        if not self._shutdown.job_is_ending:
            self._pool.drop_unfit_spares()
        return why

    async def _begin_trial(self) -> None:
        """Has the next attempt try the code that waits, once the newest step is safe on disk."""
        if self._versions.waiting is None:
            return None
        if not await self._flush_to_disk(wait=False):
            why = f"{self._saves.problem}, so there would be nothing sure to go back to"
            return self._versions.refuse(f"{why}. Ask again once the run can save.")
        ranks = len(self._pool.active) * self._services.settings.cluster.ranks_per_node
        trial = await self._versions.begin_trial(self._saves.newest, ranks)
        if trial and trial.changes("parallel."):
            await self._change_layout(trial.settings)
        return None

    async def _go_back(self, why: Interruption | None) -> Interruption | None:
        """Ends a trial that made no step. Gives what to record, which blames no node for it."""
        trial = self._versions.trial
        assert trial
        back = going_back(why, is_stopping=self._shutdown.is_stopping)
        self._versions.refuse("\n  ".join([*back.evidence, *self._where_to_look(why)]))
        if trial.changes("parallel."):
            await self._change_layout(self._services.settings)
        if why is None and self._shutdown.is_stopping:
            return None
        return why if why and is_hardwares(why) else back

    async def _change_layout(self, settings: Settings) -> None:
        """Places the nodes for another layout, which only the disk can serve."""
        self._in_memory, active = (), self._pool.active
        placed = await assign_nodes(self._services, self._cluster, active, len(active), settings)
        self._pool.activate(placed)

    def _has_reached_the_end(self, why: Interruption) -> bool:
        """Whether the ranks have done all there is to do, and no waiting edit may add to it."""
        if isinstance(why, PlannedRestart) and not self._services.workload.stops_between_steps:
            return False  # the script has exited because it was asked to
        if isinstance(why, Verdict) and why.check:
            return False
        may_move = self._requests.has_edits and not self._shutdown.is_stopping
        return self._attempt.complete and self._is_at_last_step() and not may_move

    def _is_at_last_step(self) -> bool:
        if not self._services.workload.uses_recipe:  # a script knows its last step by itself
            return not self._attempt.was_stopped
        return self._state.step >= self._services.schedule.last_step

    @property
    def _step_under_way(self) -> int:
        return self._attempt.events.not_finite_step or self._state.step_under_way or 1

    def _may_swap(self, swap: PlannedRestart) -> bool:
        now, nodes = self._services.journal.now(), self._pool.summary()
        return self._policy.may_swap(swap, nodes, now=now, step=self._step_under_way)

    async def _decide(self, why: Interruption) -> Decision:
        """Asks the policy, and does the I/O that its answer needs: a save, and a placement."""
        services, pool = self._services, self._pool
        if why.removes_nodes:
            pool.use_reserves(len(pool.active), gone=why.nodes)
        nodes = pool.summary()
        best = best_spares_first(
            services.settings, self._cluster.topology, pool.active, why.nodes, pool.sound_spares
        )
        nodes = replace(nodes, spares=list(dict.fromkeys([*best, *nodes.spares])))
        now, step = services.journal.now(), self._step_under_way
        decide = partial(self._policy.decide, why, nodes, now=now, step=step)
        decision = decide()
        size = len(decision.active)
        needs_disk = size > len(nodes.active) or why.leaves_job
        if needs_disk and not await self._flush_to_disk(wait=False):
            return decide(can_save=False)
        if size and size != len(nodes.active):
            active = await assign_nodes(services, self._cluster, decision.active, size)
            return replace(decision, active=active)
        return decision

    def _record(self, why: Interruption, decision: Decision, testing_seconds: float) -> None:
        """Journals the incident, and carries out what was decided about the nodes."""
        attempt, pool = self._attempt, self._pool
        on_a_node = any(map(pool.records.has_injected_fault, why.nodes))
        is_corrupt = why.cause == "gpu_hardware" and is_injected(self._state, why.nodes)
        injected = attempt.events.injected_fault or on_a_node or is_corrupt
        incident = incident_of(
            why,
            decision,
            attempt=attempt.number,
            step=attempt.events.not_finite_step or self._state.step_under_way,
            noticed=attempt.noticed,
            rehearsed=injected,
            pointers=self._where_to_look(why),
        )
        incident.testing_seconds = testing_seconds
        if self._shutdown.killed_script and not self._shutdown.is_stopping:
            incident = with_killed_script(incident)
            self._shutdown.forget_killed_script()
        self._services.journal.write(incident)
        self._policy.record(incident)
        apply_decision(pool, decision, why, incident.step or 1, injected)

    def _where_to_look(self, why: Interruption | None) -> list[str]:
        run, attempt = self._services.run, self._attempt
        if attempt.kept_evidence:
            return [f"stacks and flight-recorder dumps: {run.evidence(attempt.number)}"]
        if why and why.rank is not None:
            return [f"log: {run.rank_log(attempt.number, why.rank)}"]
        return []

    async def _apply_edits(self) -> None:
        """Applies the changes and rewinds that wait, between two attempts."""
        requests, rewound = self._requests, self._state.rewound
        if requests.can_rewind and not await self._flush_to_disk(wait=False):
            await requests.refuse_rewinds(
                f"{self._saves.problem}, and a rewind would drop it for good. "
                "Ask again once the run can save."
            )
        try:
            if requests.can_rewind:
                async with self._saves.paused():
                    await requests.apply_edits()
            elif requests.has_edits:  # a change need not wait for the disk
                await requests.apply_edits(rewinds=False)
        except UserError:  # it ends the run, and the agents with it
            await self._flush_to_disk()
            raise
        if self._state.rewound is not rewound:
            self._forget_undone_steps()

    async def _roll_back(self) -> None:
        """Undoes the steps that a failed check has put in doubt, if there are any."""
        await mark_rewound(self._services)
        if self._state.coverage.spoiled_after is None:
            return
        await self._flush_to_disk(wait=False)  # only snapshots that are beyond doubt are left
        async with self._saves.paused():
            await roll_back(self._services)
        self._forget_undone_steps()
        await self._milestones.withdraw_spoiled()

    def _forget_undone_steps(self) -> None:
        self._in_memory = ()
        self._learned = replace(self._learned, losses=self._new_loss_monitor())

    def _new_loss_monitor(self) -> LossMonitor:
        return LossMonitor(lambda: self._services.settings.numerics)

    async def _flush_to_disk(self, *, wait: bool = True) -> bool:
        """Writes the newest snapshots to disk before they are dropped. False if it refuses them."""
        return await self._saves.flush_to_disk(self._in_memory, wait=wait)

    async def _end(self) -> ev.Ended:
        """Saves, and gives the end of a run that has finished or was asked to stop."""
        attempt, workload = self._attempt, self._services.workload
        await self._flush_to_disk()
        await self._saves.prune()  # the last check may have passed since the last commit
        due = max((snapshots.step for snapshots in self._in_memory), default=0)
        if attempt.complete and workload.has_snapshots and not attempt.skips_last_save:
            due = self._state.step
        if self._saves.newest < due:
            self._shutdown.note_failed_last_save()
            return ev.Ended("failed", self._saves.problem or f"step {due} was not saved")
        if not workload.stops_between_steps:
            return end_of_script(
                self._services,
                self._shutdown,
                self._policy.last_incident,
                attempt=attempt.number,
                complete=attempt.complete,
                noticed=attempt.noticed,
            )
        if attempt.complete and self._is_at_last_step():
            coverage = self._state.coverage
            if coverage.settled_step == self._state.step != coverage.checked_step:
                step = coverage.checked_step or 0
                self._services.warn(f"no passed check covers the steps after {step}")
            return ev.Ended("finished", "")
        return ev.Ended.as_asked()

    async def _give_up(self, why: Interruption, decision: Decision) -> ev.Ended:
        """Saves, and gives the end of a run that the policy has stopped or sent to another job."""
        state: ev.Ending = "queued" if decision.action == "requeue" else "failed"
        reason = decision.reason
        if not await self._flush_to_disk():
            reason = f"{reason.rstrip('.')}; {self._saves.problem}"
            if self._shutdown.is_final:
                state = "failed"
        bad_input = isinstance(why, Verdict) and why.final and why.cause == "user_error"
        return ev.Ended(state, reason, bad_input)

    def _hear(self, node: str, message: wire.FromAgent) -> None:
        """Passes each message that an agent sends unasked to the component that it concerns."""
        match message:
            case wire.Heartbeat() | wire.RankMessage() | wire.RankFailed():
                self._attempt.hear(node, message)
            case wire.ShardWritten():
                self._saves.shard_written(node, message)
            case wire.HealthReport():
                self._pool.note_findings(node, message.findings)
                self._pool.findings.note_ports(node, message.port_rates)
                if message.reading:
                    self._pool.findings.note_reading(node, message.reading)
            case wire.AgentWarning():
                self._services.warn(message.text, node)
