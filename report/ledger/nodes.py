"""The nodes that a run held, and what each was doing: what was paid for, and what could fail."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from ...run.journal import events as ev
from ...run.journal.state import RunState

Role = Literal["active", "spare", "excluded"]
ROLES: tuple[Role, ...] = get_args(Role)


def present_roles(state: RunState) -> dict[str, Role]:
    """Gives the role that each node of the run's last job has now."""
    roles: dict[str, Role] = dict.fromkeys(state.agents, "spare")
    roles |= dict.fromkeys(state.active, "active")
    roles |= dict.fromkeys(sorted(state.excluded), "excluded")
    return roles


@dataclass
class JobNodes:
    """The nodes of one job, and their roles over time. Times are the run's wall time.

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
    changes: dict[str, list[tuple[float, Role]]] = field(default_factory=dict)
    """When each node took which role. It lists every node that was not active at first."""
    unnamed_nodes: int = 0
    """Under plain torchrun the journal names only rank 0's node. This counts the others."""

    @property
    def gpus(self) -> int:
        """How many GPUs are paid for. Excluded nodes count, since they stay in the allocation."""
        nodes = len(self.first_active) + sum(node not in self.first_active for node in self.changes)
        nodes += self.unnamed_nodes
        return (nodes or self.wanted_nodes + self.spares) * self.ranks_per_node

    def until(self, now: float) -> float:
        """Gives the job's end, or `now` if it is still running."""
        return now if self.end is None else self.end

    def role_periods(self, node: str, now: float) -> Iterator[tuple[Role, float, float]]:
        """Gives each role that the node had in this job, with its start and its end."""
        if node in self.first_active or node in self.changes:
            first: Role = "active" if node in self.first_active else "spare"
            changes = [(self.start, first), *self.changes.get(node, [])]
            ends = [*(at for at, _ in changes[1:]), self.until(now)]
            for (start, role), end in zip(changes, ends, strict=True):
                yield role, start, end


class NodeUsage:
    """The nodes of all the run's jobs. Costs and failure rates are worked out from it."""

    def __init__(self) -> None:
        self.jobs: list[JobNodes] = []
        self._active: dict[str, list[int]] = {}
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
            case ev.NodeJoined():
                self.jobs[-1].changes.setdefault(event.node, [])
            case ev.NodeReadmitted():
                self._assign(event.node, "spare", at)
            case ev.NodeExcluded():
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
        if self._active:
            for node in set(active).symmetric_difference(self._active):
                changes = job.changes.get(node)
                if node in active or not changes or changes[-1][1] == "active":
                    self._assign(node, "active" if node in active else "spare", at)
        else:  # the first attempt's nodes have been starting it all along
            job.first_active = active
        self._active = active

    def _assign(self, node: str, role: Role, at: float) -> None:
        self.jobs[-1].changes.setdefault(node, []).append((at, role))

    def paid_gpu_seconds(self, now: float) -> float:
        return sum(job.gpus * (job.until(now) - job.start) for job in self.jobs)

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
                role_periods = job.role_periods(node, now)
                seconds[node] += sum(
                    end - start for role, start, end in role_periods if role == "active"
                )
        return seconds
