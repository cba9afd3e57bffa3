"""Each start of the ranks, split into its phases. Together they are `startup` and `restart`."""

from dataclasses import dataclass, field
from statistics import median
from typing import Literal, get_args

from ...run.journal import events as ev
from ...run.journal.causes import Cause
from .interruptions import Interruption
from .steps import StepRecord
from .time_account import Category, TimeAccount

type Phase = Literal["launch", "first_step"] | ev.StartPhase
_IN_THE_RANKS: tuple[ev.StartPhase, ...] = get_args(ev.StartPhase)
PHASES: tuple[Phase, ...] = ("launch", *_IN_THE_RANKS, "first_step")


@dataclass
class AttemptStart:
    """From a job's start or an incident, until the ranks could train or the next incident came."""

    after: Cause | None = None
    """The cause of the incident that made it necessary."""
    attempt: int | None = None
    """None until its ranks are launched."""
    source: str | None = None
    """Where the state came from; None until it is restored."""
    first_step: float | None = None
    """What the first step took beyond the usual, once later steps have shown that."""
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
        """They sum to `seconds`. One that was not reached is None, as is all if none was timed."""
        if self._timed is None:
            return None
        timed: dict[Phase, float] = dict(self._timed.items())
        if under_way := self.stopped_in:
            timed[under_way] = timed.get(under_way, 0.0) + self._since_timed
        # The total is by the supervisor's clock, and what the ranks did not time came before them.
        # Where their clocks give more, as after a late message, the total still holds.
        in_ranks = sum(timed.values())
        if in_ranks > self._setting_up:
            timed = {name: each * self._setting_up / in_ranks for name, each in timed.items()}
        timed["launch"] = max(self._setting_up - in_ranks, 0.0)
        return {name: timed.get(name) for name in PHASES} | {"first_step": self.first_step}

    def charge(self, seconds: float) -> None:
        self._setting_up += seconds
        self._since_timed += seconds

    def note(self, event: ev.Starting) -> None:
        self._timed = {name: max(seconds, 0.0) for name, seconds in event.seconds.items()}
        self._since_timed = 0.0


_STEPS_THAT_SHOW_IT = 6


@dataclass
class WarmUp:
    after: Interruption | None
    start: AttemptStart
    steps: list[StepRecord] = field(default_factory=list)
    """The attempt's first few."""

    @property
    def has_shown(self) -> bool:
        return len(self.steps) == _STEPS_THAT_SHOW_IT

    def discount(self, time: TimeAccount, category: Category) -> None:
        """Moves what the first step took beyond the usual to `category`."""
        if len(self.steps) < 2 or self.steps[0].status != "kept":
            return
        first, *later = self.steps
        usual = median(step.seconds / step.work for step in later) * first.work
        # Its waits for data and saves are already out of its productive time.
        excess = max(min(first.seconds, first.productive) - max(usual, 0.0), 0.0)
        first.productive -= excess
        first.warm_up = max(first.seconds - max(usual, 0.0), 0.0)
        time.move(excess, "productive", category)
        self.start.first_step = (self.start.first_step or 0.0) + excess
        if self.after:
            self.after.downtime_seconds += excess
