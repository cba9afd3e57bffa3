"""Shows what rank 0 of a user's script prints, in the terminal or the job's log."""

import contextlib
import threading
from pathlib import Path

from ..run.directory import RunDirectory
from ..run.journal.events import AnyEvent, Launched, Started
from ..run.system.logs import log

_POLL_SECONDS = 0.25
_LAST_LINES_SECONDS = 5.0
_LONGEST_LINE = 65_536


class ScriptOutput:
    """Follows rank 0's log through the attempts, in a thread, since storage and terminals block.

    Reading the log, and not a pipe, also shows what a rank printed just before it was killed.
    """

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._logs: list[Path] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="script output", daemon=True)
        self._is_script = False

    def observe(self, event: AnyEvent) -> None:
        if isinstance(event, Started):
            self._is_script = bool(event.script)
        elif isinstance(event, Launched) and self._is_script:
            self._logs.append(self._run.rank_log(event.attempt, 0))
            if len(self._logs) == 1:
                self._thread.start()

    def close(self) -> None:
        """Waits briefly until the rest is shown."""
        self._closing.set()
        if self._logs:
            self._thread.join(_LAST_LINES_SECONDS)

    def _follow(self) -> None:
        index = offset = 0
        while index < len(self._logs):
            is_whole = index + 1 < len(self._logs) or self._closing.is_set()
            with contextlib.suppress(OSError):  # it is not there yet, or storage is down
                offset = _show(self._logs[index], offset, is_whole)
            if is_whole:
                index, offset = index + 1, 0
            else:
                self._closing.wait(_POLL_SECONDS)


def _show(path: Path, offset: int, is_whole: bool) -> int:
    """Prints the lines from `offset` on, and gives where they end.

    The file is opened anew each time, which is when NFS looks for another node's writes.
    """
    with path.open("rb") as file:
        file.seek(offset)
        while line := file.readline(_LONGEST_LINE):
            if not (line.endswith(b"\n") or len(line) == _LONGEST_LINE or is_whole):
                break
            if offset:  # the first line is Outlast's own, and names the rank
                # Of a progress bar that redraws itself, only the last state is shown.
                text = line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
                log.info("rank 0: %s", text)
            offset += len(line)
    return offset
