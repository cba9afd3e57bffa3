"""Finds the clues in blocks of log text, in linear time and bounded memory.

RE2 searches a block for all rules at once, so Python sees only the lines that match one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any

import re2

from .clues import Clue, Role, Rule, captured, make_clue
from .messages import MultilineMessages
from .prefixes import is_system_log, unwrap_docker_json
from .rules import FINAL_OUTPUT, LAST_LINE, LOGGED, PROGRESS, RAISED, ROUTINE, RULES
from .tracebacks import ExceptionLine, TracebackFinder, after_prefix

MAX_CLUES = 100_000
# After this many repeats of known clues, a line that keeps repeating is skipped unread.
FLOOD_REPEATS = 50_000
_LINE_BYTES = 2000
_LAST_LINES = 3
_PROGRESS_WINDOW = 1 << 16

_CONTINUED = {rule.continues for rule in RULES}
_NOT_BLANK = re.compile(rb"\S[^\n]*")
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROLS = bytes([*range(9), 11, 12, *range(14, 32), 127])
_TO_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))
_STALE_AFTER_REPEATS = 100  # repeats of one wording that tell nothing new
# What such a line means can turn on a number in it: an Xid, a signal, a host, a peer.
_NUMBERS_MATTER = (Role.SYSTEM, Role.HARDWARE, Role.DEATH, Role.UNREACHABLE, Role.LINK)
_HEX_DIGITS = b"0123456789abcdef"


class LogScanner:
    """Collects the clues in one job's logs, which it is given file by file."""

    def __init__(self) -> None:
        self._kept: dict[Rule, dict[Hashable, Clue]] = defaultdict(dict)
        self._count = 0
        self._repeats = 0
        self._file = ""
        self._numbered = b""
        """The block that is being searched, with only those line ends that count."""
        self._progress_line = 0
        self._exception_line = 0
        self._messages = MultilineMessages()
        self._tracebacks = TracebackFinder()

    def clues(self) -> list[Clue]:
        """Gives the clues so far, in the order of their files and lines."""
        found = (clue for kept in self._kept.values() for clue in kept.values())
        return sorted(found, key=lambda clue: (clue.file, clue.line))

    def scan(self, file: str, blocks: Iterable[bytes]) -> None:
        """Reads one file, whose blocks each end at the end of a line."""
        self._file = file
        self._progress_line = 0
        self._exception_line = 0
        self._messages = MultilineMessages()
        self._tracebacks = TracebackFinder()
        line, has_lf = 1, False
        last_lines: list[tuple[int, bytes]] = []
        for raw in blocks:
            plain = _plain(raw)
            # A progress bar's CR ends what one rank said, but editors start no new line there.
            block = plain.replace(b"\r", b"\n")
            has_lf = has_lf or b"\n" in plain
            self._numbered = plain if has_lf else block
            # Only the latest steps matter: they show what the job survived, and its pace.
            start = 0
            for begin, end in _last_progress(block, self._numbered):
                line = self._search(block, start, begin, line)
                self._add(PROGRESS, block[begin:end][: 2 * _LINE_BYTES], line)
                self._progress_line = line
                start = end
            line = self._search(block, start, len(block), line)
            last_lines = [*last_lines, *self._last_lines(block, line)][-_LAST_LINES:]
        self._add_last_lines(last_lines)

    def _search(self, block: bytes, start: int, stop: int, line: int) -> int:
        """Keeps the clues in block[start:stop], which starts at `line`. Returns its last line."""
        self._match_rules(block, start, stop, line)
        flood = FloodFilter()
        for raised in self._tracebacks.exceptions(block, start, stop):
            line += self._numbered.count(b"\n", start, raised.begin)
            start = raised.begin
            self._exception_line = line
            text = block[raised.begin : min(raised.end, raised.begin + 2 * _LINE_BYTES)]
            if wording(text) not in flood.stale_wordings:
                was_new = self._add_exception(text, raised, line)
                self._repeats += not was_new
                if self._repeats > FLOOD_REPEATS:
                    flood.note(RAISED, text, was_new=was_new)
        return line + self._numbered.count(b"\n", start, stop)

    def _match_rules(self, block: bytes, start: int, stop: int, line: int) -> None:
        repeats = 0
        for begin, end in _matching_lines(block, start, stop):
            line += self._numbered.count(b"\n", start, begin)
            start = end
            text = block[begin : min(end, begin + 2 * _LINE_BYTES)]
            rule = _first_rule(text)
            if rule is None or self._add(rule, text, line):
                continue
            self._repeats += 1
            repeats += 1
            if self._repeats > FLOOD_REPEATS and repeats > _STALE_AFTER_REPEATS:
                self._match_rules_in_flood(block, start, stop, line)
                return

    def _match_rules_in_flood(self, block: bytes, start: int, stop: int, line: int) -> None:
        """Matches line by line, so that a line which repeats an earlier one costs one look-up."""
        part, flood, end = block[start:stop], FloodFilter(), start - 1
        for text, words in zip(part.split(b"\n"), wording(part).split(b"\n"), strict=True):
            begin, end = end + 1, end + 1 + len(text)
            if words in flood.stale_wordings or text in flood.stale_lines:
                continue
            line += self._numbered.count(b"\n", start, begin)
            start = begin
            if len(text) > 2 * _LINE_BYTES:
                self._match_long_line(text, line)
            elif rule := _first_rule(text):
                flood.note(rule, text, was_new=self._add(rule, text, line))
            else:
                flood.stale_lines.add(text)

    def _match_long_line(self, text: bytes, line: int) -> None:
        for begin, end in _matching_lines(text, 0, len(text)):
            piece = text[begin : min(end, begin + 2 * _LINE_BYTES)]
            if rule := _first_rule(piece):
                self._add(rule, piece, line)

    def _add_exception(self, text: bytes, raised: ExceptionLine, line: int) -> bool:
        """Where no rule matched the whole line, they are tried on what follows its prefix."""
        if _first_rule(text):
            return False
        skip = len(text) - len(after_prefix(text, raised.prefix))
        rule = LOGGED if raised.was_logged else _first_rule(text[skip:]) or RAISED
        return self._add(rule, text, line, skip)

    def _last_lines(self, block: bytes, line: int) -> list[tuple[int, bytes]]:
        """Gives the block's last lines, with their numbers. The block ends at `line`.

        Blank lines and the summary that W&B prints as a process exits are passed over.
        """
        start = max(0, len(block) - _LAST_LINES * _LINE_BYTES)
        lines = _NOT_BLANK.finditer(block, start)
        found = [match for match in lines if b"wandb:" not in match[0]][-_LAST_LINES:]
        return [(line - self._numbered.count(b"\n", m.start()), m[0]) for m in found]

    def _add_last_lines(self, last_lines: list[tuple[int, bytes]]) -> None:
        for line, text in last_lines:
            if line > self._exception_line and not _first_rule(text) and not ROUTINE.search(text):
                self._add(FINAL_OUTPUT, text, line)
        for line, text in last_lines[-1:]:
            self._add(LAST_LINE, text, line)

    def _add(self, rule: Rule, raw: bytes, line: int, skip: int = 0) -> bool:
        """Makes a clue of a line that matched `rule`. Gives whether it told anything new.

        A rule that has already given very many clues counts as telling nothing new.
        """
        text = raw.decode(errors="replace")
        match = _compiled(rule).search(raw[skip:].decode(errors="replace") if skip else text)
        if not match:
            return False
        if rule.role not in (Role.SYSTEM, Role.CONTEXT, Role.DETAIL) and is_system_log(text):
            return False  # some daemon's own trouble
        clue = make_clue(rule, match, text, self._file, line)
        if rule.role is Role.DETAIL:
            return self._messages.add_detail(clue, captured(match))
        if rule.name in _CONTINUED:
            self._messages.begin(clue)
        return not self._messages.join(clue) or self._keep(clue)

    def _keep(self, clue: Clue) -> bool:
        """Stores a clue and gives True, unless it repeats one from after the last step."""
        rule = clue.rule
        minute = clue.time and clue.time // 60
        # Lines that one rule claims without capturing what tells them apart.
        detail = clue.text if rule.role in (Role.SYSTEM, Role.EXCEPTION, Role.PROGRESS) else ""
        place = clue.line if rule.name in _CONTINUED else 0
        key = (clue.speaker, minute, detail, place, *clue.facts.values())
        kept = self._kept[rule]
        if key in kept and kept[key].line >= self._progress_line:
            return False
        self._count += kept.pop(key, None) is None
        kept[key] = clue
        if self._count > MAX_CLUES:
            self._forget_oldest_of_commonest()
        return len(kept) < MAX_CLUES // 2

    def _forget_oldest_of_commonest(self) -> None:
        kept = max(self._kept.values(), key=len)
        for key in list(islice(kept, len(kept) // 10 + 1)):
            del kept[key]
            self._count -= 1


def _plain(raw: bytes) -> bytes:
    """Removes Docker's JSON, colours, control characters, no-break spaces and CRLF's CR."""
    if raw.startswith(b'{"log":'):
        raw = b"\n".join(map(unwrap_docker_json, raw.split(b"\n")))
    if b"\x1b" in raw:
        raw = _COLOUR.sub(b"", raw)
    if b"\r" in raw:
        raw = raw.replace(b"\r\n", b"\n")
    if b"\xa0" in raw:
        raw = raw.replace(b"\xc2\xa0", b" ")
    return raw.translate(_TO_SPACES)


def _matching_lines(block: bytes, start: int, stop: int) -> Iterator[tuple[int, int]]:
    while start < stop and (match := _any_rule().search(block, start, stop)):
        begin, start = _line_around(block, *match.span())
        yield begin, start


def _first_rule(text: bytes) -> Rule | None:
    matching = _which_rules().Match(text)
    return RULES[min(matching)] if matching else None


def _last_progress(block: bytes, numbered: bytes) -> list[tuple[int, int]]:
    """Where the block's last two progress lines lie. A bar counts once, however often redrawn."""
    lines: list[tuple[int, int]] = []
    stop = len(block)
    while stop > 0 and len(lines) < 2:
        start = block.rfind(b"\n", 0, max(0, stop - _PROGRESS_WINDOW)) + 1
        spans = {_line_around(block, *m.span()) for m in _progress().finditer(block, start, stop)}
        for begin, end in sorted(spans, reverse=True):
            if begin < stop and len(lines) < 2 and not _first_rule(block[begin:end]):
                lines.append((begin, end))
                stop = numbered.rfind(b"\n", 0, begin) + 1
        stop = min(stop, start)
    return lines[::-1]


def _line_around(block: bytes, start: int, end: int) -> tuple[int, int]:
    """The line of a match, or the part near it where the line is enormous."""
    low, high = max(0, start - _LINE_BYTES), min(len(block), start + _LINE_BYTES)
    newline = block.find(b"\n", start, high)
    return block.rfind(b"\n", low, start) + 1 or low, max(end, high) if newline < 0 else newline


def _options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # so that no byte is invalid
    options.never_nl = True
    options.max_mem = 32 << 20
    return options


def _for_re2(pattern: str) -> bytes:
    """Gives the pattern without its groups, which would take RE2 off its fast path."""
    return b"(?m:%s)" % re.sub(r"\(\?P<\w+>", "(?:", pattern).encode()


@cache
def _any_rule() -> Any:
    return re2.compile(b"|".join(_for_re2(rule.pattern) for rule in RULES), _options())


@cache
def _which_rules() -> Any:
    rules = re2.Set.SearchSet(_options())
    for rule in RULES:
        rules.Add(_for_re2(rule.pattern))
    rules.Compile()
    return rules


@cache
def _progress() -> Any:
    return re2.compile(_for_re2(PROGRESS.pattern), _options())


@cache
def _compiled(rule: Rule) -> re.Pattern[str]:
    return re.compile(rule.pattern, re.ASCII)


def wording(text: bytes) -> bytes:
    """The text without its numbers, such as times, ranks and addresses."""
    return text.translate(None, _HEX_DIGITS)


class FloodFilter:
    """Tells which lines of a flood of errors can be skipped unread.

    A line is stale if it differs only in its numbers from many that told nothing new.
    """

    def __init__(self) -> None:
        self.stale_lines: set[bytes] = set()
        self.stale_wordings: set[bytes] = set()
        self._repeats: Counter[bytes] = Counter()

    def note(self, rule: Rule, text: bytes, *, was_new: bool) -> None:
        words = wording(text)
        if was_new or rule.role is Role.DETAIL:  # the same detail may belong to the next message
            self._repeats[words] = 0
        elif rule.role in _NUMBERS_MATTER:
            self.stale_lines.add(text)
        else:
            self._repeats[words] += 1
            if self._repeats[words] > _STALE_AFTER_REPEATS:
                self.stale_wordings.add(words)
