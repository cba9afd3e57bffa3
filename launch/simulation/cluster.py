"""A simulated job's nodes, and the snapshots and checkpoints that outlive their failures."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import Literal

from ...run.journal import events as ev
from ...run.journal.causes import Cause
from ...run.settings import Settings
from ...run.system.processes import ProcessId
from ..history import NodeRecord
from ..policy.recovery import NodeSummary
from ..policy.rules import Decision, arrange, may_grow
from ..policy.snapshots import choose_buddies
from .costs import Costs
from .faults import Fault
from .spares import SimulatedSpareJobs, SpareJob
from .timeline import Timeline
from .training import TrainingPeriod

NO_PROCESS = ProcessId("simulation", 0, "", 0)


class SimulatedNodes:
    """One job's nodes, as the faults, the spare jobs and the policy's decisions leave them.

    Faults are drawn for a fixed number of slots, which bear the first nodes' names. A node that
    joins takes a vacant slot, and with it the faults to come, so every policy meets the same ones.
    """

    def __init__(
        self, settings: Settings, costs: Costs, names: Sequence[str], faults: deque[Fault]
    ) -> None:
        """All begin sound."""
        self._settings = settings
        self._costs = costs
        self._faults = faults
        self.timeline = Timeline()
        self._spare_jobs = SimulatedSpareJobs(settings, costs, self.timeline, self._admit)
        self._batch_host = names[0]
        self._occupants = dict(zip(names, names, strict=True))
        self._fit = dict(self._occupants)
        """The slot of each node that is not excluded, in the order in which they became so."""
        self._vacant: deque[str] = deque()
        self._job_of: dict[str, str] = {}
        self._repaired_at: dict[str, float] = {}
        self._excluded: set[str] = set()
        self._strikes: list[NodeRecord] = []
        self._activate(arrange(settings, [], [], names) or [])

    @property
    def spares(self) -> list[str]:
        """The fit nodes that do not train."""
        return list(filterfalse(self._training.__contains__, self._fit))

    @property
    def is_short(self) -> bool:
        return len(self.active) < self._settings.cluster.nodes

    def next_fault(self, before: float) -> Fault | None:
        """Gives the next fault of a node that trains. Spares fail too, but interrupt nothing."""
        while self._faults and self._faults[0].at < before:
            fault = self._faults.popleft()
            self.timeline.advance(fault.at)
            fault = replace(fault, node=self._occupants.get(fault.node, fault.node))
            if self.suffer(fault):
                return fault
        return None

    def suffer(self, fault: Fault) -> bool:
        """Takes in a fault, and gives whether it interrupts the training."""
        self.timeline.advance(fault.at)
        if fault.node in self._training:
            return True
        if fault.is_hardware and fault.node in self._fit:
            self._exclude(fault.node, fault.cause, fault.at)
        return False

    def could_grow_at(self, now: float) -> float:
        """Gives when a shrunken run may grow, on nodes that have joined or been repaired."""
        if not self.is_short:
            return math.inf
        coming = [(job.joins_at, job.node) for job in self._spare_jobs.coming]
        repairs = [(at, node) for node, at in self._repaired_at.items()]
        spares = []
        for at, node in sorted([*((now, node) for node in self.spares), *coming, *repairs]):
            spares.append(node)
            if may_grow(self._settings, self.active, spares):
                return at
        return math.inf

    def summary(self, now: float) -> NodeSummary:
        """Gives what the recovery policy needs to know."""
        self.timeline.advance(now)
        return NodeSummary(
            active=self.active,
            spares=self.spares,
            struck={strike.node for strike in self._strikes},
            excluded=self._excluded,
            strikes=self._strikes,
        )

    def apply(self, decision: Decision, incident: ev.Incident) -> None:
        """Strikes, excludes and clears nodes as decided, and chooses the next attempt's."""
        self._strikes = [strike for strike in self._strikes if strike.node not in decision.clear]
        self._strikes += [
            NodeRecord(
                "strike", node, incident.t, incident.cause, rank=incident.rank, step=incident.step
            )
            for node in decision.strike
        ]
        for node in decision.exclude:
            self._exclude(node, incident.cause, incident.t)
        if decision.active != self.active:
            self._activate(decision.active)

    def _activate(self, nodes: Sequence[str]) -> None:
        self.active = list(nodes)
        self._training = set(nodes)

    def _exclude(self, node: str, cause: Cause, now: float) -> None:
        """Leaves the node out until it is repaired or given back, whichever comes first."""
        self._vacant.append(self._fit.pop(node))
        self._excluded.add(node)
        self.timeline.record(ev.NodeExcluded(node, cause), now)
        repair = self._costs.repair or math.inf
        kept = self._spare_jobs.seconds_kept(may_return=cause == "node_lost")
        if node == self._batch_host:  # Slurm takes no job's first node back
            kept = math.inf
        if repair < kept:
            self._repaired_at[node] = now + repair
            self.timeline.schedule(now + repair, partial(self._readmit, node))
        elif kept < math.inf:
            self.timeline.schedule(now + kept, partial(self._release, node))
        self._spare_jobs.replenish(len(self._fit), now)

    def _release(self, node: str, now: float) -> None:
        self.timeline.record(ev.NodeReleased(node, "given back"), now)
        if job := self._job_of.pop(node, None):
            self.timeline.record(ev.SpareJobEnded(job, "its node was excluded"), now)

    def _readmit(self, node: str, now: float) -> None:
        del self._repaired_at[node]
        if not self._vacant:  # it has been replaced
            self._release(node, now)
            return
        self._excluded.remove(node)
        self._strikes = [strike for strike in self._strikes if strike.node != node]
        self.timeline.record(ev.NodeReadmitted(node, "repaired"), now)
        self._fill_slot(node, now)

    def _admit(self, job: SpareJob, now: float) -> None:
        self._job_of[job.node] = job.id
        self.timeline.record(ev.NodeJoined(job.node, NO_PROCESS), now)
        self._fill_slot(job.node, now)

    def _fill_slot(self, node: str, now: float) -> None:
        slot = node if node in self._vacant else self._vacant[0]
        self._vacant.remove(slot)
        self._fit[node] = slot
        self._occupants[slot] = node
        self._spare_jobs.replenish(len(self._fit), now)


