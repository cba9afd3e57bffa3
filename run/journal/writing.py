"""The one writer of a run's journal. Its I/O is in a thread, so slow storage stalls nobody."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from ..errors import UserError
from ..system.files import is_there, look_again, sync_folder, write_atomically
from ..system.logs import log
from ..system.processes import ProcessId, seconds_alive
from ..system.software import describe_changes
from ..text import duration
from .events import AnyEvent, Notice, Restored, Started, Step
from .pulse import PULSE, Ranks, live_owner, write_pulse
from .reading import SEGMENT, epoch_folder, epochs
from .state import FOLD, Fold, RunState

Observer = Callable[[AnyEvent], None]

_PULSE_SECONDS = 1.0
_SYNC_SECONDS = 30.0
_PROMPT_SECONDS = 5.0
# About 4,000 steps, which a reader folds in some 10 ms.
_FOLD_BYTES = 1_000_000
_RESERVE = "reserve"
# Room for some 5,000 steps.
_RESERVE_BYTES = 1_000_000


def refuse_if_live(journal: Path) -> int:
    """Raises UserError if the run has a live supervisor. Else gives the newest epoch, or 0."""
    newest = max(epochs(journal), default=0)
    if newest and (owner := live_owner(journal, newest)):
        raise UserError(
            f"{journal.parent} already has a supervisor ({owner}). "
            "Stop it with `outlast stop`, or choose another run.dir."
        )
    return newest


def guarded(observer: Observer) -> Observer:
    """Wraps an observer so that it never raises. Its first exception is logged as a warning."""
    warned = False

    def observe(event: AnyEvent) -> None:
        nonlocal warned
        try:
            observer(event)
        except Exception as error:
            if not warned:
                log.warning(f"training goes on, but reporting it failed: {error!r}")
            warned = True

    return observe


class Journal:
    """Appends events to one epoch's segment, and keeps `state` up to date with them.

    `write` returns at once. A thread writes the lines, retries them after a storage error, and
    keeps the pulse and the fold fresh. Call `sync` before acting on an event in a way that cannot
    be undone.
    """

    def __init__(self, folder: Path, epoch: int, state: RunState, observer: Observer) -> None:
        """Claims `epoch`, or raises UserError. mkdir is atomic everywhere, so one claimant wins."""
        self.state = state
        self.ranks: Ranks = {}
        self.closing_seconds = _SYNC_SECONDS
        """How long `close` waits for a disk that does not take the last events."""
        self._folder = epoch_folder(folder, epoch)
        self._next_folder = epoch_folder(folder, epoch + 1)
        try:
            self._folder.mkdir(parents=True)
        except FileExistsError:
            raise UserError(f"another supervisor has just started on {folder.parent}") from None
        self._me = ProcessId.current()
        self._write_pulse(ended=False)
        self._segment = _SegmentFile(self._folder / SEGMENT)
        sync_folder(self._folder)
        self._observer = guarded(observer)
        self._offset = time.time() - time.monotonic()
        self.process_began = self.now() - seconds_alive()
        self._queue: deque[bytes | threading.Event] = deque()
        self._queued_bytes = 0
        self._fold_at = 0
        self._folds: deque[tuple[int, bytes]] = deque(maxlen=1)
        self._wake = threading.Event()
        self._closing = False
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="journal", daemon=True)
        self._thread.start()

    def now(self) -> float:
        """Gives Unix time by a clock that never jumps while this writer lives."""
        return time.monotonic() + self._offset

    def is_superseded(self) -> bool:
        """Whether another supervisor has taken this one for dead, and claimed the next epoch."""
        look_again(self._folder.parent)
        return is_there(self._next_folder)

    def write(self, event: AnyEvent, at: float | None = None) -> None:
        """Queues the event, and a notice after it if it shows that the software has changed."""
        software = event.software if isinstance(event, Started | Restored) else {}
        change = describe_changes(self.state.software, software)
        self._append(event, at)
        if change:
            self._append(Notice("info", change), at)

    def _append(self, event: AnyEvent, at: float | None) -> None:
        event.t = self.now() if at is None else at
        self.state.apply(event)
        line = msgspec.json.encode(event) + b"\n"
        self._queue.append(line)
        self._queued_bytes += len(line)
        if self._queued_bytes >= self._fold_at:
            self._fold_at = self._queued_bytes + _FOLD_BYTES
            fold = Fold(self._queued_bytes, self.state)
            self._folds.append((fold.offset, msgspec.json.encode(fold)))
        if not isinstance(event, Step):  # steps are too many to fsync each one
            self._queue.append(threading.Event())
        self._wake.set()
        self._observer(event)

    def sync(self, seconds: float | None = None) -> bool:
        """Waits until all that was written is durable. Gives False if that takes too long."""
        done = threading.Event()
        self._queue.append(done)
        self._wake.set()
        return done.wait(seconds or _SYNC_SECONDS)

    def close(self) -> None:
        """Writes what is left, and marks the pulse as ended.

        It first gives back the reserved room, since without its last event the run would show as
        lost.
        """
        self._closing = True
        if not self.sync(_PROMPT_SECONDS):
            path, seconds = self._segment.path, self.closing_seconds
            log.warning(f"waiting up to {duration(seconds)} to write the end of {path}")
            if not self.sync(seconds):
                log.warning(f"the end of {path} could not be written")
        self._closed = True
        self._wake.set()
        self._thread.join(_SYNC_SECONDS)

    def _serve(self) -> None:
        next_pulse, failing = 0.0, False
        while True:
            self._wake.wait(_PULSE_SECONDS)
            self._wake.clear()
            closed = self._closed
            if self._closing:
                release_room(self._folder.parent)
            try:
                try:
                    self._drain()
                    self._leave_fold()
                finally:  # a supervisor that cannot write its events is alive all the same
                    if closed or time.monotonic() >= next_pulse:
                        next_pulse = time.monotonic() + _PULSE_SECONDS
                        self._write_pulse(ended=closed)
                failing = False
            except OSError as error:
                if not failing:
                    log.warning(f"cannot write the journal; retrying: {error}")
                failing = True
            if closed:
                self._segment.close()
                return

    def _drain(self) -> None:
        """Writes the queued lines. A request to sync leaves the queue only once it is met."""
        while self._queue:
            item = self._queue[0]
            if isinstance(item, threading.Event):
                self._segment.sync()
                item.set()
            else:
                self._segment.add(item)
            self._queue.popleft()
        self._segment.flush()

    def _leave_fold(self) -> None:
        """Writes the newest fold, unless it is ahead of the segment, where it is of no use."""
        if self._folds and self._folds[0][0] <= self._segment.size:
            with contextlib.suppress(OSError):  # readers then only take longer
                write_atomically(self._folder / FOLD, self._folds.pop()[1], durable=False)

    def _write_pulse(self, ended: bool) -> None:
        write_pulse(self._folder / PULSE, self._me, ended, self.ranks.copy())


class _SegmentFile:
    """The file that a journal appends to, on a disk that may fill up or fail.

    It keeps every line until that is durable, and writes it again after an error. NFS takes a write
    into its cache, and only says at the next fsync that it had no room for it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("xb", buffering=0)
        self._durable_bytes = 0
        self._tail = bytearray()
        self._written = 0
        """How much of the tail the file has taken."""

    @property
    def size(self) -> int:
        return self._durable_bytes + self._written

    def add(self, line: bytes) -> None:
        self._tail += line

    def flush(self) -> None:
        while self._written < len(self._tail):
            self._written += os.pwrite(self._file.fileno(), self._tail[self._written :], self.size)

    def sync(self) -> None:
        self.flush()
        self._written = 0
        os.fsync(self._file.fileno())
        self._durable_bytes += len(self._tail)
        self._tail.clear()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `sync` has told of whatever is missing
            self._file.close()


def reserve_room(journal: Path) -> None:
    """Takes up some disk space until `close`, so that a full disk leaves room for `Ended`."""
    with contextlib.suppress(OSError):  # the journal then waits for room instead
        write_atomically(journal / _RESERVE, os.urandom(_RESERVE_BYTES), durable=False)


def release_room(journal: Path) -> None:
    with contextlib.suppress(OSError):
        (journal / _RESERVE).unlink()
