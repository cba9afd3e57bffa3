"""Who is reading a checkpoint, so that neither retention nor a rewind takes it from them.

A milestone's job has the checkpoint's `held` file. A command, such as an export, leaves a file in
`requests/`, where teammates may write too. It touches that file as it works, so the file of one
that was killed soon counts for nothing.
"""

import contextlib
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..directory import RunDirectory
from ..system.files import names_in

_TOUCH_SECONDS = 10.0
# Generous, since NFS caches attributes and hosts' clocks differ.
_STALE_SECONDS = 180.0
_NAME = re.compile(r"reading-(\d{1,12})-[0-9a-f]{8}")


@dataclass(frozen=True)
class Reader:
    """Someone who is reading a checkpoint, and the file that says so."""

    step: int
    who: str
    file: Path

    def __str__(self) -> str:
        return (
            f"the checkpoint of step {self.step} is being read by {self.who} "
            f"(to take it away all the same, delete {self.file})"
        )


@contextlib.contextmanager
def reading(run: RunDirectory, step: int) -> Iterator[None]:
    """Keeps a checkpoint in place while the block runs, if this user may write to `requests/`.

    Anyone else can still read it, and `CheckpointReader` raises Damaged if it goes or is replaced.
    """
    file, done = run.requests / f"reading-{step}-{secrets.token_hex(4)}", threading.Event()

    def keep_fresh() -> None:
        while not done.wait(_TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(file)

    with contextlib.suppress(OSError):
        file.touch()
    threading.Thread(target=keep_fresh, name="reading", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with contextlib.suppress(OSError):
            file.unlink()


def commands_reading(run: RunDirectory) -> list[Reader]:
    """Gives the commands that are reading a checkpoint now."""
    found = []
    for name in filter(None, map(_NAME.fullmatch, names_in(run.requests))):
        file = run.requests / name[0]
        with contextlib.suppress(FileNotFoundError):  # it has just ended
            if time.time() - file.lstat().st_mtime < _STALE_SECONDS:
                found.append(
                    Reader(int(name[1]), "an export, an evaluation, a sample or a fork", file)
                )
    return found


def readers_after(run: RunDirectory, step: int) -> list[Reader]:
    """Gives those whom a rewind to `step` must wait for. A job that has not begun is not one."""
    checkpoints = run.checkpoints
    jobs = [
        Reader(later, "its milestone's job", checkpoints.hold_path(later))
        for later in checkpoints.steps()
        if later > step and checkpoints.holder(later)
    ]
    return jobs + [reader for reader in commands_reading(run) if reader.step > step]
