"""Finds the clues in blocks of log text, in linear time and bounded memory.

RE2 searches a block for all rules at once, so Python sees only the lines that match one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import re2

from .clues import Clue, Role, Rule, make_clue
from .rules import PROGRESS, RULES

MAX_CLUES = 100_000
# After this many repeats of known clues, a rule that keeps repeating rests until the next block.
FLOOD_REPEATS = 50_000
_REPEATS_BEFORE_REST = 100
_LINE_BYTES = 2000
_PROGRESS_WINDOW = 1 << 16

# The last line of a file: it tells how old a kernel message is, where the log has only uptimes.
LAST_LINE = Rule("last line", Role.CONTEXT, None, r"^(?:<\d>)?\[ *\d+\.\d{6}\]")
_SYSTEM_LOG = re.compile(
    r"\[ *\d+\.\d{6}\] |\[\w{3} \w{3} +\d+ [\d:]{8} \d{4}\] |kern +:"  # dmesg
    r"|(?:\w{3} +\d+ [\d:]{8}|[\d-]{10}T\S+) \S+ (?!slurm)(?:kernel|[\w.-]+\[\d+\]): "  # syslog
)
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROLS = bytes([*range(9), 11, 12, *range(14, 32), 127])
_TO_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))


class Scanner:
    def __init__(self) -> None:
        self._kept: dict[Rule, dict[Hashable, Clue]] = defaultdict(dict)
        self._count = 0
        self._repeats = 0
        self._file = ""
        self._numbered = b""
        """The block that is being searched, with only those line ends that count."""
        self._progress_line = 0
        self._heading: Clue | None = None
        self._summaries: dict[int | None, list[Clue]] = {}

    def clues(self) -> list[Clue]:
        found = (clue for kept in self._kept.values() for clue in kept.values())
        return sorted(found, key=lambda clue: (clue.file, clue.line))

    def scan(self, file: str, blocks: Iterable[bytes]) -> None:
        self._file, self._progress_line, self._summaries, self._heading = file, 0, {}, None
        line, tail, has_lf = 1, b"", False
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
                self._progress_line, start = line, end
            line = self._search(block, start, len(block), line)
            tail = block[-_LINE_BYTES:].rstrip() or tail
        self._add(LAST_LINE, tail.rpartition(b"\n")[2], line)

    def _search(self, block: bytes, start: int, stop: int, line: int) -> int:
        """Keeps the clues in block[start:stop], which starts at `line`. Returns its last line."""
        resting: frozenset[int] = frozenset()
        repeats: Counter[int] = Counter()
        while start < stop and (match := _any_rule(resting).search(block, start, stop)):
            begin, end = _line_around(block, *match.span())
            line += self._numbered.count(b"\n", start, begin)
            start = end
            text = block[begin : min(end, begin + 2 * _LINE_BYTES)]
            if not (matching := _which_rules().Match(text)):
                continue
            first = min(matching)
            if self._add(RULES[first], text, line):
                repeats[first] = 0
                continue
            self._repeats += 1
            repeats[first] += 1
            if self._repeats > FLOOD_REPEATS and repeats[first] > _REPEATS_BEFORE_REST:
                resting |= set(matching)
        return line + self._numbered.count(b"\n", start, stop)

    def _add(self, rule: Rule, text: bytes, line: int) -> bool:
        """Whether the line told anything new, and its rule has not yet said too much."""
        match = _compiled(rule).search(text.decode(errors="replace"))
        if not match:
            return False
        if rule.role not in (Role.SYSTEM, Role.CONTEXT) and _SYSTEM_LOG.match(match.string):
            return False  # some daemon's own trouble
        clue = make_clue(rule, match, self._file, line)
        if rule.name.startswith("summary") and not self._join_summary(clue):
            return True
        if rule.name == "heading":
            self._heading = clue
        elif self._heading and clue.time is None and 0 < line - self._heading.line <= 2:
            clue.time, clue.host = self._heading.time, self._heading.host
            clue.facts = self._heading.facts | clue.facts
        minute = clue.time and clue.time // 60
        # Lines that one rule claims without capturing what tells them apart.
        detail = clue.text if rule.role in (Role.SYSTEM, Role.EXCEPTION, Role.PROGRESS) else ""
        key = (clue.speaker, minute, detail, *clue.facts.values())
        kept = self._kept[rule]
        if key in kept and kept[key].line >= self._progress_line:
            return False
        self._count += kept.pop(key, None) is None
        kept[key] = clue
        if self._count > MAX_CLUES:
            self._forget_oldest_of_commonest()
        return len(kept) < MAX_CLUES // 2

    def _join_summary(self, clue: Clue) -> bool:
        """Gathers the lines of one entry in torchrun's summary. True once it is complete."""
        if clue.rule.name == "summary time":
            self._summaries[clue.task] = []
        parts = self._summaries.setdefault(clue.task, [])
        if clue.role is Role.CONTEXT:
            parts[:] = [*parts[-2:], clue]
            return False
        # Without labels, only adjacent lines surely come from the same launcher.
        for distance, part in enumerate(reversed(self._summaries.pop(clue.task)), 1):
            if clue.task is None and clue.line - part.line != distance:
                break
            clue.time = clue.time or part.time
            clue.host = clue.host or part.host
            clue.rank = part.rank if clue.rank is None else clue.rank
        if clue.host and clue.rank is not None:
            clue.text += f" [rank {clue.rank} on {clue.host}]"
        return True

    def _forget_oldest_of_commonest(self) -> None:
        kept = max(self._kept.values(), key=len)
        for key in list(islice(kept, len(kept) // 10 + 1)):
            del kept[key]
            self._count -= 1


def _plain(raw: bytes) -> bytes:
    """Without colours, control characters, no-break spaces and the CR of a CRLF."""
    if b"\x1b" in raw:
        raw = _COLOUR.sub(b"", raw)
    if b"\r" in raw:
        raw = raw.replace(b"\r\n", b"\n")
    if b"\xa0" in raw:
        raw = raw.replace(b"\xc2\xa0", b" ")
    return raw.translate(_TO_SPACES)


def _last_progress(block: bytes, numbered: bytes) -> list[tuple[int, int]]:
    """Where the block's last two progress lines lie. A bar counts once, however often redrawn."""
    lines: list[tuple[int, int]] = []
    stop = len(block)
    while stop > 0 and len(lines) < 2:
        start = block.rfind(b"\n", 0, max(0, stop - _PROGRESS_WINDOW)) + 1
        spans = {_line_around(block, *m.span()) for m in _progress().finditer(block, start, stop)}
        for begin, end in sorted(spans, reverse=True):
            if begin < stop and len(lines) < 2 and not _which_rules().Match(block[begin:end]):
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
    """Without its groups, which would take RE2 off its fast path."""
    return b"(?m:%s)" % re.sub(r"\(\?P<\w+>", "(?:", pattern).encode()


@lru_cache(maxsize=16)
def _any_rule(resting: frozenset[int]) -> Any:
    patterns = (_for_re2(rule.pattern) for i, rule in enumerate(RULES) if i not in resting)
    return re2.compile(b"|".join(patterns), _options())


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
