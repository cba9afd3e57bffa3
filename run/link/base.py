"""The rank's end of the link: what it has been told, and where it stands."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from ..journal import events as ev
from ..saving.intervals import Intervals
from . import messages as msg
from .suspension import SuspensionWatch


class ControlClient(ABC):
    assignment: msg.Assignment
    intervals: Intervals

    def __init__(self) -> None:
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.stop_requested = False
        self.wanted = {"save": -1, "norms": -1}
        """Each is due unless it has been done for a later step than this."""
        self.copied = True
        """Whether the last snapshot has reached the buddy."""
        self.writing: set[int] = set()
        self.step = 0
        self.phase: msg.Phase = "starting"
        self.moved_at = time.monotonic()
        self.busy_seconds = 0.0
        self._slots: msg.Slots | None = None
        self._changed = threading.Condition()
        self._suspension_watch: SuspensionWatch | None = None

    @abstractmethod
    def send(self, message: msg.FromRank) -> None: ...

    def record(
        self, event: ev.Starting | ev.Restored | ev.Step | ev.Evaluated, seconds_ago: float = 0.0
    ) -> None:
        """For what all ranks know. One per node tells it, so no node's death leaves a gap."""
        if self.local_rank == 0:
            if self._suspension_watch:
                self._suspension_watch.catch_up()
            self.send(msg.JournalEvent(event, seconds_ago))

    def report_suspensions(self) -> None:
        """From now on, tells the journal's writer whenever this rank has not run for a while."""
        self._suspension_watch = SuspensionWatch(
            lambda seconds: self.send(msg.JournalEvent(ev.Suspended(seconds)))
        )

    def enter(self, phase: msg.Phase) -> None:
        self.moved_at, self.phase = time.monotonic(), phase

    def wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, timeout)

    def request_slots(self, count: int, size: int) -> msg.Slots:
        self.send(msg.NeedSlots(count, size))
        self.wait_until(lambda: self._slots is not None)
        assert self._slots is not None
        return self._slots

    def receive(self, message: msg.ToRank) -> None:
        with self._changed:
            match message:
                case msg.Assignment():
                    self.intervals = message.config.intervals
                    self.copied = message.config.memory_step is None
                    self.assignment = message
                case msg.Slots():
                    self._slots, self.writing = message, set(message.writing)
                case msg.Copied():
                    self.copied = True
                case msg.Written():
                    self.writing.discard(message.slot)
                case msg.SetIntervals():
                    self.intervals = message.intervals
                case msg.Stop():
                    self.stop_requested = True
                case msg.Requested():
                    self.wanted[message.what] = max(self.wanted[message.what], message.after)
            self._changed.notify_all()
