"""The fold over the journal: what each event means for a run's time, steps and nodes."""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from ...run.directory import RunDirectory
from ...run.journal import events as ev
from ...run.journal.reading import read_events
from .interruptions import Downtime, Interruption
from .interventions import Intervention
from .nodes import NodeUsage
from .recovered_losses import RecoveredLosses
from .starts import AttemptStart, WarmUp
from .steps import AttemptConstants, StepHistory, StepRecord
from .suspensions import InferredSuspensions
from .time_account import Category, TimeAccount


def share(part: float, whole: float) -> float | None:
    return min(part / whole, 1.0) if whole > 0 else None


class Ledger:
    def __init__(self) -> None:
        self.time = TimeAccount()
        self.interruptions: list[Interruption] = []
        self.interventions: list[Intervention] = []
        self.steps = StepHistory()
        self.starts: list[AttemptStart] = []
        self.recovered_losses = RecoveredLosses()
        self.has_injected_faults = False
        self.nodes = NodeUsage()
        self.state: ev.Ending | Literal["unfinished"] = "unfinished"
        self.started: ev.Started | None = None
        """Of the last job. So is `ended`: a command's segment on a run at rest is no job."""
        self.setup: ev.Restored | None = None
        self.ended: ev.Ended | None = None
        self.ranks = 0
        self._mode: Category | None = "startup"
        """Where time goes now; None while steps account for it."""
        self._opening_mode: Category = "startup"
        """Where the time went before the present attempt could train."""
        self._at_rest = False
        self._downtime = Downtime()
        self._warm_up: WarmUp | None = None
        self._inferred: InferredSuspensions | None = None
        self._saved_step = 0

    @classmethod
    def of(cls, events: Iterable[ev.AnyEvent]) -> "Ledger":
        ledger = cls()
        for event in events:
            ledger.apply(event)
        return ledger

    @property
    def seconds(self) -> dict[Category, float]:
        return self.time.seconds

    @property
    def wall_seconds(self) -> float:
        return self.time.wall_seconds

    @property
    def ettr(self) -> float | None:
        return share(self.seconds["productive"], self.wall_seconds)

    @property
    def step(self) -> int | None:
        """The last that is kept, or None for a script that reports no steps."""
        return None if self.is_stepless else self.steps.head

    @property
    def failures(self) -> list[Interruption]:
        return [each for each in self.interruptions if not each.incident.planned]

    @property
    def kept_steps(self) -> list[StepRecord]:
        return self.steps.kept

    @property
    def origin(self) -> ev.Forked | None:
        first = self.interventions[0].event if self.interventions else None
        return first if isinstance(first, ev.Forked) else None

    @property
    def is_stepless(self) -> bool:
        """A script that reports no steps is taken to be productive whenever it runs."""
        return bool(self.started and self.started.script and self.setup is None)

    def apply(self, event: ev.AnyEvent) -> None:
        if isinstance(event, ev.Step):
            if self.started and not self._at_rest:
                self._step(event)
            return
        if isinstance(event, ev.Started):
            self._at_rest = not event.trains
        if self._at_rest:
            self._pass_at_rest(event)
        elif self.started or isinstance(event, ev.Started):
            self._pass_in_job(event)
        self.recovered_losses.apply(event)
        match event:
            case ev.FaultFired():
                self.has_injected_faults = True
            case ev.Started(trains=True):
                self.state = "unfinished"
            case ev.Ended():
                self.state = event.state
            case ev.Saved():
                self._saved_step = max(self._saved_step, event.step)
            case ev.Rewound():
                self._rewind(event)
            case ev.Forked():
                self.steps.head = self._saved_step = event.step
                self.interventions.append(Intervention(event, self.wall_seconds))
            case ev.Changed():
                self.interventions.append(Intervention(event, self.wall_seconds))

    def _pass_at_rest(self, event: ev.AnyEvent) -> None:
        """The next job accounts for the time, as if no command had come between."""
        waiting = self.ended and self.ended.state == "queued"
        if waiting and isinstance(event, ev.Ended) and event.state == "stopped":
            self._spend(event.t, "queued")
            self.ended = event

    def _pass_in_job(self, event: ev.AnyEvent) -> None:
        match event:
            case ev.Started():
                self._start(event)
            case ev.Launched():
                self._launch(event)
            case ev.Starting() if self._mode in ("startup", "restart"):
                self._spend(event.t, self._mode)
                self.starts[-1].note(event)
            case ev.Restored():
                self._restore(event)
            case ev.Incident():
                self._interrupt(event)
            case ev.Evaluated() if self._mode is None:
                self._spend(min(event.t, self.time.clock + event.seconds), "evaluation")
            case ev.Suspended() if not self.ended:
                self._suspend(event)
            case ev.Ended():
                self._discount_warm_up()
                if self.started and not self.started.script:  # the nodes' memory is gone now
                    self._downtime.count_steps_lost(max(self.steps.head - self._saved_step, 0))
                self._spend(event.t, self._mode or "saving")
                self.ended, self._mode = event, "down"
            case _ if self._mode and not self.ended:
                self._spend(event.t, self._mode)
        self.nodes.apply(event, self.wall_seconds)

    def _start(self, event: ev.Started) -> None:
        self._discount_warm_up()
        last, ending = self.started, self.ended.state if self.ended else None
        self._downtime.orphaned_at = self.wall_seconds if last and not ending else None
        self.nodes.release(self.wall_seconds)
        # A second command in one allocation has not queued again.
        same_job = last and (last.job, last.queued_since) == (event.job, event.queued_since)
        if event.queued_since is not None and not same_job:
            eligible = min(event.queued_since, event.t)
        else:
            eligible = min(self.time.clock, event.t) if ending == "queued" else event.t
        if last is None:
            self.time.clock = eligible
        elif ending in ("stopped", "finished"):
            self.time.stay_stopped(eligible)
            self._downtime.end()
        self._spend(eligible, "down")
        self._spend(event.t, "queued")
        # Another host's clock may be behind, so the gap is never below zero, and time starts anew.
        self.time.clock = event.t
        self._mode, self.started, self.ended = "startup", event, None
        self.starts.append(AttemptStart())

    def _unlaunched_start(self) -> AttemptStart:
        """Gives the start whose ranks are yet to be launched, and begins one if there is none."""
        if self.starts[-1].attempt is not None:
            self.starts.append(AttemptStart())
        return self.starts[-1]

    def _launch(self, event: ev.Launched) -> None:
        mode: Category = "startup" if self._mode == "startup" else "restart"
        self._unlaunched_start().attempt = event.attempt
        self._spend(event.t, mode)
        self.ranks, self._downtime.orphaned_at = event.ranks, None
        self._opening_mode, self._mode = mode, "productive" if self.is_stepless else mode

    def _restore(self, event: ev.Restored) -> None:
        self._spend(event.t, self._opening_mode)
        if self.is_stepless:  # it reports steps after all, so until now it was starting
            self.starts[-1].charge(self.seconds["productive"])
            self.time.move_all("productive", self._opening_mode)
        self.setup, self._mode = event, None
        clock_offset = self.wall_seconds - self.time.clock
        self.steps.begin_attempt(AttemptConstants.of(event, self.ranks, clock_offset))
        self._inferred = None if event.reports_suspensions else InferredSuspensions(self.time)
        self._saved_step = min(self._saved_step, event.step)  # a newer one was damaged
        undone = self._go_to(event.step)
        self._downtime.count_steps_lost()
        after = self._downtime.end()
        self.steps.head, self.starts[-1].source = event.step, event.source
        self.recovered_losses.restore(event, undone, bool(after and not after.incident.planned))
        self._warm_up = WarmUp(after, self.starts[-1])

    def _interrupt(self, event: ev.Incident) -> None:
        self._discount_warm_up()
        if self._mode == "productive":
            self._downtime.end()
        if self.is_stepless:  # earlier releases wrote step 1
            event = replace(event, step=None)
        is_of_last_job = self._downtime.orphaned_at is not None
        interruption = self._downtime.add(event, self.wall_seconds)
        self.interruptions.append(interruption)
        if event.cause == "numerics" and event.step is not None:
            # A script's rank whose own loss was finite may have reported that step.
            self._go_to(event.step - 1)
        noticing = self._mode or ("saving" if event.planned else "undetected")
        seconds = self._spend(min(event.noticed, event.t), noticing)
        interruption.undetected_seconds = seconds if noticing == "undetected" else 0.0
        interruption.at = self.wall_seconds
        # A job that is about to end restarts nothing: it writes its checkpoint.
        leaving = event.planned and event.cause in ("time_limit", "preempted")
        self._mode = "saving" if leaving and not is_of_last_job else "restart"
        self._unlaunched_start().after = event.cause
        self._spend(event.t, self._mode)

    def _suspend(self, event: ev.Suspended) -> None:
        if self._mode is None:  # the step that it fell in gets the rest
            until = min(event.t, self.time.clock + event.seconds)
        else:
            self._spend(event.t - event.seconds, self._mode)
            until = event.t
        # The supervisor may have been suspended too, and then have written other events first.
        missed = max(event.seconds - self._spend(until, "suspended"), 0.0)
        if self._mode is None:
            missed = self.steps.take_surplus(missed, since=event.t - event.seconds)
        if self._mode in (None, "productive"):
            self.time.move(missed, "productive", "suspended")

    def _rewind(self, event: ev.Rewound) -> None:
        self._discount_warm_up()
        discarded = self.steps.discard_after(event.step)
        seconds = sum(step.productive for step in discarded)
        self.time.move(seconds, "productive", "discarded")
        self._go_to(event.step)
        self.steps.head = self._saved_step = event.step
        count = sum(step.count_after(event.step) for step in discarded)
        self.interventions.append(Intervention(event, self.wall_seconds, count, seconds))

    def _step(self, event: ev.Step) -> None:
        steps, warm_up = self.steps, self._warm_up
        # A step journalled for a dead supervisor ran in time that is already counted.
        productive = self.time.spend_on_step(event) if self._mode is None else 0.0
        # A script's first report shows where it really resumed, whatever it has claimed.
        resumed = warm_up and not warm_up.steps and self.setup and self.setup.source == "script"
        if event.step <= steps.head or resumed:
            self._go_to(event.step - 1)
        step = steps.add(event, productive)
        if self._inferred:
            self._inferred.discount(event, steps.kept)
        if self.recovered_losses.awaited:
            self.recovered_losses.compare(event)
        if warm_up:
            warm_up.steps.append(step)
            if warm_up.has_shown:
                self._discount_warm_up()

    def _discount_warm_up(self) -> None:
        if self._warm_up:
            self._warm_up.discount(self.time, self._opening_mode)
        self._warm_up = None

    def _go_to(self, number: int) -> list[StepRecord]:
        """Gives the steps that it undoes."""
        for step in (undone := self.steps.undo_after(number)):
            self.time.move(step.productive, "productive", "recomputed")
            self._downtime.charge_rollback(step.count_after(number), step.productive)
        for step in self.steps.regain_up_to(number):
            self.time.move(step.productive, "recomputed", "productive")
        return undone

    def _spend(self, until: float, category: Category) -> float:
        seconds = self.time.spend(until, category)
        if category != "productive":
            self._downtime.charge_downtime(seconds)
        if category in ("startup", "restart"):
            self.starts[-1].charge(seconds)
        return seconds


def read_ledger(run: RunDirectory) -> Ledger:
    return Ledger.of(read_events(run.journal))
