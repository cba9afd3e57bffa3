"""One life of the ranks: started, watched until something ends it, and halted."""

import asyncio
import math
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ...run.control.loss_monitor import LossMonitor
from ...run.journal import events as ev
from ...run.link import messages as rank
from ...run.link.suspension import Suspensions
from ...run.saving.intervals import Intervals, IntervalTuner
from ...run.text import duration
from .. import protocol as wire
from ..policy.deaths import Death, judge_ending, not_from_the_dump, read_rank_exit
from ..policy.limits import HangLimits
from ..policy.snapshots import CompleteSet, complete_sets
from ..policy.verdict import Interruption, PlannedRestart, Verdict
from ..protocol import KILL_SECONDS
from .checkpoints import CheckpointCommitter
from .connections import TICK_SECONDS
from .context import Context
from .nodes import NodePool
from .pauses import Pauses
from .script import ScriptPauses, failure_to_save
from .starting import buddies_of, pending_faults, start_attempt
from .watchdog import Watchdog

# How long a victim's complaint waits for the culprit's own word.
_GRACE_SECONDS = 2.0
_EVIDENCE_SECONDS = 10.0
_EXPLANATION_SECONDS = 10.0


@dataclass
class Experience:
    """What one attempt learns for the next."""

    tuner: IntervalTuner
    losses: LossMonitor
    limits: HangLimits
    in_memory: Sequence[CompleteSet] = ()


