"""One simulated job's nodes, as the faults and the policy leave them."""

import math
from collections import deque
from collections.abc import Sequence

from ...run.journal import events as ev
from ...run.settings import Settings
from ..history import NodeRecord
from ..policy.rules import Decision, Situation, arrange
from ..policy.verdict import Verdict
from .faults import Fault


class Allocation:
    def __init__(
        self, settings: Settings, nodes: Sequence[str], faults: deque[Fault], repair: float
    ) -> None:
        """It starts with sound nodes only. An excluded one is a spare again after `repair`."""
        self._settings, self._faults, self._repair = settings, faults, repair
        self._repairs: deque[tuple[float, str]] = deque()
        self.active = list(nodes[: settings.cluster.nodes])
        self.spares = list(nodes[settings.cluster.nodes :])
        self.stalls = 0
        self._incidents: list[ev.Incident] = []
        self._strikes: list[NodeRecord] = []
        self._exclusions = 0
        self._news: list[ev.AnyEvent] = []

    def next_fault(self, before: float) -> Fault | None:
        """The first to hit a node that trains. Spares fail too, but interrupt nothing."""
        while self._faults and self._faults[0].at < before:
            if self.is_hit_by(fault := self._faults.popleft()):
                return fault
        return None

    def is_hit_by(self, fault: Fault) -> bool:
        self._readmit(fault.at)
        if fault.is_hardware and fault.node in self.spares:
            self.spares.remove(fault.node)
            self._exclude(fault.node, fault.cause, fault.at)
        return fault.node in self.active

    def could_grow_at(self) -> float:
        """When a shrunken run next has enough nodes for another replica."""
        spares = list(self.spares)
        for at, node in self._repairs if len(self.active) < self._settings.cluster.nodes else ():
            spares.append(node)
            if len(arrange(self._settings, self.active, (), spares) or ()) > len(self.active):
                return at
        return math.inf

    def verdict(self, faults: Sequence[Fault]) -> Verdict:
        """Every diagnosis is taken to be right."""
        evidence = tuple(f"simulated {fault.cause} on {fault.node}" for fault in faults)
        if broken := [fault for fault in faults if fault.is_hardware]:
            nodes = tuple(dict.fromkeys(fault.node for fault in broken))
            return Verdict(broken[0].cause, evidence, None, nodes, "hardware")
        return Verdict(faults[0].cause, evidence, faults[0].rank, (faults[0].node,), "strike")

    def situation(self, now: float, step: int) -> Situation:
        self._readmit(now)
        return Situation(
            now,
            step,
            self.active,
            self.spares,
            {strike.node for strike in self._strikes},
            self._exclusions,
            self._incidents,
            self.stalls,
            strikes=self._strikes,
        )

    def is_short(self, decision: Decision) -> bool:
        return arrange(self._settings, self.active, decision.exclude, self.spares) is None

    def apply(self, decision: Decision, incident: ev.Incident) -> None:
        self._incidents.append(incident)
        self._strikes = [strike for strike in self._strikes if strike.node not in decision.clear]
        self._strikes += [
            NodeRecord(
                "strike", node, incident.t, incident.cause, rank=incident.rank, step=incident.step
            )
            for node in decision.strike
        ]
        self._exclusions += len(decision.exclude) * (incident.cause != "node_lost")
        for node in decision.exclude:
            self._exclude(node, decision.reason or incident.cause, incident.t)
        if decision.action != "stop" and decision.active != self.active:
            held = [*self.spares, *(self.active if decision.action == "shrink" else [])]
            taken = {*decision.active, *decision.exclude}
            self.spares = [node for node in held if node not in taken]
            self.active = list(decision.active)

    def news(self, now: float) -> list[ev.AnyEvent]:
        """The exclusions and readmissions since it was last asked."""
        news, self._news = self._news, []
        for event in news:
            event.t = now
        return news

    def _exclude(self, node: str, reason: str, at: float) -> None:
        self._news.append(ev.NodeExcluded(node, reason))
        if self._repair:
            self._repairs.append((at + self._repair, node))

    def _readmit(self, now: float) -> None:
        while self._repairs and self._repairs[0][0] <= now:
            self.spares.append(node := self._repairs.popleft()[1])
            self._strikes = [strike for strike in self._strikes if strike.node != node]
            self._news.append(ev.NodeReadmitted(node, "repaired"))
