"""Finds the line that ends each Python traceback, whatever the exception's name and the prefix.

A frame shows what precedes every line of its traceback. The exception is the next line that
has the same prefix and is not indented. Prefixes are compared without their digits, because
times and ranks differ from line to line.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = b"Traceback (most recent call last)"
_FRAME = re.compile(rb'File "[^"]*", line (?:, in |$)')
_END_OF_BOX = "╰─".encode()  # Rich draws its frames in a box
_EXCEPTION = re.compile(rb" ?((?:[\w<>]+\.)+\w+|_?[A-Z]\w*[a-z]\w*)(?:: |:?\s*$)")
_MINOR_LEVEL = re.compile(rb"\b(?:WARN(?:ING)?|INFO|DEBUG)\b|(?:^|[ :\[])[WI] ::")
_DIGITS = b"0123456789"
_PATIENCE = 100  # lines without a frame, after which a traceback was cut short
_LONGEST_PREFIX = 300
_MOST_PREFIXES = 16


class Raised(NamedTuple):
    begin: int
    """Where the line starts in the block."""
    name: int
    """Where the exception's name starts."""
    end: int
    logged: bool
    """A logger printed it as a warning or a notice, so it was probably handled."""


class Tracebacks:
    """Follows the tracebacks of one file from block to block."""

    def __init__(self) -> None:
        self._open = 0
        self._patience = 0
        self._indented: dict[bytes, bool] = {}
        """For each prefix, whether its latest line was a frame or a frame's source."""
        self._names: set[bytes] = set()

    def exceptions(self, block: bytes, start: int, stop: int) -> Iterator[Raised]:
        """Those in block[start:stop]."""
        while start < stop:
            if not self._open:
                if (header := block.find(_HEADER, start, stop)) < 0:
                    return
                start = block.rfind(b"\n", start, header) + 1 or start
                self._indented, self._names = {}, set()
            end = block.find(b"\n", start, stop)
            end = stop if end < 0 else end
            line = block[start : min(end, start + 4 * _LONGEST_PREFIX)]
            if (prefix := self._read(line.translate(None, _DIGITS))) is not None:
                logged = bool(_MINOR_LEVEL.search(prefix))
                yield Raised(start, start + _width(prefix, line), end, logged)
            start = end + 1

    def _read(self, line: bytes) -> bytes | None:
        """Takes a line without its digits. Gives its prefix if it ends a traceback."""
        if _HEADER in line:
            self._open, self._patience = self._open + 1, _PATIENCE
            return None
        if (prefix := _prefix_of_frame(line)) is not None:
            if prefix in self._indented or len(self._indented) < _MOST_PREFIXES:
                self._indented[prefix] = True
            self._patience = _PATIENCE
            return None
        self._patience -= 1
        if self._patience < 0:
            self._open = 0
            return None
        prefix = max(filter(line.startswith, self._indented), key=len, default=None)
        if prefix is None:
            return None
        if not (exception := _EXCEPTION.match(line, len(prefix))):
            return None
        # When ranks raise together, their last lines come one after another.
        if not (self._indented[prefix] or exception[1] in self._names):
            return None
        self._indented[prefix] = False
        self._names.add(exception[1])
        self._open, self._patience = self._open - 1, _PATIENCE
        return prefix


def _prefix_of_frame(line: bytes) -> bytes | None:
    at = line.find(b'File "', 0, _LONGEST_PREFIX)
    if at >= 0 and _FRAME.match(line, at):
        return line[:at].rstrip()
    at = line.find(_END_OF_BOX, 0, _LONGEST_PREFIX)
    return line[:at].rstrip() if at >= 0 else None


def _width(prefix: bytes, line: bytes) -> int:
    """How much of the line the prefix takes, with its digits put back."""
    left = len(prefix)
    for at, byte in enumerate(line):
        if byte not in _DIGITS:
            if not left:
                return at
            left -= 1
    return len(line)
