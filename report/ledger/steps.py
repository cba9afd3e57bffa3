"""The steps that a run has made, and which of them still count after its rollbacks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

import msgspec

from ...run.journal.events import Restored, Step
from ...run.journal.speed import Speed, step_seconds

StepStatus = Literal["kept", "recomputed", "discarded"]


@dataclass(frozen=True)
class AttemptConstants:
    """What an attempt's steps have in common."""

    tokens: int = 0
    flops: float = 0.0
    ranks: int = 0
    peak_flops: float = 0.0
    """Of all the ranks together."""
    clock_offset: float = 0.0
    """From Unix time to the run's wall time."""
    device: str | None = None

    @classmethod
    def of(cls, setup: Restored, ranks: int, clock_offset: float) -> "AttemptConstants":
        tokens = setup.tokens_per_step
        flops, peak_flops = tokens * setup.flops_per_token, ranks * setup.peak_flops
        return cls(tokens, flops, ranks, peak_flops, clock_offset, setup.device)

    def with_tokens(self, tokens: int) -> "AttemptConstants":
        flops = self.flops / self.tokens * tokens if self.tokens else 0.0
        return replace(self, tokens=tokens, flops=flops)


class StepRecord(msgspec.Struct, gc=False):
    """There may be millions, so it is small."""

    step: int
    loss: float | None
    seconds: float
    """The step time of all the steps that it stands for."""
    ended_at: float
    attempt: int
    productive: float
    span: int
    """The steps that it stands for: a script may report every tenth, the simulator thousands."""
    constants: AttemptConstants
    status: StepStatus = "kept"
    warm_up: float = 0.0
    """The part of `seconds` that counts as starting, if it is an attempt's first step."""

    @property
    def tokens(self) -> int:
        return self.constants.tokens * self.span

    @property
    def work(self) -> int:
        """What its time should be in proportion to. A script may report no tokens."""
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
        """Of the steps that it stands for."""
        return min(self.span, self.step - number)


def speed_of(steps: Iterable[StepRecord]) -> Speed | None:
    """Of these steps together, less their warm-up. None if none of them took any time."""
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
    def __init__(self) -> None:
        self.made: list[StepRecord] = []
        self.kept: list[StepRecord] = []
        self.head = 0
        """The step after which the ranks' state stands."""
        self._constants = self._changed_constants = AttemptConstants()
        self._undone: dict[int, StepRecord] = {}

    def begin_attempt(self, constants: AttemptConstants) -> None:
        self._constants = self._changed_constants = constants

    def add(self, event: Step, productive: float) -> StepRecord:
        number = event.step
        constants = self._constants if event.tokens is None else self._constants_for(event.tokens)
        span, seconds = number - self.head, step_seconds(event)
        step = StepRecord(
            number, event.loss, seconds, event.t, event.attempt, productive, span, constants
        )
        self.made.append(step)
        self.kept.append(step)
        self.head = number
        if self._undone:
            self._undone.pop(number, None)
        return step

    def _constants_for(self, tokens: int) -> AttemptConstants:
        if self._changed_constants.tokens != tokens:
            self._changed_constants = self._constants.with_tokens(tokens)
        return self._changed_constants

    def take_surplus(self, most: float, since: float) -> float:
        """Takes from the latest steps what they were given beyond their own time, and gives it."""
        taken = 0.0
        for step in takewhile(lambda step: step.ended_at >= since, reversed(self.kept)):
            surplus = min(max(step.productive - step.seconds, 0.0), most - taken)
            step.productive -= surplus
            taken += surplus
        return taken

    def undo_after(self, number: int) -> list[StepRecord]:
        undone = []
        while self.kept and self.kept[-1].step > number:
            undone.append(step := self.kept.pop())
            step.status, self._undone[step.step] = "recomputed", step
        self.head = min(self.head, number)
        return undone

    def discard_after(self, number: int) -> list[StepRecord]:
        """For good. Steps that a failure had already undone stay that failure's cost."""
        discarded = self.undo_after(number)
        for step in discarded:
            step.status = "discarded"
        self._undone = {end: step for end, step in self._undone.items() if end <= number}
        return discarded

    def regain_up_to(self, number: int) -> list[StepRecord]:
        """Undone steps count again when their checkpoint was committed late, or put back."""
        regained = []
        for end in sorted(end for end in self._undone if self.head < end <= number):
            if end - self._undone[end].span >= self.head:
                regained.append(step := self._undone.pop(end))
                step.status, self.head = "kept", end
                self.kept.append(step)
        return regained
