"""Draws what the run, and each node, was doing at each moment."""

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
    """One line of the timeline: the whole run's, or a node's."""

    name: str
    covers: dict[str, str]
    """Paths that hide the run's own strip wherever this node was not active, by CSS class."""
    marks: dict[int, float]
    """The place of each of its incidents, by number."""


@dataclass(frozen=True)
class TimelineChart:
    """The run's time by category, and a lane for each node that is shown."""

    axis: Axis
    strip: dict[str, str]
    """Paths by category. They are drawn over a background that means productive time."""
    lanes: list[Lane]
    other_nodes: int


def timeline(ledger: Ledger, incidents: Mapping[int, Interruption]) -> TimelineChart:
    """Gives the timeline, with lanes for the nodes with most incidents, then changes of role."""
    axis, now = Axis.of_time(ledger.wall_seconds), ledger.wall_seconds
    spans = defaultdict(list)
    for period in sorted(_periods(ledger), key=lambda p: p.start - p.end)[:_MOST_PERIODS]:
        spans[period.category].append((period.start, period.end))
    marks: dict[str | None, dict[int, float]] = defaultdict(dict)
    for number, each in incidents.items():
        for node in [*each.incident.nodes, each.incident.suspect, None]:
            marks[node][number] = axis.place(each.at)

    nodes = list(ledger.nodes.active_seconds(now))
    changed = Counter(
        node for job in ledger.nodes.jobs for node, changes in job.changes.items() for _ in changes
    )
    nodes.sort(key=lambda node: (-len(marks.get(node, ())), -changed[node], natural_order(node)))
    lanes = [Lane("the run", {}, marks[None])]
    for node in sorted(nodes[:_SHOWN_NODES], key=natural_order):
        lanes.append(Lane(node, _covers(ledger, node, axis), marks[node]))
    strip: dict[str, str] = {category: _path(axis, spans[category]) for category in spans}
    return TimelineChart(axis, strip, lanes, max(len(nodes) - _SHOWN_NODES, 0))


def _covers(ledger: Ledger, node: str, axis: Axis) -> dict[str, str]:
    """Gives the paths for when a node was a spare, was excluded, or was not held."""
    spans = defaultdict(list)
    held_until = 0.0
    for job in ledger.nodes.jobs:
        for role, start, end in job.role_periods(node, ledger.wall_seconds):
            spans["absent"].append((held_until, start))
            spans[role].append((start, end))
            held_until = end
    spans["absent"].append((held_until, ledger.wall_seconds))
    return {role: _path(axis, spans[role]) for role in spans if role != "active"}


def _periods(ledger: Ledger) -> list[Period]:
    """Gives the periods that were not productive, those of undone steps included."""
    undone = (step for step in ledger.steps.made if step.status != "kept")
    periods = list(ledger.time.periods)
    for (_, status), group in groupby(undone, attrgetter("attempt", "status")):
        steps = list(group)
        periods.append(Period(steps[0].at - steps[0].productive, steps[-1].at, status))
    return periods


def _path(axis: Axis, spans: Iterable[tuple[float, float]]) -> str:
    places = ((axis.place(start), axis.place(end)) for start, end in spans)
    return "".join(f"M{start:g} 0H{end:g}V1H{start:g}z" for start, end in places if end > start)