class RestorePoints:
    """The newest step that is whole on disk, and the newest in the nodes' memory. 0 is none."""

    def __init__(self) -> None:
        self.disk = 0
        self.memory = 0
        self._active: Sequence[str] = ()
        self._spares: Sequence[str] = ()
        self._lost: set[str] = set()

    @property
    def newest(self) -> tuple[int, Literal["start", "memory", "disk"]]:
        """The step that the next attempt restores, and where it comes from."""
        if self.memory and self.memory >= self.disk:
            return self.memory, "memory"
        return self.disk, "disk" if self.disk else "start"

    def note_restored(self, active: Sequence[str], spares: Sequence[str]) -> None:
        """From now on, these nodes and their buddies hold the snapshots."""
        self._active = active
        self._spares = spares
        self._lost = set()

    def note_copies(self, period: TrainingPeriod, faults: Sequence[Fault]) -> None:
        """Takes in the copies that were made until these faults ended the period.

        An agent finishes its copies after its ranks have died, unless its node is lost too.
        """
        until, costs, every = faults[0].at, period.costs, period.intervals
        is_cut_short = any(fault.cause == "node_lost" for fault in faults)
        disk_lag, buddy_lag = (costs.write, costs.buddy) if is_cut_short else (0.0, 0.0)
        self.disk = max(self.disk, period.newest_copy(every.disk, until, disk_lag))
        if every.memory:
            for interval in (every.memory, every.disk):
                self.memory = max(self.memory, period.newest_copy(interval, until, buddy_lag))

    def keep_up_to(self, period: TrainingPeriod, sound_step: int) -> None:
        """Leaves the newest checkpoint up to that step, which retention has kept, and no more."""
        every = period.intervals.disk
        if every and (step := sound_step // every * every) > period.restored:
            self.disk = step
        self.memory = 0

    def note_losses(self, faults: Sequence[Fault]) -> None:
        """Drops the step in memory if a node and its buddy have both been lost."""
        self._lost.update(fault.node for fault in faults if fault.cause == "node_lost")
        if self.memory and len(self._lost) >= min(len(self._active), 2):
            switches = dict.fromkeys([*self._active, *self._spares])
            buddies = choose_buddies(self._active, self._spares, switches)
            holders = self._lost.intersection(self._active)
            if any(buddies.get(node, node) in self._lost for node in holders):
                self.memory = 0

    def flush_to_disk(self) -> bool:
        """Moves the step in memory to the disk, and gives whether there was anything to write."""
        is_newer = self.memory > self.disk
        self.disk = max(self.disk, self.memory)
        self.memory = 0
        return is_newer
