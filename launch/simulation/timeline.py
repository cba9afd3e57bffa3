"""What happens to a simulated job's nodes beside its training, each thing at its own time."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterator

from ...run.journal import events as ev


class Timeline:
    """Does what is scheduled as time passes, and keeps the events until the journal gets there."""

    def __init__(self) -> None:
        self._scheduled: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = itertools.count()
        self._events: deque[ev.AnyEvent] = deque()

    def schedule(self, at: float, action: Callable[[float], None]) -> None:
        """Has `action` called with its time. Those of the same time keep their order."""
        heapq.heappush(self._scheduled, (at, next(self._order), action))

    def advance(self, now: float) -> None:
        """Does all that is due by now."""
        while self._scheduled and self._scheduled[0][0] <= now:
            at, _, action = heapq.heappop(self._scheduled)
            action(at)

    def record(self, event: ev.AnyEvent, at: float) -> None:
        event.t = at
        self._events.append(event)

    def times_until(self, now: float) -> list[float]:
        """Gives the times of the events that `events_until` would yield."""
        self.advance(now)
        return [event.t for event in self._events if event.t <= now]

    def events_until(self, now: float) -> Iterator[ev.AnyEvent]:
        """Yields each event that has happened by now, once."""
        self.advance(now)
        while self._events and self._events[0].t <= now:
            yield self._events.popleft()
