"""A simulated job's nodes, and the snapshots and checkpoints that outlive their failures."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Literal

from ...run.journal import events as ev
from ...run.settings import Settings
from ..history import NodeRecord
from ..policy.recovery import NodeSummary
from ..policy.rules import Decision, arrange, may_grow
from ..policy.snapshots import choose_buddies
from .faults import Fault
from .training import TrainingPeriod


class SimulatedNodes:
    """One job's nodes, as the faults and the policy's decisions leave them."""

    def __init__(
        self, settings: Settings, names: Sequence[str], faults: deque[Fault], repair_seconds: float
    ) -> None:
        """All begin sound. An excluded node is back after `repair_seconds`, unless that is 0."""
        self._settings = settings
        self._faults = faults
        self._repair_seconds = repair_seconds
        self._repairs: deque[tuple[float, str]] = deque()
        self._fit = dict.fromkeys(names)
        """The nodes that are not excluded, in the order in which they became so."""
        self._excluded: set[str] = set()
        self._strikes: list[NodeRecord] = []
        self._events: list[ev.AnyEvent] = []
        self._activate(arrange(settings, [], [], names) or [])

    @property
    def spares(self) -> list[str]:
        """The fit nodes that do not train."""
        return [node for node in self._fit if node not in self._training]

    def next_fault(self, before: float) -> Fault | None:
        """Gives the next fault of a node that trains. Spares fail too, but interrupt nothing."""
        while self._faults and self._faults[0].at < before:
            if self.suffer(fault := self._faults.popleft()):
                return fault
        return None

    def suffer(self, fault: Fault) -> bool:
        """Takes in a fault, and gives whether it interrupts the training."""
        self._readmit_repaired(fault.at)
        if fault.node in self._training:
            return True
        if fault.is_hardware and fault.node in self._fit:
            self._exclude(fault.node, fault.cause, fault.at)
        return False

    def could_grow_at(self) -> float:
        """Gives the time of the repair after which a shrunken run may grow."""
        if len(self.active) == self._settings.cluster.nodes:
            return math.inf
        spares = self.spares
        for at, node in self._repairs:
            spares.append(node)
            if may_grow(self._settings, self.active, spares):
                return at
        return math.inf

    def summary(self, now: float) -> NodeSummary:
        """Gives what the recovery policy needs to know."""
        self._readmit_repaired(now)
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
            self._exclude(node, decision.reason or incident.cause, incident.t)
        if decision.active != self.active:
            self._activate(decision.active)

    def take_events(self, now: float) -> list[ev.AnyEvent]:
        """Gives the exclusions and readmissions since the last call."""
        events, self._events = self._events, []
        for event in events:
            event.t = now
        return events

    def _activate(self, nodes: Sequence[str]) -> None:
        self.active = list(nodes)
        self._training = set(nodes)

    def _exclude(self, node: str, reason: str, at: float) -> None:
        del self._fit[node]
        self._excluded.add(node)
        self._events.append(ev.NodeExcluded(node, reason))
        if self._repair_seconds:
            self._repairs.append((at + self._repair_seconds, node))

    def _readmit_repaired(self, now: float) -> None:
        while self._repairs and self._repairs[0][0] <= now:
            _, node = self._repairs.popleft()
            self._fit[node] = None
            self._excluded.remove(node)
            self._strikes = [strike for strike in self._strikes if strike.node != node]
            self._events.append(ev.NodeReadmitted(node, "repaired"))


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
