"""A full disk usually passes, so what a resumed run cannot do without waits for room."""

import errno
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from .files import write_atomically
from .units import duration

_FULL = (errno.ENOSPC, errno.EDQUOT)
# More than a manifest, the settings and a journal's first events come to.
_ENOUGH_BYTES = 1_000_000
_RETRY_SECONDS = 1.0


def once_there_is_room[T](work: Callable[[], T], seconds: float, warn: Callable[[str], None]) -> T:
    """Repeats `work` while the disk is full, and raises its OSError after `seconds`."""
    deadline, warned = time.monotonic() + seconds, False
    while True:
        try:
            return work()
        except OSError as error:
            if error.errno not in _FULL or time.monotonic() >= deadline:
                raise
            if not warned:
                warn(f"{error.strerror}. Waiting up to {duration(seconds)} for room")
            warned = True
        time.sleep(_RETRY_SECONDS)


def await_room(folder: Path, seconds: float, warn: Callable[[str], None]) -> None:
    """For work that cannot be repeated. It writes, since free space says nothing of quotas."""
    probe, content = folder / f".room-{secrets.token_hex(4)}", os.urandom(_ENOUGH_BYTES)
    once_there_is_room(lambda: write_atomically(probe, content), seconds, warn)
    probe.unlink()
