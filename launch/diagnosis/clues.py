"""A clue is a log line that a rule recognised, with who said it and when."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from pathlib import PurePath
from signal import (
    SIGABRT,
    SIGBUS,
    SIGFPE,
    SIGHUP,
    SIGILL,
    SIGINT,
    SIGKILL,
    SIGSEGV,
    SIGTERM,
    Signals,
)

from ...run.journal.causes import Cause
from .prefixes import Prefixes, short_name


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
    """A pattern for a kind of log line, and what such a line means."""

    name: str
    role: Role
    cause: Cause | None
    pattern: str  # in the syntax that `re` and RE2 share; named groups become the clue's facts
    advice: str = ""
    continues: str = ""  # for a DETAIL, the name of the rule for the message's first line


@dataclass(slots=True, eq=False)
class Clue(Prefixes):
    """A log line that a rule recognised. Its `facts` gain those that the rule captured."""

    rule: Rule
    file: str
    line: int
    text: str
    parts: list["Clue"] = field(default_factory=list)
    """The other lines of its message that gave it a fact."""

    @property
    def role(self) -> Role:
        return self.rule.role

    @property
    def speaker(self) -> tuple[str, int | None, int | None, str | None]:
        """Who printed the line, as far as the log shows."""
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
    """Makes the clue for the whole line `text`, in which or in whose end the rule made `match`."""
    start = max(0, match.start() + len(text) - len(match.string) - _KEPT_CHARACTERS // 2)
    clue = Clue(rule, file, line, text[start : start + _KEPT_CHARACTERS].strip())
    clue.read_prefixes(text)
    if clue.rank is None:
        clue.rank = _rank_in_name(file)
    clue.learn(captured(match))
    return clue


def captured(match: re.Match[str]) -> dict[str, str]:
    """Gives a match's named groups. A name cannot be used twice, so `host_2` also gives `host`."""
    groups = match.groupdict().items()
    return {name.partition("_")[0]: value for name, value in groups if value is not None}


@lru_cache(maxsize=1)
def _rank_in_name(file: str) -> int | None:
    match = _RANK_FILE.search(PurePath(file).name)
    return int(match[1]) if match else None


_FIRST_WORDS = {
    "Aborted": SIGABRT,
    "Bus": SIGBUS,
    "Floating": SIGFPE,
    "Hangup": SIGHUP,
    "Illegal": SIGILL,
    "Interrupt": SIGINT,
    "Killed": SIGKILL,
    "Segmentation": SIGSEGV,
    "Terminated": SIGTERM,
}
_NAMES: dict[str, int] = {**_FIRST_WORDS, **Signals.__members__}
# A Python launcher that passes -9 on to sys.exit ends with 247.
_PASSED_ON = {256 - number: number for number in (SIGABRT, SIGBUS, SIGKILL, SIGSEGV, SIGTERM)}
_UNKNOWN_SIGNAL = 0


def signal_of(death: Clue) -> int | None:
    """Gives the number of the signal that ended the process, or None if the line tells of none.

    Launchers write one signal as -9, 137, 247, SIGKILL or Killed.
    """
    if name := death.facts.get("signal") or death.facts.get("status"):
        return int(name) if name.isdigit() else _NAMES.get(name, _UNKNOWN_SIGNAL)
    code = death.number("code") or 0
    if code < 0:
        return -code
    return code - 128 if 128 < code < 160 else _PASSED_ON.get(code)


def was_killed(death: Clue) -> bool:
    return signal_of(death) == SIGKILL


def was_told_to_end(death: Clue) -> bool:
    """Tells whether the process ended on a signal by which someone else asked it to."""
    return signal_of(death) in (SIGTERM, SIGINT, SIGHUP)
