"""Interprets each event of the journal as time spent, steps kept or lost, and nodes held."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import batched, groupby
from typing import Literal, cast

from msgspec.structs import replace

from ...run.directory import RunDirectory
from ...run.journal import events as ev
from ...run.journal.coverage import NoCoverage
from ...run.journal.reading import read_events
from ...run.journal.state import RunState
from .breakdowns import Breakdowns
from .evaluations import Evaluations
from .interruptions import Downtime, Interruption
from .interventions import Intervention
from .nodes import NodeUsage
from .recovered_losses import RecoveredLosses
from .sizes import Sizes
from .starts import AttemptStart, FirstStepExcess
from .steps import StepHistory, StepRecord
from .suspensions import InferredSuspensions
from .time_account import Category, TimeAccount, share

_BATCH_STEPS = 1024


class Ledger:
    """A run's accounts. Give it each event of the journal in order, and read it at any point.

    The time between two events goes to the category of what the run was doing then. Later events
    can move it: a rollback makes productive time recomputed, and a rewind makes it discarded.

    Where the run stands is decided by `RunState`, as it is for the supervisor. The ledger adds the
    history, and so grows with the run.
    """

    def __init__(self) -> None:
        self.run = RunState()
        self.time = TimeAccount()
        self.sizes = Sizes()
        self.steps = StepHistory(self.sizes.totals_for)
        self.validation = Evaluations(self.steps)
        self.scores = Evaluations(self.steps)
        self.breakdowns = Breakdowns()
        self.nodes = NodeUsage()
        self.interruptions: list[Interruption] = []
        self.interventions: list[Intervention] = []
        self.slowdowns: list[ev.Slowdown] = []
        self.starts: list[AttemptStart] = []
        self.recovered_losses = RecoveredLosses()
        self.state: ev.Ending | Literal["unfinished"] = "unfinished"
        self.ranks = 0
        self.job_started: ev.Started | None = None
        """The last job's first event, as restarts have left it. An offline command is not a job."""
        self._job_ended: ev.Ended | None = None
        self._offline = False
        """Whether the present segment is such a command's."""
        self._activity: Category | None = "startup"
        """Where time goes now. None while the ranks train, since each step divides its own time."""
        self._start_category: Category = "startup"
        """Whether the present attempt's start counts as `startup` or as `restart`."""
        self._downtime = Downtime()
        self._first_step: FirstStepExcess | None = None
        self._inferred_suspensions: InferredSuspensions | None = None

    @classmethod
    def of(cls, events: Iterable[ev.AnyEvent], *, with_coverage: bool = True) -> "Ledger":
        """Gives the ledger of these events. It takes steps in batches, since there are millions.

        Without `with_coverage`, `run.coverage` stays empty. No figure of a report depends on it.
        """
        ledger = cls()
        if not with_coverage:
            ledger.run.coverage = NoCoverage()
        for kind, group in groupby(events, type):
            if kind is ev.Step:
                for steps in batched(cast(Iterable[ev.Step], group), _BATCH_STEPS):
                    ledger._apply_steps(steps)
            else:
                for event in group:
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
        """The effective training time ratio: time on steps that were kept, over the wall time."""
        return share(self.seconds["productive"], self.wall_seconds)

    @property
    def goodput(self) -> float | None:
        """The tokens kept, over those that all `cluster.nodes` would have made in the wall time.

        That is the time in which full size would have made the kept tokens, over the wall time. So
        it needs no single rate, and it equals the ETTR until the run trains on fewer nodes.
        """
        needed = max(self.seconds["productive"] - self.sizes.loss().seconds, 0.0)
        return share(needed, self.wall_seconds)

    @property
    def is_stepless(self) -> bool:
        """Whether the run reports no steps. All its running time then counts as productive."""
        return not self.run.reports_steps

    @property
    def step(self) -> int | None:
        """The last step that is kept, or None if the run reports no steps."""
        return None if self.is_stepless else self.steps.head

    @property
    def kept_steps(self) -> list[StepRecord]:
        return self.steps.kept

    @property
    def failures(self) -> list[Interruption]:
        """The interruptions that were not planned."""
        return [each for each in self.interruptions if not each.incident.planned]

    @property
    def fork(self) -> ev.Forked | None:
        """Where the run was forked from, if it was."""
        first = self.interventions[0].event if self.interventions else None
        return first if isinstance(first, ev.Forked) else None

    def failures_by_cause(self) -> Counter[str]:
        return Counter(each.incident.cause for each in self.failures)

    def failures_by_node(self) -> Counter[str]:
        return Counter(node for each in self.failures for node in each.blamed_nodes)

    def apply(self, event: ev.AnyEvent) -> None:
        """Accounts for the next event. While it does, `run` is still the state before the event."""
        if isinstance(event, ev.Step):
            self._apply_steps([event])
            return
        self._apply_other(event)
        self.run.apply(event)
        if isinstance(event, ev.Restarted) and self.run.started:
            self.job_started = self.run.started
            self.sizes.follow(self.job_started)
            self.steps.regroup()
        if self.run.step < self.steps.head:  # an incident has voided a step that was reported
            self._go_to(self.run.step)

    def _apply_steps(self, steps: Sequence[ev.Step]) -> None:
        if self.job_started and not self._offline:
            for step in steps:
                self._step(step)
        self.run.apply_steps(steps)

    def _apply_other(self, event: ev.AnyEvent) -> None:
        if isinstance(event, ev.Started):
            self._offline = not event.trains
        if self._offline:
            self._spend_offline(event)
        elif self.job_started or isinstance(event, ev.Started):
            self._spend_in_job(event)
        self.recovered_losses.apply(event)
        match event:
            case ev.Started(trains=True):
                self.state = "unfinished"
            case ev.Ended():
                self.state = event.state
            case ev.Launched():
                self.breakdowns.launch(event)
            case ev.Slowdown():
                self.slowdowns.append(event)
            case ev.Breakdown():
                self.breakdowns.add(event, self.run)
            case ev.Evaluated():
                self.validation.add(event.step, event.losses, event.conditions)
            case ev.Scored():
                self.scores.add(event.step, event.scores)
            case ev.Rewound():
                self._rewind(event)
            case ev.Forked():
                self.steps.head = event.step
                self.interventions.append(Intervention(event, self.wall_seconds))
            case ev.Changed() | ev.Restarted():
                self.interventions.append(Intervention(event, self.wall_seconds))

    def _spend_offline(self, event: ev.AnyEvent) -> None:
        """Ends the wait of a queued run that a command stops.

        Any other command takes no time here. The next job accounts for the whole gap before it.
        """
        was_queued = self._job_ended and self._job_ended.state == "queued"
        if was_queued and isinstance(event, ev.Ended) and event.state == "stopped":
            self._spend(event.t, "queued")
            self._job_ended = event

    def _spend_in_job(self, event: ev.AnyEvent) -> None:
        """Accounts for the time up to the event, and decides where the time after it goes."""
        match event:
            case ev.Started():
                self._start_job(event)
            case ev.Launched():
                self._launch(event)
            case ev.Starting() if self._activity in ("startup", "restart"):
                self._spend(event.t, self._activity)
                self.starts[-1].record_phases(event)
            case ev.Restored():
                self._restore(event)
            case ev.Incident():
                self._interrupt(event)
            case ev.Evaluated() if self._activity is None:
                self._spend(min(event.t, self.time.clock + event.seconds), "evaluation")
            case ev.Checked() if self._activity is None:
                self._spend(min(event.t, self.time.clock + event.seconds), "checking")
            case ev.Suspended() if not self._job_ended:
                self._suspend(event)
            case ev.Ended():
                self._end_job(event)
            case _ if self._activity and not self._job_ended:
                self._spend(event.t, self._activity)
        self.nodes.apply(event, self.wall_seconds)

    def _start_job(self, event: ev.Started) -> None:
        """Divides the gap since the last job into time stopped, down and queued."""
        self._discount_warm_up()
        last = self.job_started
        ending = self._job_ended.state if self._job_ended else None
        self._downtime.supervisor_died_at = self.wall_seconds if last and not ending else None
        self.nodes.release(self.wall_seconds)
        # A second command in one allocation has not queued again.
        same_job = last and (last.job, last.queued_since) == (event.job, event.queued_since)
        if event.queued_since is not None and not same_job:
            eligible = min(event.queued_since, event.t)
        elif ending == "queued":
            eligible = min(self.time.clock, event.t)
        else:
            eligible = event.t
        if last is None:
            self.time.clock = eligible
        elif ending in ("stopped", "finished"):
            self.time.stay_stopped(eligible)
            self._downtime.end()
        self._spend(eligible, "down")
        self._spend(event.t, "queued")
        # This job's host may have a clock that is behind the last one's. From here on, it counts.
        self.time.clock = event.t
        self._activity = "startup"
        self.job_started = event
        self.sizes.follow(event)
        self._job_ended = None
        self.starts.append(AttemptStart())

    def _end_job(self, event: ev.Ended) -> None:
        self._discount_warm_up()
        if self.run.workload.has_snapshots:  # they go with the job, and only checkpoints remain
            self._downtime.count_steps_lost(max(self.steps.head - self.run.saved_step, 0))
        self._spend(event.t, self._activity or "saving")
        self._job_ended = event
        self._activity = "down"

    def _unlaunched_start(self) -> AttemptStart:
        """Gives the start whose ranks are yet to be launched, and begins one if there is none."""
        if self.starts[-1].attempt is not None:
            self.starts.append(AttemptStart())
        return self.starts[-1]

    def _launch(self, event: ev.Launched) -> None:
        self._start_category = "startup" if self._activity == "startup" else "restart"
        self._unlaunched_start().attempt = event.attempt
        self._spend(event.t, self._start_category)
        self.ranks = event.ranks
        self.sizes.launch(event.ranks)
        self._downtime.supervisor_died_at = None
        self._activity = "productive" if self.is_stepless else self._start_category

    def _restore(self, event: ev.Restored) -> None:
        """Ends the start, and rolls the steps back to the state that the ranks have loaded."""
        self._spend(event.t, self._start_category)
        if self.is_stepless:  # it reports steps after all, so until now it was starting
            self.starts[-1].charge(self.seconds["productive"])
            self.time.move_all("productive", self._start_category)
        self._activity = None
        self.starts[-1].source = event.source
        clock_offset = self.wall_seconds - self.time.clock
        self.sizes.begin_attempt(event)
        self.steps.begin_attempt(event, self.ranks, clock_offset)
        self._inferred_suspensions = (
            None if event.reports_suspensions else InferredSuspensions(self.time)
        )
        undone = self._go_to(event.step)
        self.steps.head = event.step
        self._downtime.count_steps_lost()
        interruption = self._downtime.end()
        after_failure = interruption is not None and not interruption.incident.planned
        self.recovered_losses.restore(event, undone, after_failure)
        self._first_step = FirstStepExcess(interruption, self.starts[-1])

    def _interrupt(self, event: ev.Incident) -> None:
        self._discount_warm_up()
        if self._activity == "productive":  # a run with no steps has no `Restored` to end it
            self._downtime.end()
        if self.is_stepless:  # earlier releases wrote step 1
            event = replace(event, step=None)
        is_of_last_job = self._downtime.supervisor_died_at is not None
        interruption = self._downtime.add(event, self.wall_seconds)
        self.interruptions.append(interruption)
        planned: Category = "restart" if event.attempt in self.run.unproven else "saving"
        until_noticed = self._activity or (planned if event.planned else "undetected")
        seconds = self._spend(min(event.noticed, event.t), until_noticed)
        interruption.undetected_seconds = seconds if until_noticed == "undetected" else 0.0
        interruption.at = self.wall_seconds
        # A job that is about to end restarts nothing: it writes its checkpoint.
        leaving = event.planned and event.cause in ("time_limit", "preempted")
        self._activity = "saving" if leaving and not is_of_last_job else "restart"
        self._unlaunched_start().after = event.cause
        spent = self._spend(event.t, self._activity)
        if self._activity == "restart":
            self.starts[-1].testing += max(min(event.testing_seconds, spent), 0.0)

    def _suspend(self, event: ev.Suspended) -> None:
        if self._activity is None:  # the step that it fell in gets the rest of the time
            until = min(event.t, self.time.clock + event.seconds)
        else:
            self._spend(event.t - event.seconds, self._activity)
            until = event.t
        # The supervisor may have been suspended too, and then have written other events first.
        missed = max(event.seconds - self._spend(until, "suspended"), 0.0)
        if self._activity is None:
            missed = self.steps.take_surplus(missed, since=event.t - event.seconds)
        elif self._activity == "productive":
            self.sizes.add_stepless(-missed)
        if self._activity in (None, "productive"):
            self.time.move(missed, "productive", "suspended")

    def _rewind(self, event: ev.Rewound) -> None:
        self._discount_warm_up()
        self.validation.discard_after(event.step)
        self.scores.discard_after(event.step)
        if event.spoiled_after is not None:  # the steps are a failure's cost, and nobody's choice
            self._go_to(event.step)
            self.steps.discard_after(event.step)
            self.steps.head = event.step
            return
        discarded = self.steps.discard_after(event.step)
        seconds = sum(step.productive for step in discarded)
        self.time.move(seconds, "productive", "discarded")
        self._go_to(event.step)
        self.steps.head = event.step
        count = sum(step.count_after(event.step) for step in discarded)
        self.interventions.append(Intervention(event, self.wall_seconds, count, seconds))

    def _step(self, event: ev.Step) -> None:
        steps, first_step = self.steps, self._first_step
        # A step journalled for a dead supervisor ran in time that is already counted.
        productive = self.time.spend_on_step(event) if self._activity is None else 0.0
        # Where a script restored its own state, its first step shows where it really resumed.
        if event.step <= steps.head or (first_step and self._is_scripts_first(first_step)):
            self._go_to(event.step - 1)
        step = steps.add(event, productive)
        if self._inferred_suspensions:
            self._inferred_suspensions.discount(event, steps.kept)
        if self.recovered_losses.awaited:
            self.recovered_losses.compare(event)
        if first_step:
            first_step.steps.append(step)
            if first_step.has_enough_steps:
                self._discount_warm_up()

    def _is_scripts_first(self, first_step: FirstStepExcess) -> bool:
        restored = self.run.restored
        return not first_step.steps and restored is not None and restored.source == "script"

    def _discount_warm_up(self) -> None:
        if self._first_step:
            self._first_step.discount(self.time, self._start_category)
        self._first_step = None

    def _go_to(self, number: int) -> list[StepRecord]:
        """Makes the steps up to `number` the kept ones, and gives those that this undoes."""
        undone = self.steps.undo_after(number)
        for step in undone:
            self.time.move(step.productive, "productive", "recomputed")
            self._downtime.charge_rollback(step.count_after(number), step.productive)
        for step in self.steps.regain_up_to(number):
            self.time.move(step.productive, "recomputed", "productive")
        return undone

    def _spend(self, until: float, category: Category) -> float:
        """Spends the time up to `until`, charges the open interruption and start, and gives it."""
        seconds = self.time.spend(until, category)
        if category == "productive":
            self.sizes.add_stepless(seconds)
        else:
            self._downtime.charge(seconds)
        if category in ("startup", "restart"):
            self.starts[-1].charge(seconds)
        return seconds


def read_ledger(run: RunDirectory) -> Ledger:
    """Gives the ledger of the run's whole journal."""
    return Ledger.of(read_events(run.journal))
