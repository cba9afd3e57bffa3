"""A clue is a log line that a rule recognised, with who said it and when."""

import re
from dataclasses import dataclass
from datetime import date
from enum import Enum, auto
from pathlib import PurePath

from ...run.causes import Cause


class Role(Enum):
    """What a line can prove."""

    HARDWARE = auto()  # the speaker's own node is broken
    FAULT = auto()  # a definite cause, which is not the node's fault
    GPU_SYMPTOM = auto()  # a GPU error that either software or hardware can cause
    EXCEPTION = auto()  # a Python exception that no other rule explains
    DEATH = auto()  # a process ended, with an exit `code` or a signal
    LINK = auto()  # a network port or transfer failed; the cause if no process died first
    WAITING = auto()  # the speaker gave up waiting for others
    COLLATERAL = auto()  # the speaker noticed that another process had gone
    HINT = auto()  # the cause only when nothing better is found
    STOP = auto()  # the job was told to end, so what follows is teardown
    SYSTEM = auto()  # from the kernel or Slurm's controller, so it may concern another job
    PROGRESS = auto()  # a step finished
    LAYOUT = auto()  # where ranks run
    CONTEXT = auto()  # explains nothing alone; looked up by the rule's name


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    role: Role
    cause: Cause | None
    pattern: str  # in the syntax that `re` and RE2 share; named groups become the clue's facts
    advice: str = ""


@dataclass(slots=True, eq=False)
class Clue:
    rule: Rule
    file: str
    line: int
    text: str
    facts: dict[str, str]
    time: float | None = None  # seconds into the year, which most log lines omit
    rank: int | None = None
    task: int | None = None  # from `srun --label`
    host: str | None = None
    uncaught: bool = False  # printed by PyTorch's exception hook, so the process died of it

    @property
    def role(self) -> Role:
        return self.rule.role

    @property
    def speaker(self) -> tuple[str, int | None, int | None, str | None]:
        return self.file, self.task, self.rank, self.host

    def number(self, fact: str) -> int | None:
        return int(self.facts[fact]) if fact in self.facts else None


YEAR = 366 * 86400
_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_STAMP = re.compile(
    r"(?:\d{4}[-/](\d\d)[-/](\d\d)[ T_]"  # ISO
    r"|\b[IWEF](\d\d?)(\d\d) "  # glog, and c10 with no leading zero
    rf"|\b({'|'.join(_MONTHS)}) +(\d\d?) )"  # syslog, dmesg -T
    r"(\d\d):(\d\d):(\d\d)"
)
_UPTIME = re.compile(r"(?:<\d>)?\[ *(\d{1,10})\.\d{6}\]")
_TASK = re.compile(r" *(\d{1,6}): ")
_RANK = re.compile(r"\[rank(\d{1,7})\]:( ?)|\[Rank (\d{1,7})\]|\[PG [^\]]{0,200} Rank (\d{1,7})\]")
_HOST = re.compile(
    r"(?<![\w.-])([A-Za-z][\w.-]*):(\d{1,8}):\d+ \[\d+\] "  # NCCL
    r"|:\d\d\S{0,40} ([A-Za-z][\w.-]*) kernel: "  # syslog
    r"|slurmstepd-([\w.-]+): "
)
_RANK_FILE = re.compile(r"(?<![a-z])(?<!local.)rank[-_.]?(\d{1,7})", re.IGNORECASE)
_KEPT_CHARACTERS = 400


def make_clue(rule: Rule, match: re.Match[str], file: str, line: int) -> Clue:
    """Reads the speaker and the time from the line's prefixes, unless the rule captured them."""
    text = match.string
    facts = {name: value for name, value in match.groupdict().items() if value is not None}
    start = max(0, match.start() - _KEPT_CHARACTERS // 2)
    clue = Clue(rule, file, line, text[start : start + _KEPT_CHARACTERS].strip(), facts)
    clue.time = time_of(text)
    if uptime := _UPTIME.match(text):
        facts["uptime"] = uptime[1]
    if task := _TASK.match(text):
        clue.task = int(task[1])
    if rank := _RANK.search(text):
        clue.rank = int(rank[1] or rank[3] or rank[4])
        clue.uncaught = bool(rank[2]) and clue.time is None
    elif rank := _RANK_FILE.search(PurePath(file).name):
        clue.rank = int(rank[1])
    if host := _HOST.search(text):
        clue.host = short_name(host[1] or host[3] or host[4])
        if host[2]:
            facts["pid"] = host[2]
    if "rank" in facts:
        clue.rank = int(facts["rank"])
    if "task" in facts:
        clue.task = int(facts["task"])
    if "host" in facts:
        clue.host = short_name(facts["host"])
    return clue


def time_of(text: str) -> float | None:
    match = _STAMP.search(text)
    if not match:
        return None
    month = int(match[1] or match[3] or _MONTHS.index(match[5]) + 1)
    try:
        day = date(2000, month, int(match[2] or match[4] or match[6])) - date(2000, 1, 1)
    except ValueError:
        return None
    return day.total_seconds() + int(match[7]) * 3600 + int(match[8]) * 60 + int(match[9])


def short_name(host: str) -> str:
    """The name as Slurm knows it, without the domain. An address stays whole."""
    return host if host[:1].isdigit() else host.partition(".")[0]
