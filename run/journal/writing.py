"""The one writer of a run's journal. Its I/O is in a thread, so slow storage stalls nobody."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from ..errors import UserError, complain
from ..files import sync_folder, write_atomically
from ..processes import ProcessId, seconds_alive
from .events import AnyEvent, Step
from .pulse import PULSE, Pulse, live_owner
from .reading import SEGMENT, epoch_folder, epochs
from .state import FOLD, Fold, RunState

Observer = Callable[[AnyEvent], None]

_PULSE_SECONDS = 1.0
_SYNC_SECONDS = 30.0
# About 4,000 steps, which a reader folds in some 10 ms.
_FOLD_BYTES = 1_000_000


def refuse_if_live(journal: Path) -> int:
    """Gives the newest epoch, 0 for a new run."""
    newest = max(epochs(journal), default=0)
    if newest and (owner := live_owner(journal, newest)):
        raise UserError(
            f"{journal.parent} already has a supervisor ({owner}). "
            "Stop it with `outlast stop`, or choose another run.dir."
        )
    return newest


class Journal:
    def __init__(self, folder: Path, epoch: int, state: RunState, observer: Observer) -> None:
        """Claims `epoch`. mkdir is atomic on every file system, so one claimant wins."""
        self.state = state
        self.ranks: dict[int, tuple[int, str]] = {}
        self._folder, self._next_folder = (epoch_folder(folder, epoch + n) for n in (0, 1))
        try:
            self._folder.mkdir(parents=True)
        except FileExistsError:
            raise UserError(f"another supervisor has just started on {folder.parent}") from None
        self._me = ProcessId.current()
        self._write_pulse(ended=False)
        self._file = (self._folder / SEGMENT).open("xb", buffering=0)
        sync_folder(self._folder)
        self._observer = observer
        self._offset = time.time() - time.monotonic()
        self.process_began = self.now() - seconds_alive()
        self._queue: deque[bytes | threading.Event] = deque()
        self._queued_bytes, self._fold_at = 0, 0
        self._folds: deque[tuple[int, bytes]] = deque(maxlen=1)
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, name="journal", daemon=True)
        self._thread.start()

    def now(self) -> float:
        return time.monotonic() + self._offset

    def is_superseded(self) -> bool:
        """Whether another supervisor has taken this one for dead."""
        return self._next_folder.exists()

    def write(self, event: AnyEvent, at: float | None = None) -> None:
        event.t = self.now() if at is None else at
        self.state.apply(event)
        self._queue.append(line := msgspec.json.encode(event) + b"\n")
        self._queued_bytes += len(line)
        if self._queued_bytes >= self._fold_at:
            self._fold_at = self._queued_bytes + _FOLD_BYTES
            fold = Fold(self._queued_bytes, self.state)
            self._folds.append((fold.offset, msgspec.json.encode(fold)))
        if not isinstance(event, Step):
            self._queue.append(threading.Event())
        self._wake.set()
        self._observer(event)

    def sync(self) -> bool:
        """Waits, within reason, until all that was written is durable."""
        done = threading.Event()
        self._queue.append(done)
        self._wake.set()
        return done.wait(_SYNC_SECONDS)

    def close(self) -> None:
        if not self.sync():
            complain(f"the end of {self._file.name} could not be written")
        self._closed = True
        self._wake.set()
        self._thread.join(_SYNC_SECONDS)

    def _serve(self) -> None:
        next_pulse, failing = 0.0, False
        while True:
            self._wake.wait(_PULSE_SECONDS)
            self._wake.clear()
            closed = self._closed
            try:
                self._drain()
                self._leave_fold()
                if closed or time.monotonic() >= next_pulse:
                    next_pulse = time.monotonic() + _PULSE_SECONDS
                    self._write_pulse(ended=closed)
                failing = False
            except OSError as error:
                if not failing:
                    complain(f"cannot write the journal; retrying: {error}")
                failing = True
            if closed:
                self._file.close()
                return

    def _drain(self) -> None:
        """An item leaves the queue only once it is written, so a full disk loses none."""
        while self._queue:
            item = self._queue[0]
            if isinstance(item, threading.Event):
                os.fsync(self._file.fileno())
                item.set()
            elif (written := self._file.write(item)) < len(item):
                self._queue[0] = item[written:]
                continue
            self._queue.popleft()

    def _leave_fold(self) -> None:
        """Never one that is ahead of the segment: readers could use neither it nor the last."""
        if self._folds and self._folds[0][0] <= self._file.tell():
            with contextlib.suppress(OSError):  # readers then only take longer
                write_atomically(self._folder / FOLD, self._folds.pop()[1], durable=False)

    def _write_pulse(self, ended: bool) -> None:
        pulse = Pulse(self._me, time.time(), ended, self.ranks.copy())
        write_atomically(self._folder / PULSE, msgspec.json.encode(pulse), durable=False)
