"""The vertical lines on a chart, and the names that tie them to the lists below it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from ...run.journal import events as ev
from ..ledger import Ledger
from ..ledger.interruptions import Interruption
from ..ledger.interventions import Intervention
from .axes import Axis

_STYLES = {ev.Forked: "fork", ev.Rewound: "rewind", ev.Changed: "change", ev.Restarted: "change"}
_MOST_LINES = 60


@dataclass(frozen=True)
class Mark:
    """An incident or an intervention, at a value on some axis."""

    style: str
    name: str
    at: float


@dataclass(frozen=True)
class Marks:
    """A chart's vertical lines, and the labels above them."""

    lines: dict[str, list[float]]
    """Their places in percent, by CSS class."""
    labels: dict[float, str]


def named(interventions: Iterable[Intervention]) -> dict[str, Intervention]:
    """Names the interventions: R1 is the first rewind, C1 the first change, F1 the fork."""
    counts: Counter[str] = Counter()
    names = {}
    for each in interventions:
        letter = _STYLES[type(each.event)][0].upper()
        counts[letter] += 1
        names[f"{letter}{counts[letter]}"] = each
    return names


def by_step(ledger: Ledger, incidents: Mapping[int, Interruption]) -> list[Mark]:
    """Marks each intervention, and each incident that lost steps, at its step."""
    marks = [
        Mark("incident", str(number), each.incident.step - 1)
        for number, each in incidents.items()
        if each.steps_lost and each.incident.step is not None
    ]
    for name, each in named(ledger.interventions).items():
        marks.append(Mark(_STYLES[type(each.event)], name, each.event.step))
    return marks


def by_time(ledger: Ledger, incidents: Mapping[int, Interruption]) -> list[Mark]:
    """Marks each intervention and incident at its wall time."""
    marks = [Mark("incident", str(number), each.at) for number, each in incidents.items()]
    kept = ledger.kept_steps
    for name, each in named(ledger.interventions).items():
        if not isinstance(each.event, ev.Changed):
            marks.append(Mark(_STYLES[type(each.event)], name, each.at))
        # The curve bends where a change begins, which may be long after it was asked for.
        elif (index := bisect_left(kept, each.event.step, key=attrgetter("step"))) < len(kept):
            marks.append(Mark("change", name, kept[index].at - kept[index].productive))
    return marks


def place(marks: Iterable[Mark], axis: Axis, gap: float) -> Marks:
    """Places the marks on an axis.

    Marks within `gap` percent share a label. A kind with so many that it would hide the curve is
    left out.
    """
    inside = sorted((m for m in marks if axis.low <= m.at <= axis.high), key=attrgetter("at"))
    counts = Counter(mark.style for mark in inside)
    lines: dict[str, list[float]] = {}
    groups: dict[float, list[str]] = {}
    start = None
    for mark in (mark for mark in inside if counts[mark.style] <= _MOST_LINES):
        x = round(axis.place(mark.at), 1)
        lines.setdefault(mark.style, []).append(x)
        if start is None or x - start > gap:
            start = x
        groups.setdefault(start, []).append(mark.name)
    labels = {
        x: " ".join(names) if len(names) <= 2 else f"{names[0]}…{names[-1]}"
        for x, names in groups.items()
    }
    return Marks(lines, labels)
