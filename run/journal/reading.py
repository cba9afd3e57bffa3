"""Reads a journal: whole, as a state, by its tail, or by following it as it grows.

All of these give the same events, whenever and however the writers were killed, by two rules:

- A segment counts only up to its cut. A supervisor's first event records the size of each earlier
  segment, so whatever a replaced supervisor goes on to write is void. The earliest cut stands.
- A line counts only once it is whole. One that is damaged or too long is skipped, since one bad
  block should not cost a month's history.
"""

import contextlib
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from ..errors import UserError
from ..system.files import names_in
from ..system.logs import log
from ..system.small_files import MALFORMED, MAX_JSON_BYTES, read_json
from .events import VERSION, AnyEvent, Started
from .state import FOLD, Fold, RunState

SEGMENT = "events.jsonl"

# How many lines a follower reads before it looks for a new cut: about a megabyte of steps.
_BATCH_LINES = 4096

_decoder: msgspec.json.Decoder[AnyEvent] = msgspec.json.Decoder(AnyEvent)


class Overtaken(Exception):
    """A later cut has voided events that a follower has already given out. It must begin again."""


class _Versioned(msgspec.Struct):
    version: int


@dataclass(frozen=True)
class _Segment:
    epoch: int
    path: Path
    started: Started
    cut: int | None
    """How many of its bytes count, or None while no later supervisor has set a limit."""


_FirstLines = dict[int, tuple[Started, int]]
"""Each epoch's first event, and the length of its line."""


def epoch_folder(journal: Path, epoch: int) -> Path:
    return journal / f"{epoch:04d}"


def segment_path(journal: Path, epoch: int) -> Path:
    return epoch_folder(journal, epoch) / SEGMENT


def epochs(journal: Path) -> list[int]:
    """Gives the epochs that supervisors have claimed, oldest first."""
    numbered = {journal / name: int(name) for name in names_in(journal) if name.isdecimal()}
    return sorted(epoch for path, epoch in numbered.items() if path == epoch_folder(journal, epoch))


def segment_sizes(journal: Path) -> dict[int, int]:
    """Gives each segment's present size, which a new supervisor records as its cut."""
    return {epoch: _size(segment_path(journal, epoch)) for epoch in epochs(journal)}


def read_events(journal: Path) -> Iterator[AnyEvent]:
    """Gives every event that counts, oldest first."""
    for segment in reversed(list(_segments_newest_first(journal, {}))):
        yield from _events(segment, 0)


def read_state(journal: Path) -> RunState:
    """Gives `RunState.of(read_events(journal))`, in a time that does not grow with the run.

    It begins at the newest fold that a writer has left, and applies only the events after that.
    """
    state, unread = RunState(), []
    for segment in _segments_newest_first(journal, {}):
        fold = _usable_fold(segment)
        unread.append((segment, fold.offset if fold else 0))
        if fold:
            state = fold.state
            break
    for segment, start in reversed(unread):
        for event in _events(segment, start):
            state.apply(event)
    return state


def read_starts(journal: Path) -> Iterator[Started]:
    """Gives the first event of each segment, newest first."""
    return (segment.started for segment in _segments_newest_first(journal, {}))


def read_tail(journal: Path, most_bytes: int) -> list[AnyEvent]:
    """Gives the events in the last `most_bytes` of the newest segment, oldest first.

    A line that does not decode costs no warning here, since the tail usually begins inside one.
    """
    segment = next(_segments_newest_first(journal, {}), None)
    if segment is None:
        return []
    events = []
    for line in _whole_lines(segment.path, max(_size(segment.path) - most_bytes, 0), segment.cut):
        with contextlib.suppress(*MALFORMED):
            events.append(_decoder.decode(line))
    return events


