"""What the run, and each node, was doing at each moment."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from ...run.text import natural_order
from ..ledger import Ledger
from ..ledger.interruptions import Interruption
from ..ledger.time_account import Period
from .axes import Axis

_SHOWN_NODES = 24
_MOST_PERIODS = 6000


@dataclass(frozen=True)
class Lane:
    name: str
    covers: dict[str, str]
    """Paths that hide the run's own strip wherever this node was not active, by CSS class."""
    marks: dict[int, float]
    """Incidents' numbers and places."""


@dataclass(frozen=True)
class Timeline:
    axis: Axis
    strip: dict[str, str]
    """Paths by category, over a productive ground."""
    rows: list[Lane]
    other_nodes: int


def timeline(ledger: Ledger, incidents: Mapping[int, Interruption]) -> Timeline:
    axis, now = Axis.of_time(ledger.wall_seconds), ledger.wall_seconds
    spans = defaultdict(list)
    for period in sorted(_periods(ledger), key=lambda p: p.start - p.end)[:_MOST_PERIODS]:
        spans[period.category].append((period.start, period.end))
    marks: dict[str | None, dict[int, float]] = defaultdict(dict)
    for number, each in incidents.items():
        for node in [*each.incident.nodes, each.incident.suspect, None]:
            marks[node][number] = axis.place(each.at)

    nodes = list(ledger.nodes.active_seconds(now))
    excluded = Counter(
        node
        for job in ledger.nodes.jobs
        for node, changes in job.changes.items()
        if changes and changes[-1][1] == "excluded"
    )
    nodes.sort(key=lambda node: (-len(marks.get(node, ())), -excluded[node], natural_order(node)))
    rows = [Lane("the run", {}, marks[None])]
    for node in sorted(nodes[:_SHOWN_NODES], key=natural_order):
        covers, held_until = defaultdict(list), 0.0
        for job in ledger.nodes.jobs:
            for role, start, end in job.spells(node, now):
                covers["absent"].append((held_until, start))
                covers[role].append((start, end))
                held_until = end
        covers["absent"].append((held_until, now))
        covers.pop("active", None)
        rows.append(Lane(node, {role: _path(axis, covers[role]) for role in covers}, marks[node]))
    strip: dict[str, str] = {category: _path(axis, spans[category]) for category in spans}
    return Timeline(axis, strip, rows, max(len(nodes) - _SHOWN_NODES, 0))


def _periods(ledger: Ledger) -> list[Period]:
    undone = (step for step in ledger.steps.made if step.status != "kept")
    periods = list(ledger.time.periods)
    for (_, status), group in groupby(undone, attrgetter("attempt", "status")):
        steps = list(group)
        periods.append(Period(steps[0].at - steps[0].productive, steps[-1].at, status))
    return periods


def _path(axis: Axis, spans: Iterable[tuple[float, float]]) -> str:
    places = ((axis.place(start), axis.place(end)) for start, end in spans)
    return "".join(f"M{start:g} 0H{end:g}V1H{start:g}z" for start, end in places if end > start)
