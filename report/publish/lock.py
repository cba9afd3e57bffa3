"""One publisher for each destination at a time, across hosts and without file locks."""

import contextlib
import threading
from pathlib import Path

from ...run.directory import RunDirectory
from ...run.journal.pulse import read_pulse_at, write_pulse
from ...run.system.processes import ProcessId

_RENEW_SECONDS = 10.0


class PublisherLock:
    """A pulse, as a supervisor has. Of two that take it at once, one soon sees that it lost."""

    def __init__(self, path: Path) -> None:
        self._path, self._me = path, ProcessId.current()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="claim", daemon=True)

    def rival(self) -> str | None:
        if (pulse := read_pulse_at(self._path)) is None:
            return None
        holder = pulse.supervisor
        return (
            f"pid {holder.pid} on {holder.host}" if holder != self._me and pulse.is_live() else None
        )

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
    return PublisherLock(run.root / "wandb" / f"publisher-{mode}.json")
