"""A clue is a log line that a rule recognised, with who said it and when."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from pathlib import PurePath

from ...run.journal.causes import Cause
from .prefixes import read_prefixes, short_name


class Role(Enum):
    """What a line can prove."""

    HARDWARE = auto()  # the speaker's own node is broken
    FAULT = auto()  # a definite cause, which is not the node's fault
    GPU_SYMPTOM = auto()  # a GPU error that either software or hardware can cause
    EXCEPTION = auto()  # a Python exception that no other rule explains
    DEATH = auto()  # a process ended, with an exit `code` or a `signal`
    UNREACHABLE = auto()  # a launcher lost touch with a node; the cause if nothing failed first
    LINK = auto()  # a network port or transfer failed; the cause if no process died first
    WAITING = auto()  # the speaker gave up waiting for others
    COLLATERAL = auto()  # the speaker noticed that another process had gone
    HINT = auto()  # the cause only when nothing better is found
    FAILURE = auto()  # something failed, and the line does not say why
    STOP = auto()  # the job was told to end, so what follows is teardown
    SYSTEM = auto()  # from the kernel or Slurm's controller, so it may concern another job
    PROGRESS = auto()  # a step finished
    LAYOUT = auto()  # where ranks run
    DETAIL = auto()  # a later line of a message, which adds its facts to the first line's clue
    CONTEXT = auto()  # explains nothing alone; looked up by the rule's name


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    role: Role
    cause: Cause | None
    pattern: str  # in the syntax that `re` and RE2 share; named groups become the clue's facts
    advice: str = ""
    continues: str = ""  # for a DETAIL, the name of the rule for the message's first line


@dataclass(slots=True, eq=False)
class Clue:
    """`Prefixes` describes the fields from `time` on."""

    rule: Rule
    file: str
    line: int
    text: str
    facts: dict[str, str]
    time: float | None = None
    zone: int | None = None
    rank: int | None = None
    task: int | None = None
    host: str | None = None
    uncaught: bool = False
    parts: list["Clue"] = field(default_factory=list)
    """The other lines of its message that gave it a fact."""

    @property
    def role(self) -> Role:
        return self.rule.role

    @property
    def speaker(self) -> tuple[str, int | None, int | None, str | None]:
        return self.file, self.task, self.rank, self.host

    def number(self, fact: str) -> int | None:
        return int(self.facts[fact]) if fact in self.facts else None

    def learn(self, facts: dict[str, str]) -> None:
        """Takes facts that a rule captured, which outrank what the prefixes say."""
        self.facts |= facts
        if "rank" in facts:
            self.rank = int(facts["rank"])
        if "task" in facts:
            self.task = int(facts["task"])
        if "host" in facts:
            self.host = short_name(facts["host"])


_RANK_FILE = re.compile(r"(?<![a-z])(?<!local.)rank[-_.]?(\d{1,7})", re.IGNORECASE)
_KEPT_CHARACTERS = 400


def make_clue(rule: Rule, match: re.Match[str], text: str, file: str, line: int) -> Clue:
    """`text` is the whole line, and `match` is the rule's, in that line or in its end."""
    said = read_prefixes(text)
    start = max(0, match.start() + len(text) - len(match.string) - _KEPT_CHARACTERS // 2)
    clue = Clue(
        rule,
        file,
        line,
        text[start : start + _KEPT_CHARACTERS].strip(),
        said.facts,
        time=said.time,
        zone=said.zone,
        rank=_rank_in_name(file) if said.rank is None else said.rank,
        task=said.task,
        host=said.host,
        uncaught=said.uncaught,
    )
    clue.learn(captured(match))
    return clue


def captured(match: re.Match[str]) -> dict[str, str]:
    """A pattern cannot use a group's name twice, so `host_2` also gives the fact `host`."""
    groups = match.groupdict().items()
    return {name.partition("_")[0]: value for name, value in groups if value is not None}


@lru_cache(maxsize=1)
def _rank_in_name(file: str) -> int | None:
    match = _RANK_FILE.search(PurePath(file).name)
    return int(match[1]) if match else None
