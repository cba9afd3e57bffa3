"""Slurm's short way to write many names: `gpu[01-03,07],login`."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from ...run.errors import UserError

MOST_NAMES = 100_000
LONGEST_NAME = 255

_TERM = re.compile(r"(?:\[[^\]]*\]?|[^,\s\[])++")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})")


class HostlistError(UserError):
    """A host list is malformed, or too large."""

    def __init__(self, text: str, why: str) -> None:
        shown = text if len(text) <= 60 else f"{text[:60]}..."
        super().__init__(f"{shown!r} is not a list of hosts such as gpu[01-04,07]: {why}")


def expand(text: str, most: int = MOST_NAMES) -> list[str]:
    """Gives the names in the order written, with any repeats.

    They are counted before any is written out, so a short text cannot fill the memory.
    """
    names: list[str] = []
    for term in _TERM.findall(text):
        pieces = _pieces(term)
        if len(names) + math.prod(piece.size for piece in pieces) > most:
            raise HostlistError(term, f"it makes over {most:,} names")
        names += map("".join, itertools.product(*(piece.choices for piece in pieces)))
    return names


def compress(names: Iterable[str]) -> str:
    """Writes names as a host list. It does not sort, so `expand` gives back the same order."""
    terms = []
    for (prefix, numbered), group in itertools.groupby(
        map(_split, names), key=lambda parts: (parts[0], bool(parts[1]))
    ):
        numbers = [number for _, number in group]
        if numbered and len(numbers) > 1:
            terms.append(f"{prefix}[{_ranges(numbers)}]")
        else:
            terms += [prefix + number for number in numbers]
    return ",".join(terms)


class _Piece(NamedTuple):
    """A stretch of a name: its possible texts, how many they are, and the longest one's length."""

    choices: Iterable[str]
    size: int
    width: int


def _pieces(term: str) -> list[_Piece]:
    pieces = []
    width = 0
    for index, part in enumerate(re.split(r"\[([^\[\]]*)\]", term, maxsplit=LONGEST_NAME + 1)):
        pieces.append(_numbers(term, part) if index % 2 else _literal(term, part))
        if (width := width + pieces[-1].width) > LONGEST_NAME:
            raise HostlistError(term, f"a name has over {LONGEST_NAME} characters")
    return pieces


def _literal(term: str, text: str) -> _Piece:
    if "[" in text or "]" in text:
        raise HostlistError(term, "its brackets do not pair up")
    if not text.isprintable():
        raise HostlistError(term, "it holds a control character")
    return _Piece([text], 1, len(text))


def _numbers(term: str, text: str) -> _Piece:
    spans: list[tuple[range, int]] = []
    for one in text.split(","):
        if not (match := _RANGE.fullmatch(one)):
            raise HostlistError(term, "brackets hold only numbers and ranges")
        low, high = int(match[1]), int(match[2] or match[1])
        if high < low:
            raise HostlistError(term, f"{one} runs backwards")
        spans.append((range(low, high + 1), len(match[1])))
    return _Piece(
        (str(number).zfill(digits) for span, digits in spans for number in span),
        sum(len(span) for span, _ in spans),
        max(max(digits, len(str(span[-1]))) for span, digits in spans),
    )


def _split(name: str) -> tuple[str, str]:
    """Splits a name into its prefix and the digits that end it."""
    match = _LAST_NUMBER.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def _ranges(numbers: list[str]) -> str:
    """Joins consecutive numbers into ranges, and keeps their leading zeros."""
    runs = [[numbers[0]]]
    for number in numbers[1:]:
        run = runs[-1]
        if number == str(int(run[-1]) + 1).zfill(len(run[0])):
            run.append(number)
        else:
            runs.append([number])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
