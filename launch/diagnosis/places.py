"""Which rank and which host a clue is about. A host that cannot be proved stays unknown."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV

from ..topology.hostlist import MOST_NAMES, HostlistError, expand
from .clues import Clue, Role, signal_of
from .prefixes import is_address, short_name
from .timeline import Timeline

# Over all the host and task lists in a job's logs, since a line can stand for 100,000.
MAX_LISTED_NAMES = 1_000_000
_MOST_COINCIDENT_NODES = 2
_BEHIND_PDSH = ("deepspeed exit",)
_OWN_FAULTS = (SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV)
_TORCHRUN = ("summary", "worker exit", "rendezvous")

_FILE_WORDS = re.compile(
    r"(?:^|[-_.])(?:dmesg|syslog|journal(?:ctl)?|kern(?:el)?|kmsg|messages|job|slurm|train|nccl"
    r"|std(?:out|err)|logs?|out|err|txt|gz)(?=$|[-_.])"
)


class RankMap:
    """Learns from a job's logs where its ranks ran, and ties each clue to a rank and a host."""

    def __init__(self, timeline: Timeline) -> None:
        # An earlier attempt's deaths tell of its own placement, which may have changed since.
        current = set(timeline.current)
        clues = [c for c in timeline.everything if c in current or c.role is Role.LAYOUT]
        self.world = max((clue.number("world") or 0 for clue in clues), default=0)
        self.job_hosts = {c.host for c in clues if c.host and c.role is not Role.SYSTEM}
        self._names_left = MAX_LISTED_NAMES
        workers = [self._names(c.facts["workers"]) for c in clues if "workers" in c.facts]
        self.job_hosts |= {short_name(host) for hosts in workers for host in hosts}
        # Any word can precede a colon, but only pdsh labels the lines of DeepSpeed's launcher.
        self.job_hosts |= {
            c.facts["label"] for c in clues if "label" in c.facts and c.rule.name in _BEHIND_PDSH
        }
        self._named = {clue.host for clue in timeline.everything if clue.host} | self.job_hosts
        self._addresses = {
            c.facts["address"]: c.host for c in clues if c.host and "address" in c.facts
        }
        self._file_hosts = {
            file: self._host_in(file) for file in {c.file for c in timeline.everything}
        }
        self.job_hosts |= {
            host
            for c in clues
            if c.role not in (Role.SYSTEM, Role.CONTEXT) and (host := self._file_hosts[c.file])
        }
        self._rank_hosts: dict[int, dict[str, str]] = defaultdict(dict)
        self._task_hosts: dict[int, dict[str, str]] = defaultdict(dict)
        self._pid_ranks: dict[str, dict[str | None, int]] = defaultdict(dict)
        for clue in clues:
            self._learn(clue)
        self._one_task_per_rank = self._tasks_are_ranks(clues)

    def rank(self, clue: Clue) -> int | None:
        if "culprit" in clue.facts:
            return clue.number("culprit")
        if clue.rank is not None:
            return clue.rank
        if self._one_task_per_rank:
            tasks = clue.facts.get("tasks", "")
            return int(tasks) if tasks.isdigit() else clue.task
        ranks = self._pid_ranks.get(clue.facts.get("pid", ""), {})
        if clue.host:
            return ranks.get(clue.host)
        return only(ranks.values()) if clue.role is Role.DEATH else None

    def host(self, clue: Clue) -> str | None:
        if clue.host:
            return clue.host
        if (label := clue.facts.get("label")) in self.job_hosts:
            return label
        for key, table in ((clue.task, self._task_hosts), (self.rank(clue), self._rank_hosts)):
            if key is not None and (by_file := table.get(key)):
                return by_file.get(clue.file) or only(by_file.values())
        return self._file_hosts[clue.file]

    def hosts(self, clue: Clue) -> list[str]:
        if "hosts" in clue.facts:
            hosts = self._names(clue.facts["hosts"].rstrip(".,"))
            return [self._addresses.get(host, short_name(host)) for host in hosts]
        return [host] if (host := self.host(clue)) else []

    def singled_out(self, hosts: Iterable[str], *, others_spared: bool = False) -> list[str]:
        """Gives the hosts to exclude, of those that failed alike.

        Two can break together, if the job has others that did not. More are an outage or a
        setting. An address is no name that a scheduler could exclude.
        """
        failed = set(hosts)
        spared = others_spared or self.job_hosts - failed
        if len(failed) > (_MOST_COINCIDENT_NODES if spared else 1):
            return []
        return sorted(host for host in failed if not is_address(host))

    def peer(self, clue: Clue) -> str | None:
        """The other end of a connection: its name if known, or else its address."""
        peer = clue.facts.get("peer")
        return peer and self._addresses.get(peer, short_name(peer))

    def _tasks_are_ranks(self, clues: list[Clue]) -> bool:
        """Whether srun or mpirun started the ranks themselves, and not a launcher on each node."""
        labelled = {(c.task, c.rank) for c in clues if c.task is not None and c.rank is not None}
        if any(task != rank for task, rank in labelled):
            return False
        if any(task for task, _ in labelled):
            return True
        if any(clue.rule.name in _TORCHRUN or "local" in clue.facts for clue in clues):
            return False
        tasks = {*self._task_hosts, *(clue.task for clue in clues if clue.task is not None)}
        if self.world and max(tasks, default=-1) + 1 == self.world:
            return True
        if (
            self._task_hosts
            and max(tasks) + 1 == len(self._task_hosts) < self.world
            and len(tasks) > 1
        ):
            return False  # srun has accounted for its tasks, and they are fewer than the ranks
        # A launcher does not die of a bad access or an assertion, as its ranks do.
        if any(c.rule.name == "task exit" and signal_of(c) in _OWN_FAULTS for c in clues):
            return True
        hosts = [host for by_file in self._task_hosts.values() for host in set(by_file.values())]
        return len(hosts) > len(set(hosts)) or any("mpi" in clue.facts for clue in clues)

    def _names(self, hostlist: str) -> list[str]:
        """Expands a host list. One that the log has cut short or garbled gives no host."""
        try:
            names = expand(hostlist, min(self._names_left, MOST_NAMES))
        except HostlistError:
            return []
        self._names_left -= len(names)
        return names

    def _learn(self, clue: Clue) -> None:
        """Notes which tasks, ranks and processes a clue places on its host."""
        if not clue.host or clue.role is Role.SYSTEM:
            return
        tasks = self._names(f"[{clue.facts['tasks']}]") if "tasks" in clue.facts else []
        if not tasks and clue.task is not None:
            tasks = [str(clue.task)]
        for task in tasks:
            self._task_hosts[int(task)][clue.file] = clue.host
        rank = clue.rank
        # Only in the largest communicator is a member's number its global rank.
        if "member" in clue.facts and clue.number("world") == self.world:
            rank = clue.number("member")
        if rank is not None:
            self._rank_hosts[rank][clue.file] = clue.host
            # torchrun numbers a node's ranks in a row.
            local = clue.number("local") if clue.rule.name == "summary" else None
            for neighbour in range(max(0, rank - (local or 0)), rank):
                self._rank_hosts[neighbour].setdefault(clue.file, clue.host)
            if "pid" in clue.facts:
                self._pid_ranks[clue.facts["pid"]][clue.host] = rank

    def _host_in(self, file: str) -> str | None:
        """The host that a file or its folder is named for, as in dmesg-gpu-003.log."""
        path = PurePath(file)
        for part in (path.name, path.parent.name):
            words = re.split(r"([-_.])", part)
            spans = ((i, j) for i in range(len(words)) for j in range(len(words), i, -1))
            names = ("".join(words[i:j]) for i, j in spans)
            if host := next((name for name in names if name in self._named), None):
                return host
        shapes = {_shape(host) for host in self._named}
        for part in (path.name, path.parent.name):
            name = short_name(_FILE_WORDS.sub("", part).strip("-_."))
            unchallenged = not shapes and part == path.name and re.search("dmesg|kern|kmsg", part)
            if _shape(name) in shapes or (unchallenged and re.fullmatch(r"[a-z][\w-]*\d", name)):
                return name
        return None


def only[T](values: Iterable[T | None]) -> T | None:
    """The one known value, or None if there are none or several."""
    distinct = {value for value in values if value is not None}
    return distinct.pop() if len(distinct) == 1 else None


def _shape(host: str) -> str:
    return re.sub(r"\d+", "#", host)
