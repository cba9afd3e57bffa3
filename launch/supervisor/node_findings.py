"""Keeps what the nodes' health checks have found, and when, for the rule for blame to weigh."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection

from msgspec.structs import asdict, replace

from ...run.journal.events import Ended, NodeHealth
from ..health.findings import PEERS, PORT_CHECKS, GpuSummary, HealthFinding
from ..health.infiniband import judge_against_peers
from ..health.trends import WINDOW_SECONDS
from ..policy.blame import Comparison, Observation, is_own_fault
from . import clock
from .services import Services

# A rank may take this long to fail, or to count as hung, after its link has come back.
_AFTERMATH_SECONDS = 120.0
_LONGEST_OUTAGE_SECONDS = 6 * 3600.0
# Readings then add at most 100 MB a month to the journal, however many nodes there are.
_SECONDS_PER_READING = 5.0


class NodeFindings:
    """What the health checks of a job's nodes show now, and what they have shown lately."""

    def __init__(self, services: Services, node_count: int) -> None:
        self._services = services
        self._node_count = node_count
        self._standing: dict[str, dict[object, Observation]] = defaultdict(dict)
        self._by_check: dict[str, list[Observation]] = defaultdict(list)
        self._all_polled_at = -math.inf
        self._inherited: Collection[str] = ()
        self._port_rates: dict[str, list[float]] = {}
        self._readings: dict[str, dict[str, float | None]] = {}
        self._readings_written_at = clock.monotonic()

    def of(self, node: str) -> list[HealthFinding]:
        """Gives the standing reasons to swap or exclude the node."""
        return [each.finding for each in self._standing.get(node, {}).values()]

    def fatal(self, node: str) -> list[HealthFinding]:
        """Gives the findings that keep the node from training."""
        return [finding for finding in self.of(node) if finding.severity == "exclude"]

    def lasting(self, node: str) -> list[HealthFinding]:
        """Gives the fatal findings that no wait will mend."""
        return [finding for finding in self.fatal(node) if not finding.may_pass]

    @property
    def nodes(self) -> list[str]:
        """The nodes that have standing findings."""
        return [node for node, found in self._standing.items() if found]

    def add(self, node: str, finding: HealthFinding) -> bool:
        """Keeps a finding, and gives whether it is new."""
        standing, now = self._standing[node], self._services.journal.now()
        known = standing.get(finding.topic)
        if known and known.finding.severity in (finding.severity, "exclude"):
            return False
        observation = Observation(node, finding, now, inherited=finding.check in self._inherited)
        if finding.severity == "warning":
            observation.ended = now
        else:
            self.clear(node, lambda each: each.topic == finding.topic)
            standing[finding.topic] = observation
        observations = self._by_check[finding.check]
        kept = max(WINDOW_SECONDS, self._services.settings.recovery.outage_seconds)
        is_in_a_burst = observations and now - observations[-1].began <= _AFTERMATH_SECONDS
        if not is_in_a_burst:  # an outage adds many at once, and pruning for each would be slow
            observations[:] = [each for each in observations if now - each.ended < kept]
        observations.append(observation)
        return True

    def clear(self, node: str, chosen: Callable[[HealthFinding], bool]) -> list[HealthFinding]:
        """Ends the chosen findings, and gives them."""
        ended = list(filter(chosen, self.of(node)))
        for finding in ended:
            self._standing[node].pop(finding.topic).ended = self._services.journal.now()
        return ended

    def note_all_polled(self) -> None:
        """Notes that every node has just looked, so that their findings can be compared."""
        self._all_polled_at = self._services.journal.now()
        self._inherited = ()

    def inherit_outages(self, ended: Ended | None) -> None:
        """Takes over the outages in which the last job ended. Call it before the first check.

        This job may have just one of the nodes that are still down, and must not blame it.
        """
        if ended and self._services.journal.now() - ended.t < _LONGEST_OUTAGE_SECONDS:
            self._inherited = ended.outages
            if PORT_CHECKS.intersection(ended.outages):
                self._inherited = PORT_CHECKS.union(ended.outages)

    def outages(self) -> list[str]:
        """Gives the checks that an outage is failing now."""
        nodes: dict[str, set[str]] = defaultdict(set)
        inherited = set(self._inherited)
        for standing in self._standing.values():
            for each in standing.values():
                if each.finding.may_pass and not each.blamed:
                    nodes[each.finding.check].add(each.node)
                    if each.inherited:
                        inherited.add(each.finding.check)
        return sorted(inherited.union(check for check in nodes if len(nodes[check]) > 1))

    def own(self, node: str) -> list[HealthFinding]:
        """Gives the findings that single the node out."""
        settings, now = self._services.settings, self._services.journal.now()
        poll_seconds = settings.health.poll_seconds

        def comparison(check: str) -> Comparison:
            return Comparison(
                observations=self._by_check[check],
                nodes=self._node_count,
                now=now,
                polled_until=max(self._all_polled_at, now - 2 * poll_seconds),
                poll_seconds=poll_seconds,
                outage_seconds=settings.recovery.outage_seconds,
            )

        return [
            each.finding
            for each in self._standing.get(node, {}).values()
            if each.blamed or is_own_fault(each, comparison(each.finding.check))
        ]

    def mark_blamed(self, node: str) -> None:
        """Puts the findings that single the node out down to it, whatever others show later."""
        for finding in self.own(node):
            self._standing[node][finding.topic].blamed = True

    def note_ports(self, node: str, rates: list[float] | None, *, anew: bool = False) -> None:
        """Keeps the most that its compute ports have carried. Its agent reports what falls."""
        if rates is not None:
            best = [] if anew else self._port_rates.get(node, [])
            self._port_rates[node] = max(rates, best, key=sum)

    def note_reading(self, node: str, reading: GpuSummary) -> None:
        """Keeps the node's latest GPU readings, and journals all nodes' now and then."""
        self._readings[node] = asdict(reading)
        poll_seconds = self._services.settings.health.poll_seconds
        period = max(poll_seconds, _SECONDS_PER_READING * self._node_count)
        if clock.monotonic() - self._readings_written_at >= period:
            self._services.journal.write(NodeHealth(self._readings))
            self._readings = {}
            self._readings_written_at = clock.monotonic()

    def compare_ports(self) -> dict[str, HealthFinding]:
        """Gives the nodes that are worse than their peers, and those that no longer are."""
        if PEERS in self._services.settings.health.ignore:
            return {}
        before = {node: f for node in self.nodes for f in self.of(node) if f.check == PEERS}
        cleared = {node: replace(finding, severity="cleared") for node, finding in before.items()}
        return cleared | judge_against_peers(self._port_rates)

    def recent_network_trouble(self) -> set[str]:
        """Gives the nodes on which a link has just failed or come back."""
        since = self._services.journal.now() - _AFTERMATH_SECONDS
        return {
            each.node
            for observations in self._by_check.values()
            for each in observations
            if each.finding.cause == "interconnect" and each.finding.severity != "swap"
            if each.began > since or since < each.ended < math.inf
        }
