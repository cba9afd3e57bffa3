"""Reads a journal that is still being written, each event once."""

from collections.abc import Iterator
from pathlib import Path

from ...run.journal.events import AnyEvent, Started
from ...run.journal.reading import SEGMENT, decode_event, decode_started, epoch_folder, epochs

_CHUNK_BYTES = 1 << 20


class Overtaken(Exception):
    """Events that were handed out have since been declared void: begin again."""


class Follower:
    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._starts: dict[int, Started] = {}
        self._epoch, self._position = 0, 0

    def starts(self) -> list[Started]:
        """Each supervisor's first event, oldest first."""
        for epoch in epochs(self._journal):
            if epoch not in self._starts and (lines := self._lines(epoch, 0, size=1)):
                self._starts[epoch] = decode_started(lines[0], self._path(epoch))
        return [self._starts[epoch] for epoch in sorted(self._starts)]

    def news(self) -> Iterator[AnyEvent]:
        """Whatever counts and has not been given yet."""
        while True:
            # Epochs are listed before the read, so a closed segment is read to its end, and the
            # cut is looked up after it, so a supervisor that took over meanwhile is seen.
            self.starts()
            following = min((n for n in self._starts if n > self._epoch), default=None)
            lines = self._lines(self._epoch, self._position, _CHUNK_BYTES)
            cut = self._cut()
            if cut is not None and self._position > cut:
                raise Overtaken(f"another supervisor has cut {self._path(self._epoch)} short")
            began = self._position
            for line in lines:
                if cut is not None and self._position + len(line) > cut:
                    break
                event = decode_event(line, self._path(self._epoch), self._position)
                self._position += len(line)
                if event:
                    yield event
            if self._position == began:
                if following is None:
                    return
                self._epoch, self._position = following, 0

    def _cut(self) -> int | None:
        """The first supervisor to cut a segment has the last word."""
        cuts = (start.cuts[self._epoch] for start in self.starts() if self._epoch in start.cuts)
        return next(cuts, None)

    def _path(self, epoch: int) -> Path:
        return epoch_folder(self._journal, epoch) / SEGMENT

    def _lines(self, epoch: int, position: int, size: int) -> list[bytes]:
        # Opened anew each time: NFS promises another host's writes only to a fresh open.
        try:
            with self._path(epoch).open("rb") as file:
                file.seek(position)
                return [line for line in file.readlines(size) if line.endswith(b"\n")]
        except FileNotFoundError:
            return []
