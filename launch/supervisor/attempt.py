"""One life of the ranks: started, watched until something ends it, and halted."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from ...run.breakdown.collector import BreakdownCollector
from ...run.control.adjusting import needs_new_ranks
from ...run.control.loss_monitor import LossMonitor
from ...run.journal.events import Checked
from ...run.link import messages as rank
from ...run.model.layout import Layout
from ...run.saving.intervals import Intervals, IntervalTuner
from ...run.schedule.in_force import operational_values
from .. import protocol as wire
from ..policy.corruption import judge_check
from ..policy.deaths import Death, judge_ending, not_from_the_dump, read_rank_exit
from ..policy.limits import HangLimits
from ..policy.snapshots import CompleteSet, complete_sets
from ..policy.verdict import Interruption, PlannedRestart, Verdict
from . import clock
from .checkpoints import CheckpointCommitter
from .cluster import ClusterInfo
from .connections import TICK_SECONDS, AgentConnections
from .launcher import AttemptLauncher
from .nodes import NodePool
from .planned_restarts import RestartPlanner
from .rank_events import RankEvents
from .script import ScriptStop
from .services import Services
from .shutdown import GracefulShutdown
from .slowdowns import SlowdownMonitor
from .versions import Versions
from .watchdog import ProgressWatchdog

# After an error that may be secondary, such as NCCL's, the root cause has so long to be reported.
_GRACE_SECONDS = 2.0
_EVIDENCE_SECONDS = 10.0
_EXPLANATION_SECONDS = 10.0


@dataclass(frozen=True)
class CrossAttemptState:
    """What learns from each attempt for the next: timings, recent losses and limits for hangs."""

    tuner: IntervalTuner
    losses: LossMonitor
    limits: HangLimits
    slowdowns: SlowdownMonitor


class Attempt:
    """Runs the active nodes' ranks once. Call `run`, and then `judge` to learn why they ended."""

    def __init__(
        self,
        number: int,
        *,
        services: Services,
        cluster: ClusterInfo,
        connections: AgentConnections,
        shutdown: GracefulShutdown,
        pool: NodePool,
        saves: CheckpointCommitter,
        launcher: AttemptLauncher,
        planner: RestartPlanner,
        versions: Versions,
        learned: CrossAttemptState,
    ) -> None:
        self.number = number
        self.noticed = 0.0
        """When its end was noticed, by the journal's clock."""
        self.kept_evidence = False
        """The agents were asked for the stacks and flight-recorder dumps of a hang."""
        self.was_stopped = False
        """A script's ranks were ended at a step boundary, and so did not come to its end."""
        self.skips_last_save = False
        """A script changed its weights after its last step, which so has no snapshot."""
        self._services = services
        self._cluster = cluster
        self._connections = connections
        self._shutdown = shutdown
        self._pool = pool
        self._launcher = launcher
        self._planner = planner
        self._versions = versions
        self._tuner = learned.tuner
        self._watchdog = ProgressWatchdog(
            services, connections, cluster.device, pool.active, learned.tuner, learned.limits
        )
        breakdown = BreakdownCollector(
            number, lambda: Layout.of(services.settings, self._ranks), services.journal.write
        )
        self._slowdowns = learned.slowdowns
        self._slowdowns.begin_attempt(breakdown)
        self.events = RankEvents(
            services,
            connections,
            pool,
            saves,
            self._watchdog,
            learned.tuner,
            learned.losses,
            breakdown,
            learned.slowdowns,
        )
        self._ranks = len(pool.active) * services.settings.cluster.ranks_per_node
        self._intervals = self._best_intervals()
        self._launched_with = self._told = services.settings
        """The settings that the ranks began with, and those that they were last told."""
        self._buddies = launcher.buddies()
        self._done: set[int] = set()
        self._deaths: dict[tuple[str, int | None], Death] = {}
        """By node and rank. None stands for the node's torchrun."""
        self._first_death_at: float | None = None
        self._launch_failure_or_hang: Verdict | None = None
        self._planned: PlannedRestart | None = None
        self._asked_to_stop = False
        self._script_stop: ScriptStop | None = None

    @property
    def complete(self) -> bool:
        """Whether every rank came to an end of its own."""
        return len(self._done) == self._ranks

    async def run(self, in_memory: Sequence[CompleteSet]) -> list[CompleteSet]:
        """Trains until something ends the attempt, and halts the ranks.

        It takes the snapshots that the nodes hold before, and gives those that they hold after.
        """
        services = self._services
        watching = services.tasks.start(self._launch_and_watch(in_memory))
        while not self._is_over():
            self._tend()
            await services.changes.until(self._is_over, TICK_SECONDS)
        watching.cancel()
        self.events.breakdown.flush()
        self._versions.note_halt()
        self.noticed = services.journal.now()
        if self._script_stop and not self.events.not_finite:
            self._script_stop.report(self._ranks_not_heard_of())
        held = await self._halt()
        # What Slurm's SIGTERM has done to the ranks is no fault of theirs.
        await services.changes.until(
            lambda: not self._shutdown.unexplained_sigterms, _EXPLANATION_SECONDS
        )
        return held

    def judge(self) -> Interruption | None:
        """Gives what ended it, from all that is known by now. None if it finished or stopped."""
        if check := self._mismatch:  # whatever else has happened will show in the next attempt
            return judge_check(check, len(self._pool.active))
        if self._shutdown.job_is_ending:
            return None
        pool, all_lost = self._pool, self._connections.lost
        lost = {node: all_lost[node] for node in pool.active if node in all_lost}
        findings = {node: pool.findings.of(node) for node in pool.active}
        # A script that is asked to stop dies of the signal, unless it handles it.
        was_evicted = self._shutdown.departure and set(pool.evicted).intersection(pool.active)
        got_sigterm = self._script_stop or (
            was_evicted and not self._services.workload.stops_between_steps
        )
        deaths = [] if got_sigterm else list(self._deaths.values())
        suspicion = self.events.not_finite or self._suspicion
        return judge_ending(lost, findings, deaths, suspicion) or self._planned

    def hear(self, node: str, message: wire.Heartbeat | wire.RankMessage | wire.RankFailed) -> None:
        """Takes in what an agent says of its ranks, unless those were an earlier attempt's."""
        if message.attempt != self.number:
            return
        match message:
            case wire.Heartbeat():
                self._watchdog.hear(message.beats)
            case wire.RankFailed(rank_exit=rank_exit):
                if self._first_death_at is None:
                    self._first_death_at = clock.monotonic()
                self._deaths[node, rank_exit.rank] = read_rank_exit(node, rank_exit)
                if self._script_stop:
                    self._script_stop.note_exit(rank_exit)
                self._services.changes.notify_all()
            case wire.RankMessage(message=rank.Done() as done):
                self.was_stopped |= done.stopped
                self.skips_last_save |= done.skips_last_save
                self._done.add(message.rank)
                self._watchdog.finished(message.rank)
                if self.complete:
                    self._services.changes.notify_all()
            case wire.RankMessage() if self._versions.heeds(message.message):
                self.events.hear(message)
                if self._mismatch:
                    self._services.changes.notify_all()

    @property
    def _mismatch(self) -> Checked | None:
        """The check for silent corruption that this attempt has not passed, if there is one."""
        check = self._services.state.coverage.mismatch
        return check if check and check.attempt == self.number else None

    @property
    def _suspicion(self) -> Verdict | None:
        """The failure that the supervisor has found by itself, which no rank or node reports."""
        trial = self._versions.trial
        in_trial = trial.failure if trial else None
        return self.events.divergence or in_trial or self._launch_failure_or_hang

    async def _launch_and_watch(self, in_memory: Sequence[CompleteSet]) -> None:
        verdict = await self._launcher.launch(self.number, in_memory, self._intervals)
        trial = self._versions.trial
        self._launched_with = self._told = trial.settings if trial else self._services.settings
        self._watchdog.moved()
        while verdict is None:
            await asyncio.sleep(TICK_SECONDS)
            verdict = await self._watchdog.look_for_hang()
        self._launch_failure_or_hang = verdict
        self._services.changes.notify_all()

    def _is_over(self) -> bool:
        if self.events.not_finite or self._mismatch or self._shutdown.is_immediate:
            return True
        if self._script_stop:  # each rank may save before it goes, whatever befalls the others
            return self._all_ranks_have_gone() or self._script_stop.is_overdue()
        if self._shutdown.is_stopping and not self._has_something_to_save():
            return True
        return self.complete or self._has_failed()

    def _has_something_to_save(self) -> bool:
        """Whether a stop is worth waiting for. A script may never say that it has restored."""
        if self._services.workload.stops_between_steps:
            return self.events.restored
        return self.events.restored or bool(self._services.state.pids)

    def _has_failed(self) -> bool:
        if self._suspicion or self._pool.has_unfit_active_node():
            return True
        if self._first_death_at is None:
            return False
        is_decided = any(death.is_decisive for death in self._deaths.values())
        return is_decided or clock.monotonic() - self._first_death_at > _GRACE_SECONDS

    def _all_ranks_have_gone(self) -> bool:
        per_node = self._services.settings.cluster.ranks_per_node
        # Ranks die with their torchrun, and those of a lost node will never be heard of.
        gone = {node for node, number in self._deaths if number is None}
        gone.update(self._connections.lost)
        return all(self._pool.active[n // per_node] in gone for n in self._ranks_not_heard_of())

    def _ranks_not_heard_of(self) -> set[int]:
        """Gives the ranks that have neither ended nor failed, as far as the supervisor knows."""
        return set(range(self._ranks)) - self._done - {number for _, number in self._deaths}

    def _tend(self) -> None:
        """Does what is due at each tick: keeps the ranks up to date, and asks them to stop."""
        self._pool.drop_unfit_spares()
        if not self._services.state.pids:  # not launched yet
            return
        self._update_buddy()
        if (intervals := self._best_intervals()) != self._intervals:
            self._intervals = intervals
            self._connections.send(self._pool.active, wire.TellRanks(rank.SetIntervals(intervals)))
        if (
            self.events.restored
            and self._services.workload.has_snapshots
            and not self._versions.trial
        ):
            self._update_settings()
        self._versions.review(complete=False)
        if not (self._planned or self._versions.trial):
            self._planned = self._plan()
        if (self._shutdown.is_stopping or self._planned) and not self._asked_to_stop:
            self._asked_to_stop = True
            if by_signal := not self._services.workload.stops_between_steps:
                self._script_stop = ScriptStop(self._services, self._shutdown)
            self._connections.send(self._pool.active, wire.TellRanks(rank.Stop(by_signal)))

    def _update_settings(self) -> None:
        """Tells the ranks of new operational settings, and restarts them for those that need it."""
        if (settings := self._services.settings) is self._told:
            return
        self._told = settings
        message = rank.SetOperational(operational_values(settings))
        self._connections.send(self._pool.active, wire.TellRanks(message))
        if not self._planned and needs_new_ranks(self._launched_with, settings):
            self._planned = PlannedRestart("a change of operational settings needs new ranks")

    def _plan(self) -> PlannedRestart | None:
        """Gives a reason to end the attempt. New code is one for a script with no steps too."""
        planned = None
        if self.events.restored:
            straggler = self._watchdog.look_for_straggler() or self._slowdowns.swap
            planned = self._planner.plan(straggler) or self._slowdowns.test
        may_stop = self.events.restored or not self._services.state.reports_steps
        if planned is None and may_stop and not self._shutdown.is_stopping:
            planned = self._versions.needed_restart(self._pool.active)
        return planned

    def _update_buddy(self) -> None:
        """Tells a lone node of its new buddy. Only that has a spare for one, which may change."""
        pool = self._pool
        if len(pool.active) == 1 and (buddies := self._launcher.buddies()) != self._buddies:
            self._buddies = buddies
            buddy = buddies.get(pool.active[0])
            address = pool.peer_address(buddy) if buddy else None
            self._connections.send(pool.active, wire.SetBuddy(address))

    def _best_intervals(self) -> Intervals:
        state = self._services.state
        return self._tuner.intervals(state.failures, state.step_seconds)

    async def _halt(self) -> list[CompleteSet]:
        """Ends every rank, hears how each ended, and gives the snapshots that can be resumed."""
        connections, state = self._connections, self._services.state
        earlier_deaths = dict(self._deaths)
        is_only_for_a_stop = self._shutdown.is_stopping and not (self._deaths or self._has_failed())
        if self._suspicion and self._suspicion.cause == "hang" and state.pids:
            await self._collect_evidence()
        request = wire.Halt(drop_unready=self._suspicion is not None)
        asked = dict.fromkeys(connections.present, request)
        halts = await connections.ask(asked, wire.Halted, 2 * wire.KILL_SECONDS)
        for node in asked:
            if node not in halts:
                connections.lose(node, "its agent did not halt its ranks")
        for node, halt in halts.items():
            self._pool.note_findings(node, halt.findings)
            for rank_exit in halt.rank_exits:
                self._deaths[node, rank_exit.rank] = read_rank_exit(node, rank_exit)
        if self.kept_evidence:
            self._deaths = not_from_the_dump(earlier_deaths, self._deaths)
        if is_only_for_a_stop and all(death.collateral for death in self._deaths.values()):
            self._deaths = {}  # these ranks only lost the peers that were halted before them
        self._services.journal.ranks.clear()
        held = complete_sets({node: halt.held for node, halt in halts.items()})
        return [each for each in held if state.may_load(each.attempt, each.step)]

    async def _collect_evidence(self) -> None:
        self.kept_evidence = True
        active, on_gpus = self._pool.active, self._cluster.device == "cuda"
        requests = {node: wire.CollectEvidence(on_gpus and node == active[0]) for node in active}
        await self._connections.ask(requests, wire.Acknowledged, _EVIDENCE_SECONDS)
