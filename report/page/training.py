"""The charts by step besides the loss: validation, scores, gradient norm and learning rate."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from operator import attrgetter, countOf, itemgetter

from ..ledger import Ledger
from ..ledger.steps import StepRecord
from ..summary.schema import Report
from .axes import Axis, drawable
from .charts import Chart, Points, chart_of
from .marks import Marks

_BUCKETS = 300
# There are this many colours, and more sets than that go on to another chart.
_LINES_PER_CHART = 6
_MOST_CHARTS = 48
_MOST_DOTS = 30


def training_charts(ledger: Ledger, report: Report) -> list[Chart]:
    """Gives those of the charts that the run has data for. They show only what was kept."""
    first = ledger.fork.step if ledger.fork else 0
    steps = Axis(first, max(ledger.steps.head, first + 1))
    labelled = ((_label(name, report), line) for name, line in report["validation"].items())
    sets = batched(labelled, _LINES_PER_CHART)
    charts = [_lines("Validation loss", steps, dict(some)) for some in sets][:_MOST_CHARTS]
    kept = ledger.kept_steps
    scores = list(report["scores"].items())[:_MOST_CHARTS]
    curves = {
        "Gradient norm": _step_series(kept, attrgetter("grad_norm")),
        "Learning rate": _step_series(kept, attrgetter("lr")),
        **{f"Score {name}": _series("kept", line, len(line)) for name, line in scores},
    }
    return charts + [
        chart_of(title, steps, None, series, Marks({}, {}), {})
        for title, series in curves.items()
        if series
    ]


def _step_series(
    steps: Sequence[StepRecord], figure: Callable[[StepRecord], float | None]
) -> dict[str, list[Points]]:
    """Gives the line of one figure. It lists no point for each step, since there are millions."""
    count = len(steps) - countOf(map(figure, steps), None)
    line = ((step.step, value) for step in steps if (value := figure(step)) is not None)
    return _series("kept", line, count)


def compare_evaluations(reports: Mapping[str, Report]) -> list[Chart]:
    """Gives a chart for each validation set and each score, with a line for each run."""
    by_title: dict[str, dict[str, list[tuple[int, float]]]] = {}
    kinds = [("Validation loss on", run, each["validation"]) for run, each in reports.items()]
    kinds += [("Score", run, each["scores"]) for run, each in reports.items()]
    for kind, run, curves in kinds:
        for name, curve in curves.items():
            # A run that lacks the curve keeps its place, so that it has one colour on all charts.
            note = _unlike(name, reports) if kind != "Score" else ""
            by_title.setdefault(f"{kind} {name}{note}", {other: [] for other in reports})[run] = (
                curve
            )
    steps = Axis(0, max(report["steps"] or 1 for report in reports.values()))
    return [_lines(title, steps, runs) for title, runs in list(by_title.items())[:_MOST_CHARTS]]


def _label(name: str, report: Report) -> str:
    changes = ", ".join(
        f"{step:,}" for step, _ in report["validation_conditions"].get(name, [])[1:]
    )
    return f"{name} (other text or length from step {changes})" if changes else name


def _unlike(name: str, reports: Mapping[str, Report]) -> str:
    lists = (each["validation_conditions"].get(name, []) for each in reports.values())
    ways = {text for conditions in lists for _, text in conditions}
    return " (not all on the same text and length)" if len(ways) > 1 else ""


def _lines(title: str, steps: Axis, lines: Mapping[str, list[tuple[int, float]]]) -> Chart:
    styles = {f"run{n % _LINES_PER_CHART} n{n}": name for n, name in enumerate(lines)}
    legend = {style: name for style, name in styles.items() if lines[name]}
    series: dict[str, list[Points]] = {}
    for style, name in legend.items():
        series |= _series(style, lines[name], len(lines[name]))
    return chart_of(title, steps, None, series, Marks({}, {}), legend)


def _series(style: str, line: Iterable[tuple[int, float]], count: int) -> dict[str, list[Points]]:
    """Gives a line, and a dot at each point of a short one, which might otherwise not show."""
    if not count:
        return {}
    points = _thinned(line, count)
    dots = {f"dots {style}": [[point] for point in points]} if count <= _MOST_DOTS else {}
    return {style: [points], **dots}


def _thinned(line: Iterable[tuple[int, float]], count: int) -> Points:
    """Keeps the ends, and each bucket's lowest and highest value, so that a spike still shows."""
    chosen: set[tuple[int, float]] = set()
    for bucket in batched(line, count // _BUCKETS + 1):
        chosen = chosen or {bucket[0]}
        chosen |= {pick(bucket, key=itemgetter(1)) for pick in (min, max)}
    return [(step, drawable(value)) for step, value in sorted({*chosen, bucket[-1]})]
