"""Puts together what the ranks say of each measured step, and journals a summary now and then.

The first comes after 5 s of training, and the others at doubling intervals of up to five minutes.
"""

from collections import deque
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ..journal import events as ev
from ..link.messages import StepParts
from ..model.layout import Layout
from .summary import MeasuredStep, summarize

# Each summary spans twice the training time of the one before, from the first to the longest.
_FIRST_SECONDS = 5.0
_LONGEST_SECONDS = 300.0
_RECENT_STEPS = 32


class BreakdownCollector:
    """Takes one attempt's `StepParts`. Call `flush` when the attempt has ended.

    `layout` is first called once a rank has made a step, when the attempt's settings are the run's.
    """

    def __init__(
        self, attempt: int, layout: Callable[[], Layout], write: Callable[[ev.Breakdown], object]
    ) -> None:
        self.recent: deque[MeasuredStep] = deque(maxlen=_RECENT_STEPS)
        """The last steps that every rank has reported, oldest first."""
        self._attempt = attempt
        self._find_layout = layout
        self._write = write
        self._incomplete: dict[int, dict[int, StepParts]] = {}
        self._unwritten: list[MeasuredStep] = []
        self._ignored_through = 0
        self._span_seconds = _FIRST_SECONDS

    @cached_property
    def layout(self) -> Layout:
        return self._find_layout()

    def hear(self, rank: int, told: StepParts) -> None:
        if told.step <= self._ignored_through:
            return
        heard = self._incomplete.setdefault(told.step, {})
        heard[rank] = told
        if len(heard) < self.layout.ranks:
            return
        self.ignore_through(told.step)
        rows = [heard[each] for each in range(len(heard))]
        seconds = sum(row.seconds for row in rows) / len(rows)
        parts = np.array([row.parts for row in rows], np.float32)
        self._add(MeasuredStep(told.step, seconds, parts, told.tokens))

    def ignore_through(self, step: int) -> None:
        """Leaves out the steps up to this one that are not complete, as after a suspension."""
        self._ignored_through = max(self._ignored_through, step)
        self._incomplete = {n: heard for n, heard in self._incomplete.items() if n > step}

    def flush(self) -> None:
        """Journals the steps that no summary has covered yet."""
        if self._unwritten:
            self._write(summarize(self._attempt, self.layout, self._unwritten))
            self._unwritten = []

    def _add(self, step: MeasuredStep) -> None:
        if self._unwritten and self._unwritten[-1].tokens != step.tokens:
            self.flush()
        self.recent.append(step)
        self._unwritten.append(step)
        first = self._unwritten[0]
        spanned = (step.step - first.step + 1) * min(first.seconds, step.seconds)
        if spanned >= self._span_seconds:
            self._span_seconds = min(2 * self._span_seconds, _LONGEST_SECONDS)
            self.flush()
