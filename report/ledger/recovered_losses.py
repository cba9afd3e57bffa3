"""Judges each recovery by the steps that it did again: they should give the losses they gave."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ...run.journal import events as ev
from .steps import StepRecord

# In nats, where sums may be taken in another order. docs/benchmarks.md gives the reasons.
TOLERANCE = 0.002
# Rounding differences grow with every update, so later steps would say nothing of the recovery.
STEPS_WITH_TOLERANCE = 5


@dataclass(frozen=True)
class LossMismatch:
    step: int
    loss: float
    loss_again: float


@dataclass
class RecoveryCheck:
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
    def __init__(self) -> None:
        self.recoveries: list[RecoveryCheck] = []
        self.mismatches = 0
        """How many of the recoveries have one."""
        self.awaited: dict[int, StepRecord] = {}
        """Steps that were undone, and that the present attempt should repeat."""
        self._settings: dict[str, Any] = {}
        self._layout = ""
        self._arithmetic: dict[int, _Arithmetic] = {}
        self._edits: list[tuple[int, int]] = []
        """Each with the first step that it alters, and the last attempt that came before it."""
        self._attempt = self._restored_step = 0

    @property
    def verdict(self) -> Literal["passed", "failed"] | None:
        if self.mismatches:
            return "failed"
        return "passed" if any(each.steps_compared for each in self.recoveries) else None

    def apply(self, event: ev.AnyEvent) -> None:
        match event:
            case ev.Started():
                self._settings = event.settings
            case ev.Launched():
                self._attempt, self._layout = event.attempt, event.layout
            case ev.Changed() | ev.Incident(action="skip_batch") if event.step is not None:
                self._edits.append((event.step, self._attempt))
            case ev.Rewound():
                self._edits.append((event.step + 1, self._attempt))

    def restore(
        self, event: ev.Restored, undone: Iterable[StepRecord], after_failure: bool
    ) -> None:
        """A script is not judged: nothing says that it means to repeat its steps."""
        # Steps that a short-lived attempt did not reach still count, unless the state has moved on.
        candidates = self.awaited if event.step <= self._restored_step else {}
        candidates |= {step.step: step for step in undone}
        self.awaited, self._restored_step = {}, event.step
        if event.source == "script":
            return
        self._arithmetic[event.attempt] = now = self._arithmetic_of(event)
        if after_failure or candidates:
            self.recoveries.append(RecoveryCheck(event.attempt, event.step, event.source))
        self.awaited = {n: step for n, step in candidates.items() if self._is_comparable(step, now)}

    def compare(self, again: ev.Step) -> None:
        first, now = self.awaited.pop(again.step, None), self._arithmetic.get(again.attempt)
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