class Attempt:
    def __init__(
        self,
        context: Context,
        pool: NodePool,
        saves: CheckpointCommitter,
        pauses: Pauses,
        experience: Experience,
        number: int,
    ) -> None:
        self._context, self._pool, self._saves = context, pool, saves
        self._experience, self.number, self._pauses = experience, number, pauses
        self._blend_starts = {span.first_step for span in context.schedule.blends[1:]}
        self._ranks = len(pool.active) * context.settings.cluster.ranks_per_node
        self._watchdog = Watchdog(context, pool.active, experience.tuner, experience.limits)
        self._intervals = self._pace()
        self._buddies = buddies_of(context, pool)
        self.restored = self.rehearsed = self.kept_evidence = False
        self.noticed = 0.0
        self._done: set[int] = set()
        self._deaths: dict[tuple[str, int | None], Death] = {}
        self._fates_since_stop: list[wire.RankExit] = []
        self._first_death_at = self._stop_sent_at = 0.0
        self._suspicion: Verdict | None = None
        self._planned: PlannedRestart | None = None
        self._evaluated = 0
        self._phases_ended = -1
        self._suspensions, self._script_pauses = Suspensions(), ScriptPauses()
        self._not_finite: Verdict | None = None
        self.not_finite_step: int | None = None
        """The step in which a script reported a NaN or infinite loss."""

    @property
    def complete(self) -> bool:
        """Whether every rank came to an end of its own."""
        return len(self._done) == self._ranks

    async def run(self) -> Interruption | None:
        """Gives what ended it, or None if it finished or stopped as asked."""
        context = self._context
        work = context.tasks.start(self._start_and_watch())
        while not self._is_over():
            self._tend()
            await context.changes.until(self._is_over, TICK_SECONDS)
        work.cancel()
        self.noticed = context.journal.now()
        if context.script and self._stop_sent_at and not self._not_finite:
            self._report_unsaved_script()
        await self._halt()
        return self.judge()

    async def _start_and_watch(self) -> None:
        in_memory, context = self._experience.in_memory, self._context
        self._suspicion = await start_attempt(
            context, self._pool, self._saves, self.number, in_memory, self._intervals
        )
        self._watchdog.moved()
        while self._suspicion is None:
            await asyncio.sleep(TICK_SECONDS)
            self._suspicion = await self._watchdog.look_for_hang()
        context.changes.notify_all()

    def _is_over(self) -> bool:
        context, now = self._context, time.monotonic()
        if self._not_finite:
            return True
        if context.script and self._stop_sent_at:  # each rank may save before it goes
            deadline = (
                context.job_ends_at or self._stop_sent_at + context.settings.slurm.save_seconds
            )
            return self._script_has_gone() or context.stop == "now" or now > deadline
        can_save = self.restored or (context.script and context.journal.state.pids)
        return bool(
            self.complete
            or self._suspicion
            or self._pool.has_unfit_active_node()
            or any(death.is_decisive for death in self._deaths.values())
            or (self._deaths and now - self._first_death_at > _GRACE_SECONDS)
            or context.stop == "now"
            or (context.stop == "asked" and not can_save)
        )

    def _script_has_gone(self) -> bool:
        context, per_node = self._context, self._context.settings.cluster.ranks_per_node
        # Ranks die with their torchrun, and those of a lost node will never be heard of.
        lost = {node for node, number in self._deaths if number is None}.union(
            context.connections.lost
        )
        nodes = (self._pool.active[number // per_node] for number in self._ranks_not_heard_of())
        return all(node in lost for node in nodes)

    def _ranks_not_heard_of(self) -> set[int]:
        """Those that have neither ended nor failed, as far as the supervisor knows."""
        return set(range(self._ranks)) - self._done - {number for _, number in self._deaths}

    def _report_unsaved_script(self) -> None:
        context, rank_exits = self._context, self._fates_since_stop
        by_others = {
            rank_exit.rank or 0
            for rank_exit in rank_exits
            if rank_exit.exit_code == -signal.SIGKILL
        }
        if killed := self._ranks_not_heard_of() | by_others:
            waited = duration(time.monotonic() - self._stop_sent_at)
            context.killed_script = (
                f"the script was killed {waited} after it was asked to stop, with rank "
                f"{min(killed)} still running. Whatever it had not saved is lost"
            )
            context.warn(context.killed_script)
        elif failure := failure_to_save(rank_exits):
            context.warn(f"the script failed as it stopped, and may not have saved: {failure}")

    def _tend(self) -> None:
        context, pool = self._context, self._pool
        pool.drop_unfit_spares()
        if not context.journal.state.pids:
            return
        # Only a lone node has a spare for its buddy, which may come and go.
        if len(pool.active) == 1 and (buddies := buddies_of(context, pool)) != self._buddies:
            self._buddies = buddies
            for node in pool.active:
                buddy = context.facts[buddies[node]].peer_address if node in buddies else None
                context.connections.send([node], wire.SetBuddy(buddy))
        if (intervals := self._pace()) != self._intervals:
            self._intervals = intervals
            context.connections.send(pool.active, wire.TellRanks(rank.SetIntervals(intervals)))
        if self.restored and not self._planned:
            self._planned = self._pauses.plan(self._watchdog.look_for_straggler())
        if (context.stop != "no" or self._planned) and not self._stop_sent_at:
            self._stop_sent_at = time.monotonic()
            context.connections.send(pool.active, wire.TellRanks(rank.Stop()))

    def _pace(self) -> Intervals:
        state = self._context.journal.state
        return self._experience.tuner.intervals(state.failures, state.step_seconds)

    def hear(self, node: str, message: wire.Heartbeat | wire.RankMessage | wire.RankFailed) -> None:
        if message.attempt != self.number:
            return
        match message:
            case wire.Heartbeat():
                self._watchdog.hear(message.beats)
            case wire.RankFailed():
                self._first_death_at = self._first_death_at or time.monotonic()
                self._deaths[node, message.rank_exit.rank] = read_rank_exit(node, message.rank_exit)
                if self._stop_sent_at:
                    self._fates_since_stop.append(message.rank_exit)
                self._context.changes.notify_all()
            case wire.RankMessage(message=rank.Done()):
                self._done.add(message.rank)
                self._watchdog.finished(message.rank)
                if self.complete:
                    self._context.changes.notify_all()
            case wire.RankMessage(message=rank.Staged() as staged):
                self._experience.tuner.snapshot_seconds.append(staged.seconds)
            case wire.RankMessage(message=rank.Paused() as paused):
                self._script_pauses.note(paused.total_seconds)
            case wire.RankMessage(message=rank.NotFinite() as bad) if not self._not_finite:
                # No node is blamed: a rank's loss does not show where the NaN began.
                evidence = f"rank {message.rank}: step {bad.step} has loss {bad.loss}"
                self._not_finite, self.not_finite_step = Verdict("numerics", (evidence,)), bad.step
                self._context.changes.notify_all()
            case wire.RankMessage(message=rank.Rejected() as rejected):
                self._saves.reject(rejected.step, rejected.reason)
            case wire.RankMessage(message=rank.JournalEvent() as record):
                self._record(record.event, record.seconds_ago)

    def _record(self, event: ev.AnyEvent, seconds_ago: float) -> None:
        """Every node tells what all ranks know, and the first to do so is journalled."""
        journal = self._context.journal
        match event:
            case ev.Starting() if len(event.seconds) > self._phases_ended:
                self._phases_ended = len(event.seconds)
                journal.write(event)
            case ev.Restored() if not self.restored:
                self.restored = True
                self._write(event, seconds_ago)
                self._rehearse_on_nodes(event.step + 1)
            case ev.Step() if event.step > journal.state.step:
                if event.step < (self.not_finite_step or math.inf):
                    self._record_step(event)
            case ev.Suspended():
                self._write(event)
            case ev.Evaluated() if event.step > self._evaluated:
                self._evaluated = event.step
                self._write(event)
            case ev.FaultFired():
                self.rehearsed = True
                journal.write(event)
            case ev.Notice() | ev.Norms():
                journal.write(event)

    def _record_step(self, step: ev.Step) -> None:
        if isinstance(written := self._write(self._script_pauses.charge(step)), ev.Step):
            self._watchdog.stepped(written.step, written.seconds)
            self._experience.tuner.step_seconds.append(written.seconds)
        self._rehearse_on_nodes(step.step + 1)
        self._watch_loss(step)

    def _write(self, event: ev.AnyEvent, seconds_ago: float = 0.0) -> ev.AnyEvent | None:
        """Journals an event that suspensions bear on, and gives it as it was written."""
        journal = self._context.journal
        if corrected := self._suspensions.for_journal(event, journal.now()):
            journal.write(corrected, at=journal.now() - seconds_ago)
        return corrected

    def _rehearse_on_nodes(self, step: int) -> None:
        context = self._context
        for index in pending_faults(context.settings, context.journal.state):
            fault = context.settings.faults[index]
            if fault.node and fault.step == step:
                self._pool.rehearsed.add(node := self._pool.named(fault.node))
                context.journal.write(ev.FaultFired(index, fault.model_dump()))
                context.connections.send([node], wire.InjectFault(fault.kind, fault.seconds))

    def _watch_loss(self, step: ev.Step) -> None:
        if step.loss is None:
            return
        spike = self._experience.losses.observe(step.step, step.loss, self._blend_starts)
        if spike and spike.diverged:
            self._suspicion = Verdict("numerics", (spike.text,), final=True)
        elif spike:
            self._context.warn(f"at step {step.step}, {spike.text}")
            if spike.began:
                self._saves.pin_before(step.step)

    async def _halt(self) -> None:
        context, pool, connections = self._context, self._pool, self._context.connections
        earlier_deaths = dict(self._deaths)
        if self._suspicion and self._suspicion.cause == "hang" and context.journal.state.pids:
            self.kept_evidence = True
            on_gpus, first = context.device == "cuda", pool.active[0]
            requests = {
                node: wire.CollectEvidence(on_gpus and node == first) for node in pool.active
            }
            await connections.ask(requests, wire.Acknowledged, _EVIDENCE_SECONDS)
        asked = dict.fromkeys(
            connections.nodes, wire.Halt(drop_unready=self._suspicion is not None)
        )
        halts = await connections.ask(asked, wire.Halted, 2 * KILL_SECONDS)
        for node in asked.keys() - halts.keys():
            connections.lose(node, "its agent did not halt its ranks")
        for node, halt in halts.items():
            pool.note(node, halt.findings)
            for rank_exit in halt.rank_exits:
                self._deaths[node, rank_exit.rank] = read_rank_exit(node, rank_exit)
        if self.kept_evidence:
            self._deaths = not_from_the_dump(earlier_deaths, self._deaths)
        context.journal.ranks.clear()
        held = complete_sets({node: halt.held for node, halt in halts.items()})
        self._experience.in_memory = [
            each for each in held if not context.journal.state.is_void(each.attempt)
        ]
        # What Slurm's SIGTERM has done to the ranks is no fault of theirs.
        await context.changes.until(lambda: not context.terminated, _EXPLANATION_SECONDS)

    def judge(self) -> Interruption | None:
        """From all that is known by now."""
        context, pool, connections = self._context, self._pool, self._context.connections
        if context.job_is_ending:
            return None
        lost = {node: connections.lost[node] for node in pool.active if node in connections.lost}
        findings = {node: pool.findings.of(node) for node in pool.active}
        # A script that is asked to stop dies of the signal, unless it handles it.
        deaths = [] if context.script and self._stop_sent_at else list(self._deaths.values())
        return (
            judge_ending(lost, findings, deaths, self._not_finite or self._suspicion)
            or self._planned
        )
