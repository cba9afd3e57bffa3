"""Remembers what a hook has been told of a run, and retries the alerts that it has not had."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ...run.system.files import write_atomically
from ...run.system.logs import log
from ...run.text import printable
from ..alert import Alert
from .hooks import Hook, TerminalHook, Undelivered
from .rules import AlertLimits, RunObservation, WatchState, next_alert

_MOST_PENDING = 20
_LATE_SECONDS = 120.0
# Discord takes 2,000 characters.
_LONGEST_TEXT = 1500


class _StoredQueue(msgspec.Struct):
    state: WatchState = msgspec.field(default_factory=WatchState, name="known")
    pending: list[Alert] = msgspec.field(default_factory=list, name="owed")


def default_state_folder() -> Path:
    """Gives a folder in the watcher's own home, since it may be unable to write to the run's."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "outlast/watch"


def state_file(folder: Path, run: Path, purpose: str) -> Path:
    """Gives the file for one run and purpose. Its name does not reveal a secret `purpose`."""
    digest = hashlib.sha256(os.fsencode(f"{run}\0{purpose}")).hexdigest()
    return folder / f"{digest[:32]}.json"


def warn(text: str) -> None:
    """Logs a warning on one line, whatever characters the text has."""
    log.warning(printable(text))


class AlertQueue:
    """The alerts about one run for one hook. A file keeps them between runs of the watcher."""

    def __init__(self, folder: Path, run: Path, hook: Hook) -> None:
        self._run = run
        self._hook = hook
        self._path = state_file(folder, run, hook.identity)
        self._unsaved: _StoredQueue | None = None
        """The queue, while it cannot be written to its file."""
        self._warned = False

    @property
    def is_new(self) -> bool:
        """Whether this hook has never watched this run."""
        return not os.access(self._path, os.F_OK)

    def update(self, seen: RunObservation, limits: AlertLimits) -> bool:
        """Queues the alert that is due, if any, and gives whether all have been delivered."""
        with self._locked() as is_mine:
            if not is_mine:
                return True
            stored = self._load()
            state, alert = next_alert(stored.state, seen, limits)
            pending = [*stored.pending, *filter(None, [alert])][-_MOST_PENDING:]
            # Recorded before it is sent, so that a kill can repeat an alert but never lose one.
            if (state, pending) != (stored.state, stored.pending) or self._unsaved or self.is_new:
                self._save(_StoredQueue(state, pending))
            while pending and self.send(pending[0]):
                pending = pending[1:]
                self._save(_StoredQueue(state, pending))
            return not pending

    def send(self, alert: Alert) -> bool:
        """Tries once to deliver an alert, and gives whether that succeeded."""
        text = printable(f"{self._run}: {alert.text}")[:_LONGEST_TEXT]
        if time.time() - alert.time > _LATE_SECONDS:
            text += time.strftime(" (seen %b %d, %H:%M %Z)", time.localtime(alert.time))
        try:
            self._hook.send(text, alert)
        except Undelivered as error:
            warn(f"not delivered to the {self._hook.name} ({error}): {text}")
            return False
        if not isinstance(self._hook, TerminalHook):
            log.info(f"sent to the {self._hook.name}: {text}")
        return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        """Locks the file, or gives False if another watcher has it. A kill releases the lock."""
        with contextlib.ExitStack() as stack:
            is_mine = True
            try:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = stack.enter_context(self._path.with_suffix(".lock").open("ab"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_mine = False
            except OSError as error:
                self._warn("lock", error)
            yield is_mine

    def _load(self) -> _StoredQueue:
        if self._unsaved:
            return self._unsaved
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_StoredQueue)
        except FileNotFoundError:
            return _StoredQueue()
        except (OSError, msgspec.MsgspecError, ValueError) as error:
            self._warn("read", error)
            return _StoredQueue()

    def _save(self, stored: _StoredQueue) -> None:
        try:
            write_atomically(self._path, msgspec.json.encode(stored))
        except OSError as error:
            self._warn("write", error)
            self._unsaved = stored
        else:
            self._unsaved = None

    def _warn(self, verb: str, error: Exception) -> None:
        """Warns once of trouble with the file. A full home folder must not silence an alarm."""
        if not self._warned:
            warn(f"alerts may be repeated: cannot {verb} their record (see --state): {error}")
        self._warned = True
