"""Keeps the breakdowns of the run's latest steps, and combines them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from ...run.journal import events as ev
from ...run.journal.parts import PARTS, Part
from ...run.journal.state import RunState

# About an hour of a long attempt.
_KEPT = 12


class Breakdowns:
    """The last `Breakdown` events of one attempt and one size of batch.

    Another attempt may have other nodes, settings or code, so its steps are never mixed in.
    """

    def __init__(self) -> None:
        self.ranks = 0
        """How many ranks their attempt had."""
        self.started: ev.Started | None = None
        """Their attempt's settings are in this, and its device in `restored`."""
        self.restored: ev.Restored | None = None
        self._pids: dict[str, list[int]] = {}
        self._events: deque[ev.Breakdown] = deque(maxlen=_KEPT)
        self._launched: ev.Launched | None = None

    def launch(self, event: ev.Launched) -> None:
        self._launched = event

    def add(self, event: ev.Breakdown, run: RunState) -> None:
        if self._events and _kind(self._events[-1]) != _kind(event):
            self._events.clear()
        self._events.append(event)
        self.started, self.restored = run.started, run.restored
        if self._launched:
            self.ranks, self._pids = self._launched.ranks, self._launched.pids

    def node_of(self, rank: int) -> str | None:
        """Gives the rank's node, which plain torchrun does not record."""
        nodes = [node for node, pids in self._pids.items() for _ in pids]
        return nodes[rank] if 0 <= rank < len(nodes) == self.ranks else None

    def current(self) -> ev.Breakdown | None:
        """Gives their mean as one event, or None if no step has been measured."""
        events = self._events
        if not events or not events[-1].stages:
            return None
        last, steps = events[-1], sum(each.steps for each in events)

        def mean(values: Iterable[float]) -> float:
            return sum(x * each.steps for x, each in zip(values, events, strict=True)) / steps

        seconds = mean(each.seconds for each in events)
        whole = ev.Breakdown(last.attempt, last.step, steps, seconds, {}, tokens=last.tokens)
        nothing = [0.0] * len(last.by_stage)
        for part in PARTS:
            if any(part in each.stages for each in events):
                by_stage = zip(*(each.stages.get(part, nothing) for each in events), strict=True)
                whole.stages[part] = [mean(values) for values in by_stage]
            if any(part in each.transfer for each in events):
                whole.transfer[part] = mean(each.transfer.get(part, 0.0) for each in events)
            if named := [each for each in events if part in each.slowest]:
                whole.slowest[part] = _slowest(named, part)
            for rank in {each.slow_links[part] for each in events if part in each.slow_links}:
                if mean(each.slow_links.get(part) == rank for each in events) > 0.5:
                    whole.slow_links[part] = rank
        return whole


def _kind(event: ev.Breakdown) -> tuple[int, int, int]:
    return event.attempt, event.tokens, max(map(len, event.stages.values()), default=0)


def _slowest(events: Sequence[ev.Breakdown], part: Part) -> ev.Slowest:
    """Gives the rank that lost most time in all, with its mean over the events that name it."""
    by_rank: dict[int, list[tuple[int, ev.Slowest]]] = defaultdict(list)
    for event in events:
        by_rank[event.slowest[part].rank].append((event.steps, event.slowest[part]))
    named = max(by_rank.values(), key=lambda seen: sum(n * (s.seconds - s.usual) for n, s in seen))
    steps = sum(n for n, _ in named)
    seconds = sum(n * each.seconds for n, each in named) / steps
    return ev.Slowest(named[0][1].rank, seconds, sum(n * each.usual for n, each in named) / steps)
