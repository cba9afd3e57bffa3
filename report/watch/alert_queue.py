"""What one hook has been told of one run, and what it is still owed. Kept in the watcher's home."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ...run.system.files import write_atomically
from ...run.system.logs import log
from ...run.text import printable
from .hooks import Hook, TerminalHook, Undelivered
from .rules import Alert, AlertLimits, Observation, WatchState, next_alert

_MOST_OWED = 20
_LATE_SECONDS = 120.0
# Discord takes 2,000 characters.
_LONGEST_TEXT = 1500


@dataclass
class _Record:
    known: WatchState = field(default_factory=WatchState)
    owed: list[Alert] = field(default_factory=list)


def default_state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "outlast/watch"


def state_file(folder: Path, run: Path, purpose: str) -> Path:
    """The name gives away nothing of a secret `purpose`."""
    digest = hashlib.sha256(os.fsencode(f"{run}\0{purpose}")).hexdigest()
    return folder / f"{digest[:32]}.json"


def warn(text: str) -> None:
    log.warning(printable(text))


class AlertQueue:
    def __init__(self, folder: Path, run: Path, hook: Hook) -> None:
        self._run, self._hook = run, hook
        self._path = state_file(folder, run, hook.identity)
        self._unsaved: _Record | None = None
        self._warned = False

    @property
    def is_new(self) -> bool:
        return not os.access(self._path, os.F_OK)

    def tell(self, seen: Observation, limits: AlertLimits) -> bool:
        """Gives whether nothing is owed."""
        with self._turn() as mine:
            if not mine:
                return True
            record = self._load()
            known, alert = next_alert(record.known, seen, limits)
            owed = [*record.owed, *filter(None, [alert])][-_MOST_OWED:]
            # Recorded before it is sent, so that a kill can repeat an alert but never lose one.
            if (known, owed) != (record.known, record.owed) or self._unsaved or self.is_new:
                self._save(_Record(known, owed))
            while owed and self.send(owed[0]):
                owed = owed[1:]
                self._save(_Record(known, owed))
            return not owed

    def send(self, alert: Alert) -> bool:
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
    def _turn(self) -> Iterator[bool]:
        """False while an earlier cron job is still at it. A kill releases the lock."""
        with contextlib.ExitStack() as stack:
            mine = True
            try:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = stack.enter_context(self._path.with_suffix(".lock").open("ab"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                mine = False
            except OSError as error:
                self._warn("lock", error)
            yield mine

    def _load(self) -> _Record:
        if self._unsaved:
            return self._unsaved
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_Record)
        except FileNotFoundError:
            return _Record()
        except (OSError, msgspec.MsgspecError, ValueError) as error:
            self._warn("read", error)
            return _Record()

    def _save(self, record: _Record) -> None:
        try:
            write_atomically(self._path, msgspec.json.encode(record))
        except OSError as error:
            self._warn("write", error)
            self._unsaved = record
        else:
            self._unsaved = None

    def _warn(self, verb: str, error: Exception) -> None:
        """And no more than that: a full home folder must not silence an alarm."""
        if not self._warned:
            warn(f"alerts may be repeated: cannot {verb} their record (see --state): {error}")
        self._warned = True