class Follower:
    """Reads a journal that is still being written, and gives each event once."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._first_lines: _FirstLines = {}
        self._epoch = 0
        self._position = 0

    def starts(self) -> list[Started]:
        """Gives each supervisor's first event, oldest first."""
        return [segment.started for segment in self._segments()]

    def news(self) -> Iterator[AnyEvent]:
        """Gives the events that count and have not been given yet. Raises Overtaken."""
        while True:
            # The next segment is looked for before the read, so a closed one is read to its end.
            # The cut is looked up after it, so a supervisor that took over meanwhile is seen.
            following = next((s.epoch for s in self._segments() if s.epoch > self._epoch), None)
            path, began = segment_path(self._journal, self._epoch), self._position
            with contextlib.closing(_whole_lines(path, began, None)) as lines:
                batch = list(islice(lines, _BATCH_LINES))
            # A segment that is not listed is void from its first byte.
            cut = next((s.cut for s in self._segments() if s.epoch == self._epoch), 0)
            if _is_void(began, cut):
                raise Overtaken(f"another supervisor has cut {path} short")
            for line in batch:
                if _is_void(self._position + len(line), cut):
                    break
                event = _decode_event(line, path, self._position)
                self._position += len(line)
                if event:
                    yield event
            if self._position == began:
                if following is None:
                    return
                self._epoch, self._position = following, 0

    def _segments(self) -> list[_Segment]:
        return list(_segments_newest_first(self._journal, self._first_lines))[::-1]


def _segments_newest_first(journal: Path, known: _FirstLines) -> Iterator[_Segment]:
    """Gives the segments whose first line counts. It adds the lines that it reads to `known`."""
    cuts: dict[int, int] = {}
    for epoch in reversed(epochs(journal)):
        path, cut = segment_path(journal, epoch), cuts.get(epoch)
        if epoch not in known and (line := next(_whole_lines(path, 0, cut), None)):
            known[epoch] = _decode_started(line, path), len(line)
        if epoch in known:
            started, length = known[epoch]
            if not _is_void(length, cut):
                cuts |= started.cuts
                yield _Segment(epoch, path, started, cut)


def _is_void(line_end: int, cut: int | None) -> bool:
    return cut is not None and line_end > cut


def _usable_fold(segment: _Segment) -> Fold | None:
    try:
        fold = read_json(segment.path.with_name(FOLD), Fold)
    except (OSError, ValueError):
        return None
    is_inside = 0 < fold.offset <= segment.path.stat().st_size
    counts = is_inside and not _is_void(fold.offset, segment.cut)
    return fold if counts and fold.is_current() else None


def _events(segment: _Segment, position: int) -> Iterator[AnyEvent]:
    for line in _whole_lines(segment.path, position, segment.cut):
        if event := _decode_event(line, segment.path, position):
            yield event
        position += len(line)


def _decode_event(line: bytes, path: Path, position: int) -> AnyEvent | None:
    try:
        return _decoder.decode(line)
    except MALFORMED as error:
        log.warning(f"skipping {path} at byte {position}: {str(error)[:200]}")
        return None


def _decode_started(line: bytes, path: Path) -> Started:
    """Decodes a segment's first line, which cannot be skipped: it says which other lines count."""
    try:
        version = msgspec.json.decode(line, type=_Versioned).version
        if version > VERSION:
            raise UserError(f"{path} has journal format {version}: upgrade Outlast")
        return msgspec.json.decode(line, type=Started)
    except MALFORMED as error:
        raise UserError(f"{path} does not begin as a journal does: {str(error)[:200]}") from None


def _whole_lines(path: Path, position: int, cut: int | None) -> Generator[bytes]:
    """Gives the whole lines from `position` up to the cut.

    An overlong line, which only damage makes, comes in pieces that will not decode. The file is
    opened anew for each call, since NFS promises another host's writes only to a fresh open.
    """
    try:
        with path.open("rb") as file:
            file.seek(position)
            while line := file.readline(MAX_JSON_BYTES):
                position += len(line)
                is_whole = line.endswith(b"\n") or len(line) == MAX_JSON_BYTES
                if not is_whole or _is_void(position, cut):
                    return
                yield line
    except FileNotFoundError:  # its supervisor was killed just after it claimed the epoch
        return
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _size(path: Path) -> int:
    """Gives the size of the open file, since NFS may answer a stat of the name from its cache."""
    try:
        with path.open("rb") as file:
            return file.seek(0, os.SEEK_END)
    except FileNotFoundError:
        return 0
