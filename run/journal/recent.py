"""The run's latest steps: how fast it goes now, and how long the rest will take."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from . import events as ev
from .speed import Speed, step_seconds

# The time left is worked out from this many reports.
_WINDOW = 20


@dataclass(frozen=True)
class LatestStep:
    """The last step that was made, whether or not it was kept."""

    event: ev.Step
    speed: Speed
    """Since the report before it, which for a script may be several steps ago."""
    usual_seconds: float
    """The mean time of a step of its size, over the latest of its attempt."""


@dataclass
class RecentSteps:
    """The present attempt's latest steps. The progress line and `status` both show these figures.

    It only stores each step, and works figures out when asked, since a journal has millions.
    """

    last_step: int | None = None
    """Where the run ends. A script's end is not known."""
    step_tokens: list[tuple[int, int]] = field(default_factory=list)
    ranks: int = 0
    setup: ev.Restored | None = None
    steps: list[ev.Step] = field(default_factory=list)
    step_before: int = 0
    """The step before the first of `steps`."""
    earlier: LatestStep | None = None
    """That of an earlier attempt, which stands until this one has made a step."""

    def launch(self, event: ev.Launched) -> None:
        self._begin_again()
        self.ranks = event.ranks
        self.last_step = event.last_step
        self.step_tokens = event.step_tokens

    def restore(self, event: ev.Restored) -> None:
        self._begin_again()
        self.setup = event
        self.step_before = event.step

    def change(self, event: ev.Changed) -> None:
        if isinstance(last_step := event.last_step or event.values.get("train.steps"), int):
            self.last_step = last_step

    def add(self, steps: Sequence[ev.Step]) -> None:
        self.steps += steps
        if len(self.steps) > _WINDOW:
            self.step_before = self.steps[-_WINDOW - 1].step
            del self.steps[:-_WINDOW]

    def latest(self) -> LatestStep | None:
        """Gives the last step and its speed, or None if the run has made none."""
        if not (self.steps and self.setup):
            return self.earlier
        befores = [self.step_before, *(step.step for step in self.steps)]
        window = zip(befores, self.steps, strict=False)
        speeds = [self._speed(self.setup, before, step) for before, step in window]
        alike = [
            speed.step_seconds
            for speed, step in zip(speeds, self.steps, strict=True)
            if step.tokens == self.steps[-1].tokens
        ]
        usual = sum(alike) / len(alike)
        return LatestStep(self.steps[-1], speeds[-1], usual)

    def seconds_left(self, step: int) -> float | None:
        """Gives the training time from after `step` to the run's end, at the latest steps' pace.

        Steps of another batch are taken to last in proportion to their tokens.
        """
        latest = self.latest()
        if latest is None or self.last_step is None:
            return None
        if not (self.step_tokens and latest.speed.tokens):
            return max(self.last_step - step, 0) * latest.usual_seconds
        left, stop = 0, self.last_step + 1
        for first, tokens in reversed(self.step_tokens):
            left += tokens * max(stop - max(first, step + 1), 0)
            stop = min(stop, first)
        return left / (latest.speed.tokens / latest.speed.steps) * latest.usual_seconds

    def _speed(self, setup: ev.Restored, before: int, step: ev.Step) -> Speed:
        steps = max(step.step - before, 1)
        tokens = steps * (step.tokens or setup.tokens_per_step)
        flops, peak_flops = tokens * setup.flops_per_token, setup.peak_flops * self.ranks
        return Speed(steps, tokens, flops, step_seconds(step), peak_flops)

    def _begin_again(self) -> None:
        self.earlier = self.latest()
        self.steps = []
