"""Checks each recovery: the steps that are done again should give the same losses as before."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ...run.journal import events as ev
from .steps import StepRecord

# How many nats two losses may differ by where sums may be taken in another order.
# docs/benchmarks.md gives the reasons.
TOLERANCE = 0.002
# Rounding differences grow with every update, so later steps would say nothing of the recovery.
STEPS_WITH_TOLERANCE = 5


@dataclass(frozen=True)
class LossMismatch:
    """A step whose loss was different the second time."""

    step: int
    loss: float
    loss_again: float


@dataclass
class RecoveryCheck:
    """How the steps after one restore compared with the first time that they were made."""

    attempt: int
    step: int
    """The step after which the state was restored."""
    source: str
    steps_compared: int = 0
    tolerance: float | None = None
    largest_difference: float | None = None
    mismatch: LossMismatch | None = None
    """The first step that was beyond the tolerance."""


@dataclass(frozen=True)
class _Arithmetic:
    """What decides an attempt's losses, beside its state and its data."""

    numerics: tuple[Any, ...]
    """Where these differ, the losses may differ by any amount."""
    layout: str
    repeatable: bool


class RecoveredLosses:
    """Compares each step that a rollback undid with the same step when it is made again.

    The losses must be the same bits where the arithmetic is repeatable and the layout is unchanged,
    and within `TOLERANCE` otherwise.
    """

    def __init__(self) -> None:
        self.recoveries: list[RecoveryCheck] = []
        self.mismatches = 0
        """How many of the recoveries have a mismatch."""
        self.awaited: dict[int, StepRecord] = {}
        """Steps that were undone, and that the present attempt should repeat."""
        self._settings: dict[str, Any] = {}
        self._layout = ""
        self._arithmetic: dict[int, _Arithmetic] = {}
        self._edits: list[tuple[int, int]] = []
        """For each change, skip or rewind: the first step it alters, and the attempt before it."""
        self._attempt = 0
        self._restored_step = 0

    @property
    def verdict(self) -> Literal["passed", "failed"] | None:
        """Whether every check passed. None if no step has been compared."""
        if self.mismatches:
            return "failed"
        return "passed" if any(each.steps_compared for each in self.recoveries) else None

    def apply(self, event: ev.AnyEvent) -> None:
        """Notes what may rightly change a loss: the settings, the layout and edits to the run."""
        match event:
            case ev.Started():
                self._settings = event.settings
            case ev.Launched():
                self._attempt = event.attempt
                self._layout = event.layout
            case ev.Changed() | ev.Incident(action="skip_batch") if event.step is not None:
                self._edits.append((event.step, self._attempt))
            case ev.Rewound():
                self._edits.append((event.step + 1, self._attempt))

    def restore(
        self, event: ev.Restored, undone: Iterable[StepRecord], after_failure: bool
    ) -> None:
        """Begins the check of a recovery, which should repeat the `undone` steps.

        State that a script restored itself is not checked, since it may not mean to repeat its
        steps.
        """
        # Steps that a short-lived attempt did not reach still count, unless the state has moved on.
        candidates = self.awaited if event.step <= self._restored_step else {}
        candidates |= {step.step: step for step in undone}
        self.awaited = {}
        self._restored_step = event.step
        if event.source == "script":
            return
        now = self._arithmetic_of(event)
        self._arithmetic[event.attempt] = now
        if after_failure or candidates:
            self.recoveries.append(RecoveryCheck(event.attempt, event.step, event.source))
        self.awaited = {n: step for n, step in candidates.items() if self._is_comparable(step, now)}

    def compare(self, again: ev.Step) -> None:
        """Compares a step's loss with the one that it had before, if it is awaited."""
        first = self.awaited.pop(again.step, None)
        now = self._arithmetic.get(again.attempt)
        if first is None or now is None or first.loss is None or again.loss is None:
            return
        if again.grad_norm == 0:  # a model that learns nothing repeats its loss from any state
            return
        recovery = self.recoveries[-1]
        exact = now.repeatable and now == self._arithmetic[first.attempt] and not recovery.tolerance
        if not exact and again.step > recovery.step + STEPS_WITH_TOLERANCE:
            return
        difference = abs(again.loss - first.loss)
        recovery.steps_compared += 1
        recovery.tolerance = 0.0 if exact else TOLERANCE
        recovery.largest_difference = max(recovery.largest_difference or 0.0, difference)
        if difference > recovery.tolerance and not recovery.mismatch:
            recovery.mismatch = LossMismatch(again.step, first.loss, again.loss)
            self.mismatches += 1

    def _arithmetic_of(self, event: ev.Restored) -> _Arithmetic:
        train = {**self._settings.get("train", {}), "steps": None}
        numerics = event.device, event.kernels, train, self._settings.get("parallel")
        repeatable = event.device == "CPU" or bool(train.get("deterministic"))
        return _Arithmetic(numerics, self._layout, repeatable)

    def _is_comparable(self, first: StepRecord, now: _Arithmetic) -> bool:
        then = self._arithmetic.get(first.attempt)
        altered = any(first.step >= step and first.attempt <= last for step, last in self._edits)
        return then is not None and then.numerics == now.numerics and not altered
