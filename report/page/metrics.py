"""A chart for each metric that the run's callbacks or script recorded."""

from collections import defaultdict

from ..ledger import Ledger
from .axes import Axis, drawable
from .charts import Chart, Points, chart_of
from .marks import Marks

# Together these keep a run's metrics under 1 MB of the page.
_MOST_CHARTS = 128
_BUCKETS = 250


def metric_charts(ledger: Ledger) -> list[Chart]:
    """Gives each metric's finite values by kept step, in the order of their names."""
    first, last = ledger.fork.step if ledger.fork else 0, ledger.steps.head
    width = (last - first) // _BUCKETS + 1
    # Each bucket keeps its lowest and highest value, so that a spike of one step still shows.
    extremes: dict[str, dict[int, Points]] = defaultdict(dict)
    for step in ledger.kept_steps:
        if step.packed_metrics:
            for name, value in step.metrics.items():
                if value is not None:
                    point = value, step.step
                    pair = extremes[name].setdefault(step.step // width, [point, point])
                    pair[:] = min(pair[0], point), max(pair[1], point)
    charts: list[Chart] = []
    steps = Axis(first, max(last, first + 1))
    for name in sorted(extremes)[:_MOST_CHARTS]:
        line = sorted({(x, drawable(y)) for pair in extremes[name].values() for y, x in pair})
        title = f"Metric {name}"
        if len(charts) + 1 == _MOST_CHARTS < len(extremes):
            title += f" (--steps has {len(extremes) - _MOST_CHARTS} more)"
        charts.append(chart_of(title, steps, None, {"kept": [line]}, Marks({}, {}), {}))
    return charts
