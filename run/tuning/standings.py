"""Judges the trials: which candidates compute the same, and which is faster beyond doubt.

A candidate replaces the present settings if its slowest start beats their fastest by more than 1%,
and by more than the larger spread between starts. One that leads in every round by less than that
gets further rounds, and must win all seven.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple

from .record import Changes, Outcome, TimedStep, Trial

STARTS = 3
"""How often the finalists are started. One start's steps all share that start's luck."""
MOST_STARTS = 7
"""Luck seldom wins this many turns in a row."""
LEAST_GAIN = 0.01
# Rounding grows with each update, so later steps are only required to be finite.
COMPARED_STEPS = 4


class Tolerance(NamedTuple):
    """The relative differences that the order of summation can explain."""

    loss: float
    grad_norm: float
    """This is the sharper test, since a new model's loss hardly depends on its gradients."""


TOLERANCES = {
    "fp32": Tolerance(1e-4, 1e-3),
    "bf16": Tolerance(5e-3, 3e-2),
    "fp8": Tolerance(2e-2, 1e-1),
}


@dataclass(frozen=True)
class Standing:
    """One candidate, over all its trials."""

    changes: Changes
    outcome: Outcome | Literal["loss_differs"]
    """Only a candidate that is `timed` can be chosen."""
    problem: str
    timed: list[Trial]
    logs: str

    @property
    def seconds(self) -> float:
        return median(self.start_seconds)

    @property
    def start_seconds(self) -> list[float]:
        return [trial.seconds for trial in self.timed]

    @property
    def spread(self) -> float:
        return max(self.start_seconds) - min(self.start_seconds)

    def leads(self, other: "Standing") -> bool:
        """Whether it was ahead in every turn. A drift in the machine's speed cannot hide that."""
        turns = zip(self.start_seconds, other.start_seconds, strict=False)
        return all(ours < (1 - LEAST_GAIN) * theirs for ours, theirs in turns)

    def beats(self, other: "Standing") -> bool:
        """Whether even its slowest start is well ahead, or else it has led in the most turns."""
        turns = min(len(self.timed), len(other.timed))
        gap = min(other.start_seconds) - max(self.start_seconds)
        is_clear = gap > max(LEAST_GAIN * other.seconds, self.spread, other.spread)
        return (turns >= STARTS and is_clear) or (turns >= MOST_STARTS and self.leads(other))


def standings(trials: Sequence[Trial], precision: str) -> list[Standing]:
    """Gives each candidate's standing: the fastest first, and last those that cannot be chosen."""
    tolerance = TOLERANCES[precision]
    reference = _reference(trials, tolerance)
    groups: dict[frozenset[object], list[Trial]] = {}
    for trial in trials:
        groups.setdefault(frozenset(trial.changes.items()), []).append(trial)
    found = [_standing(group, reference, tolerance) for group in groups.values()]
    return sorted(found, key=lambda one: one.seconds if one.outcome == "timed" else math.inf)


def choose(found: Sequence[Standing]) -> Standing | None:
    """Gives the fastest candidate that beats the present settings, or else those."""
    usable = [one for one in found if one.outcome == "timed"]
    present = next((one for one in usable if not one.changes), None)
    if present is None:
        return max(usable, key=lambda one: min(len(one.timed), STARTS), default=None)
    return next((one for one in usable if one.beats(present)), present)


def _standing(own: list[Trial], reference: Trial | None, tolerance: Tolerance) -> Standing:
    changes, timed = own[0].changes, [trial for trial in own if trial.outcome == "timed"]
    for trial in timed:
        if problem := _difference(trial, reference or trial, tolerance):
            return Standing(changes, "loss_differs", problem, timed, trial.logs)
    failed = [trial for trial in own if trial.outcome != "timed"]
    # One failure rules out a change. But a node's bad moment must not unseat the present settings.
    if failed and (changes or not timed):
        return Standing(changes, failed[-1].outcome, failed[-1].problem, timed, failed[-1].logs)
    return Standing(changes, "timed", "", timed, timed[-1].logs)


def _reference(trials: Sequence[Trial], tolerance: Tolerance) -> Trial | None:
    """Gives the present settings' first trial, or else the one that most others agree with."""
    sound = [t for t in trials if t.outcome == "timed" and not _difference(t, t, tolerance)]
    present = [trial for trial in sound if not trial.changes]

    def agreeing(trial: Trial) -> int:
        alike = (other for other in sound if not _difference(other, trial, tolerance))
        return len({frozenset(other.changes.items()) for other in alike})

    return present[0] if present else max(sound, key=agreeing, default=None)


def _difference(trial: Trial, reference: Trial, tolerance: Tolerance) -> str | None:
    for number, (ours, theirs) in enumerate(zip(trial.steps, reference.steps, strict=True), 1):
        pairs = zip(("loss", "gradient norm"), _values(ours), _values(theirs), strict=True)
        for (name, value, expected), allowed in zip(pairs, tolerance, strict=True):
            if not math.isfinite(value):
                return f"the {name} of step {number} is not finite"
            if number <= COMPARED_STEPS and abs(value - expected) > allowed * abs(expected):
                return f"the {name} of step {number} is {value:.6g}, and should be {expected:.6g}"
    return None


def _values(step: TimedStep) -> list[float]:
    return [math.nan if value is None else value for value in (step.loss, step.grad_norm)]
