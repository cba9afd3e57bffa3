"""The file that a supervisor appends to, on a disk that may fill up or fail."""

import contextlib
import os
from pathlib import Path

from ..system.files import write_atomically

_RESERVE = "reserve"
# Some 5,000 steps.
_RESERVE_BYTES = 1_000_000


class Segment:
    """Keeps every line until it is durable, and writes it again after an error.

    NFS takes a write into its cache, and only says at the next fsync that it had no room for it.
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
    """Takes up room, to be given back at the end, so that a full disk cannot cost a run its end."""
    with contextlib.suppress(OSError):  # the journal then waits for room instead
        write_atomically(journal / _RESERVE, os.urandom(_RESERVE_BYTES), durable=False)


def release_room(journal: Path) -> None:
    with contextlib.suppress(OSError):
        (journal / _RESERVE).unlink()
