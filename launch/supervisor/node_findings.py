"""Keeps what the nodes' health checks have found, and when, for the rule for blame to weigh."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection

from msgspec.structs import replace

from ...run.journal.events import Ended
from ..health.findings import PEERS, HealthFinding
from ..health.infiniband import judge_against_peers
from ..health.trends import WINDOW_SECONDS
from ..policy.blame import Evidence, Observation, is_own_fault
from .context import Context

# A rank may take this long to fail, or to count as hung, after its link has come back.
_AFTERMATH_SECONDS = 120.0
_LONGEST_OUTAGE_SECONDS = 6 * 3600.0


class NodeFindings:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._standing: dict[str, dict[object, Observation]] = defaultdict(dict)
        self._by_check: dict[str, list[Observation]] = defaultdict(list)
        self._all_polled_at = -math.inf
        self._inherited: Collection[str] = ()
        self._port_rates: dict[str, list[float]] = {}

    def of(self, node: str) -> list[HealthFinding]:
        """The standing reasons to swap or exclude it."""
        return [each.finding for each in self._standing.get(node, {}).values()]

    def fatal(self, node: str) -> list[HealthFinding]:
        """Those that keep it from training."""
        return [finding for finding in self.of(node) if finding.severity == "exclude"]

    def lasting(self, node: str) -> list[HealthFinding]:
        """The fatal ones that no wait will mend."""
        return [finding for finding in self.fatal(node) if not finding.may_pass]

    @property
    def nodes(self) -> list[str]:
        """Those that have standing findings."""
        return [node for node, found in self._standing.items() if found]

    def add(self, node: str, finding: HealthFinding) -> bool:
        """Gives whether it is new."""
        standing, now = self._standing[node], self._context.journal.now()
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
        kept = max(WINDOW_SECONDS, self._context.settings.recovery.outage_seconds)
        if (
            observations and now - observations[-1].began > _AFTERMATH_SECONDS
        ):  # not in an outage's burst
            observations[:] = [each for each in observations if now - each.ended < kept]
        observations.append(observation)
        return True

    def clear(self, node: str, chosen: Callable[[HealthFinding], bool]) -> list[HealthFinding]:
        """Ends the chosen findings, and gives them."""
        ended = list(filter(chosen, self.of(node)))
        for finding in ended:
            self._standing[node].pop(finding.topic).ended = self._context.journal.now()
        return ended

    def note_all_polled(self) -> None:
        self._all_polled_at, self._inherited = self._context.journal.now(), ()

    def inherit_outages(self, ended: Ended | None) -> None:
        """Before the first check. This job may have just one of the nodes that are still down."""
        if ended and self._context.journal.now() - ended.t < _LONGEST_OUTAGE_SECONDS:
            self._inherited = ended.outages

    def outages(self) -> list[str]:
        """The checks that an outage is failing now."""
        nodes: dict[str, set[str]] = defaultdict(set)
        inherited = set(self._inherited)
        for standing in self._standing.values():
            for each in standing.values():
                if each.finding.may_pass and not each.blamed:
                    nodes[each.finding.check].add(each.node)
                    inherited.update([each.finding.check] if each.inherited else ())
        return sorted(inherited.union(check for check in nodes if len(nodes[check]) > 1))

    def own(self, node: str) -> list[HealthFinding]:
        """Those that single the node out."""
        settings, now = self._context.settings, self._context.journal.now()
        poll_seconds = settings.health.poll_seconds

        def evidence(check: str) -> Evidence:
            return Evidence(
                observations=self._by_check[check],
                nodes=len(self._context.scheduler.nodes),
                now=now,
                polled_until=max(self._all_polled_at, now - 2 * poll_seconds),
                poll_seconds=poll_seconds,
                outage_seconds=settings.recovery.outage_seconds,
            )

        return [
            each.finding
            for each in self._standing.get(node, {}).values()
            if each.blamed or is_own_fault(each, evidence(each.finding.check))
        ]

    def mark_blamed(self, node: str) -> None:
        for finding in self.own(node):
            self._standing[node][finding.topic].blamed = True

    def note_ports(self, node: str, rates: list[float] | None, *, anew: bool = False) -> None:
        """Keeps the most that its compute ports have carried. Its agent reports what falls."""
        if rates is not None:
            best = [] if anew else self._port_rates.get(node, [])
            self._port_rates[node] = max(rates, best, key=sum)

    def compare_ports(self) -> dict[str, HealthFinding]:
        """Gives the nodes that are worse than their peers, and those that no longer are."""
        if PEERS in self._context.settings.health.ignore:
            return {}
        before = {node: f for node in self.nodes for f in self.of(node) if f.check == PEERS}
        cleared = {node: replace(finding, severity="cleared") for node, finding in before.items()}
        return cleared | judge_against_peers(self._port_rates)

    def recent_network_trouble(self) -> set[str]:
        """The nodes on which a link has just failed or come back."""
        since = self._context.journal.now() - _AFTERMATH_SECONDS
        return {
            each.node
            for observations in self._by_check.values()
            for each in observations
            if each.finding.cause == "interconnect" and each.finding.severity != "swap"
            if each.began > since or since < each.ended < math.inf
        }
