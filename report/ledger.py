"""Gives every second of a run to exactly one category. docs/metrics.md defines them."""

from dataclasses import dataclass
from statistics import median
from typing import Literal, get_args

from ..run.journal import events as ev
from .holdings import Holdings
from .steering import Intervention
from .steps import Basis, KeptStep, Steps

Category = Literal[
    "productive",
    "queued",
    "startup",
    "undetected",
    "restart",
    "recomputed",
    "discarded",
    "saving",
    "data",
    "evaluation",
    "down",
]
CATEGORIES: tuple[Category, ...] = get_args(Category)

_STEPS_THAT_SHOW_WARM_UP = 6


@dataclass
class Interruption:
    incident: ev.Incident
    at: float = 0.0
    """The run's wall time when it was noticed."""
    downtime_seconds: float = 0.0
    """From the last step before it until the ranks could train again."""
    undetected_seconds: float = 0.0
    steps_lost: int = 0
    recomputed_seconds: float = 0.0

    @property
    def lost_seconds(self) -> float:
        return self.downtime_seconds + self.recomputed_seconds


@dataclass
class Period:
    """A part of the wall time in which no step was reported."""

    start: float
    end: float
    category: Category


class Ledger:
    """A fold over the journal."""

    def __init__(self) -> None:
        self.seconds: dict[Category, float] = dict.fromkeys(CATEGORIES, 0.0)
        self.wall_seconds = 0.0
        self.stopped_seconds = 0.0
        """Between a stop that was asked for and the next job. Not part of the wall time."""
        self.interruptions: list[Interruption] = []
        self.interventions: list[Intervention] = []
        self.periods: list[Period] = []
        self.steps = Steps()
        self.holdings = Holdings()
        self.state: ev.Ending | Literal["unfinished"] = "unfinished"
        self.started: ev.Started | None = None
        """Of the last job. So is `ended`: a command's segment on a run at rest is no job."""
        self.setup: ev.Restored | None = None
        self.ended: ev.Ended | None = None
        self.ranks = 0
        self._clock = 0.0
        self._mode: Category | None = "startup"
        """Where time goes now; None while steps account for it."""
        self._at_rest = False
        self._basis = self._changed_basis = Basis()
        self._unresolved: list[Interruption] = []
        self._orphaned_at: float | None = None
        """When a supervisor fell silent, until its successor says so."""
        self._opening: list[KeptStep] | None = None
        self._opening_mode: Category = "startup"
        self._opened_after: Interruption | None = None

    @property
    def ettr(self) -> float | None:
        wall = self.wall_seconds
        return min(self.seconds["productive"] / wall, 1.0) if wall else None

    @property
    def kept_steps(self) -> list[KeptStep]:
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
        match event:
            case ev.Started(trains=True):
                self.state = "unfinished"
            case ev.Ended():
                self.state = event.state
            case ev.Rewound():
                self._rewind(event)
            case ev.Forked():
                self.steps.head = event.step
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
            case ev.Restored():
                self._restore(event)
            case ev.Incident():
                self._interrupt(event)
            case ev.Evaluated() if self._mode is None:
                self._spend(min(event.t, self._clock + event.seconds), "evaluation")
            case ev.Ended():
                self._discount_warm_up()
                self._spend(event.t, self._mode or "saving")
                self.ended, self._mode = event, "down"
            case _ if self._mode and not self.ended:
                self._spend(event.t, self._mode)
        self.holdings.apply(event, self.wall_seconds)

    def _start(self, event: ev.Started) -> None:
        self._discount_warm_up()
        last, ending = self.started, self.ended.state if self.ended else None
        self._orphaned_at = self.wall_seconds if last and not ending else None
        self.holdings.release(self.wall_seconds)
        # A second command in one allocation has not queued again.
        same_job = last and (last.job, last.queued_since) == (event.job, event.queued_since)
        if event.queued_since is not None and not same_job:
            eligible = min(event.queued_since, event.t)
        else:
            eligible = min(self._clock, event.t) if ending == "queued" else event.t
        if last is None:
            self._clock = eligible
        elif ending in ("stopped", "finished"):
            self.stopped_seconds += max(eligible - self._clock, 0.0)
            self._clock, self._unresolved = max(self._clock, eligible), []
        self._spend(eligible, "down")
        self._spend(event.t, "queued")
        # Another host's clock may be behind, so the gap is never below zero, and time starts anew.
        self._clock, self._mode, self.started, self.ended = event.t, "startup", event, None

    def _launch(self, event: ev.Launched) -> None:
        mode: Category = "startup" if self._mode == "startup" else "restart"
        self._spend(event.t, mode)
        self.ranks, self._orphaned_at = event.ranks, None
        self._opening_mode, self._mode = mode, "productive" if self.is_stepless else mode

    def _restore(self, event: ev.Restored) -> None:
        self._spend(event.t, self._opening_mode)
        if self.is_stepless:  # it reports steps after all, so until now it was starting
            self._move(self.seconds["productive"], "productive", self._opening_mode)
            for period in self.periods:
                if period.category == "productive":
                    period.category = self._opening_mode
        self.setup, self._mode = event, None
        self._basis = self._changed_basis = Basis(
            event.tokens_per_step,
            event.tokens_per_step * event.flops_per_token,
            self.ranks,
            self.ranks * event.peak_flops,
            self.wall_seconds - self._clock,
        )
        self._go_to(event.step)
        self.steps.head = event.step
        self._opened_after = self._unresolved[-1] if self._unresolved else None
        self._opening, self._unresolved = [], []

    def _interrupt(self, event: ev.Incident) -> None:
        self._discount_warm_up()
        if self._mode == "productive":
            self._unresolved = []
        interruption = Interruption(event)
        if self._orphaned_at is not None and not self._unresolved:
            interruption.downtime_seconds = self.wall_seconds - self._orphaned_at
        self.interruptions.append(interruption)
        self._unresolved.append(interruption)
        noticing = self._mode or ("saving" if event.planned else "undetected")
        seconds = self._spend(min(event.noticed, event.t), noticing)
        interruption.undetected_seconds = seconds if noticing == "undetected" else 0.0
        interruption.at, self._orphaned_at = self.wall_seconds, None
        # A job that is about to end restarts nothing: it writes its checkpoint.
        leaving = event.planned and event.cause in ("time_limit", "preempted")
        self._mode = "saving" if leaving else "restart"
        self._spend(event.t, self._mode)

    def _rewind(self, event: ev.Rewound) -> None:
        self._discount_warm_up()
        discarded = self.steps.discard_after(event.step)
        seconds = sum(step.productive for step in discarded)
        self._move(seconds, "productive", "discarded")
        self._go_to(event.step)
        self.steps.head = event.step
        count = sum(min(step.span, step.step - event.step) for step in discarded)
        self.interventions.append(Intervention(event, self.wall_seconds, count, seconds))

    def _step(self, event: ev.Step) -> None:
        steps, left = self.steps, 0.0
        # A step journalled for a dead supervisor ran in time that is already counted.
        if self._mode is None and event.t > self._clock:
            left, self._clock = event.t - self._clock, event.t
            self.wall_seconds += left
            saving = min(max(event.save_seconds, 0.0), left)
            data = min(max(event.data_seconds, 0.0), left - saving)
            left = left - saving - data
            self.seconds["saving"] += saving
            self.seconds["data"] += data
            self.seconds["productive"] += left
        # A script's first report shows where it really resumed, whatever it has claimed.
        resumed = self._opening == [] and self.setup and self.setup.source == "script"
        if event.step <= steps.head or resumed:
            self._go_to(event.step - 1)
        step = KeptStep(
            event.step,
            event.loss,
            event.seconds,
            event.t,
            event.attempt,
            left,
            event.step - steps.head,
            self._basis if event.tokens is None else self._basis_for(event.tokens),
        )
        steps.add(step)
        if self._opening is not None:
            self._opening.append(step)
            if len(self._opening) == _STEPS_THAT_SHOW_WARM_UP:
                self._discount_warm_up()

    def _basis_for(self, tokens: int) -> Basis:
        if self._changed_basis.tokens != tokens:
            self._changed_basis = self._basis.with_tokens(tokens)
        return self._changed_basis

    def _discount_warm_up(self) -> None:
        """An attempt's first step also compiles and connects, which is part of starting."""
        opening, self._opening = self._opening or [], None
        if len(opening) < 2 or opening[0].fate != "kept":
            return
        first, *later = opening
        usual = median(step.seconds / step.work for step in later) * first.work
        # What it waited for data is already out of its productive time.
        excess = max(min(first.seconds, first.productive) - max(usual, 0.0), 0.0)
        first.productive -= excess
        self._move(excess, "productive", self._opening_mode)
        if self._opened_after:
            self._opened_after.downtime_seconds += excess

    def _go_to(self, number: int) -> None:
        for step in self.steps.undo_after(number):
            self._move(step.productive, "productive", "recomputed")
            if self._unresolved:
                self._unresolved[0].steps_lost += min(step.span, step.step - number)
                self._unresolved[0].recomputed_seconds += step.productive
        for step in self.steps.regain_up_to(number):
            self._move(step.productive, "recomputed", "productive")

    def _spend(self, until: float, category: Category) -> float:
        seconds, start = until - self._clock, self.wall_seconds
        if seconds <= 0:
            return 0.0
        self._clock = until
        self.wall_seconds += seconds
        self.seconds[category] += seconds
        if self._unresolved and category != "productive":
            self._unresolved[-1].downtime_seconds += seconds
        last = self.periods[-1] if self.periods else None
        if last and (last.end, last.category) == (start, category):
            last.end = self.wall_seconds
        else:
            self.periods.append(Period(start, self.wall_seconds, category))
        return seconds

    def _move(self, seconds: float, source: Category, target: Category) -> None:
        seconds = min(seconds, self.seconds[source])  # rounding must not leave less than nothing
        self.seconds[source] -= seconds
        self.seconds[target] += seconds
