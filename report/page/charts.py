"""Loss and MFU as SVG paths of a bounded size, however many steps there were."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from ..ledger import Ledger
from ..ledger.interruptions import Interruption
from ..ledger.steps import StepRecord, StepStatus, speed_of
from . import marks
from .axes import Axis
from .marks import Marks

_BUCKETS = 600
_MOST_PIECES = 3000
_LEGEND = {"kept": "kept", "undone": "rolled back", "discarded": "discarded"}

Points = list[tuple[float, float]]
Measure = Callable[[StepRecord], float]

_loss: Measure = attrgetter("loss")
_number: Measure = attrgetter("step")
_time: Measure = attrgetter("at")


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    paths: dict[str, str]
    """By CSS class, as is the legend."""
    marks: Marks
    legend: dict[str, str]


def run_charts(ledger: Ledger, incidents: Mapping[int, Interruption]) -> list[Chart]:
    wall = Axis.of_time(ledger.wall_seconds)
    # The gaps leave room for a label. The chart by step is twice as wide as the others.
    times = marks.place(marks.by_time(ledger, incidents), wall, gap=8)
    charts = []
    if made := [step for step in ledger.steps.made if step.loss is not None]:
        pieces: dict[StepStatus, list[list[StepRecord]]] = {
            "kept": [],
            "recomputed": [],
            "discarded": [],
        }
        for (_, status), steps in groupby(made, attrgetter("attempt", "status")):
            pieces[status].append(_extremes(list(steps), _stride(made)))
        kept = pieces["kept"]
        joined = [[step for steps in kept for step in steps]]
        lost = {
            "discarded": pieces["discarded"][-_MOST_PIECES:],
            "undone": pieces["recomputed"][-_MOST_PIECES:],
        }
        lost = {style: lines for style, lines in lost.items() if lines}
        legend = {style: _LEGEND[style] for style in ["kept", *lost] if lost}
        first = ledger.origin.step if ledger.origin else 0
        last = max(steps[-1].step for lines in pieces.values() for steps in lines)
        axis = Axis(first, max(last, first + 1))
        numbers = marks.place(marks.by_step(ledger, incidents), axis, gap=4)
        for title, x, measure, lines, placed in [
            ("Loss by step", axis, _number, joined, numbers),
            ("Loss by wall time", wall, _time, kept if len(kept) < _MOST_PIECES else joined, times),
        ]:
            # What was lost is drawn first, since a replay runs along the same line.
            series = {
                name: _points(each, measure) for name, each in (lost | {"kept": lines}).items()
            }
            charts.append(_chart(title, x, None, series, placed, legend))
    attempts = groupby(ledger.kept_steps, attrgetter("attempt"))
    rates = [_mfu(list(steps), _stride(ledger.kept_steps)) for _, steps in attempts]
    if top := max((mfu for line in rates for _, mfu in line), default=0):
        share = Axis(0, 1.1 * top, 0.01, "%")
        charts.append(_chart("MFU by wall time", wall, share, {"kept": rates}, times, {}))
    return charts


def compare_losses(ledgers: Mapping[str, Ledger]) -> Chart | None:
    series, legend = {}, {}
    for index, (name, ledger) in enumerate(ledgers.items()):
        if steps := [step for step in ledger.kept_steps if step.loss is not None]:
            style = f"run{index % 6} n{index}"
            series[style] = _points([_extremes(steps, _stride(steps))], _number)
            legend[style] = name
    last = max(ledger.steps.head for ledger in ledgers.values())
    if not series:
        return None
    return _chart("Loss by step", Axis(0, last or 1), None, series, Marks({}, {}), legend)


def _stride(steps: Sequence[StepRecord]) -> int:
    return len(steps) // _BUCKETS + 1


def _extremes(steps: Sequence[StepRecord], stride: int) -> list[StepRecord]:
    """Each bucket's lowest and highest loss, so that a spike of one step still shows."""
    chosen = [steps[0]]
    for start in range(0, len(steps), stride):
        bucket = steps[start : start + stride]
        for step in sorted([min(bucket, key=_loss), max(bucket, key=_loss)], key=_number):
            chosen += [step] * (step is not chosen[-1])
    return chosen + [steps[-1]] * (steps[-1] is not chosen[-1])


def _points(lines: Iterable[Sequence[StepRecord]], x: Measure) -> list[Points]:
    return [[(x(step), _loss(step)) for step in line] for line in lines]


def _mfu(steps: Sequence[StepRecord], stride: int) -> Points:
    """Each bucket's, as a whole."""
    points = []
    for start in range(0, len(steps), stride):
        bucket = steps[start : start + stride]
        if (speed := speed_of(bucket)) and speed.mfu:
            if bucket[0].span > 1:
                points.append((bucket[0].at - bucket[0].seconds, speed.mfu))
            points.append((bucket[-1].at, speed.mfu))
    return points


def _chart(
    title: str,
    x: Axis,
    y: Axis | None,
    series: Mapping[str, list[Points]],
    placed: Marks,
    legend: dict[str, str],
) -> Chart:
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
