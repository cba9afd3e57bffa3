"""Journals what the ranks report in one attempt, and acts on their steps and losses."""

import math

from ...run.breakdown.collector import BreakdownCollector
from ...run.control.loss_monitor import LossMonitor
from ...run.journal import events as ev
from ...run.link import messages as rank
from ...run.link.suspension import Suspensions
from ...run.saving.intervals import IntervalTuner
from .. import protocol as wire
from ..policy.verdict import Verdict
from .checkpoints import CheckpointCommitter
from .connections import AgentConnections
from .launcher import pending_faults
from .nodes import NodePool
from .script import ScriptPauses
from .services import Services
from .slowdowns import SlowdownMonitor
from .watchdog import ProgressWatchdog


class RankEvents:
    """Takes the ranks' reports. Every node tells what all ranks know, and the first one counts."""

    def __init__(
        self,
        services: Services,
        connections: AgentConnections,
        pool: NodePool,
        saves: CheckpointCommitter,
        watchdog: ProgressWatchdog,
        tuner: IntervalTuner,
        losses: LossMonitor,
        breakdown: BreakdownCollector,
        slowdowns: SlowdownMonitor,
    ) -> None:
        self.restored = False
        """The ranks have loaded their state, and so can save it."""
        self.injected_fault = False
        """A rank has injected a fault."""
        self.divergence: Verdict | None = None
        self.not_finite: Verdict | None = None
        """Set once a script has reported a NaN or infinite loss, in `not_finite_step`."""
        self.not_finite_step: int | None = None
        self.breakdown = breakdown
        self._services = services
        self._connections = connections
        self._pool = pool
        self._saves = saves
        self._watchdog = watchdog
        self._tuner = tuner
        self._losses = losses
        self._slowdowns = slowdowns
        self._blend_starts = {span.first_step for span in services.schedule.blends[1:]}
        self._phases_ended = -1
        self._evaluated_step = 0
        self._checks: set[tuple[int, str, str]] = set()
        self._suspensions = Suspensions()
        self._script_pauses = ScriptPauses()

    def hear(self, report: wire.RankMessage) -> None:
        match report.message:
            case rank.JournalEvent() as told:
                self._record(told.event, told.seconds_ago)
            case rank.StepParts() as parts:
                self.breakdown.hear(report.rank, parts)
            case rank.Staged() as staged:
                self._tuner.snapshot_seconds.append(staged.seconds)
            case rank.Paused() as paused:
                self._script_pauses.note(paused.total_seconds)
            case rank.Rejected() as rejected:
                self._saves.reject(rejected.step, rejected.reason)
            case rank.NotFinite() as bad if not self.not_finite:
                # No node is blamed: a rank's loss does not show where the NaN began.
                evidence = f"rank {report.rank}: step {bad.step} has loss {bad.loss}"
                self.not_finite = Verdict("numerics", (evidence,))
                self.not_finite_step = bad.step
                self._services.changes.notify_all()

    def _record(self, event: ev.AnyEvent, seconds_ago: float) -> None:
        journal = self._services.journal
        if isinstance(event, ev.Suspended | ev.Traced):  # the step under way is not typical
            self.breakdown.ignore_through(journal.state.step + 1)
            self._slowdowns.ignore_through(journal.state.step + 1)
        match event:
            case ev.Starting() if len(event.seconds) > self._phases_ended:
                self._phases_ended = len(event.seconds)
                journal.write(event)
            case ev.Restored() if not self.restored:
                self.restored = True
                self._write(event, seconds_ago)
                self._inject_node_faults(event.step + 1)
            case ev.Step() if journal.state.step < event.step < (self.not_finite_step or math.inf):
                self._record_step(event)
            case ev.Suspended():
                self._write(event)
            case ev.Evaluated() if event.step > self._evaluated_step:
                self._evaluated_step = event.step
                self._write(event)
            case ev.Checked() if (event.step, event.trigger, event.outcome) not in self._checks:
                self._checks.add((event.step, event.trigger, event.outcome))
                self._write(event)
            case ev.FaultFired():
                self.injected_fault = True
                journal.write(event)
            case ev.Notice() | ev.Norms() | ev.Traced():
                journal.write(event)

    def _record_step(self, step: ev.Step) -> None:
        written = self._write(self._script_pauses.charge(step))
        if isinstance(written, ev.Step):
            self._watchdog.stepped(written.step, written.seconds)
            self._tuner.step_seconds.append(written.seconds)
            self._slowdowns.stepped(written)
        self._inject_node_faults(step.step + 1)
        if step.loss is not None:
            self._watch_loss(step.step, step.loss)

    def _write(self, event: ev.AnyEvent, seconds_ago: float = 0.0) -> ev.AnyEvent | None:
        """Journals an event that suspensions bear on, and gives it as it was written."""
        journal = self._services.journal
        if corrected := self._suspensions.for_journal(event, journal.now()):
            journal.write(corrected, at=journal.now() - seconds_ago)
        return corrected

    def _inject_node_faults(self, step: int) -> None:
        """Has agents inject the faults that are aimed at their nodes as `step` begins."""
        services = self._services
        for index in pending_faults(services.settings, services.state):
            fault = services.settings.faults[index]
            if fault.node and fault.step == step:
                node = self._pool.resolve_alias(fault.node)
                self._pool.records.note_injected_fault(node)
                services.journal.write(ev.FaultFired(index, fault.model_dump()))
                self._connections.send([node], wire.InjectFault(fault.kind, fault.seconds))

    def _watch_loss(self, step: int, loss: float) -> None:
        spike = self._losses.observe(step, loss, self._blend_starts)
        if spike and spike.diverged:
            self.divergence = Verdict("numerics", (spike.text,), final=True)
        elif spike:
            self._services.warn(f"at step {step}, {spike.text}")
            if spike.began:
                self._saves.pin_before(step)
