"""Lets only one publisher at a time send a run to W&B, across hosts and without file locks."""

import contextlib
import threading
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.journal.pulse import read_pulse_at, write_pulse
from ...run.system.processes import ProcessId

_RENEW_SECONDS = 10.0


class PublisherLock:
    """A pulse file, like a supervisor's, which its holder renews while inside a `with` block.

    Entering does not wait: ask `rival` first, and again from time to time. If two take the lock at
    once, one of them soon sees the other as its rival.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._me = ProcessId.current()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="publisher-lock", daemon=True)

    def rival(self) -> str | None:
        """Names another live process that holds the lock, if there is one."""
        pulse = read_pulse_at(self._path)
        if pulse is None or pulse.supervisor == self._me or not pulse.is_live():
            return None
        return f"pid {pulse.supervisor.pid} on {pulse.supervisor.host}"

    def __enter__(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        self._write(ended=False)
        self._renewer.start()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()

    def _renew(self) -> None:
        ended = False
        while not ended:
            ended = self._released.wait(_RENEW_SECONDS)
            with contextlib.suppress(OSError):  # the next renewal may get through
                if not self.rival():
                    self._write(ended)

    def _write(self, ended: bool) -> None:
        write_pulse(self._path, self._me, ended, {})


def publisher_lock(run: RunDirectory, mode: str) -> PublisherLock:
    """Gives the run's lock for publishing online, or its lock for publishing offline."""
    return PublisherLock(run.root / "wandb" / f"publisher-{mode}.json")
