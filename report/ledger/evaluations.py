"""The validation losses and the scores of the steps that a run has kept."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

from .steps import StepHistory, StepRecord

Curves = dict[str, list[tuple[int, float]]]
"""For each name, its steps and values in the order of the steps."""


@dataclass(frozen=True)
class _Measurement:
    step: int
    values: dict[str, float]
    made_by: StepRecord | None
    """None for a step that this run did not make, such as the one that it was forked at."""


class Evaluations:
    """Named values that were measured on the weights after a step.

    Each counts for as long as that step is kept. So a rollback or a rewind takes it away, and it
    is never shown for other weights that later reach the same step.
    """

    def __init__(self, steps: StepHistory) -> None:
        self._steps = steps
        self._measured: list[_Measurement] = []

    def add(self, step: int, values: dict[str, float]) -> None:
        """Records values. One that has the step and the name of an earlier one replaces it."""
        kept = self._steps.kept
        index = bisect_left(kept, step, key=attrgetter("step"))
        is_ours = index < len(kept) and kept[index].step - kept[index].span < step
        self._measured.append(_Measurement(step, values, kept[index] if is_ours else None))

    def discard_after(self, step: int) -> None:
        self._measured = [each for each in self._measured if each.step <= step]

    def curves(self) -> Curves:
        points: dict[str, dict[int, float]] = defaultdict(dict)
        for each in self._measured:
            if each.made_by is None or each.made_by.status == "kept":
                for name, value in each.values.items():
                    points[name][each.step] = value
        return {name: sorted(curve.items()) for name, curve in points.items()}
