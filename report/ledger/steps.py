"""The steps that a run has made, and which of them still count after its rollbacks."""

import math
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Literal

import msgspec

from ...run.journal.events import Restored, Step
from ...run.journal.speed import Speed, step_seconds

StepStatus = Literal["kept", "recomputed", "discarded"]
"""A step is recomputed if a rollback has undone it, and discarded if a rewind has."""


@dataclass(slots=True)
class KeptTotals:
    """Running totals of a group of kept steps, so that nobody need go through them again."""

    tokens_per_step: int = 0
    steps: int = 0
    seconds: float = 0.0
    """Their productive time."""

    @property
    def tokens(self) -> int:
        return self.steps * self.tokens_per_step


@dataclass(frozen=True, slots=True)
class AttemptConstants:
    """What an attempt's steps have in common. They share one of these, to save memory."""

    tokens: int = 0
    flops: float = 0.0
    ranks: int = 0
    peak_flops: float = 0.0
    """The peak of all the ranks together."""
    clock_offset: float = 0.0
    """What to add to a Unix time to get the run's wall time."""
    device: str | None = None
    totals: KeptTotals = field(default_factory=KeptTotals)
    """Those of the group to which its steps belong."""
    figures: array[float] = field(default_factory=lambda: array("d"), compare=False, repr=False)
    """Each step's end, gradient norm and learning rate, in a quarter of the room that floats take.

    NaN stands for None.
    """

    @classmethod
    def of(
        cls, setup: Restored, ranks: int, clock_offset: float, totals: KeptTotals
    ) -> "AttemptConstants":
        tokens = setup.tokens_per_step
        flops, peak_flops = tokens * setup.flops_per_token, ranks * setup.peak_flops
        return cls(tokens, flops, ranks, peak_flops, clock_offset, setup.device, totals)

    def with_tokens(self, tokens: int, totals: KeptTotals) -> "AttemptConstants":
        """Gives the same for steps of another batch size."""
        flops = self.flops / self.tokens * tokens if self.tokens else 0.0
        return replace(self, tokens=tokens, flops=flops, totals=totals)


class PackedMetrics(msgspec.Struct, gc=False):
    """A step's metrics in eight bytes each. Steps that have the same names share `names`."""

    names: tuple[str, ...]
    values: bytes


class StepRecord(msgspec.Struct, gc=False):
    """One reported step. It is kept small, since there may be millions."""

    step: int
    loss: float | None
    seconds: float
    """The step time of all the steps that it stands for."""
    attempt: int
    productive: float
    """The wall time that the ledger gave it, less its waits for data and saves. See `adjust`."""
    span: int
    """How many steps it stands for: a script may report every tenth, the simulator thousands."""
    constants: AttemptConstants
    place: int
    """Where its own numbers begin in `constants.figures`."""
    status: StepStatus = "kept"
    warm_up: float = 0.0
    """The part of `seconds` that counts as starting, if it is an attempt's first step."""
    packed_metrics: PackedMetrics | None = None

    @property
    def ended_at(self) -> float:
        return self.constants.figures[self.place]

    @property
    def grad_norm(self) -> float | None:
        return None if math.isnan(value := self.constants.figures[self.place + 1]) else value

    @property
    def lr(self) -> float | None:
        return None if math.isnan(value := self.constants.figures[self.place + 2]) else value

    @property
    def metrics(self) -> dict[str, float | None]:
        """What callbacks or a script recorded, with None for a value that was not finite."""
        if not (packed := self.packed_metrics):
            return {}
        values = (None if math.isnan(value) else value for value in array("d", packed.values))
        return dict(zip(packed.names, values, strict=True))

    @property
    def tokens(self) -> int:
        return self.constants.tokens * self.span

    @property
    def work(self) -> int:
        """What its time should be in proportion to: its tokens, or steps if none are reported."""
        return self.tokens or self.span

    @property
    def flops(self) -> float:
        return self.constants.flops * self.span

    @property
    def peak_flops(self) -> float:
        return self.constants.peak_flops

    @property
    def device(self) -> str | None:
        return self.constants.device

    @property
    def speed(self) -> Speed:
        return Speed(self.span, self.tokens, self.flops, self.seconds, self.peak_flops)

    @property
    def at(self) -> float:
        """The run's wall time when it ended."""
        return self.ended_at + self.constants.clock_offset

    def count_after(self, number: int) -> int:
        """Counts the steps that it stands for and that come after step `number`."""
        return min(self.span, self.step - number)

    def adjust(self, seconds: float) -> None:
        """Adds to a kept step's productive time, or takes from it, and keeps its totals right."""
        self.productive += seconds
        self.constants.totals.seconds += seconds

    def set_status(self, status: StepStatus) -> None:
        """Changes the status, and keeps its totals right."""
        sign = (status == "kept") - (self.status == "kept")
        self.constants.totals.steps += sign * self.span
        self.constants.totals.seconds += sign * self.productive
        self.status = status


