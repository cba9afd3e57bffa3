"""The nodes that a run held, and what each was doing: what was paid for, and what could fail."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from ...run.journal import events as ev
from ...run.journal.state import RunState

Role = Literal["active", "spare", "excluded"]
ROLES: tuple[Role, ...] = get_args(Role)
Holding = Literal[Role, "absent"]
"""A node is absent before its spare job starts, and once it has been given back."""


def present_roles(state: RunState) -> dict[str, Role]:
    """Gives the role that each node of the run's last job has now.

    A node that was given back has none, unless it was excluded.
    """
    roles: dict[str, Role] = dict.fromkeys(state.agents, "spare")
    roles |= dict.fromkeys(state.active, "active")
    roles = {node: role for node, role in roles.items() if node not in state.released}
    roles |= dict.fromkeys(sorted(state.excluded), "excluded")
    return roles


@dataclass
class JobNodes:
    """The nodes of one job and of its spare jobs, and their roles over the run's wall time.

    Only changes of role are kept, since nodes are many and most never change.
    """

    waiting_since: float
    start: float
    wanted_nodes: int
    spares: int
    ranks_per_node: int
    end: float | None = None
    peak_flops: float = 0.0
    first_active: Collection[str] = ()
    changes: dict[str, list[tuple[float, Holding]]] = field(default_factory=dict)
    """When each node took which role. It lists every node that was not active at first."""
    latecomers: set[str] = field(default_factory=set)
    """The nodes that the job did not begin with."""
    unnamed_nodes: int = 0
    """Under plain torchrun the journal names only rank 0's node. This counts the others."""

    def paid_gpu_seconds(self, now: float) -> float:
        """Gives the GPU time that was held. An excluded node counts until it is given back."""
        nodes = len(self.first_active) + sum(node not in self.first_active for node in self.changes)
        nodes = (nodes + self.unnamed_nodes) or self.wanted_nodes + self.spares
        changed = (node for node, changes in self.changes.items() if changes)
        absent = sum(self.seconds_as("absent", node, now) for node in changed)
        return (nodes * (self.until(now) - self.start) - absent) * self.ranks_per_node

    def seconds_as(self, holding: Holding, node: str, now: float) -> float:
        periods = self.role_periods(node, now)
        return sum(end - start for role, start, end in periods if role == holding)

    def last_change(self, node: str) -> Holding | None:
        changes = self.changes.get(node)
        return changes[-1][1] if changes else None

    def until(self, now: float) -> float:
        """Gives the job's end, or `now` if it is still running."""
        return now if self.end is None else self.end

    def role_periods(self, node: str, now: float) -> Iterator[tuple[Holding, float, float]]:
        """Gives each role that the node had in this job, with its start and its end."""
        if node in self.first_active or node in self.changes:
            first: Holding = "active" if node in self.first_active else "spare"
            if node in self.latecomers:
                first = "absent"
            changes = [(self.start, first), *self.changes.get(node, [])]
            ends = [*(at for at, _ in changes[1:]), self.until(now)]
            for (start, role), end in zip(changes, ends, strict=True):
                yield role, start, end


class NodeUsage:
    """The nodes of all the run's jobs. Costs and failure rates are worked out from it."""

    def __init__(self) -> None:
        self.jobs: list[JobNodes] = []
        self._active: dict[str, list[int]] = {}
        self._changed: set[str] = set()
        """The nodes whose role has changed since the last launch."""
        self._released_at = 0.0

    def apply(self, event: ev.AnyEvent, at: float) -> None:
        """Takes in an event that came at the wall time `at`."""
        match event:
            case ev.Started():
                cluster = event.settings.get("cluster", {})
                nodes, spares = cluster.get("nodes", 1), cluster.get("spares", 0)
                per_node = cluster.get("ranks_per_node", 1)
                self.jobs.append(JobNodes(self._released_at, at, nodes, spares, per_node))
                self._active = {}
                self._changed = set()
            case ev.NodeJoined():
                self.jobs[-1].changes.setdefault(event.node, [])
            case ev.SpareJobStarted():
                job = self.jobs[-1]
                if event.node not in job.first_active and event.node not in job.changes:
                    job.latecomers.add(event.node)
                self._assign(event.node, "spare", at)
            case ev.NodeReleased():
                self._assign(event.node, "absent", at)
            case ev.NodeReadmitted() if self.jobs[-1].last_change(event.node) != "absent":
                self._assign(event.node, "spare", at)
            case ev.NodeExcluded() if self.jobs[-1].last_change(event.node) != "absent":
                self._assign(event.node, "excluded", at)
            case ev.Launched():
                self._launch(event.pids, at)
                nodes = event.ranks // self.jobs[-1].ranks_per_node
                self.jobs[-1].unnamed_nodes = max(nodes - len(event.pids), 0)
            case ev.Restored():
                self.jobs[-1].peak_flops = event.peak_flops
            case ev.Ended():
                self.release(at)

    def release(self, at: float) -> None:
        """Ends the last job, unless it has ended already."""
        if self.jobs and self.jobs[-1].end is None:
            self.jobs[-1].end = at
            self._released_at = at

    def _launch(self, active: dict[str, list[int]], at: float) -> None:
        job = self.jobs[-1]
        if not self._active:  # the first attempt's nodes have been starting it all along
            job.first_active = self._active = active
        # The simulator shares one dict between attempts on the same nodes, which may be thousands.
        moved = set() if active is self._active else active.keys() ^ self._active.keys()
        for node in self._changed | moved:
            if node in active:
                self._assign(node, "active", at)
            elif job.last_change(node) in (None, "active"):
                self._assign(node, "spare", at)
        self._active = active
        self._changed = set()

    def _assign(self, node: str, role: Holding, at: float) -> None:
        job = self.jobs[-1]
        job.changes.setdefault(node, []).append((min(at, job.until(at)), role))
        self._changed.add(node)

    def paid_gpu_seconds(self, now: float) -> float:
        return sum(job.paid_gpu_seconds(now) for job in self.jobs)

    def possible_flops(self, now: float, usual_peak: float) -> float:
        """Gives the FLOPs that the wanted nodes could do at their peak in all the wall time."""
        return sum(
            job.wanted_nodes
            * job.ranks_per_node
            * (job.peak_flops or usual_peak)
            * (job.until(now) - job.waiting_since)
            for job in self.jobs
        )

    def unnamed_node_seconds(self, now: float) -> float:
        return sum(job.unnamed_nodes * (job.until(now) - job.start) for job in self.jobs)

    def active_seconds(self, now: float) -> dict[str, float]:
        """Gives how long each node that the run has held was active."""
        seconds: dict[str, float] = defaultdict(float)
        for job in self.jobs:
            whole = job.until(now) - job.start
            for node in job.first_active:
                if node not in job.changes:
                    seconds[node] += whole
            for node in job.changes:
                seconds[node] += job.seconds_as("active", node, now)
        return seconds
