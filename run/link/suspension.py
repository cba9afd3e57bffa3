"""Time in which a rank did not run at all: `scontrol suspend`, SIGSTOP or a frozen cgroup.

Every clock goes on meanwhile, so the ranks report it, and it is taken out of their timings.
"""

import resource
import sys
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from ..journal import events as ev
from ..journal.speed import step_seconds

_TICK_SECONDS = 0.25
# Anything shorter may be a busy machine's scheduling.
_SHORTEST_SECONDS = 2.0


class SuspensionWatch:
    """A thread that notices when its own sleep has ended late, and reports by how much."""

    def __init__(self, report: Callable[[float], None]) -> None:
        self._report = report
        self._ticked_at = time.monotonic()
        self._ticked = threading.Condition()
        threading.Thread(target=self._watch, name="suspension", daemon=True).start()

    def catch_up(self) -> None:
        """Waits until a suspension that has just ended is reported, ahead of its step."""
        with self._ticked:
            self._ticked.wait_for(lambda: self._lateness() < _SHORTEST_SECONDS, _SHORTEST_SECONDS)

    def _lateness(self) -> float:
        return time.monotonic() - self._ticked_at - _TICK_SECONDS

    def _watch(self) -> None:
        while True:
            before = _wake_ups()
            time.sleep(_TICK_SECONDS)
            late = self._lateness()
            # A thread that is only kept from the GIL wakes at each switch interval to ask for it.
            was_running = (_wake_ups() - before) * sys.getswitchinterval() > late / 10
            if late >= _SHORTEST_SECONDS and not was_running:
                self._report(late)
            with self._ticked:
                self._ticked_at = time.monotonic()
                self._ticked.notify_all()


def _wake_ups() -> int:
    """Counts the times that this thread has slept or waited, and woken."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class Suspensions:
    """Takes the suspensions that an attempt's ranks report out of their journalled timings."""

    def __init__(self) -> None:
        self._ended_at = 0.0
        self._seconds = 0.0
        """Suspended time that was reported, and has not yet been taken out of a timing."""
        self._timings_left = 0
        """How many more timings may hold it: if it came just before a report, the next does."""

    def for_journal(self, event: ev.AnyEvent, now: float) -> ev.AnyEvent | None:
        """Gives a rank's event with its timings corrected, or None if it is no news.

        Call it for each `Suspended`, and once for each other event that is to be journalled.
        """
        match event:
            case ev.Suspended() if now - event.seconds < self._ended_at:
                return None  # every rank of a suspended job reports it
            case ev.Suspended():
                self._ended_at = now
                self._seconds += event.seconds
                self._timings_left = 2
            case ev.Restored() if event.source != "script":  # a script's comes after its first step
                self._seconds = 0.0
            case ev.Step():
                return self._correct_step(event, now)
            case ev.Evaluated() | ev.Checked():
                return replace(event, seconds=event.seconds - self._take(event.seconds, now))
        return event

    def _correct_step(self, step: ev.Step, now: float) -> ev.Step:
        """Gives the step without the suspension that fell in it, in whichever of its parts."""
        if not (suspended := self._take(step_seconds(step), now)):
            return step
        if step.save_seconds >= suspended:
            return replace(step, save_seconds=step.save_seconds - suspended)
        seconds = max(step.seconds - suspended, 0.0)
        data = step.data_seconds
        data = data - suspended if data >= suspended else min(data, seconds)
        saving = step_seconds(step) - suspended - seconds
        return replace(step, seconds=seconds, data_seconds=data, save_seconds=max(saving, 0.0))

    def _take(self, measured: float, now: float) -> float:
        """Gives the suspended seconds, if a timing this long can have held them."""
        # Steps from before it may arrive just after it, if their agent was suspended first.
        if now - self._ended_at > _SHORTEST_SECONDS:
            self._timings_left -= 1
        seconds = self._seconds if self._seconds <= measured else 0.0
        if seconds or self._timings_left <= 0:
            self._seconds = 0.0
        return seconds
