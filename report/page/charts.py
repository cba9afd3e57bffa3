"""Draws the loss and the MFU as SVG paths of a bounded size, however many steps there were."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import get_args

from ..ledger import Ledger
from ..ledger.interruptions import Interruption
from ..ledger.steps import StepRecord, StepStatus, speed_of
from . import marks
from .axes import Axis
from .marks import Marks

_BUCKETS = 600
_MOST_PIECES = 3000
# The percent of a chart that a label needs. The chart by step is twice as wide as the others.
_FULL_WIDTH_LABEL = 4
_HALF_WIDTH_LABEL = 8
_LEGEND = {"kept": "kept", "undone": "rolled back", "discarded": "discarded"}

Points = list[tuple[float, float]]
Measure = Callable[[StepRecord], float]

_loss: Measure = attrgetter("loss")
_number: Measure = attrgetter("step")
_time: Measure = attrgetter("at")


@dataclass(frozen=True)
class Chart:
    """One plot, ready for the template."""

    title: str
    x: Axis
    y: Axis
    paths: dict[str, str]
    """SVG paths by CSS class. The legend has the same keys."""
    marks: Marks
    legend: dict[str, str]


def run_charts(ledger: Ledger, incidents: Mapping[int, Interruption]) -> list[Chart]:
    """Gives the charts of one run that it has data for, with these incidents marked by number."""
    wall = Axis.of_time(ledger.wall_seconds)
    time_marks = marks.place(marks.by_time(ledger, incidents), wall, _HALF_WIDTH_LABEL)
    charts = _loss_charts(ledger, incidents, wall, time_marks)
    attempts = groupby(ledger.kept_steps, attrgetter("attempt"))
    rates = [_mfu(list(steps), _stride(ledger.kept_steps)) for _, steps in attempts]
    if top := max((mfu for line in rates for _, mfu in line), default=0):
        share = Axis(0, 1.1 * top, 0.01, "%")
        charts.append(chart_of("MFU by wall time", wall, share, {"kept": rates}, time_marks, {}))
    return charts


def _loss_charts(
    ledger: Ledger, incidents: Mapping[int, Interruption], wall: Axis, time_marks: Marks
) -> list[Chart]:
    """Gives the loss by step and by wall time, with the steps that were lost in other colours."""
    made = [step for step in ledger.steps.made if step.loss is not None]
    if not made:
        return []
    pieces: dict[StepStatus, list[list[StepRecord]]] = {
        status: [] for status in get_args(StepStatus)
    }
    for (_, status), steps in groupby(made, attrgetter("attempt", "status")):
        pieces[status].append(_extremes(list(steps), _stride(made)))
    lost = {"discarded": pieces["discarded"], "undone": pieces["recomputed"]}
    lost = {style: lines[-_MOST_PIECES:] for style, lines in lost.items() if lines}
    legend = {style: _LEGEND[style] for style in ["kept", *lost]} if lost else {}

    def series(kept: list[list[StepRecord]], x: Measure) -> dict[str, list[Points]]:
        # What was lost is drawn first, since a replay runs along the same line.
        return {style: _points(lines, x) for style, lines in (lost | {"kept": kept}).items()}

    first = ledger.fork.step if ledger.fork else 0
    last = max(steps[-1].step for lines in pieces.values() for steps in lines)
    numbers = Axis(first, max(last, first + 1))
    step_marks = marks.place(marks.by_step(ledger, incidents), numbers, _FULL_WIDTH_LABEL)
    one_line = [[step for steps in pieces["kept"] for step in steps]]
    by_attempt = pieces["kept"] if len(pieces["kept"]) < _MOST_PIECES else one_line
    return [
        chart_of("Loss by step", numbers, None, series(one_line, _number), step_marks, legend),
        chart_of("Loss by wall time", wall, None, series(by_attempt, _time), time_marks, legend),
    ]


def compare_losses(ledgers: Mapping[str, Ledger]) -> Chart | None:
    """Gives one chart with each run's loss by step, or None if none has a loss."""
    series, legend = {}, {}
    for index, (name, ledger) in enumerate(ledgers.items()):
        if steps := [step for step in ledger.kept_steps if step.loss is not None]:
            style = f"run{index % 6} n{index}"
            series[style] = _points([_extremes(steps, _stride(steps))], _number)
            legend[style] = name
    last = max(ledger.steps.head for ledger in ledgers.values())
    if not series:
        return None
    return chart_of("Loss by step", Axis(0, last or 1), None, series, Marks({}, {}), legend)


def _stride(steps: Sequence[StepRecord]) -> int:
    """Gives how many steps go into each bucket."""
    return len(steps) // _BUCKETS + 1


def _extremes(steps: Sequence[StepRecord], stride: int) -> list[StepRecord]:
    """Picks each bucket's lowest and highest loss, so that a spike of one step still shows."""
    chosen = [steps[0]]
    for start in range(0, len(steps), stride):
        bucket = steps[start : start + stride]
        for step in sorted([min(bucket, key=_loss), max(bucket, key=_loss)], key=_number):
            if step is not chosen[-1]:
                chosen.append(step)
    if steps[-1] is not chosen[-1]:
        chosen.append(steps[-1])
    return chosen


def _points(lines: Iterable[Sequence[StepRecord]], x: Measure) -> list[Points]:
    return [[(x(step), _loss(step)) for step in line] for line in lines]


def _mfu(steps: Sequence[StepRecord], stride: int) -> Points:
    """Gives a point for each bucket, with the MFU of its steps together."""
    points = []
    for start in range(0, len(steps), stride):
        bucket = steps[start : start + stride]
        if (speed := speed_of(bucket)) and speed.mfu:
            if bucket[0].span > 1:
                points.append((bucket[0].at - bucket[0].seconds, speed.mfu))
            points.append((bucket[-1].at, speed.mfu))
    return points


def chart_of(
    title: str,
    x: Axis,
    y: Axis | None,
    series: Mapping[str, list[Points]],
    placed: Marks,
    legend: dict[str, str],
) -> Chart:
    """Scales the series to the axes. With no `y`, that axis is fitted to the values."""
    values = [value for lines in series.values() for line in lines for _, value in line]
    y = y or Axis.around(min(values), max(values))
    paths = {
        # The closing h0 draws a line of one point as a dot.
        style: "".join(
            "M" + " ".join(f"{x.place(a):.2f},{100 - y.place(b):.2f}" for a, b in line) + "h0"
            for line in lines
            if line
        )
        for style, lines in series.items()
    }
    return Chart(title, x, y, paths, placed, legend)
