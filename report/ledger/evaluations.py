"""The validation losses and the scores of the steps that a run has kept."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter, itemgetter

from .steps import StepHistory, StepRecord

Curves = dict[str, list[tuple[int, float]]]
"""For each name, its steps and values in the order of the steps."""
Conditions = dict[str, list[tuple[int, str]]]
"""For each name, how it was measured: at its first step, and at each step where that changed."""


@dataclass(frozen=True)
class _Measurement:
    step: int
    values: dict[str, float]
    conditions: Mapping[str, str]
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

    def add(
        self, step: int, values: dict[str, float], conditions: Mapping[str, str] | None = None
    ) -> None:
        """Records values. One that has the step and the name of an earlier one replaces it."""
        kept = self._steps.kept
        index = bisect_left(kept, step, key=attrgetter("step"))
        is_ours = index < len(kept) and kept[index].step - kept[index].span < step
        made_by = kept[index] if is_ours else None
        self._measured.append(_Measurement(step, values, conditions or {}, made_by))

    def discard_after(self, step: int) -> None:
        self._measured = [each for each in self._measured if each.step <= step]

    def curves(self) -> Curves:
        points: dict[str, dict[int, float]] = defaultdict(dict)
        for each in self._kept():
            for name, value in each.values.items():
                points[name][each.step] = value
        return {name: sorted(curve.items()) for name, curve in points.items()}

    def conditions(self) -> Conditions:
        points: dict[str, dict[int, str]] = defaultdict(dict)
        for each in self._kept():
            for name in each.values.keys() & each.conditions.keys():
                points[name][each.step] = each.conditions[name]
        return {
            name: [next(alike) for _, alike in groupby(sorted(points[name].items()), itemgetter(1))]
            for name in sorted(points)
        }

    def _kept(self) -> Iterator[_Measurement]:
        return (m for m in self._measured if m.made_by is None or m.made_by.status == "kept")
