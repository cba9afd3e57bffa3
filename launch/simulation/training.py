"""An attempt's training in closed form, so that a million steps take as long to simulate as one."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...run.journal import events as ev
from ...run.model.layout import Layout
from ...run.replay.pace import SHARE
from ...run.saving.intervals import Intervals, IntervalTuner
from ...run.settings import Settings
from .costs import Costs


def tuner_for(settings: Settings, costs: Costs) -> IntervalTuner:
    """Gives the supervisor's tuner, as it would be once it had measured these costs."""
    return IntervalTuner.assuming(settings, costs.step, costs.snapshot, costs.write)


def check_interval(settings: Settings, costs: Costs, step_seconds: float) -> int:
    """Gives the steps between checks for silent corruption, or 0 for never."""
    if (every := settings.numerics.replay_every_steps) != "auto":
        return every
    return max(math.ceil(costs.check / SHARE / (step_seconds + costs.data)), 1)


class RampSteps(NamedTuple):
    """The steps of one stage of the batch's ramp."""

    after: int
    last_step: int
    tokens: int
    seconds: float


def ramp_steps(settings: Settings, layout: Layout, step_seconds: float) -> list[RampSteps]:
    """Gives the ramp's stages, with a step's time in proportion to its micro-batches."""
    train, stages = settings.train, []
    # A simulation may go on beyond the run's end.
    for size in train.model_copy(update={"tokens": None, "steps": 2**62}).batch_sizes()[:-1]:
        share = layout.for_batch(size.sequences, train.micro_batch).micro_batches
        seconds = step_seconds * share / layout.micro_batches
        tokens = size.sequences * train.seq_len
        stages.append(RampSteps(size.first_step - 1, size.last_step, tokens, seconds))
    return stages


@dataclass(frozen=True)
class TrainingPeriod:
    """The steps after step `restored`, made without a break from the time `began` on."""

    began: float
    restored: int
    step_seconds: float
    intervals: Intervals
    evaluate_every: int
    costs: Costs
    ramp: Sequence[RampSteps] = ()
    """The steps that are shorter than `step_seconds`."""
    check_every: int = 0

    def end_of(self, step: int) -> float:
        """Gives the time at which a step ends, before its snapshot, evaluation and check."""
        costs, after = self.costs, self.restored
        return (
            self.began
            + self._training(after, step)
            + self._snapshots(after, step) * costs.snapshot
            + self._due(self.evaluate_every, after, step) * costs.evaluation
            + self._due(self.check_every, after, step) * costs.check
        )

    def checks_around(self, time: float, until: float) -> tuple[int, int]:
        """Gives the steps of the last check before that time, and of the next.

        There is one as the period begins, and one as it ends at `until`.
        """
        last = self.step_at(time) // self.check_every * self.check_every
        return max(last, self.restored), min(last + self.check_every, self.step_at(until))

    def seconds_of(self, step: int) -> float:
        return next((s.seconds for s in self.ramp if step <= s.last_step), self.step_seconds)

    def step_at(self, time: float) -> int:
        """Gives the last step that has ended by then."""
        shortest = min([self.step_seconds, *(stage.seconds for stage in self.ramp)])
        most = self.restored + math.ceil(max(time - self.began, 0) / shortest)
        least = max(self.restored, most - 2 - int((self.end_of(most) - time) / shortest))
        return least + bisect_right(range(least + 1, most + 1), time, key=self.end_of)

    def newest_copy(self, every: int, time: float, lag: float) -> int:
        """Gives the last step whose copy, `lag` seconds on its way, had arrived, or 0 for none."""
        step = self.step_at(time - lag - self.costs.snapshot) // every * every if every else 0
        return step if step > self.restored else 0

    def events(self, attempt: int, steps: Iterable[int]) -> Iterator[ev.AnyEvent]:
        """Yields one event for all the steps up to each of these, to which a restore may return."""
        before, costs = self.restored, self.costs
        steps = set(steps)
        steps |= {stage.last_step for stage in self.ramp if stage.last_step < max(steps)}
        for step in sorted(step for step in steps if step > self.restored):
            evaluations = self._due(self.evaluate_every, self.restored, step)
            evaluations -= self._due(self.evaluate_every, self.restored, before)
            if seconds := evaluations * costs.evaluation:
                yield ev.Evaluated(before, {}, seconds, t=self.end_of(before) + seconds)
            checks = self._due(self.check_every, self.restored, step)
            checks -= self._due(self.check_every, self.restored, before)
            if checking := checks * costs.check:
                at = self.end_of(before) + seconds + checking
                yield ev.Checked(attempt, before, "interval", "passed", checking, t=at)
            snapshots = self._snapshots(self.restored, step)
            snapshots -= self._snapshots(self.restored, before)
            yield ev.Step(
                attempt,
                step,
                loss=None,
                seconds=self._training(before, step),
                data_seconds=(step - before) * costs.data,
                save_seconds=snapshots * costs.snapshot,
                tokens=next((each.tokens for each in self.ramp if step <= each.last_step), None),
                t=self.end_of(step),
            )
            before = step

    def _training(self, after: int, step: int) -> float:
        """Gives the seconds that the steps after one take, up to another, with their data."""
        seconds = (step - after) * (self.step_seconds + self.costs.data)
        for stage in self.ramp:
            inside = max(min(step, stage.last_step) - max(after, stage.after), 0)
            seconds -= inside * (self.step_seconds - stage.seconds)
        return seconds

    def _snapshots(self, after: int, before: int) -> int:
        """Counts the snapshots between two steps. One copy serves both the buddy and the disk."""
        memory, disk = self.intervals.memory, self.intervals.disk
        both = self._due(math.lcm(memory, disk), after, before)
        return self._due(memory, after, before) + self._due(disk, after, before) - both

    @staticmethod
    def _due(every: int, after: int, before: int) -> int:
        """Counts the multiples of `every` that lie strictly between two steps."""
        return (before - 1) // every - after // every if every and before > after else 0
