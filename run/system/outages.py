"""Waits out a full disk or a file server's outage, since either usually passes."""

import errno
import os
import secrets
import time
from collections.abc import Callable, Container
from pathlib import Path

from ..errors import UserError
from ..text import duration
from .files import write_atomically
from .logs import log

_FULL = (errno.ENOSPC, errno.EDQUOT)
# The last two are what an evicted Lustre client gives.
_OUT_OF_REACH = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN)
# More than a manifest, the settings and a journal's first events come to.
_ENOUGH_BYTES = 1_000_000
_RETRY_SECONDS = 1.0


def once_there_is_room[T](work: Callable[[], T], seconds: float) -> T:
    """Repeats `work` while the disk is full, and raises its OSError after `seconds`."""
    return _outwait(_FULL, "room", work, seconds)


def once_storage_answers[T](work: Callable[[], T], seconds: float) -> T:
    """Repeats `work` while the storage is out of reach, and raises its error after `seconds`."""
    return _outwait(_OUT_OF_REACH, "the storage", work, seconds)


def is_full(error: BaseException) -> bool:
    return _cause_among(_FULL, error) is not None


def is_an_outage(error: BaseException) -> bool:
    return _cause_among(_OUT_OF_REACH, error) is not None


def _outwait[T](numbers: Container[int], awaited: str, work: Callable[[], T], seconds: float) -> T:
    deadline, warned = time.monotonic() + seconds, False
    while True:
        try:
            return work()
        except (OSError, UserError) as error:
            if not (cause := _cause_among(numbers, error)) or time.monotonic() >= deadline:
                raise
            if not warned:
                log.warning(f"{cause.strerror}. Waiting up to {duration(seconds)} for {awaited}")
            warned = True
        time.sleep(_RETRY_SECONDS)


def _cause_among(numbers: Container[int], error: BaseException | None) -> OSError | None:
    """Gives the OSError behind an error, if it has one of these numbers.

    Readers turn an OSError into a UserError that names the file, so it looks behind those.
    """
    while isinstance(error, UserError):
        error = error.__context__
    return error if isinstance(error, OSError) and error.errno in numbers else None


def await_room(folder: Path, seconds: float) -> None:
    """Waits until the folder has room, before work that cannot be repeated.

    It writes a file to find out, since free space says nothing of quotas.
    """
    probe, content = folder / f".room-{secrets.token_hex(4)}", os.urandom(_ENOUGH_BYTES)
    once_there_is_room(lambda: write_atomically(probe, content), seconds)
    probe.unlink()
