"""Reads the events that count, whenever and however the writers were killed."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from ..errors import UserError
from ..system.files import names_in
from ..system.logs import log
from ..system.small_files import MALFORMED, MAX_JSON_BYTES, read_json
from .events import VERSION, AnyEvent, Started
from .state import FOLD, Fold, RunState

SEGMENT = "events.jsonl"

_decoder: msgspec.json.Decoder[AnyEvent] = msgspec.json.Decoder(AnyEvent)


class _Versioned(msgspec.Struct):
    version: int


def epoch_folder(journal: Path, epoch: int) -> Path:
    return journal / f"{epoch:04d}"


def epochs(journal: Path) -> list[int]:
    numbered = {journal / name: int(name) for name in names_in(journal) if name.isdecimal()}
    return sorted(epoch for path, epoch in numbered.items() if path == epoch_folder(journal, epoch))


def read_events(journal: Path) -> Iterator[AnyEvent]:
    for path, end in reversed(list(_segments_newest_first(journal))):
        yield from _events(path, 0, end)


def read_state(journal: Path) -> RunState:
    """`RunState.of(read_events(journal))`, in a time that does not grow with the run."""
    state, unread = RunState(), []
    for path, end in _segments_newest_first(journal):
        fold = _usable_fold(path, end)
        unread.append((path, fold.offset if fold else 0, end))
        if fold:
            state = fold.state
            break
    for path, start, end in reversed(unread):
        for event in _events(path, start, end):
            state.apply(event)
    return state


def read_starts(journal: Path) -> Iterator[Started]:
    """The first event of each segment, newest first."""
    for path, end in _segments_newest_first(journal):
        yield decode_started(next(_whole_lines(path, 0, end)), path)


def _segments_newest_first(journal: Path) -> Iterator[tuple[Path, int | None]]:
    """Each with the bytes that count in it, if a later one has set a limit."""
    cuts: dict[int, int] = {}
    for epoch in reversed(epochs(journal)):
        path = epoch_folder(journal, epoch) / SEGMENT
        for line in _whole_lines(path, 0, cuts.get(epoch)):
            cuts |= decode_started(line, path).cuts
            yield path, cuts.get(epoch)
            break


def _usable_fold(segment: Path, end: int | None) -> Fold | None:
    try:
        fold = read_json(segment.with_name(FOLD), Fold)
    except (OSError, ValueError):
        return None
    size = segment.stat().st_size
    counted = size if end is None else min(size, end)
    return fold if fold.is_current() and 0 < fold.offset <= counted else None


def _events(path: Path, start: int, end: int | None) -> Iterator[AnyEvent]:
    for line in _whole_lines(path, start, end):
        if event := decode_event(line, path, start):
            yield event
        start += len(line)


def decode_event(line: bytes, path: Path, position: int) -> AnyEvent | None:
    """None, and a warning, if it is damaged: one bad block should not cost a month's history."""
    try:
        return _decoder.decode(line)
    except MALFORMED as error:
        log.warning(f"skipping {path} at byte {position}: {str(error)[:200]}")
        return None


def decode_started(line: bytes, path: Path) -> Started:
    try:
        version = msgspec.json.decode(line, type=_Versioned).version
        if version > VERSION:
            raise UserError(f"{path} has journal format {version}: upgrade Outlast")
        return msgspec.json.decode(line, type=Started)
    except MALFORMED as error:
        raise UserError(f"{path} does not begin as a journal does: {str(error)[:200]}") from None


def _whole_lines(path: Path, position: int, end: int | None) -> Iterator[bytes]:
    """An overlong line, which only damage makes, comes in pieces that will not decode."""
    try:
        with path.open("rb") as file:
            file.seek(position)
            while line := file.readline(MAX_JSON_BYTES):
                position += len(line)
                is_whole = line.endswith(b"\n") or len(line) == MAX_JSON_BYTES
                if not is_whole or (end is not None and position > end):
                    return
                yield line
    except FileNotFoundError:  # its supervisor was killed just after it claimed the epoch
        return
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