def speed_of(steps: Iterable[StepRecord]) -> Speed | None:
    """Gives the speed of these steps together, less warm-up. None if they took no time."""
    count = tokens = 0
    flops = seconds = possible_flops = 0.0
    for step in steps:
        if (taken := step.seconds - step.warm_up) > 0:
            constants, span = step.constants, step.span
            count += span
            tokens += constants.tokens * span
            flops += constants.flops * span
            seconds += taken
            possible_flops += taken * constants.peak_flops
    return Speed(count, tokens, flops, seconds, possible_flops / seconds) if count else None


class StepHistory:
    """Every step that was `made`, in order, and those of them that are `kept`."""

    def __init__(self, totals_for: Callable[[int], KeptTotals]) -> None:
        """`totals_for` gives the totals for the present attempt's steps of so many tokens."""
        self._totals_for = totals_for
        self.made: list[StepRecord] = []
        self.kept: list[StepRecord] = []
        self.head = 0
        """The step after which the ranks' state stands."""
        self._constants = self._changed_constants = AttemptConstants()
        self._undone: dict[int, StepRecord] = {}
        """Steps that a rollback undid and that have not been made again, by number."""
        self._metric_names: dict[tuple[str, ...], tuple[str, ...]] = {}

    def begin_attempt(self, setup: Restored, ranks: int, clock_offset: float) -> None:
        totals = self._totals_for(setup.tokens_per_step)
        constants = AttemptConstants.of(setup, ranks, clock_offset, totals)
        self._constants = self._changed_constants = constants

    def regroup(self) -> None:
        """Asks anew for the totals of the steps to come, since what decides them has changed."""
        constants = replace(self._constants, totals=self._totals_for(self._constants.tokens))
        self._constants = self._changed_constants = constants

    def add(self, event: Step, productive: float) -> StepRecord:
        """Records a step, which stands for all the steps since `head`."""
        number = event.step
        constants = self._constants if event.tokens is None else self._constants_for(event.tokens)
        span = number - self.head
        seconds = step_seconds(event)
        figures, norm, lr = constants.figures, event.grad_norm, event.lr
        step = StepRecord(
            number, event.loss, seconds, event.attempt, productive, span, constants, len(figures)
        )
        figures.fromlist(
            [event.t, math.nan if norm is None else norm, math.nan if lr is None else lr]
        )
        if event.metrics:
            step.packed_metrics = self._packed(event.metrics)
        totals = constants.totals
        totals.steps += span
        totals.seconds += productive
        self.made.append(step)
        self.kept.append(step)
        self.head = number
        if self._undone:
            self._undone.pop(number, None)
        return step

    def _packed(self, metrics: dict[str, float | None]) -> PackedMetrics:
        names = tuple(metrics)
        values = array("d", [math.nan if value is None else value for value in metrics.values()])
        return PackedMetrics(self._metric_names.setdefault(names, names), values.tobytes())

    def _constants_for(self, tokens: int) -> AttemptConstants:
        """Gives the constants for a changed batch size, and reuses them for the steps after."""
        if self._changed_constants.tokens != tokens:
            self._changed_constants = self._constants.with_tokens(tokens, self._totals_for(tokens))
        return self._changed_constants

    def take_surplus(self, most: float, since: float) -> float:
        """Takes up to `most` seconds from the steps that ended after `since`, and gives the total.

        Only what a step was given beyond the time that its ranks measured is taken.
        """
        taken = 0.0
        for step in takewhile(lambda step: step.ended_at >= since, reversed(self.kept)):
            surplus = min(max(step.productive - step.seconds, 0.0), most - taken)
            step.adjust(-surplus)
            taken += surplus
        return taken

    def undo_after(self, number: int) -> list[StepRecord]:
        """Marks the kept steps after `number` as recomputed, and gives them."""
        undone = []
        while self.kept and self.kept[-1].step > number:
            step = self.kept.pop()
            step.set_status("recomputed")
            self._undone[step.step] = step
            undone.append(step)
        self.head = min(self.head, number)
        return undone

    def discard_after(self, number: int) -> list[StepRecord]:
        """Marks the kept steps after `number` as discarded for good, and gives them.

        Steps that a failure had already undone stay that failure's cost.
        """
        discarded = self.undo_after(number)
        for step in discarded:
            step.set_status("discarded")
        self._undone = {end: step for end, step in self._undone.items() if end <= number}
        return discarded

    def regain_up_to(self, number: int) -> list[StepRecord]:
        """Counts undone steps up to `number` as kept again, and gives them.

        That happens when their checkpoint was committed late, or was put back.
        """
        regained = []
        for end in sorted(end for end in self._undone if self.head < end <= number):
            if end - self._undone[end].span >= self.head:
                step = self._undone.pop(end)
                step.set_status("kept")
                self.head = end
                self.kept.append(step)
                regained.append(step)
        return regained
