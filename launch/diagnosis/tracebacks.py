"""Finds the line that ends each Python traceback, whatever the exception's name and the prefix.

A frame shows what precedes every line of its traceback. The exception is the next line that
has the same prefix and is not indented. Prefixes are compared without their digits, because
times and ranks differ from line to line.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_HEADER = b"Traceback (most recent call last)"
_FRAME = re.compile(rb'File "[^"]*", line (?:, in |$)')
_END_OF_BOX = "╰─".encode()  # Rich draws its frames in a box
_EXCEPTION = re.compile(rb" ?((?:[\w<>]+\.)+\w+|_?[A-Z]\w*[a-z]\w*)(?:: |:?\s*$)")
_MINOR_LEVEL = re.compile(rb"\b(?:WARN(?:ING)?|INFO|DEBUG)\b|(?:^|[ :\[])[WI] ::")
_DIGITS = b"0123456789"
_LINES_WITHOUT_A_FRAME = 100  # lines without a frame, after which a traceback was cut short
_LONGEST_PREFIX = 300
_MOST_PREFIXES = 16
_BYTES_AT_ONCE = 4096


class ExceptionLine(NamedTuple):
    """A line that ends a traceback, and where it lies in its block."""

    begin: int
    end: int
    prefix: bytes
    """Without its digits."""

    @property
    def was_logged(self) -> bool:
        """A logger printed it as a warning or a notice, so it was probably handled."""
        return bool(_MINOR_LEVEL.search(self.prefix))


class TracebackFinder:
    """Follows the tracebacks of one file from block to block."""

    def __init__(self) -> None:
        # The end of a log may start in the middle of a traceback.
        self._open = 1
        self._header_seen = False
        self._lines_left = _LINES_WITHOUT_A_FRAME
        self._indented: dict[bytes, bool] = {}
        """For each prefix, whether its latest line was a frame or a frame's source."""
        self._names: set[bytes] = set()

    def exceptions(self, block: bytes, start: int, stop: int) -> Iterator[ExceptionLine]:
        """Those in block[start:stop]."""
        while start < stop:
            if not self._open:
                if (header := block.find(_HEADER, start, stop)) < 0:
                    return
                start = block.rfind(b"\n", start, header) + 1 or start
            end = block.find(b"\n", start + _BYTES_AT_ONCE, stop)
            part = block[start : stop if end < 0 else end]
            bare_lines = part.translate(None, _DIGITS).split(b"\n")
            for line, bare in zip(part.split(b"\n"), bare_lines, strict=True):
                if (prefix := self._read(bare[: 4 * _LONGEST_PREFIX])) is not None:
                    yield ExceptionLine(start, start + len(line), prefix)
                start += len(line) + 1

    def _read(self, line: bytes) -> bytes | None:
        """Takes a line without its digits. Gives its prefix if it ends a traceback."""
        is_header, frame_prefix = _kind_of(line)
        if is_header:
            if not self._open:
                self._indented = {}
                self._names = set()
            self._open = self._open + 1 if self._header_seen else 1
            self._header_seen = True
            self._lines_left = _LINES_WITHOUT_A_FRAME
        elif frame_prefix is not None:
            if frame_prefix in self._indented or len(self._indented) < _MOST_PREFIXES:
                self._indented[frame_prefix] = True
            self._lines_left = _LINES_WITHOUT_A_FRAME
        elif self._lines_left <= 0:
            self._open = 0
            self._header_seen = True
        else:
            self._lines_left -= 1
            if self._open:
                return self._close(line)
        return None

    def _close(self, line: bytes) -> bytes | None:
        if not (found := _exception_in(line, tuple(self._indented))):
            return None
        prefix, name = found
        # When ranks raise together, their last lines come one after another.
        if not (self._indented[prefix] or name in self._names):
            return None
        self._indented[prefix] = False
        self._names.add(name)
        self._open -= 1
        self._lines_left = _LINES_WITHOUT_A_FRAME
        return prefix


def after_prefix(line: bytes, prefix: bytes) -> bytes:
    """What follows the prefix, which was found without the line's digits."""
    left = len(prefix)
    for at, byte in enumerate(line):
        if byte not in _DIGITS:
            if not left:
                return line[at:]
            left -= 1
    return b""


@lru_cache(maxsize=4096)
def _kind_of(line: bytes) -> tuple[bool, bytes | None]:
    """Whether it is a header, and its prefix if it is a frame."""
    return _HEADER in line, _prefix_of_frame(line)


@lru_cache(maxsize=4096)
def _exception_in(line: bytes, prefixes: tuple[bytes, ...]) -> tuple[bytes, bytes] | None:
    """The line's prefix and the name that directly follows it."""
    prefix = max(filter(line.startswith, prefixes), key=len, default=None)
    if prefix is None or not (exception := _EXCEPTION.match(line, len(prefix))):
        return None
    return prefix, exception[1]


def _prefix_of_frame(line: bytes) -> bytes | None:
    at = line.find(b'File "', 0, _LONGEST_PREFIX)
    if at >= 0 and _FRAME.match(line, at):
        return line[:at].rstrip()
    at = line.find(_END_OF_BOX, 0, _LONGEST_PREFIX)
    return line[:at].rstrip() if at >= 0 else None
