"""Splits each start of the ranks into phases. The starts add up to `startup` and `restart`."""

from dataclasses import dataclass, field
from statistics import median
from typing import Literal, get_args

from ...run.journal import events as ev
from ...run.journal.causes import Cause
from .interruptions import Interruption
from .steps import StepRecord
from .time_account import Category, TimeAccount

type Phase = Literal["testing", "launch", "first_step"] | ev.StartPhase
_IN_THE_RANKS: tuple[ev.StartPhase, ...] = get_args(ev.StartPhase)
PHASES: tuple[Phase, ...] = ("testing", "launch", *_IN_THE_RANKS, "first_step")

# The first step, and five to compare it with.
_WARM_UP_STEPS = 6


@dataclass
class AttemptStart:
    """The time from a job's start or an incident until training, or the next incident."""

    after: Cause | None = None
    """The cause of the incident that made it necessary."""
    attempt: int | None = None
    """None until its ranks are launched."""
    source: str | None = None
    """Where the state came from; None until it is restored."""
    first_step: float | None = None
    """What the first step took beyond the usual, once later steps have shown that."""
    testing: float = 0.0
    """The part of it that went to testing nodes and links after the incident."""
    _setting_up: float = 0.0
    _timed: dict[ev.StartPhase, float] | None = None
    _since_timed: float = 0.0

    @property
    def seconds(self) -> float:
        return self._setting_up + (self.first_step or 0.0)

    @property
    def stopped_in(self) -> Phase | None:
        """The phase that was under way, if the ranks timed their phases and never ended them."""
        if self._timed is None or self.source:
            return None
        return next((each for each in _IN_THE_RANKS if each not in self._timed), "restoring")

    @property
    def phases(self) -> dict[Phase, float | None] | None:
        """The seconds of each phase, which sum to `seconds`.

        A phase that was not reached is None. So is the whole, if the ranks timed no phase.
        """
        if self._timed is None:
            return None
        timed: dict[Phase, float] = dict(self._timed.items())
        if under_way := self.stopped_in:
            timed[under_way] = timed.get(under_way, 0.0) + self._since_timed
        # The total is by the supervisor's clock, and what the ranks did not time came before them.
        # Where their clocks give more, as after a late message, the total still holds.
        in_ranks, starting = sum(timed.values()), max(self._setting_up - self.testing, 0.0)
        if in_ranks > starting:
            timed = {name: each * starting / in_ranks for name, each in timed.items()}
        timed["launch"] = max(starting - in_ranks, 0.0)
        timed["testing"] = self.testing
        return {name: timed.get(name) for name in PHASES} | {"first_step": self.first_step}

    def charge(self, seconds: float) -> None:
        """Adds time by the supervisor's clock."""
        self._setting_up += seconds
        self._since_timed += seconds

    def record_phases(self, event: ev.Starting) -> None:
        """Takes the ranks' own timings of the phases that they have ended so far."""
        self._timed = {name: max(seconds, 0.0) for name, seconds in event.seconds.items()}
        self._since_timed = 0.0


@dataclass
class FirstStepExcess:
    """Finds how much slower an attempt's first step was than the next few.

    That excess goes on allocating memory and compiling, so it counts as part of starting.
    """

    interruption: Interruption | None
    """The one that this attempt recovers from."""
    start: AttemptStart
    steps: list[StepRecord] = field(default_factory=list)
    """The attempt's first steps."""

    @property
    def has_enough_steps(self) -> bool:
        return len(self.steps) == _WARM_UP_STEPS

    def discount(self, time: TimeAccount, category: Category) -> None:
        """Moves what the first step took beyond the usual to `category`."""
        if len(self.steps) < 2 or self.steps[0].status != "kept":
            return
        first, *later = self.steps
        usual = median(step.seconds / step.work for step in later) * first.work
        # Its waits for data and saves are already out of its productive time.
        excess = max(min(first.seconds, first.productive) - max(usual, 0.0), 0.0)
        first.adjust(-excess)
        first.warm_up = max(first.seconds - max(usual, 0.0), 0.0)
        time.move(excess, "productive", category)
        self.start.first_step = (self.start.first_step or 0.0) + excess
        if self.interruption:
            self.interruption.downtime_seconds += excess
