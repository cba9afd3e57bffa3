"""The charts by step besides the loss: validation, scores, gradient norm and learning rate."""

from collections.abc import Mapping
from itertools import batched
from operator import itemgetter

from ..ledger import Ledger
from ..summary.schema import Report
from .axes import Axis
from .charts import Chart, Points, chart_of
from .marks import Marks

_BUCKETS = 300
# There are this many colours, and more sets than that go on to another chart.
_LINES_PER_CHART = 6
_MOST_CHARTS = 48


def training_charts(ledger: Ledger, report: Report) -> list[Chart]:
    """Gives those of the charts that the run has data for. They show only what was kept."""
    first = ledger.fork.step if ledger.fork else 0
    steps = Axis(first, max(ledger.steps.head, first + 1))
    sets = batched(report["validation"].items(), _LINES_PER_CHART)
    charts = [_lines("Validation loss", steps, dict(some)) for some in sets][:_MOST_CHARTS]
    kept = ledger.kept_steps
    curves = {
        "Gradient norm": [(s.step, s.grad_norm) for s in kept if s.grad_norm is not None],
        "Learning rate": [(s.step, s.lr) for s in kept if s.lr is not None],
        **{f"Score {name}": line for name, line in list(report["scores"].items())[:_MOST_CHARTS]},
    }
    return charts + [
        chart_of(title, steps, None, {"kept": [_thinned(line)]}, Marks({}, {}), {})
        for title, line in curves.items()
        if line
    ]


def compare_evaluations(reports: Mapping[str, Report]) -> list[Chart]:
    """Gives a chart for each validation set and each score, with a line for each run."""
    by_title: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for run, report in reports.items():
        curves = {f"Validation loss on {name}": c for name, c in report["validation"].items()}
        curves |= {f"Score {name}": curve for name, curve in report["scores"].items()}
        for title, curve in curves.items():
            # A run that lacks the curve keeps its place, so that it has one colour on all charts.
            by_title.setdefault(title, {name: [] for name in reports})[run] = curve
    steps = Axis(0, max(report["steps"] or 1 for report in reports.values()))
    return [_lines(title, steps, runs) for title, runs in list(by_title.items())[:_MOST_CHARTS]]


def _lines(title: str, steps: Axis, lines: Mapping[str, list[tuple[int, float]]]) -> Chart:
    styles = {f"run{n % _LINES_PER_CHART} n{n}": name for n, name in enumerate(lines)}
    legend = {style: name for style, name in styles.items() if lines[name]}
    series = {style: [_thinned(lines[name])] for style, name in legend.items()}
    return chart_of(title, steps, None, series, Marks({}, {}), legend)


def _thinned(line: list[tuple[int, float]]) -> Points:
    """Keeps the ends, and each bucket's lowest and highest value, so that a spike still shows."""
    buckets = batched(line, len(line) // _BUCKETS + 1)
    extremes = (pick(bucket, key=itemgetter(1)) for bucket in buckets for pick in (min, max))
    return sorted({line[0], *extremes, line[-1]})
